//! What a check compares, and what it finds.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use tch::Kind;

use crate::kernel::{Kernel, Kernels};

/// How one fast path fared.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It agrees with its twin. The number is its largest difference, as a share of the twin's largest value.
    Matches(f64),
    /// The card does not have it.
    Absent,
    /// It differs, or crashes, for this reason.
    Fails(String),
    /// Something else, such as a full GPU, kept it from being compared. That is not remembered.
    Untested(String),
}

/// The verdict on every fast path.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Report(pub BTreeMap<Kernel, Verdict>);

/// What one check compares.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Scope {
    /// With these query heads, key-value heads and head size, it is only attention to the KV cache. Otherwise it is
    /// every fast path, on typical and awkward shapes.
    pub heads: Option<[i64; 3]>,
    /// Whether it compares in f16 beside f32, and not in bf16.
    is_f16: bool,
}

impl Scope {
    /// The check that vouches for models in `kind`.
    pub fn new(heads: Option<[i64; 3]>, kind: Kind) -> Self {
        Self { heads, is_f16: kind == Kind::Half }
    }

    /// The type of 16 bits that it compares in.
    pub fn narrow_kind(self) -> Kind {
        if self.is_f16 { Kind::Half } else { Kind::BFloat16 }
    }

    pub fn kernels(self) -> &'static [Kernel] {
        if self.heads.is_some() { &[Kernel::AttendPages] } else { &Kernel::ALL }
    }
}

impl Report {
    /// The fast paths that match their twins.
    pub fn usable(&self) -> Kernels {
        self.0.iter().filter(|(_, verdict)| matches!(verdict, Verdict::Matches(_))).map(|(&kernel, _)| kernel).collect()
    }
}

impl Verdict {
    /// Whether the card should have this fast path, and cannot use it.
    pub fn is_fault(&self) -> bool {
        matches!(self, Self::Fails(_) | Self::Untested(_))
    }
}

/// The text continues a sentence that starts with the kernel's name.
impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Matches(error) => write!(formatter, "matches its twin to {error:.0e}"),
            Self::Absent => write!(formatter, "does not exist on this card"),
            Self::Fails(cause) => write!(formatter, "fails its check: {cause}"),
            Self::Untested(cause) => write!(formatter, "could not be checked: {cause}"),
        }
    }
}
