//! The experts that a sampler sent each token through, so that the trainer can use the same.
//!
//! A router picks the highest of some scores, so a difference in rounding can change its choice. Sampler and trainer
//! would then compute different functions, even from the same weights.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// What one token's route consists of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RouteShape {
    /// The layers that have experts.
    pub layers: usize,
    /// The experts that a token goes through in each.
    pub chosen_experts: usize,
    /// The experts that each has.
    pub all_experts: usize,
}

impl RouteShape {
    /// The length of one token's route.
    pub fn bytes_per_token(&self) -> usize {
        self.layers * self.chosen_experts * self.bytes_per_expert()
    }

    /// The length of one expert's number. Two bytes are little-endian.
    pub fn bytes_per_expert(&self) -> usize {
        if self.all_experts <= 1 << u8::BITS { 1 } else { 2 }
    }

    /// The experts of one token's `route`, layer by layer.
    pub fn experts(self, route: &[u8]) -> impl Iterator<Item = usize> {
        let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |number, &byte| number << u8::BITS | usize::from(byte));
        route.chunks(self.bytes_per_expert()).map(number)
    }
}

/// The routes of a sequence's tokens, from the first of its prompt on. The default has none. Copies share memory.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routes {
    shape: RouteShape,
    /// By token, then by layer.
    #[serde(with = "as_base64")]
    experts: Arc<[u8]>,
    /// The ids of those tokens, where they are known.
    ids: Arc<[u32]>,
}

impl Routes {
    /// The routes of `shape` that lie one after another in `experts`.
    pub fn new(shape: RouteShape, experts: &[u8]) -> Self {
        Self { shape, experts: experts.into(), ids: Arc::default() }
    }

    /// Records which `ids` they are the routes of.
    #[must_use]
    pub fn of_ids(self, ids: &[u32]) -> Self {
        Self { ids: ids.into(), ..self }
    }

    /// Whether they hold for a sequence of `ids`, which may be shorter or longer than the one that was routed.
    pub fn suit<'a>(&self, ids: impl IntoIterator<Item = &'a u32>) -> bool {
        self.ids.iter().zip(ids).all(|(own, other)| own == other)
    }

    /// Whether `other` is a copy that shares their memory.
    pub(crate) fn is_shared_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.experts, &other.experts)
    }

    /// What each route consists of.
    pub fn shape(&self) -> RouteShape {
        self.shape
    }

    /// Whether no token has a route.
    pub fn is_empty(&self) -> bool {
        self.experts.is_empty()
    }

    /// The routes one after another, as [`new`](Self::new) takes them.
    pub fn as_bytes(&self) -> &[u8] {
        &self.experts
    }

    /// The main memory that they take.
    pub fn bytes(&self) -> usize {
        self.experts.len() + size_of_val(&*self.ids)
    }

    /// The experts of the token at `position`, layer by layer, if they are known.
    pub fn of_token(&self, position: usize) -> Option<&[u8]> {
        let width = self.shape.bytes_per_token();
        self.experts.get(position * width..(position + 1) * width).filter(|route| !route.is_empty())
    }

    /// Appends the routes that `longer` has beyond these. It is of a sequence that continues this one.
    pub fn continue_with(&mut self, longer: &Self) {
        if let Some(added) = longer.experts.get(self.experts.len()..) {
            *self = Self { experts: [&self.experts[..], added].concat().into(), ..longer.clone() };
        }
    }

    /// For how many of the first `tokens` these and `other` agree.
    pub fn common_prefix(&self, other: &Self, tokens: usize) -> usize {
        if self.is_empty() && other.is_empty() {
            return tokens;
        }
        (0..tokens).take_while(|&position| self.of_token(position) == other.of_token(position)).count()
    }
}

/// A list of numbers would take three times the room in a checkpoint, and be read one number at a time.
mod as_base64 {
    use std::sync::Arc;

    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &Arc<[u8]>, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<[u8]>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map(Arc::from).map_err(D::Error::custom)
    }
}
