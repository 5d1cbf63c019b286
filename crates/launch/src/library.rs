//! Everything that a config can name. Every command is given the program's [`Library`].

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::{Plugin, PluginGroupBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidepool_algorithm::Algorithms;
use tidepool_config::{Args, Data, Part, Registry, Schema, SettingError, Source, setting_error, unknown_name};
use tidepool_dataset::{DataFormats, Dataset};
use tidepool_families::builtin_families;
use tidepool_model::Families;
use tidepool_reward::{Agent, Environment, RewardFunction, builtin_agents, builtin_environments, builtin_rewards};
use tidepool_servers::{EngineConnector, engine_registry};
use tidepool_train::{Optimizers, builtin_optimizers};

/// Adds or removes one plugin. It is a function because several apps may be built for one run.
pub(crate) type PluginEdit = Arc<dyn Fn(PluginGroupBuilder) -> PluginGroupBuilder + Send + Sync>;

/// Algorithms, rewards, models, optimizers and the rest, by name.
/// The default has the built-in ones, and yours go beside them.
#[non_exhaustive]
pub struct Library {
    /// The algorithms and their parts, which a config names in `algorithm`.
    pub algorithms: Algorithms,
    /// The reward functions that a config names in `rewards`.
    pub rewards: Registry<Box<dyn RewardFunction>>,
    /// The environments that a config names in `environment`.
    pub environments: Registry<Box<dyn Environment>>,
    /// The agents that a config names in `agent`.
    pub agents: Registry<Box<dyn Agent>>,
    /// The optimizers that a config names as an optimizer's `kind`.
    pub optimizers: Optimizers,
    /// The formats that the files in `data` may have.
    pub formats: DataFormats,
    /// The generation engines that a config names in `rollout.engine`.
    pub engines: Registry<Box<dyn EngineConnector>>,
    /// The families of models, by the `model_type` of their `config.json`.
    pub families: Families,
    /// The plugins that a config names in `plugins`.
    plugins: Registry<PluginEdit>,
    /// What the program does to the plugins of every real training run, whatever its config.
    pub(crate) program_plugins: Vec<PluginEdit>,
}

impl Default for Library {
    fn default() -> Self {
        Self {
            algorithms: Algorithms::default(),
            rewards: builtin_rewards(),
            environments: builtin_environments(),
            agents: builtin_agents(),
            optimizers: builtin_optimizers(),
            formats: DataFormats::default(),
            engines: engine_registry(),
            families: builtin_families(),
            plugins: Registry::new("plugin"),
            program_plugins: Vec::new(),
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
        self.plugins.register(name, move |settings| build(settings).map(adding));
        self
    }

    /// Adds `plugin` to every training run, whatever its config, in place of any plugin of its type.
    ///
    /// Plans do without it, so it may have effects outside the world. To have its tensors planned, use
    /// [`register_plugin`](Self::register_plugin).
    pub fn add_plugin(&mut self, plugin: impl Plugin + Clone) -> &mut Self {
        self.program_plugins.push(adding(plugin));
        self
    }

    /// Leaves the built-in plugin `P` out of every training run that would have it. Plans keep it.
    pub fn disable_plugin<P: Plugin>(&mut self) -> &mut Self {
        let disable =
            |plugins: PluginGroupBuilder| if plugins.contains::<P>() { plugins.disable::<P>() } else { plugins };
        self.program_plugins.push(Arc::new(disable));
        self
    }

    /// Opens `sources`, which the config lists at `setting`, as one data set. No command opens rows in another way.
    ///
    /// The commits of sources on the hub are written back into them.
    pub(crate) fn open_dataset(
        &self,
        schema: Schema,
        sources: &mut [Source],
        data: &Data,
        setting: &'static str,
        agent: Option<&dyn Agent>,
    ) -> Result<Dataset> {
        Dataset::open_with_tasks(schema, sources, data, setting, &self.formats, agent.and_then(Agent::tasks))
    }

    /// Builds the config's `plugins`, and fills in the defaults of their settings.
    pub(crate) fn build_plugins(&self, wanted: &mut BTreeMap<String, Args>) -> Result<Vec<PluginEdit>> {
        wanted.iter_mut().map(|(name, settings)| self.build_plugin(name, settings)).collect()
    }

    fn build_plugin(&self, name: &str, settings: &mut Args) -> Result<PluginEdit> {
        let path = format!("plugins.{name}");
        let known = self.plugins.names();
        if known.is_empty() {
            return Err(setting_error!(path, "this program has no plugins; run the one that registers `{name}`"));
        }
        if !known.contains(&name) {
            return Err(setting_error!(path, "{}", unknown_name("plugin", name, &known)));
        }
        let mut part = Part::named(name);
        part.args = settings.clone();
        // The registry blames `args.x`, but in the config a plugin's settings have no `args` around them.
        let (edit, part) = self.plugins.build(&part, "").map_err(|error| match error.downcast::<SettingError>() {
            Ok(fault) => setting_error!(fault.path.replacen("args", &path, 1), "{}", fault.message),
            Err(error) => error,
        })?;
        *settings = part.args;
        Ok(edit)
    }
}

fn adding(plugin: impl Plugin + Clone) -> PluginEdit {
    Arc::new(move |plugins| plugins.add(plugin.clone()))
}
