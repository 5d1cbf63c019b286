//! One frame of `top`. Sections shrink, and then go, from the least important up.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Widget};
use serde_json::{Map, Value};
use tidepool_config::ByteSize;

use crate::run::{METRICS, ROLLOUTS};
use crate::{RunFiles, Snapshot, Status, plain};

/// Each kind's colour, and the letter that stands for it without colour.
const KINDS: [(&str, Color, char); 8] = [
    ("weights", Color::Blue, 'W'),
    ("adapters", Color::LightCyan, 'L'),
    ("master_weights", Color::Cyan, 'M'),
    ("optimizer_state", Color::Magenta, 'O'),
    ("gradients", Color::Red, 'G'),
    ("activations", Color::Yellow, 'A'),
    ("kv_cache", Color::Green, 'K'),
    ("experience", Color::Gray, 'E'),
];
const OTHER_COLOURS: [Color; 3] = [Color::LightYellow, Color::LightGreen, Color::LightRed];
const CURVES: [(&str, &str, usize); 5] = [
    ("train/reward", "reward", 3),
    ("eval/reward", "held out", 3),
    ("timing/tokens_per_s", "tokens/s", 0),
    ("timing/step_s", "step (s)", 1),
    ("train/loss", "loss", 4),
];
const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub(crate) struct Screen {
    name: String,
    snapshot: Snapshot,
    metrics: Vec<Map<String, Value>>,
    rollouts: Vec<Map<String, Value>>,
    has_colour: bool,
}

impl Screen {
    pub fn read(run: &RunFiles, has_colour: bool) -> Result<Self> {
        let metrics = run.tail(METRICS, 256 << 10);
        let rollouts = run.tail(ROLLOUTS, 256 << 10);
        Ok(Self {
            name: run.folder.file_name().unwrap_or(run.folder.as_os_str()).display().to_string(),
            snapshot: run.snapshot()?,
            metrics,
            rollouts,
            has_colour,
        })
    }

    fn paint(&self, text: impl AsRef<str>, colour: Color) -> Span<'static> {
        Span::styled(plain(text.as_ref()), if self.has_colour { Style::new().fg(colour) } else { Style::new() })
    }

    fn headline(&self) -> Line<'static> {
        let colour = match self.snapshot.status {
            Status::Running => Color::Green,
            Status::Failed | Status::Crashed => Color::Red,
            _ => Color::Cyan,
        };
        let versions = self
            .snapshot
            .models
            .iter()
            .filter(|model| model.weight_version > 0)
            .map(|model| format!("  {} v{}", model.name, model.weight_version));
        Line::from(vec![
            plain(&self.name).bold(),
            "  ".into(),
            self.paint(self.snapshot.headline(), colour),
            plain(&String::from_iter(versions)).into(),
        ])
    }

    /// A line on what the fullest GPU's allocator has reserved.
    fn reserved(&self) -> Option<Line<'static>> {
        let (index, fullest) = self.snapshot.devices.iter().enumerate().max_by_key(|(_, one)| one.reserved_bytes)?;
        let name = self.snapshot.device_name(Some(index));
        Some(plain(&format!("reserved {} on {name}", fullest.describe_reserved()?)).into())
    }

    /// A bar for each place, and then what their colours mean.
    fn memory(&self, width: usize) -> Vec<Line<'static>> {
        let places = self.snapshot.places();
        let mut kinds = Vec::from_iter(BTreeSet::from_iter(places.iter().flat_map(|(.., by_kind)| by_kind.keys())));
        kinds.sort_by_key(|kind| KINDS.iter().position(|(name, ..)| name == kind).unwrap_or(KINDS.len()));
        let block = |index: usize, cells: usize| {
            let own = (
                OTHER_COLOURS[index % OTHER_COLOURS.len()],
                kinds[index].chars().next().unwrap_or('?').to_ascii_lowercase(),
            );
            let (colour, letter) = KINDS
                .iter()
                .find(|(name, ..)| name == kinds[index])
                .map_or(own, |&(_, colour, letter)| (colour, letter));
            self.paint(String::from(if self.has_colour { '█' } else { letter }).repeat(cells), colour)
        };
        let label_width = places.iter().map(|(name, ..)| name.chars().count()).max().unwrap_or(0).min(12);
        let cells = width.saturating_sub(label_width + 23).max(width / 3);
        let largest =
            places.iter().map(|(_, capacity, by_kind)| capacity.unwrap_or(by_kind.values().sum())).max().unwrap_or(0);
        let bar = |(place, (name, capacity, by_kind)): (usize, &(String, Option<u64>, &BTreeMap<String, u64>))| {
            let mut spans = vec![plain(&format!("{name:<label_width$.label_width$} ")).into()];
            let mut sum = 0_u64;
            let mut drawn = 0;
            for (index, bytes) in
                kinds.iter().enumerate().filter_map(|(index, kind)| Some((index, by_kind.get(*kind)?)))
            {
                sum = sum.saturating_add(*bytes);
                let end =
                    ((sum as f64 / capacity.unwrap_or(largest).max(1) as f64).min(1.0) * cells as f64).round() as usize;
                spans.push(block(index, end - std::mem::replace(&mut drawn, end)));
            }
            let scratch = self
                .snapshot
                .devices
                .get(place)
                .map_or(0.0, |device| device.scratch_bytes as f64 / device.capacity_bytes.max(1) as f64);
            let scratch_cells = ((scratch * cells as f64).round() as usize).min(cells - drawn);
            spans.push(self.paint("░".repeat(scratch_cells), Color::Gray));
            drawn += scratch_cells;
            let of = capacity.map(|bytes| format!(" / {}", ByteSize(bytes))).unwrap_or_default();
            Line::from(
                [
                    spans,
                    vec![
                        self.paint("·".repeat(cells - drawn), Color::DarkGray),
                        format!(" {}{of}", ByteSize(sum)).into(),
                    ],
                ]
                .concat(),
            )
        };
        let mut lines = Vec::from_iter(places.iter().enumerate().map(bar));
        lines.extend(self.reserved());
        let first_legend = lines.len();
        for (index, kind) in kinds.iter().enumerate() {
            let entry = [block(index, 1), plain(&format!(" {}  ", kind.replace('_', " "))).into()];
            match lines[first_legend..].last_mut().filter(|line| line.width() + entry[1].width() <= width) {
                Some(line) => line.extend(entry),
                None => lines.push(Line::from(entry.to_vec())),
            }
        }
        lines
    }

    fn progress(&self, width: usize) -> Vec<Line<'static>> {
        let curve = |&(key, label, decimals): &(&str, &str, usize)| {
            let all = Vec::from_iter(self.metrics.iter().filter_map(|line| line.get(key)?.as_f64()));
            let shown = &all[all.len().saturating_sub(width.saturating_sub(20))..];
            let (low, high) =
                shown.iter().fold((f64::MAX, f64::MIN), |(low, high), &value| (low.min(value), high.max(value)));
            let spark = String::from_iter(
                shown.iter().map(|value| LEVELS[((value - low) / (high - low) * 7.0).round() as usize % 8]),
            );
            Some(Line::from(vec![
                format!("{label:<9}{:>9.decimals$}  ", all.last()?).into(),
                self.paint(spark, Color::Cyan),
            ]))
        };
        CURVES.iter().filter_map(curve).collect()
    }

    fn queue(&self) -> Vec<Line<'static>> {
        let lines = self.snapshot.jobs.iter().map(|job| {
            let is_running = self.snapshot.status == Status::Running && job.waiting_for.is_none();
            let colour = if is_running { Color::Green } else { Color::DarkGray };
            let state = self.paint(self.snapshot.job_state(job), colour);
            Line::from(vec![
                plain(&format!(
                    "{:<14}{:>4}/{:<5} on {}  ",
                    job.phase,
                    job.finished_stages,
                    job.stages,
                    self.snapshot.device_name(job.device)
                ))
                .into(),
                state,
            ])
        });
        lines.collect()
    }

    fn moves(&self) -> Vec<Line<'static>> {
        self.snapshot
            .moves
            .iter()
            .rev()
            .map(|one| Line::from(plain(&format!("{:>9}  {one}", ByteSize(one.bytes).to_string()))))
            .collect()
    }

    fn samples(&self) -> Vec<Line<'static>> {
        let line = |rollout: &Map<String, Value>| {
            let text = |key, most| {
                String::from_iter(rollout.get(key).and_then(Value::as_str).unwrap_or_default().chars().take(most))
            };
            let reward =
                rollout.get("reward").and_then(Value::as_f64).map_or("-".into(), |reward| format!("{reward:.2}"));
            Line::from(vec![
                self.paint(format!("{reward:>6}  "), Color::Yellow),
                self.paint(text("prompt", 32) + " → ", Color::DarkGray),
                plain(&text("text", 400)).into(),
            ])
        };
        self.rollouts.iter().rev().take(32).map(line).collect()
    }
}

impl Widget for &Screen {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let width = usize::from(area.width);
        let health = self.snapshot.health.iter().map(|finding| Line::from(self.paint(finding, Color::Yellow)));
        let mut lines = [vec![self.headline()], health.collect(), self.memory(width)].concat();
        let mut sections = vec![
            ("Queue", self.queue()),
            ("Training", self.progress(width)),
            ("Moves", self.moves()),
            ("Completions", self.samples()),
        ];
        sections.retain(|(_, lines)| !lines.is_empty());
        // Rows are dealt out in turn. A section's first costs a title too.
        let mut room = usize::from(area.height).saturating_sub(lines.len());
        let mut shares = vec![0; sections.len()];
        for (round, index) in
            (0..usize::from(area.height)).flat_map(|round| (0..sections.len()).map(move |index| (round, index)))
        {
            let cost = if round == 0 { 2 } else { 1 };
            if shares[index] == round && round < sections[index].1.len() && cost <= room {
                shares[index] = round + 1;
                room -= cost;
            }
        }
        for ((title, rows), share) in sections.into_iter().zip(shares).filter(|(_, share)| *share > 0) {
            lines.push(Line::from(vec![format!("{title} ").bold(), self.paint("─".repeat(width), Color::DarkGray)]));
            lines.extend(rows.into_iter().take(share));
        }
        Paragraph::new(lines).render(area, buffer);
    }
}
