//! Finds, masks and restores the secrets among a run's settings: in the arguments of its parts, and in `vllm.urls`.

use std::collections::BTreeMap;
use std::ops::Range;

use super::messages;
use super::recognize::MASK;
use super::recognize::{Secrecy, mask};
use crate::tree::{Node, Origin, Value};
use crate::{Args, Run, SettingError, Vllm};

/// A single value that holds a secret, or the mask of one.
struct SecretValue<'a> {
    /// The setting, as `--set` spells it.
    path: String,
    text: String,
    secrets: Vec<Range<usize>>,
    node: &'a mut Node,
}

impl SecretValue<'_> {
    fn masked(&self) -> String {
        mask(&self.text, self.secrets.clone())
    }

    fn hide(self) {
        self.node.value = Value::Text(self.masked());
    }

    /// Refuses a mask, which must never be sent as a key. A real secret is kept out of messages from now on.
    fn admit(&self) -> Result<(), SettingError> {
        if self.text.contains(MASK) {
            let message = "holds a password or a key, and those are not saved with a run; \
                           name the config that has it, or give it with `--set`";
            return Err(SettingError::new(self.path.trim_start_matches('.'), message));
        }
        self.secrets.iter().for_each(|secret| messages::remember(&self.text[secret.clone()]));
        Ok(())
    }
}

/// The values in `node` that hold secrets. `path` is the place of `node`, and `secrecy` what its name says.
fn find<'a>(node: &'a mut Node, path: &str, secrecy: Secrecy) -> Vec<SecretValue<'a>> {
    let text = match &node.value {
        Value::Text(text) => text.clone(),
        Value::Word(word) if ["true", "false", "none", "null"].contains(&word.to_lowercase().as_str()) => String::new(),
        Value::Word(word) if word.parse::<f64>().is_ok() && secrecy != Secrecy::Password => String::new(),
        // A shell strips the quotes from a string in `--set`.
        Value::Word(word) => word.clone(),
        Value::Group(_) => return find_in_children(node, path, secrecy),
    };
    let secrets = secrecy.secrets_in(&text);
    if secrets.is_empty() && !text.contains(MASK) {
        return Vec::new();
    }
    vec![SecretValue { path: path.into(), text, secrets, node }]
}

fn find_in_children<'a>(node: &'a mut Node, path: &str, secrecy: Secrecy) -> Vec<SecretValue<'a>> {
    let Value::Group(group) = &mut node.value else { return Vec::new() };
    let mut found = Vec::new();
    for (index, entry) in group.entries.iter_mut().enumerate() {
        found.extend(match entry.key_text() {
            Some(key) => find(&mut entry.node, &format!("{path}.{key}"), secrecy.of_field(&key)),
            None => find(&mut entry.node, &format!("{path}[{index}]"), secrecy),
        });
    }
    found
}

impl Args {
    fn visit_secrets(&mut self, path: &str, visit: impl FnMut(SecretValue<'_>)) {
        self.edit(|tree| find(tree, path, Secrecy::Harmless).into_iter().for_each(visit));
    }

    /// These arguments with a mask in place of each secret.
    pub(crate) fn masked(&self) -> Self {
        let mut masked = self.clone();
        masked.visit_secrets("", |value| value.hide());
        masked
    }

    /// Fails if a secret is masked. The others are kept out of messages from now on.
    pub(crate) fn admit_secrets(&self) -> Result<(), SettingError> {
        find(&mut self.tree(), "", Secrecy::Harmless).iter().try_for_each(SecretValue::admit)
    }
}

impl Vllm {
    /// Fails if the password of a URL is masked. The others are kept out of messages from now on.
    pub fn admit_secrets(&self) -> anyhow::Result<()> {
        let mut urls = Node::of(&self.urls)?;
        Ok(find(&mut urls, "vllm.urls", Secrecy::Harmless).iter().try_for_each(SecretValue::admit)?)
    }
}

impl Run {
    /// Whether any setting holds a password or a key, which a stored config lacks.
    pub fn has_secrets(&self) -> bool {
        !self.secrets_by_path().is_empty()
    }

    /// The settings that hold one, as `--set` spells them.
    pub fn secret_settings(&self) -> Vec<String> {
        self.secrets_by_path().into_keys().collect()
    }

    /// Replaces each mask by the secret that `source` has in its place, if the two values are otherwise the same.
    pub fn restore_secrets(&mut self, source: &Self) {
        let known = source.secrets_by_path();
        self.visit_secrets(|value| {
            if let Some(secret) = known.get(&value.path).filter(|secret| secret.masked == value.text) {
                *value.node = secret.node.clone();
            }
        });
    }

    /// The run with a mask in place of each secret.
    pub fn masked(&self) -> Self {
        let mut masked = self.clone();
        masked.visit_secrets(|value| value.hide());
        masked
    }

    fn secrets_by_path(&self) -> BTreeMap<String, Secret> {
        let mut secrets = BTreeMap::new();
        self.clone().visit_secrets(|value| {
            let secret = Secret { masked: value.masked(), node: value.node.clone() };
            secrets.insert(value.path, secret);
        });
        secrets
    }

    fn visit_secrets(&mut self, mut visit: impl FnMut(SecretValue<'_>)) {
        for (index, reward) in self.rewards.iter_mut().enumerate() {
            reward.args.visit_secrets(&format!("rewards[{index}].args"), &mut visit);
        }
        if let Some(environment) = &mut self.environment {
            environment.args.visit_secrets("environment.args", &mut visit);
        }
        if let Some(agent) = &mut self.agent {
            agent.args.visit_secrets("agent.args", &mut visit);
        }
        for (setting, part) in self.algorithm.programmable_parts_mut() {
            part.args.visit_secrets(&format!("{setting}.args"), &mut visit);
        }
        if let Some(engine) = &mut self.rollout.engine {
            engine.args.visit_secrets("rollout.engine.args", &mut visit);
        }
        for (name, settings) in &mut self.plugins {
            settings.visit_secrets(&format!("plugins.{name}"), &mut visit);
        }
        let critic = self.critic.as_mut().map(|critic| ("critic", &mut critic.optimizer));
        for (section, optimizer) in [("policy", &mut self.policy.optimizer)].into_iter().chain(critic) {
            optimizer.args.visit_secrets(&format!("{section}.optimizer.args"), &mut visit);
            for (index, group) in optimizer.groups.iter_mut().enumerate() {
                group.args.visit_secrets(&format!("{section}.optimizer.groups[{index}].args"), &mut visit);
            }
        }
        let settings = self.algorithm.parts().map(|(setting, _)| format!("algorithm.{setting}.args"));
        for (path, part) in settings.iter().zip(self.algorithm.parts_mut()) {
            part.iter_mut().for_each(|part| part.args.visit_secrets(path, &mut visit));
        }
        for (index, url) in self.vllm.iter_mut().flat_map(|vllm| &mut vllm.urls).enumerate() {
            let mut node = Node::new(Value::Text(url.clone()), Origin::Generated);
            find(&mut node, &format!("vllm.urls[{index}]"), Secrecy::Harmless).into_iter().for_each(&mut visit);
            if let Value::Text(text) = node.value {
                *url = text;
            }
        }
    }
}

/// A value that holds a secret, as it is and as it is stored.
struct Secret {
    node: Node,
    masked: String,
}
