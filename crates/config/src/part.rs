//! A named part with settings of its own, whose type only the part's crate knows.

use ron::value::RawValue;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::tree::{Node, Origin, Value};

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

impl std::fmt::Display for Part {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, args } = self;
        if args.is_empty() { formatter.write_str(name) } else { write!(formatter, "{name} {args}") }
    }
}

/// The arguments of a part that takes none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NoArgs;

/// A part's own settings: a RON struct body such as `(kl_coef: 0.04)`. They are displayed with any secret masked.
#[derive(Clone, PartialEq, Eq)]
pub struct Args(String);

impl Args {
    /// The fields of `value`, which is a struct.
    ///
    /// # Panics
    ///
    /// If `value` cannot be written as RON, which is a fault of its type.
    pub fn of(value: &impl Serialize) -> Self {
        Self(Node::of(value).expect("a part's arguments can be written as RON").to_line())
    }

    /// Reads the arguments as an `A`. An error is a [`SettingError`](crate::SettingError) whose path starts at an
    /// argument's name.
    pub fn parse<A: DeserializeOwned>(&self) -> anyhow::Result<A> {
        Ok(Node::parse(&self.0, Origin::Generated, 0)?.read()?)
    }

    /// The arguments that RON `text`, such as `(epsilon: 0.1)`, spells.
    pub fn from_ron(text: &str) -> anyhow::Result<Self> {
        Ok(Self(Node::parse(text, Origin::Generated, 0)?.to_line()))
    }

    /// These arguments, and those of `defaults` that they do not name.
    #[must_use]
    pub fn over(&self, defaults: &Self) -> Self {
        Self(self.tree().over(defaults.tree()).to_line())
    }

    pub(crate) fn tree(&self) -> Node {
        Node::parse(&self.0, Origin::Generated, 0).expect("it was parsed before")
    }

    pub(crate) fn edit(&mut self, change: impl FnOnce(&mut Node)) {
        let mut tree = self.tree();
        change(&mut tree);
        self.0 = tree.to_line();
    }

    /// Replaces the argument `name`, if it is a string.
    pub(crate) fn change_text(
        &mut self,
        name: &str,
        change: impl FnOnce(&str) -> anyhow::Result<String>,
    ) -> anyhow::Result<()> {
        let mut tree = Node::parse(&self.0, Origin::Generated, 0)?;
        if let Some(Value::Text(text)) = tree.field_mut(name).map(|node| &mut node.value) {
            *text = change(text)?;
            self.0 = tree.to_line();
        }
        Ok(())
    }

    /// Whether no argument is given.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl std::fmt::Display for Args {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.masked().0)
    }
}

impl std::fmt::Debug for Args {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Args{self}")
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
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        // One layout for all, so that equal arguments compare equal.
        Ok(Self(Node::parse(raw.get_ron(), Origin::Generated, 0).map_err(serde::de::Error::custom)?.to_line()))
    }
}
