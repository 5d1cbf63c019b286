//! Decides which rule, learning rate and weight decay each trained parameter gets.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use tidepool_algorithm::Rates;
use tidepool_config::{self as config, ParameterGroup, Part, setting_error, unknown_name};
use tidepool_model::{Network, ParameterRole};

use super::builtin::Optimizers;
use super::rule::{ParameterInfo, ParameterUpdate, StateTensor, UpdateRule};

/// What a group's `roles` call each role.
const ROLE_NAMES: &[(&str, ParameterRole)] = &[
    ("matrix", ParameterRole::Matrix),
    ("expert", ParameterRole::Expert),
    ("router", ParameterRole::Router),
    ("embedding", ParameterRole::Embedding),
    ("output", ParameterRole::Output),
    ("norm", ParameterRole::Norm),
    ("bias", ParameterRole::Bias),
    ("convolution", ParameterRole::Convolution),
];

/// An optimizer's settings, checked against one model, with a rule for each of its trained parameters.
#[derive(Clone)]
pub struct ResolvedOptimizer {
    pub(super) settings: config::Optimizer,
    /// By the parameter's name.
    assignments: Arc<HashMap<String, Assignment>>,
}

/// How one parameter is updated.
#[derive(Clone)]
pub(super) struct Assignment {
    pub group: Arc<Group>,
    pub state: Vec<StateTensor>,
    pub needs_whole: bool,
}

/// A parameter group with its rule built. The parameters that no group takes form one more.
pub(super) struct Group {
    pub rule: Box<dyn UpdateRule>,
    rule_name: String,
    /// The group's place in the config, for errors.
    path: String,
    lr_scale: f64,
    weight_decay: Option<f64>,
}

impl ResolvedOptimizer {
    /// Builds the rules that `settings` name, and assigns each parameter that `network` trains.
    ///
    /// `path` is where the settings are in the config, such as `policy.optimizer`. Every error names a setting there.
    pub fn new(settings: &config::Optimizer, path: &str, network: &Network, registry: &Optimizers) -> Result<Self> {
        let default_group = Group::build(registry, &settings.part(), path)?;
        let mut unassigned = trained_parameters(network);
        let frozen = unassigned.extract_if(.., |parameter| parameter.role == ParameterRole::ChoiceBias).collect();
        let mut assignments = HashMap::from_iter(Group::frozen(path).assign(frozen)?);
        for (index, group_settings) in settings.groups.iter().enumerate() {
            let path = format!("{path}.groups[{index}]");
            let group = Group {
                lr_scale: group_settings.lr_scale,
                weight_decay: group_settings.weight_decay,
                ..Group::build(registry, &settings.part_of(group_settings), &path)?
            };
            assignments.extend(group.assign(take_members(&mut unassigned, group_settings, &path)?)?);
        }
        assignments.extend(default_group.assign(unassigned)?);
        Ok(Self { settings: settings.clone(), assignments: Arc::new(assignments) })
    }

    /// Whether every parameter has the same rule and the same state tensors under `other`, which is for the same model.
    pub fn has_same_state_as(&self, other: &Self) -> bool {
        self.assignments.iter().all(|(name, own)| {
            let theirs = other.assignment(name);
            own.group.rule_name == theirs.group.rule_name && own.state == theirs.state
        })
    }

    pub(super) fn assignment(&self, parameter_name: &str) -> &Assignment {
        self.assignments.get(parameter_name).expect("the optimizer was resolved for this model")
    }
}

fn trained_parameters(network: &Network) -> Vec<ParameterInfo> {
    let parameters = network.architecture.shards().flat_map(|shard| &network.trained_layout(shard).parameters);
    parameters
        .map(|parameter| ParameterInfo {
            name: parameter.name.clone(),
            shape: parameter.whole_shape(),
            role: parameter.role,
        })
        .collect()
}

/// Removes the parameters that `group` matches from `unassigned`, and returns them.
fn take_members(unassigned: &mut Vec<ParameterInfo>, group: &ParameterGroup, path: &str) -> Result<Vec<ParameterInfo>> {
    let roles = group.roles.iter().map(|name| role_named(name, path)).collect::<Result<Vec<_>>>()?;
    let pattern = group.compiled_pattern().map_err(|error| error.within(path))?;
    let is_member = |parameter: &mut ParameterInfo| {
        let has_role = roles.is_empty() || roles.contains(&parameter.role);
        has_role && pattern.as_ref().is_none_or(|pattern| pattern.is_match(&parameter.name))
    };
    let members = Vec::from_iter(unassigned.extract_if(.., is_member));
    if members.is_empty() {
        return Err(setting_error!(path, "matches no trained parameter; {}", describe_unassigned(unassigned)));
    }
    Ok(members)
}

fn role_named(name: &str, group_path: &str) -> Result<ParameterRole> {
    let found = ROLE_NAMES.iter().find(|(known, _)| *known == name);
    found.map(|&(_, role)| role).ok_or_else(|| {
        let known = Vec::from_iter(ROLE_NAMES.iter().map(|&(known, _)| known));
        setting_error!(format!("{group_path}.roles"), "{}", unknown_name("role", name, &known))
    })
}

/// An example of each role that a group could still match.
fn describe_unassigned(unassigned: &[ParameterInfo]) -> String {
    let example = |&(role_name, role): &(&str, ParameterRole)| {
        let parameter = unassigned.iter().find(|parameter| parameter.role == role)?;
        Some(format!("`{}` ({role_name})", parameter.name))
    };
    let examples = Vec::from_iter(ROLE_NAMES.iter().filter_map(example));
    if examples.is_empty() {
        "the groups before it take them all".into()
    } else {
        format!("those that no earlier group takes include {}", examples.join(", "))
    }
}

impl Group {
    fn build(registry: &Optimizers, part: &Part, path: &str) -> Result<Self> {
        // The registry would blame `name`, but this setting is called `kind`.
        let known = registry.names();
        if !known.contains(&part.name.as_str()) {
            return Err(setting_error!(format!("{path}.kind"), "{}", unknown_name("optimizer", &part.name, &known)));
        }
        let (rule, _) = registry.build(part, path)?;
        Ok(Self { rule, rule_name: part.name.clone(), path: path.into(), lr_scale: 1.0, weight_decay: None })
    }

    /// The group of what no update changes, not even by weight decay.
    fn frozen(path: &str) -> Self {
        Self { rule: Box::new(Frozen), rule_name: "none".into(), path: path.into(), lr_scale: 0.0, weight_decay: None }
    }

    /// Asks the rule about each of `members`. The result is by name.
    fn assign(self, members: Vec<ParameterInfo>) -> Result<Vec<(String, Assignment)>> {
        let group = Arc::new(self);
        let assign = |parameter: ParameterInfo| match Assignment::new(&group, &parameter) {
            Ok(assignment) => Ok((parameter.name, assignment)),
            Err(error) => {
                Err(setting_error!(group.path, "{} cannot update `{}`: {error:#}", group.rule_name, parameter.name))
            }
        };
        members.into_iter().map(assign).collect()
    }

    /// The group's learning rate, when the schedule gives `rates`.
    pub fn lr(&self, rates: Rates) -> f64 {
        rates.lr * self.lr_scale
    }

    /// The group's weight decay, when the schedule gives `rates`.
    pub fn weight_decay(&self, rates: Rates) -> f64 {
        self.weight_decay.unwrap_or(rates.weight_decay)
    }
}

impl Assignment {
    fn new(group: &Arc<Group>, parameter: &ParameterInfo) -> Result<Self> {
        let state = group.rule.state(parameter)?;
        let needs_whole = group.rule.needs_whole(parameter);
        let mut names = HashSet::new();
        for StateTensor { name, own_shape, eight_bits } in &state {
            ensure!(names.insert(name), "it has two state tensors called `{name}`");
            ensure!(eight_bits.is_none() || !needs_whole, "`{name}` is in 8 bits, so `needs_whole` must be false");
            if let Some(shape) = own_shape {
                ensure!(needs_whole, "`{name}` has a shape of its own, so `needs_whole` must be true");
                ensure!(shape.iter().all(|&size| size > 0), "`{name}` has the shape {shape:?}, which holds nothing");
            }
        }
        Ok(Self { group: group.clone(), state, needs_whole })
    }

    /// Whether one call of the rule can update this parameter together with a neighbour that has `other`.
    pub fn merges_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.group, &other.group) && self.state == other.state && !self.needs_whole && !other.needs_whole
    }
}

struct Frozen;

impl UpdateRule for Frozen {
    fn state(&self, _parameter: &ParameterInfo) -> Result<Vec<StateTensor>> {
        Ok(Vec::new())
    }

    fn needs_whole(&self, _parameter: &ParameterInfo) -> bool {
        false
    }

    fn scratch_bytes(&self, _shape: &[i64]) -> u64 {
        0
    }

    fn update(&self, _update: ParameterUpdate<'_>) -> Result<()> {
        Ok(())
    }
}
