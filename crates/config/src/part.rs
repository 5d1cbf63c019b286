//! A named part with settings of its own, whose type only the part's crate knows.

use ron::value::RawValue;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A choice among the parts of a [`Registry`](crate::Registry), such as `(name: "k3", args: (kl_coef: 0.04))`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Part {
    /// The name under which the part is registered. Empty means the preset's part.
    pub name: String,
    /// Its own settings.
    pub args: Args,
}

impl Part {
    /// The part registered as `name`, with no arguments.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), args: Args::default() }
    }
}

/// The arguments of a part that takes none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NoArgs;

/// A part's own settings: a RON struct body such as `(kl_coef: 0.04)`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Args(String);

impl Args {
    /// The fields of `value`, which is a struct.
    pub fn of(value: &impl Serialize) -> Self {
        Self(ron::to_string(value).expect("a part's arguments can be written as RON"))
    }

    /// Reads the arguments as an `A`.
    pub fn parse<A: DeserializeOwned>(&self) -> anyhow::Result<A> {
        Ok(ron::Options::default()
            .with_default_extension(ron::extensions::Extensions::IMPLICIT_SOME)
            .from_str(&self.0)?)
    }

    /// Whether no argument is given.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Default for Args {
    fn default() -> Self {
        Self("()".into())
    }
}

impl Serialize for Args {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        RawValue::from_ron(&self.0).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Args {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Box::<RawValue>::deserialize(deserializer)?.get_ron().trim().into()))
    }
}
