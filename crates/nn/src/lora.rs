//! Low-rank adapters: which projections have one, how large it is, and what PEFT calls it.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};
use tch::Tensor;
use tidepool_config::{self as config, setting_error};

use crate::architecture::Architecture;
use crate::layout::Layout;
use crate::lora_targets::{ALL_LINEAR, choose_modules, last_name, parent, sibling};
use crate::outline::Outline;
use crate::parameter::{Initial, Parameter, ParameterRole};
use crate::stack::{Stack, StackMember, StackPart};
use crate::stack_adapter::StackAdapter;

/// The name of the file that holds an adapter's settings.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// What PEFT puts before the name of every tensor of an adapter.
const PEFT_PREFIX: &str = "base_model.model.";
/// What PEFT adds to a module's name for the adapter that it wraps in another.
const WRAPPED: &str = "base_layer";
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

    /// The names under which a file of PEFT's would hold the two factors of an adapter of `weight`.
    ///
    /// Of a layer's two stacks of experts, `experts.lora_A` belongs to whichever is adapted last, and
    /// `experts.base_layer.lora_A` to any that is adapted first. So `stored_shape` has to tell which is which.
    pub fn stored_factor_names(
        weight: &Parameter,
        stored_shape: impl Fn(&str) -> Option<Vec<i64>>,
    ) -> Option<[String; 2]> {
        let module = weight.adaptable_module.as_ref()?;
        let Some(StackMember { stack, .. }) = &weight.stack_member else { return Some(factor_names(module)) };
        let has_size = |name: &str, axis, size| stored_shape(name).is_some_and(|shape| shape.get(axis) == Some(&size));
        let as_wrapped = stack.wrapped_by.map(|_| factor_names(&sibling(module, WRAPPED)));
        let mut candidates = as_wrapped.into_iter().chain([factor_names(parent(module))]);
        candidates.find(|[down, up]| has_size(down, 1, stack.inputs) && has_size(up, 0, stack.outputs()))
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

    /// Whether the factor that an adapter's file calls `stored_name` adapts the encoder of a model with `outline`.
    pub fn adapts_encoder(stored_name: &str, outline: &Outline) -> bool {
        stored_name.strip_prefix(PEFT_PREFIX).is_some_and(|name| outline.name_in_encoder(name).is_some())
    }

    /// The two factors of the adapter of the whole parameter `weight`, if it has one. Each is split as `weight` is, on
    /// the side that they have in common.
    pub fn factors(&self, weight: &Parameter) -> Option<[Parameter; 2]> {
        let module = weight.adaptable_module.as_ref().filter(|module| self.modules.contains(*module))?;
        if let Some(member) = &weight.stack_member {
            return Some(self.stack_factors(module, &member.stack));
        }
        let [down_name, up_name] = factor_names(module);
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

    /// The factors of the `stack` that PEFT calls `module`. Each holds those of all the experts.
    fn stack_factors(&self, module: &str, stack: &Stack) -> [Parameter; 2] {
        let is_wrapped = stack.wrapped_by.is_some_and(|outer| self.modules.contains(&sibling(module, outer)));
        let [down_name, up_name] =
            if is_wrapped { factor_names(&sibling(module, WRAPPED)) } else { factor_names(parent(module)) };
        let joined_width = stack.num_experts * self.rank as i64;
        let down = Parameter::new(down_name, [joined_width, stack.inputs], ParameterRole::Expert);
        let up = Parameter::new(up_name, [stack.outputs(), joined_width], ParameterRole::Expert)
            .starting_as(Initial::Constant(0.0));
        if stack.splits_outputs {
            [down, up.split_in_sections(0, stack.sections.clone())]
        } else {
            [down.split_along(1), up]
        }
    }

    /// What the adapter with the [factors](Self::factors) `down` and `up` adds to `weight`.
    pub fn change(&self, weight: &Parameter, down: &Tensor, up: &Tensor) -> Tensor {
        let Some(StackMember { stack, part }) = &weight.stack_member else { return (up * self.scale()).mm(down) };
        let adapter = StackAdapter::new(stack.num_experts, down, up, self.scale());
        match *part {
            Some(StackPart { expert, section }) => adapter.change_of_section(expert, section, stack.sections.len()),
            None if stack.is_transposed => adapter.change().mt().contiguous(),
            None => adapter.change(),
        }
    }

    /// What is trained of a shard with the whole layout `base`: its adapters, and any value head.
    ///
    /// For each parameter of `base` that has an adapter, it also gives the index of its first factor.
    pub(crate) fn layout(&self, base: &Layout) -> (Layout, Vec<Option<usize>>) {
        let mut layout = Layout::default();
        let mut first_factors = Vec::new();
        for parameter in &base.parameters {
            let factors = if parameter.leads_adapter() { self.factors(parameter) } else { None };
            let indices = factors.map(|factors| factors.map(|factor| layout.push(factor)));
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
        let targets = architecture.lora_targets();
        let adapted = || targets.iter().filter(|target| self.modules.contains(&target.module));
        let modules = BTreeSet::from_iter(adapted().filter(|target| !target.is_stack).map(|target| &target.module));
        let stacks = BTreeSet::from_iter(adapted().filter(|target| target.is_stack).map(|target| &target.module));

        let short_names = BTreeSet::from_iter(modules.iter().map(|module| last_name(module)));
        let matched = targets.iter().filter(|target| short_names.contains(last_name(&target.module)));
        // Within a larger model, short names would match the projections of its other parts too. In a mixture of
        // experts, PEFT takes those of a dense MLP to mean the experts as well.
        let short_names_suffice = matched.count() == modules.len()
            && architecture.outline.layers_module_in_peft.is_none()
            && architecture.expert_counts.is_none();
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model,
            "revision": revision,
            "r": self.rank,
            // Servers that read this expect an integer.
            "lora_alpha": if self.alpha.fract() == 0.0 && self.alpha < 1e15 { json!(self.alpha as u64) } else { json!(self.alpha) },
            "use_rslora": self.use_rslora,
            "target_modules": if short_names_suffice { json!(short_names) } else { json!(modules) },
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": true,
        });
        if !stacks.is_empty() {
            config["target_parameters"] = json!(stacks);
        }
        config
    }
}

/// The names under which PEFT stores the two factors of the adapter of `module`.
fn factor_names(module: &str) -> [String; 2] {
    ["A", "B"].map(|factor| format!("{PEFT_PREFIX}{module}.lora_{factor}.weight"))
}
