//! Several runs side by side: their settings, and how each has done.

use std::fmt;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use tidepool_checkpoint::CONFIG;
use tidepool_config::{ByteSize, Config, input_error, unknown_name};

use crate::curves::{Curves, Point};
use crate::{RunFiles, Status, table};

/// A training metric is noisy, so it is averaged over this many of its last steps.
const RECENT_STEPS: usize = 10;
const RESULTS: [(&str, Statistic); 13] = [
    ("eval/reward", Statistic::First),
    ("eval/reward", Statistic::Last),
    ("eval/reward", Statistic::Highest),
    ("eval/loss", Statistic::First),
    ("eval/loss", Statistic::Last),
    ("train/reward", Statistic::Recent),
    ("train/loss", Statistic::Recent),
    ("train/entropy", Statistic::Recent),
    ("train/kl", Statistic::Recent),
    ("train/mean_gen_tokens_per_sample", Statistic::Recent),
    ("timing/step_s", Statistic::Median),
    ("timing/tokens_per_s", Statistic::Median),
    ("memory/peak_bytes", Statistic::Highest),
];
const NOT_FINITE: &str = "not finite";
/// A longer value would push the other runs off the terminal.
const MOST_CELL_CHARS: usize = 60;

/// Several runs side by side. Each list of values has one for each run, and null where a run has none.
#[derive(Debug, Serialize)]
pub struct Comparison {
    runs: Vec<Standing>,
    settings: Vec<Setting>,
    results: Vec<Outcome>,
}

#[derive(Debug, Serialize)]
struct Standing {
    name: String,
    status: Status,
    step: u64,
}

#[derive(Debug, Serialize)]
struct Setting {
    /// The setting's path, as `--set` spells it.
    setting: String,
    values: Vec<Value>,
}

#[derive(Debug, Serialize)]
struct Outcome {
    metric: String,
    statistic: Statistic,
    #[serde(serialize_with = "with_words_for_nan")]
    values: Vec<Option<f64>>,
}

/// How a curve becomes one figure.
#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Statistic {
    First,
    Last,
    Highest,
    /// The mean of the last few values.
    Recent,
    Median,
}

/// Compares `runs` in the settings that differ, the usual results, and the last value of each of `more_metrics`.
pub fn compare(runs: &[RunFiles], more_metrics: &[String]) -> Result<Comparison> {
    let keys = Vec::from_iter(Comparison::usual_metrics().into_iter().chain(more_metrics.iter().cloned()));
    let read = |run: &RunFiles| {
        let mut curves = Curves::default();
        curves.update(run, &keys).with_context(|| format!("cannot read the metrics of {}", run.name()))?;
        Ok(curves)
    };
    let curves = runs.iter().map(read).collect::<Result<Vec<_>>>()?;
    if let Some(absent) = more_metrics.iter().find(|key| curves.iter().all(|curves| curves.points(key).is_empty())) {
        let known = Vec::from_iter(curves.iter().flat_map(|curves| &curves.keys).map(String::as_str));
        return Err(input_error!("--metric: {}", unknown_name("metric", absent, &known)));
    }
    let mut comparison = Comparison::of(&Vec::from_iter(runs.iter().zip(&curves)), more_metrics)?;
    comparison.keep_differences();
    Ok(comparison)
}

impl Comparison {
    pub(crate) fn usual_metrics() -> Vec<String> {
        RESULTS.iter().map(|(metric, _)| (*metric).into()).collect()
    }

    /// A comparison with every setting. Each run's curves must have the usual metrics and `more_metrics`.
    pub(crate) fn of(runs: &[(&RunFiles, &Curves)], more_metrics: &[String]) -> Result<Self> {
        let mut standings = Vec::new();
        let mut settings = IndexMap::<String, Vec<Value>>::new();
        for (index, (run, _)) in runs.iter().enumerate() {
            let snapshot = run.snapshot()?;
            standings.push(Standing { name: run.name(), status: snapshot.status, step: snapshot.step });
            let mut leaves = Vec::new();
            flatten("", settings_of(run)?, &mut leaves);
            for (setting, value) in leaves {
                settings.entry(setting).or_insert_with(|| vec![Value::Null; runs.len()])[index] = value;
            }
        }
        settings.sort_keys();

        let outcome = |(metric, statistic): (&str, Statistic)| {
            let values = runs.iter().map(|(_, curves)| statistic.of(curves.points(metric))).collect();
            Outcome { metric: metric.into(), statistic, values }
        };
        let wanted = RESULTS.into_iter().chain(more_metrics.iter().map(|metric| (metric.as_str(), Statistic::Last)));
        Ok(Self {
            runs: standings,
            settings: settings.into_iter().map(|(setting, values)| Setting { setting, values }).collect(),
            results: wanted.map(outcome).filter(|outcome| outcome.values.iter().any(Option::is_some)).collect(),
        })
    }

    pub(crate) fn keep_differences(&mut self) {
        self.settings.retain(|setting| setting.values.iter().any(|value| *value != setting.values[0]));
    }
}

/// The settings of `run`, with any secrets masked. A folder that `plan` has written has none.
fn settings_of(run: &RunFiles) -> Result<Value> {
    let path = run.folder.join(CONFIG);
    if !path.exists() {
        return Ok(json!({}));
    }
    let mut settings = Config::from_file(&path, &[])?.run;
    // `settled` only lists which of the other settings were chosen at the start.
    settings.settled.clear();
    Ok(settings.to_json())
}

/// Adds the innermost settings of `value` to `leaves`. A list of plain values is one setting.
fn flatten(path: &str, value: Value, leaves: &mut Vec<(String, Value)>) {
    match value {
        Value::Object(fields) => {
            for (name, field) in fields {
                flatten(format!("{path}.{name}").trim_start_matches('.'), field, leaves);
            }
        }
        Value::Array(items) if items.is_empty() || items.iter().any(Value::is_object) => {
            for (index, item) in items.into_iter().enumerate() {
                flatten(&format!("{path}[{index}]"), item, leaves);
            }
        }
        leaf => leaves.push((path.into(), leaf)),
    }
}

/// JSON would write NaN as null, which here means that a run lacks the metric.
fn with_words_for_nan<S: Serializer>(values: &[Option<f64>], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(values.iter().map(|value| match value {
        Some(value) if !value.is_finite() => json!(NOT_FINITE),
        other => json!(other),
    }))
}

impl Statistic {
    fn of(self, points: &[Point]) -> Option<f64> {
        let mut values = Vec::from_iter(points.iter().map(|&(_, value)| value));
        let last = *values.last()?;
        Some(match self {
            Self::First => values[0],
            Self::Last => last,
            Self::Highest => values.into_iter().fold(last, f64::max),
            Self::Recent => {
                let recent = &values[values.len().saturating_sub(RECENT_STEPS)..];
                recent.iter().sum::<f64>() / recent.len() as f64
            }
            Self::Median => {
                let middle = values.len() / 2;
                *values.select_nth_unstable_by(middle, f64::total_cmp).1
            }
        })
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |label: &str, cells: Vec<String>| Vec::from_iter([label.to_owned()].into_iter().chain(cells));
        let names = Vec::from_iter(self.runs.iter().map(|run| run.name.clone()));
        if !self.settings.is_empty() {
            let mut rows = vec![row("SETTING", names.clone())];
            rows.extend(self.settings.iter().map(|setting| row(&setting.setting, setting.cells())));
            writeln!(formatter, "{}", table(&rows))?;
        } else if self.runs.len() > 1 {
            writeln!(formatter, "The settings are the same.\n")?;
        }
        let mut rows = vec![
            row("RESULT", names),
            row("status", self.runs.iter().map(|run| run.status.to_string()).collect()),
            row("step", self.runs.iter().map(|run| run.step.to_string()).collect()),
        ];
        rows.extend(self.results.iter().map(|outcome| row(&outcome.label(), outcome.cells())));
        formatter.write_str(table(&rows).trim_end())
    }
}

impl Setting {
    /// Long values lose the start that they share, and then their end, so that their difference stays in sight.
    fn cells(&self) -> Vec<String> {
        let text = |value: &Value| match value {
            Value::Null => "-".into(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let texts = Vec::from_iter(self.values.iter().map(|value| Vec::from_iter(text(value).chars())));
        let long = Vec::from_iter(texts.iter().filter(|text| text.len() > MOST_CELL_CHARS));
        let is_shared = |&index: &usize| long.iter().all(|text| text.get(index) == long[0].get(index));
        let shared = long.first().map_or(0, |first| (0..first.len()).take_while(is_shared).count());
        let shortened = |text: &Vec<char>| {
            let start = shared.saturating_sub(MOST_CELL_CHARS / 3).min(text.len().saturating_sub(MOST_CELL_CHARS));
            let end = text.len().min(start + MOST_CELL_CHARS);
            let dots = |is_cut: bool| if is_cut { "…" } else { "" };
            format!("{}{}{}", dots(start > 0), String::from_iter(&text[start..end]), dots(end < text.len()))
        };
        texts.iter().map(shortened).collect()
    }
}

impl Outcome {
    fn label(&self) -> String {
        format!("{}, {}", self.metric, format!("{:?}", self.statistic).to_lowercase())
    }

    fn cells(&self) -> Vec<String> {
        let cell = |value: &Option<f64>| match *value {
            None => "-".into(),
            Some(value) if !value.is_finite() => NOT_FINITE.into(),
            Some(bytes) if self.metric.ends_with("_bytes") => ByteSize(bytes as u64).to_string(),
            Some(tiny) if tiny != 0.0 && tiny.abs() < 0.01 => format!("{tiny:.2e}"),
            Some(large) if large.abs() >= 100.0 => format!("{large:.0}"),
            Some(value) => format!("{value:.3}"),
        };
        self.values.iter().map(cell).collect()
    }
}
