//! Low-rank adapters: which projections have one, how large it is, and what PEFT calls it.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};
use tidepool_config::{self as config, setting_error, unknown_name};

use crate::architecture::Architecture;
use crate::layout::Layout;
use crate::outline::Outline;
use crate::parameter::{Initial, Parameter, ParameterRole};

/// The name of the file that holds an adapter's settings.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// What PEFT puts before the name of every tensor of an adapter.
const PEFT_PREFIX: &str = "base_model.model.";
const ALL_LINEAR: &str = "all-linear";
const USUAL_RANK: usize = 8;

/// The adapters of one model.
#[derive(Debug, Clone, PartialEq)]
pub struct Lora {
    /// The width between the two products of an adapter.
    pub rank: usize,
    /// The numerator of the scale.
    pub alpha: f64,
    /// Whether its denominator is the square root of the rank.
    pub use_rslora: bool,
    /// The full names of the adapted projections, as PEFT knows them.
    pub modules: BTreeSet<String>,
}

impl Lora {
    /// New adapters as `settings`, which are at `path` in the config, describe them.
    pub fn new(settings: &config::Lora, architecture: &Architecture, path: &str) -> Result<Self> {
        let rank = settings.rank.unwrap_or(USUAL_RANK);
        Ok(Self {
            rank,
            alpha: settings.alpha.unwrap_or(2.0 * rank as f64),
            use_rslora: settings.use_rslora.unwrap_or(false),
            modules: choose_modules(settings, architecture, path)?,
        })
    }

    /// Fills in what `settings` left open.
    pub fn write_to(&self, settings: &mut config::Lora) {
        settings.rank = Some(self.rank);
        settings.alpha = Some(self.alpha);
        settings.use_rslora = Some(self.use_rslora);
        if settings.adapter.is_none() {
            settings.target_modules.get_or_insert_with(|| vec![ALL_LINEAR.into()]);
        }
    }

    /// The factor on an adapter's output.
    pub fn scale(&self) -> f64 {
        self.alpha / if self.use_rslora { (self.rank as f64).sqrt() } else { self.rank as f64 }
    }

    /// The names under which PEFT stores the two factors of the adapter of `module`.
    pub fn factor_names(module: &str) -> [String; 2] {
        ["A", "B"].map(|factor| format!("{PEFT_PREFIX}{module}.lora_{factor}.weight"))
    }

    /// What a model with `outline` calls the factor that an adapter's file calls `stored_name`. `None` if it adapts no
    /// part of the model.
    pub fn own_factor_name(stored_name: &str, outline: &Outline) -> Option<String> {
        let Some(within_base) = stored_name.strip_prefix(PEFT_PREFIX) else { return Some(stored_name.into()) };
        let name = outline.own_name(within_base)?;
        match (&outline.layers_module_in_peft, name.strip_prefix(&outline.layers_module)) {
            (Some(layers), Some(within_layers)) => Some(format!("{PEFT_PREFIX}{layers}{within_layers}")),
            _ => Some(format!("{PEFT_PREFIX}{name}")),
        }
    }

    /// The two factors of the adapter of the whole parameter `weight`, if it has one. Each is split as `weight` is, on
    /// the side that they have in common.
    pub fn factors(&self, weight: &Parameter) -> Option<[Parameter; 2]> {
        let module = weight.adaptable_module.as_ref().filter(|module| self.modules.contains(*module))?;
        let [down_name, up_name] = Self::factor_names(module);
        let mut down = Parameter::new(down_name, [self.rank as i64, weight.shape[1]], ParameterRole::Matrix);
        // A new adapter changes nothing until it is trained.
        let mut up = Parameter::new(up_name, [weight.shape[0], self.rank as i64], ParameterRole::Matrix)
            .starting_as(Initial::Constant(0.0));
        match &weight.split {
            Some(split) if split.axis == 0 => up.split = Some(split.clone()),
            split => down.split = split.clone(),
        }
        Some([down, up])
    }

    /// What is trained of a shard with the whole layout `base`: its adapters, and any value head.
    ///
    /// For each parameter of `base` that has an adapter, it also gives the index of its first factor.
    pub(crate) fn layout(&self, base: &Layout) -> (Layout, Vec<Option<usize>>) {
        let mut layout = Layout::default();
        let mut first_factors = Vec::new();
        for parameter in &base.parameters {
            let indices = self.factors(parameter).map(|factors| factors.map(|factor| layout.push(factor)));
            first_factors.push(indices.map(|[down, _]| down));
            if parameter.is_of_value_head() {
                layout.push(parameter.clone());
            }
        }
        (layout, first_factors)
    }

    /// Fails if `settings`, which are at `path` in the config, ask for something else than this stored adapter has.
    pub fn require_match(&self, settings: &config::Lora, architecture: &Architecture, path: &str) -> Result<()> {
        let conflict = |name: &str, stored: &dyn std::fmt::Display| {
            Err(setting_error!(format!("{path}.{name}"), "the adapter has {stored}; leave this setting out"))
        };
        let names_modules = settings.target_modules.is_some() || !settings.exclude_modules.is_empty();
        if settings.rank.is_some_and(|rank| rank != self.rank) {
            conflict("rank", &self.rank)
        } else if settings.alpha.is_some_and(|alpha| alpha != self.alpha) {
            conflict("alpha", &self.alpha)
        } else if settings.use_rslora.is_some_and(|flag| flag != self.use_rslora) {
            conflict("use_rslora", &self.use_rslora)
        } else if names_modules && choose_modules(settings, architecture, path)? != self.modules {
            conflict("target_modules", &"other modules")
        } else {
            Ok(())
        }
    }

    /// The contents of `adapter_config.json`, for the base model `model` at `revision`.
    pub fn peft_config(&self, architecture: &Architecture, model: &str, revision: Option<&str>) -> Value {
        let short_names: BTreeSet<_> = self.modules.iter().map(|module| last_name(module)).collect();
        let matched = architecture.adaptable_modules().into_iter().filter(|one| short_names.contains(last_name(one)));
        // Within a larger model, short names would match the projections of its other parts too.
        let short_names_suffice =
            matched.count() == self.modules.len() && architecture.outline.layers_module_in_peft.is_none();
        json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model,
            "revision": revision,
            "r": self.rank,
            // Servers that read this expect an integer.
            "lora_alpha": if self.alpha.fract() == 0.0 && self.alpha < 1e15 { json!(self.alpha as u64) } else { json!(self.alpha) },
            "use_rslora": self.use_rslora,
            "target_modules": if short_names_suffice { json!(short_names) } else { json!(self.modules) },
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": true,
        })
    }
}

impl Architecture {
    /// The projections that can have an adapter, in order, under the names that PEFT knows them by.
    pub fn adaptable_modules(&self) -> Vec<String> {
        self.parameters().filter_map(|parameter| parameter.adaptable_module).collect()
    }
}

fn last_name(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

/// The modules that the patterns of `settings` select.
fn choose_modules(settings: &config::Lora, architecture: &Architecture, path: &str) -> Result<BTreeSet<String>> {
    let all = architecture.adaptable_modules();
    let matches =
        |module: &str, pattern: &str| pattern == ALL_LINEAR || format!(".{module}.").contains(&format!(".{pattern}."));
    let targets = settings.target_modules.clone().unwrap_or_else(|| vec![ALL_LINEAR.into()]);
    let outer_modules = [&architecture.outline.output_module, &architecture.outline.embedding_module];
    let is_outside_layers = |pattern: &str| outer_modules.iter().any(|module| last_name(module) == last_name(pattern));
    if let Some(pattern) = targets.iter().find(|pattern| is_outside_layers(pattern)) {
        return Err(setting_error!(
            format!("{path}.target_modules"),
            "only the layers' projections can have adapters; remove {pattern:?}"
        ));
    }
    for (setting, patterns) in [("target_modules", &targets), ("exclude_modules", &settings.exclude_modules)] {
        let is_unknown =
            |pattern: &&String| !is_outside_layers(pattern) && !all.iter().any(|module| matches(module, pattern));
        if let Some(pattern) = patterns.iter().find(is_unknown) {
            let known = BTreeSet::from_iter(all.iter().map(|module| last_name(module)).chain([ALL_LINEAR]));
            let message = unknown_name("module", pattern, &Vec::from_iter(known));
            return Err(setting_error!(format!("{path}.{setting}"), "{message}"));
        }
    }
    let is_among = |module: &str, patterns: &[String]| patterns.iter().any(|pattern| matches(module, pattern));
    let chosen: BTreeSet<_> = all
        .into_iter()
        .filter(|module| is_among(module, &targets) && !is_among(module, &settings.exclude_modules))
        .collect();
    if chosen.is_empty() {
        return Err(setting_error!(
            format!("{path}.target_modules"),
            "no module is left to train; name more, or exclude fewer"
        ));
    }
    Ok(chosen)
}
