//! Which projections can have an adapter, and which of them a config chooses.

use std::collections::BTreeSet;

use anyhow::Result;
use tidepool_config::{self as config, setting_error, unknown_name};

use crate::architecture::Architecture;
use crate::parameter::Parameter;

pub(crate) const ALL_LINEAR: &str = "all-linear";

/// A projection, or a stack of experts, that can have an adapter.
pub(crate) struct Target {
    /// The name that PEFT knows it by.
    pub module: String,
    pub is_stack: bool,
    /// The full names that a pattern may find it under.
    names: Vec<String>,
}

impl Target {
    fn of(parameter: &Parameter) -> Option<Self> {
        let module = parameter.adaptable_module.clone()?;
        let aliases = parameter.stack_member.iter().flat_map(|member| member.stack.aliases);
        let names = aliases.map(|alias| sibling(&module, alias)).chain([module.clone()]).collect();
        Some(Self { module, is_stack: parameter.stack_member.is_some(), names })
    }

    fn matches(&self, pattern: &str) -> bool {
        pattern == ALL_LINEAR || self.names.iter().any(|name| format!(".{name}.").contains(&format!(".{pattern}.")))
    }
}

impl Architecture {
    /// One parameter for each projection that can have an adapter, in order. A stack of experts is one projection.
    pub fn adaptable_parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.shards().flat_map(|shard| &self.layout(shard).parameters).filter(|parameter| parameter.leads_adapter())
    }

    pub(crate) fn lora_targets(&self) -> Vec<Target> {
        self.adaptable_parameters().filter_map(Target::of).collect()
    }
}

pub(crate) fn last_name(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

/// The full name of the module that holds `module`.
pub(crate) fn parent(module: &str) -> &str {
    module.rsplit_once('.').map_or("", |(parent, _)| parent)
}

/// The full name of what is called `name` beside `module`.
pub(crate) fn sibling(module: &str, name: &str) -> String {
    format!("{}.{name}", parent(module))
}

/// The modules that the patterns of `settings` select.
pub(crate) fn choose_modules(
    settings: &config::Lora,
    architecture: &Architecture,
    path: &str,
) -> Result<BTreeSet<String>> {
    let all = architecture.lora_targets();
    let target_patterns = settings.target_modules.clone().unwrap_or_else(|| vec![ALL_LINEAR.into()]);
    let outer_modules = [&architecture.outline.output_module, &architecture.outline.embedding_module];
    let is_outside_layers = |pattern: &str| outer_modules.iter().any(|module| last_name(module) == last_name(pattern));
    if let Some(pattern) = target_patterns.iter().find(|pattern| is_outside_layers(pattern)) {
        return Err(setting_error!(
            format!("{path}.target_modules"),
            "only the layers' projections can have adapters; remove {pattern:?}"
        ));
    }
    for (setting, patterns) in [("target_modules", &target_patterns), ("exclude_modules", &settings.exclude_modules)] {
        let is_unknown =
            |pattern: &&String| !is_outside_layers(pattern) && !all.iter().any(|target| target.matches(pattern));
        if let Some(pattern) = patterns.iter().find(is_unknown) {
            let known = BTreeSet::from_iter(all.iter().map(|target| last_name(&target.module)).chain([ALL_LINEAR]));
            let message = unknown_name("module", pattern, &Vec::from_iter(known));
            return Err(setting_error!(format!("{path}.{setting}"), "{message}"));
        }
    }
    let is_among = |target: &Target, patterns: &[String]| patterns.iter().any(|pattern| target.matches(pattern));
    let chosen: BTreeSet<_> = all
        .into_iter()
        .filter(|target| is_among(target, &target_patterns) && !is_among(target, &settings.exclude_modules))
        .map(|target| target.module)
        .collect();
    if chosen.is_empty() {
        return Err(setting_error!(
            format!("{path}.target_modules"),
            "no module is left to train; name more, or exclude fewer"
        ));
    }
    Ok(chosen)
}
