//! How long set-up took, under NeMo RL's names, so that dashboards made for it keep working.

use std::fmt::Write;

use anyhow::{Context, Result};
use bevy_ecs::prelude::Component;
use indexmap::IndexMap;
use serde_json::Value;

/// What the keys of set-up metrics start with.
pub const PREFIX: &str = "timing/setup";

/// The standard fields, in the order in which they are reported.
const FIELDS: [&str; 17] = [
    "generation_init_time_s",
    "generation_init_reserve_time_s",
    "generation_init_load_time_s",
    "policy_init_time_s",
    "value_init_time_s",
    "nemo_gym_init_time_s",
    "collective_init_time_s",
    "weight_sync_time_s",
    "parallel_wall_time_s",
    "parallel_init_enabled",
    "teacher_reservation_time_s",
    "teacher_model_init_time_s",
    "teacher_init_time_s",
    "vllm_checkpoint_engine_init_time_s",
    "total_setup_time_s",
    "worker_setup_time_s",
    "other_setup_time_s",
];

/// The times of one set-up. The first step gets one when its models have loaded.
#[derive(Component, Debug, Clone, Default)]
pub struct SetupTiming {
    fields: [Option<f64>; FIELDS.len()],
    extras: IndexMap<String, f64>,
}

impl SetupTiming {
    /// Sets a standard field.
    pub fn set(&mut self, field: &str, value: f64) -> Result<()> {
        self.fields[index_of(field).with_context(|| format!("`{field}` is not a set-up timing field"))?] = Some(value);
        Ok(())
    }

    /// Adds a number of any other name.
    pub fn set_extra(&mut self, name: &str, value: f64) {
        self.extras.insert(name.into(), value);
    }

    /// The fields that are set, then the extras. An extra with a field's name takes its place.
    pub fn to_metrics(&self) -> IndexMap<String, f64> {
        let fields = FIELDS.iter().zip(self.fields).filter_map(|(&name, value)| Some((name.into(), value?)));
        fields.chain(self.extras.clone()).collect()
    }

    /// The block that is printed before the first step.
    pub fn summary(&self) -> Result<String> {
        let get = |field: &str| index_of(field).and_then(|index| self.fields[index]);
        let required = |field| get(field).with_context(|| format!("the set-up summary needs `{field}`"));
        let nonzero = |field| get(field).filter(|&seconds| seconds != 0.0);

        let mut text = String::from("\n▶ Worker Initialization Timing:\n");
        write!(text, "  Generation init: {:.1}s", required("generation_init_time_s")?)?;
        if let Some(reserve) = nonzero("generation_init_reserve_time_s") {
            write!(text, " (reserve {reserve:.1}s + load {:.1}s)", required("generation_init_load_time_s")?)?;
        }
        text.push('\n');
        for (label, seconds) in [
            ("Policy init", Some(required("policy_init_time_s")?)),
            ("Value init", nonzero("value_init_time_s")),
            ("NeMo-Gym init", nonzero("nemo_gym_init_time_s")),
            ("Teacher init", nonzero("teacher_init_time_s")),
            ("Other setup", Some(required("other_setup_time_s")?)),
            ("Total setup", Some(required("total_setup_time_s")?)),
        ] {
            if let Some(seconds) = seconds {
                writeln!(text, "  {label}: {seconds:.1}s")?;
            }
        }
        Ok(text)
    }
}

fn index_of(field: &str) -> Option<usize> {
    FIELDS.iter().position(|&name| name == field)
}

/// The phase whose duration `key` names: `key` less `_time_s` or `_s`.
pub fn phase_name(key: &str) -> Option<&str> {
    key.strip_suffix("_time_s").or_else(|| key.strip_suffix("_s")).filter(|phase| !phase.is_empty())
}

/// The entries that are durations, by phase.
pub fn phase_seconds<'a>(entries: impl IntoIterator<Item = (&'a str, Value)>) -> IndexMap<&'a str, f64> {
    entries.into_iter().filter_map(|(key, value)| phase_name(key).zip(value.as_f64())).collect()
}
