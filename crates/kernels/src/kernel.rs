//! The names of the fast paths, and sets of them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A fast path on CUDA that can be replaced by its twin without affecting the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kernel {
    /// The residual addition with the norm that follows it.
    AddRmsNorm,
    /// The backward pass of a norm.
    RmsNormBackward,
    /// The norms and rotation of queries and keys, with the write to the KV cache.
    Rotate,
    /// The backward pass of the norms and rotation of queries and keys.
    RotateBackward,
    /// The gate of an MLP.
    Gate,
    /// The backward pass of the gate.
    GateBackward,
    /// The softmax sums of a slice of logits.
    HeadStatistics,
    /// The gradient of a slice of logits.
    LogitGradient,
    /// Attention to the KV cache where it lies.
    AttendPages,
    /// Sampling with top-k, top-p and min-p.
    SampleTokens,
    /// libtorch's flash attention over sequences of different lengths.
    FlashAttention,
    /// libtorch's matrix products from bf16 to f32.
    WideProducts,
    /// Replaying a decode step as a CUDA graph.
    Graphs,
}

impl Kernel {
    /// Every fast path, in the order in which they are checked.
    pub const ALL: [Self; 13] = [
        Self::AddRmsNorm,
        Self::RmsNormBackward,
        Self::Rotate,
        Self::RotateBackward,
        Self::Gate,
        Self::GateBackward,
        Self::HeadStatistics,
        Self::LogitGradient,
        Self::AttendPages,
        Self::SampleTokens,
        Self::FlashAttention,
        Self::WideProducts,
        Self::Graphs,
    ];

    /// Its name in tables and messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::AddRmsNorm => "add_rms_norm",
            Self::RmsNormBackward => "rms_norm_backward",
            Self::Rotate => "rotate",
            Self::RotateBackward => "rotate_backward",
            Self::Gate => "gate",
            Self::GateBackward => "gate_backward",
            Self::HeadStatistics => "head_statistics",
            Self::LogitGradient => "logit_gradient",
            Self::AttendPages => "attend_pages",
            Self::SampleTokens => "sample_tokens",
            Self::FlashAttention => "flash_attention",
            Self::WideProducts => "wide_products",
            Self::Graphs => "graphs",
        }
    }

    /// Whether it exists only on cards with matrix units for bf16.
    pub fn needs_bf16(self) -> bool {
        matches!(self, Self::FlashAttention | Self::WideProducts)
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// The fast paths that may be used. Only tensors on a GPU may be given to a set that is not empty.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Kernels(u32);

impl Kernels {
    /// The empty set: every operation runs its twin.
    pub const GENERIC: Self = Self(0);

    /// Every fast path that exists on a card, checked or not.
    pub fn all_for_card(has_bf16: bool) -> Self {
        Kernel::ALL.into_iter().filter(|kernel| has_bf16 || !kernel.needs_bf16()).collect()
    }

    /// Whether `kernel` may be used.
    pub fn has(self, kernel: Kernel) -> bool {
        self.0 & (1 << kernel as u32) != 0
    }
}

impl FromIterator<Kernel> for Kernels {
    fn from_iter<I: IntoIterator<Item = Kernel>>(kernels: I) -> Self {
        Self(kernels.into_iter().fold(0, |bits, kernel| bits | (1 << kernel as u32)))
    }
}
