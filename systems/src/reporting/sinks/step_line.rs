//! The line that the console prints for a step.

use std::time::Duration;

use tidepool_api::world::Metrics;

use crate::reporting::metric_keys::{CUT_OFF, ENTROPY, GRAD_NORM, KL_LOSS, LENGTH, LOSS, REWARD, WITHOUT_SIGNAL};

/// The line fits a terminal of this many columns.
const WIDTH: usize = 100;

/// One figure of the line.
struct Column {
    key: &'static str,
    label: &'static str,
    /// The characters that its value takes.
    width: usize,
    style: Style,
}

enum Style {
    /// With as many decimals as fit, up to this many.
    Decimals(usize),
    Percent,
}

/// In order of importance, since those that do not fit are left out.
const COLUMNS: [Column; 10] = [
    Column { key: REWARD, label: "reward", width: 6, style: Style::Decimals(3) },
    Column { key: LOSS, label: "loss", width: 6, style: Style::Decimals(4) },
    Column { key: "actor/accuracy_mean", label: "accuracy", width: 4, style: Style::Percent },
    Column { key: CUT_OFF, label: "cut off", width: 4, style: Style::Percent },
    Column { key: WITHOUT_SIGNAL, label: "no signal", width: 4, style: Style::Percent },
    Column { key: LENGTH, label: "len", width: 5, style: Style::Decimals(1) },
    Column { key: KL_LOSS, label: "kl", width: 5, style: Style::Decimals(3) },
    Column { key: ENTROPY, label: "ent", width: 4, style: Style::Decimals(2) },
    Column { key: GRAD_NORM, label: "grad", width: 5, style: Style::Decimals(2) },
    Column { key: "critic/explained_var", label: "explained", width: 5, style: Style::Decimals(2) },
];

/// The line for `step`, which took `elapsed`, when the rest of the run should take `time_left`.
pub(super) fn format(step: u64, last_step: u64, metrics: &Metrics, elapsed: Duration, time_left: Duration) -> String {
    let last_step = last_step.to_string();
    let mut line = format!("step {step:>0$}/{last_step}", last_step.len());
    let times = format!("  {:>5} {:>5} left", duration(elapsed), duration(time_left));
    // Where there is a reward, the loss says little about whether the model learns.
    let is_shown = |column: &&Column| column.key != LOSS || metrics.get(REWARD).is_none();
    for column in COLUMNS.iter().filter(is_shown) {
        let Some(value) = metrics.get(column.key) else { continue };
        let figure = format!("  {} {:>2$}", column.label, column.format(value), column.width);
        if line.len() + figure.len() + times.len() <= WIDTH {
            line += &figure;
        }
    }
    line + &times
}

impl Column {
    fn format(&self, value: f64) -> String {
        match self.style {
            Style::Percent => format!("{:.0}%", 100.0 * value),
            Style::Decimals(most) => {
                let mut spellings = (0..=most).rev().map(|decimals| format!("{value:.decimals$}"));
                spellings.find(|text| text.len() <= self.width).unwrap_or_else(|| format!("{value:.0e}"))
            }
        }
    }
}

/// In the unit that a person would use.
fn duration(time: Duration) -> String {
    let seconds = time.as_secs_f64();
    match seconds {
        ..10.0 => format!("{seconds:.1}s"),
        ..120.0 => format!("{seconds:.0}s"),
        ..7200.0 => format!("{:.0}m", seconds / 60.0),
        ..345_600.0 => format!("{:.1}h", seconds / 3600.0),
        _ => format!("{:.0}d", seconds / 86_400.0),
    }
}
