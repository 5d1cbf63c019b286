//! Builds the parts that a config names.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Args, Part, SettingError, redact, setting_error, unknown_name};

struct Builder<T> {
    build: Arc<dyn Fn(&Args) -> anyhow::Result<(T, Args)> + Send + Sync>,
    /// An alias's own defaults, and the name that it stands for.
    alias: Option<(Args, String)>,
}

/// The parts of one kind, by name. Built-in parts and a plugin's are registered in the same way.
pub struct Registry<T> {
    kind: &'static str,
    builders: BTreeMap<String, Builder<T>>,
}

impl<T> Registry<T> {
    /// An empty registry. Messages call its parts `kind`, such as "reward".
    pub fn new(kind: &'static str) -> Self {
        Self { kind, builders: BTreeMap::new() }
    }

    /// Adds a part whose arguments are an `A`, in place of any other of that name.
    ///
    /// An error from `build` is reported as the user's. To blame one argument, return a [`SettingError`] whose path is
    /// that argument's name.
    pub fn register<A: Serialize + DeserializeOwned>(
        &mut self,
        name: &str,
        build: impl Fn(A) -> anyhow::Result<T> + Send + Sync + 'static,
    ) {
        let builder = move |args: &Args| {
            args.admit_secrets()?;
            let args: A = args.parse()?;
            let with_defaults = Args::of(&args);
            Ok((build(args)?, with_defaults))
        };
        self.builders.insert(name.into(), Builder { build: Arc::new(builder), alias: None });
    }

    /// Adds `name` as the part `target` with other `defaults`, given as RON.
    ///
    /// # Panics
    ///
    /// If `target` is not registered, or `defaults` is not RON.
    pub fn alias(&mut self, name: &str, target: &str, defaults: &str) {
        let alias = Some((Args::from_ron(defaults).expect("an alias's defaults are RON"), target.into()));
        self.builders.insert(name.into(), Builder { build: self.builders[target].build.clone(), alias });
    }

    /// Each name, with what it is an alias of or else with its default arguments, for a person to read.
    pub fn describe(&self) -> Vec<(&str, String)> {
        let describe = |builder: &Builder<T>| match (&builder.alias, (builder.build)(&Args::default())) {
            (Some((args, name)), _) => format!("= {}", Part { name: name.clone(), args: args.clone() }),
            (None, Ok((_, args))) => Part { name: String::new(), args }.to_string().trim().into(),
            (None, Err(error)) => format!("needs arguments: {error}"),
        };
        self.builders.iter().map(|(name, builder)| (name.as_str(), describe(builder))).collect()
    }

    /// The registered names, in alphabetical order.
    pub fn names(&self) -> Vec<&str> {
        self.builders.keys().map(String::as_str).collect()
    }

    /// Builds `part`, and returns it too with every default of its arguments filled in.
    ///
    /// `path` is the part's place in the config, such as `rewards[1]`. Every error is a [`SettingError`] below it.
    pub fn build(&self, part: &Part, path: &str) -> anyhow::Result<(T, Part)> {
        let Some(builder) = self.builders.get(&part.name) else {
            return Err(setting_error!(
                format!("{path}.name"),
                "{}",
                unknown_name(self.kind, &part.name, &self.names())
            ));
        };
        let given = builder.alias.as_ref().map_or_else(|| part.args.clone(), |(defaults, _)| part.args.over(defaults));
        let (built, args) = (builder.build)(&given).map_err(|error| {
            let cause = error.downcast_ref::<SettingError>().cloned();
            let mut cause = cause.unwrap_or_else(|| SettingError::new("", format!("{error:#}")));
            cause.message = format!("{} (in the {} `{}`)", redact(&cause.message), self.kind, part.name);
            cause.within("args").within(path)
        })?;
        Ok((built, Part { name: part.name.clone(), args }))
    }
}

impl<T> fmt::Debug for Registry<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Registry").field("kind", &self.kind).field("names", &self.names()).finish()
    }
}
