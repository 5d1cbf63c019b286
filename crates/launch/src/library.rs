//! Everything that a config can name.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::{Plugin, PluginGroupBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidepool_algorithm::Algorithms;
use tidepool_config::{Args, Part, Registry, SettingError, setting_error, unknown_name};
use tidepool_data::{Environment, RewardFunction, builtin_environments, builtin_rewards};

/// Something done to a run's plugins. It is done again for each simulation of the run.
pub(crate) type Change = Arc<dyn Fn(PluginGroupBuilder) -> PluginGroupBuilder + Send + Sync>;

/// Algorithms, rewards, environments and plugins, by name. The default has the built-in ones, and yours go beside them.
#[non_exhaustive]
pub struct Library {
    /// For `algorithm`.
    pub algorithms: Algorithms,
    /// For `rewards`.
    pub rewards: Registry<Box<dyn RewardFunction>>,
    /// For `environment`.
    pub environments: Registry<Box<dyn Environment>>,
    plugins: Registry<Change>,
    pub(crate) changes: Vec<Change>,
}

impl Default for Library {
    fn default() -> Self {
        Self {
            algorithms: Algorithms::default(),
            rewards: builtin_rewards(),
            environments: builtin_environments(),
            plugins: Registry::new("plugin"),
            changes: Vec::new(),
        }
    }
}

impl Library {
    /// Has `build` make a plugin from the settings that a config gives under `name` in `plugins`, if it gives any.
    ///
    /// The plugin is part of the run's plan too, so that its tensors are counted before any is made.
    pub fn register_plugin<S: Serialize + DeserializeOwned, P: Plugin + Clone>(
        &mut self,
        name: &str,
        build: impl Fn(S) -> Result<P> + Send + Sync + 'static,
    ) -> &mut Self {
        self.plugins.register(name, move |settings| {
            let plugin = build(settings)?;
            Ok(Arc::new(move |group: PluginGroupBuilder| group.add(plugin.clone())) as Change)
        });
        self
    }

    /// Adds `plugin` to every real run, whatever its config, in place of any of its type. Plans do without it.
    pub fn add_plugin(&mut self, plugin: impl Plugin + Clone) -> &mut Self {
        self.changes.push(Arc::new(move |group| group.add(plugin.clone())));
        self
    }

    /// Leaves the built-in plugin `P` out of every real run that would have it. Plans keep it.
    pub fn disable_plugin<P: Plugin>(&mut self) -> &mut Self {
        self.changes.push(Arc::new(|group| if group.contains::<P>() { group.disable::<P>() } else { group }));
        self
    }

    /// Builds the config's `plugins`, and fills in the defaults of their settings.
    pub(crate) fn build_plugins(&self, wanted: &mut BTreeMap<String, Args>) -> Result<Vec<Change>> {
        let build = |(name, settings): (&String, &mut Args)| {
            let (mut part, path, known) = (Part::named(name), format!("plugins.{name}"), self.plugins.names());
            if known.is_empty() {
                return Err(setting_error!(path, "this program has no plugins; run the one that registers `{name}`"));
            } else if !known.contains(&name.as_str()) {
                return Err(setting_error!(path, "{}", unknown_name("plugin", name, &known)));
            }
            part.args = settings.clone();
            // A plugin's settings have no `args` around them.
            let (change, part) =
                self.plugins.build(&part, "").map_err(|error| match error.downcast::<SettingError>() {
                    Ok(fault) => setting_error!(fault.path.replacen("args", &path, 1), "{}", fault.message),
                    Err(error) => error,
                })?;
            *settings = part.args;
            Ok(change)
        };
        wanted.iter_mut().map(build).collect()
    }
}
