//! The names of the fast paths, and sets of them.

use std::fmt;

use serde::{Deserialize, Serialize};
use tch::Kind;
use tidepool_torch::compute_capability;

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
    /// The products of experts in a decode step.
    GroupedLinear,
    /// The sum of the outputs of each token's experts.
    SumRows,
    /// Products with quantised matrices, and their dequantisation.
    QuantisedProducts,
    /// The convolution and the state of a recurrent layer in a decode step.
    RecurrentStep,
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
    /// libtorch's matrix products from 16 bits to f32.
    WideProducts,
    /// libtorch's product of many groups of rows, each by its own matrix, in one launch.
    GroupedProducts,
    /// Replaying a decode step as a CUDA graph.
    Graphs,
}

impl Kernel {
    /// Every fast path, in the order in which they are checked.
    pub const ALL: [Self; 18] = [
        Self::AddRmsNorm,
        Self::RmsNormBackward,
        Self::Rotate,
        Self::RotateBackward,
        Self::Gate,
        Self::GateBackward,
        Self::GroupedLinear,
        Self::SumRows,
        Self::QuantisedProducts,
        Self::RecurrentStep,
        Self::HeadStatistics,
        Self::LogitGradient,
        Self::AttendPages,
        Self::SampleTokens,
        Self::FlashAttention,
        Self::WideProducts,
        Self::GroupedProducts,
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
            Self::GroupedLinear => "grouped_linear",
            Self::SumRows => "sum_rows",
            Self::QuantisedProducts => "quantised_products",
            Self::RecurrentStep => "recurrent_step",
            Self::HeadStatistics => "head_statistics",
            Self::LogitGradient => "logit_gradient",
            Self::AttendPages => "attend_pages",
            Self::SampleTokens => "sample_tokens",
            Self::FlashAttention => "flash_attention",
            Self::WideProducts => "wide_products",
            Self::GroupedProducts => "grouped_products",
            Self::Graphs => "graphs",
        }
    }

    fn exists_for(self, capability: u32, kind: Kind) -> bool {
        match self {
            // These need the matrix units of Ampere, or for f16 those of Volta.
            Self::WideProducts if kind == Kind::Half => capability >= 70,
            Self::FlashAttention | Self::WideProducts => capability >= 80,
            // On any other card, and in f16, libtorch's grouped product is a loop that makes the host wait.
            Self::GroupedProducts => (90..110).contains(&capability) && kind != Kind::Half,
            _ => true,
        }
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

    /// Every fast path that exists on a card of compute `capability`, as 86 for 8.6, for models in `kind`. They are
    /// not checked.
    pub fn all_for_card(capability: u32, kind: Kind) -> Self {
        Kernel::ALL.into_iter().filter(|kernel| kernel.exists_for(capability, kind)).collect()
    }

    /// The same for the GPU with this `index`.
    pub(crate) fn all_on(index: usize, kind: Kind) -> Self {
        Self::all_for_card(compute_capability(index).unwrap_or_default(), kind)
    }

    pub(crate) fn without(self, kernel: Kernel) -> Self {
        Self(self.0 & !(1 << kernel as u32))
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
