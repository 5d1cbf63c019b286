//! Reads a typed value from a tree. Each error has the path of the setting at fault.

use std::fmt;

use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Visitor};

use super::{Brackets, Entry, Group, Node, Origin, Value, excerpt, float, identifier, integer};
use crate::secrets::recognize::{MASK, mentions_secret};
use crate::{SettingError, unknown_name};

impl Node {
    /// Reads the value as a `T`. An error's path is relative to this node.
    pub fn read<T: DeserializeOwned>(&self) -> std::result::Result<T, SettingError> {
        T::deserialize(self).map_err(|error| error.0)
    }

    fn word(&self) -> Option<&str> {
        if let Value::Word(word) = &self.value { Some(word) } else { None }
    }

    fn group(&self, has_shape: fn(&Group) -> bool) -> Option<&Group> {
        if let Value::Group(group) = &self.value { Some(group).filter(|group| has_shape(group)) } else { None }
    }

    fn boolean(&self) -> Option<bool> {
        match self.word()? {
            "true" | "True" => Some(true),
            "false" | "False" => Some(false),
            _ => None,
        }
    }

    /// A string. Outside a file an identifier counts as one, because shells strip quotes.
    fn text(&self) -> Option<&str> {
        match (&self.value, self.origin) {
            (Value::Text(text), _) => Some(text),
            (Value::Word(word), Origin::Override(_) | Origin::Generated) => identifier(word),
            _ => None,
        }
    }

    /// Whether this is a `--set` value that opens like a list or struct and yet did not parse.
    fn is_broken_group(&self) -> bool {
        matches!(self.value, Value::Text(_)) && self.bare.as_ref().is_some_and(|bare| bare.starts_with(['(', '[', '{']))
    }

    fn mismatch<T>(&self, expected: &str) -> Result<T> {
        let found = self.bare.clone().unwrap_or_else(|| self.to_line());
        let found = if mentions_secret(&found) { MASK.into() } else { excerpt(&found) };
        let hint = if self.is_broken_group() {
            ", which is not valid RON; put its strings in double quotes, and the whole argument in single quotes"
        } else {
            ""
        };
        Err(de::Error::custom(format!("expected {expected}, found `{found}`{hint}")))
    }
}

/// Keeps serde's error trait off the public [`SettingError`].
#[derive(Debug)]
pub(crate) struct Error(SettingError);

type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for Error {}

impl de::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self(SettingError::new("", message.to_string()))
    }

    fn unknown_field(field: &str, known: &'static [&'static str]) -> Self {
        Self(SettingError::new(field, unknown_name("setting", field, known)))
    }

    fn missing_field(field: &'static str) -> Self {
        Self(SettingError::new(field, format!("is required; add `{field}: ...`")))
    }
}

macro_rules! deserialize_integers {
    ($($method:ident $visit:ident $type:ty,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            match self.word().and_then(integer).map(<$type>::try_from) {
                Some(Ok(number)) => visitor.$visit(number),
                Some(Err(_)) => self.mismatch(&format!("a whole number from {} to {}", <$type>::MIN, <$type>::MAX)),
                None => self.mismatch("a whole number"),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for &Node {
    type Error = Error;

    serde::forward_to_deserialize_any! { i128 u128 bytes byte_buf }

    deserialize_integers! {
        deserialize_u8 visit_u8 u8,
        deserialize_u16 visit_u16 u16,
        deserialize_u32 visit_u32 u32,
        deserialize_u64 visit_u64 u64,
        deserialize_i8 visit_i8 i8,
        deserialize_i16 visit_i16 i16,
        deserialize_i32 visit_i32 i32,
        deserialize_i64 visit_i64 i64,
    }

    /// Free-form values, which are JSON to those who receive them.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let word = match &self.value {
            Value::Text(_) if self.is_broken_group() => return self.mismatch("a list or a map"),
            Value::Text(text) => return visitor.visit_str(text),
            Value::Group(group) if group.has_keys() && group.has_items() => return visitor.visit_unit(),
            Value::Group(group) if group.has_keys() => return self.deserialize_map(visitor),
            Value::Group(_) => return self.deserialize_seq(visitor),
            Value::Word(word) => word.as_str(),
        };
        if let Some(boolean) = self.boolean() {
            visitor.visit_bool(boolean)
        } else if matches!(word, "None" | "null") {
            visitor.visit_unit()
        } else if let Some(number) = integer(word) {
            if number < 0 { self.deserialize_i64(visitor) } else { self.deserialize_u64(visitor) }
        } else if let Some(number) = float(word) {
            // JSON would turn these into null without a word.
            if number.is_finite() { visitor.visit_f64(number) } else { self.mismatch("a finite number") }
        } else {
            self.deserialize_str(visitor)
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.boolean().map_or_else(|| self.mismatch("`true` or `false`"), |boolean| visitor.visit_bool(boolean))
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.word().and_then(float).map_or_else(|| self.mismatch("a number"), |number| visitor.visit_f64(number))
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let text = self.bare.as_deref().or(self.text());
        text.map_or_else(|| self.mismatch("a string in double quotes"), |text| visitor.visit_str(text))
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_char<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.is_none() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let Some(group) = self.group(Group::has_keys) else { return self.mismatch("`()`") };
        check_keys(group, &[])?;
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _name: &'static str, visitor: V) -> Result<V::Value> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value> {
        // This is how `ron::value::RawValue`, and so `Args`, asks for the text of a value.
        if name.ends_with("::RawValue") {
            return visitor.visit_string(self.to_line());
        }
        visitor.visit_newtype_struct(self.group(is_wrapper).map_or(self, |wrapper| &wrapper.entries[0].node))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.group(Group::has_items) {
            Some(group) => visitor.visit_seq(Entries { entries: &group.entries, next: 0 }),
            // `--set data.train=a.jsonl` means a list of one.
            None if self.bare.is_some() && !self.is_broken_group() && !self.is_none() => {
                visitor.visit_seq(Entries { entries: &[Entry { key: None, node: self.clone() }], next: 0 })
            }
            None => self.mismatch("a list in `[...]`"),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value> {
        match self.group(Group::has_items) {
            Some(group) if group.entries.len() == length => self.deserialize_seq(visitor),
            _ => self.mismatch(&format!("{length} values in `(...)`")),
        }
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &'static str, length: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let Some(group) = self.group(Group::has_keys) else { return self.mismatch(r#"a map, `{"key": value}`"#) };
        visitor.visit_map(Entries { entries: &group.entries, next: 0 })
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        if let Some(Group { name: Some(found), .. }) = self.group(Group::has_keys)
            && found != name
        {
            return Err(de::Error::custom(format!("expected `{name}(...)` or just `(...)`, found `{found}(...)`")));
        }
        de::VariantAccess::struct_variant(self, fields, visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let name = match &self.value {
            Value::Text(text) => Some(text.as_str()),
            Value::Word(word) => identifier(word),
            Value::Group(group) => group.name.as_deref().and_then(identifier),
        };
        let Some(name) = name else { return self.mismatch(&format!("one of {}", variants.join(", "))) };
        let exact = variants.iter().find(|variant| **variant == name);
        match exact.or_else(|| variants.iter().find(|variant| variant.eq_ignore_ascii_case(name))) {
            Some(name) => visitor.visit_enum(Variant { name, node: self }),
            None => Err(de::Error::custom(unknown_name("value", name, variants))),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }
}

/// Whether `group` is `(value)`.
fn is_wrapper(group: &Group) -> bool {
    group.brackets == Brackets::Round && group.entries.len() == 1 && group.has_items()
}

/// Refuses unknown keys, even for a plugin's struct that forgot `deny_unknown_fields`.
fn check_keys(group: &Group, known: &'static [&'static str]) -> Result<()> {
    match group.entries.iter().filter_map(Entry::key_text).find(|key| !known.contains(&key.as_str())) {
        Some(key) => Err(de::Error::unknown_field(&key, known)),
        None => Ok(()),
    }
}

struct Entries<'a> {
    entries: &'a [Entry],
    next: usize,
}

impl<'de> de::SeqAccess<'de> for Entries<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        (self.next < self.entries.len()).then(|| de::MapAccess::next_value_seed(self, seed)).transpose()
    }
}

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        self.entries.get(self.next).and_then(|entry| entry.key.as_ref()).map(|key| seed.deserialize(key)).transpose()
    }

    fn next_value_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<T::Value> {
        let index = self.next;
        let entry = &self.entries[self.next];
        self.next += 1;
        seed.deserialize(&entry.node)
            .map_err(|error| Error(error.0.within(&entry.key_text().unwrap_or_else(|| format!("[{index}]")))))
    }
}

struct Variant<'a> {
    name: &'static str,
    node: &'a Node,
}

impl<'de, 'a> de::EnumAccess<'de> for Variant<'a> {
    type Error = Error;
    type Variant = &'a Node;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, &'a Node)> {
        Ok((seed.deserialize(StrDeserializer::<Error>::new(self.name))?, self.node))
    }
}

impl<'de> de::VariantAccess<'de> for &Node {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        if let Value::Group(_) = self.value { self.mismatch("a name with no brackets") } else { Ok(()) }
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value> {
        let Some(wrapper) = self.group(is_wrapper) else { return self.mismatch("one value in `(...)`") };
        seed.deserialize(&wrapper.entries[0].node)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &'static [&'static str], visitor: V) -> Result<V::Value> {
        let Some(group) = self.group(Group::has_keys) else {
            return self.mismatch(&fields.first().map_or("`()`".into(), |first| format!("settings, `({first}: ...)`")));
        };
        check_keys(group, fields)?;
        self.deserialize_map(visitor)
    }
}
