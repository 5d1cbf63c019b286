//! A kernel's source, with the constants that specialise it.

use std::ffi::CStr;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::nvrtc;

/// How many elements a thread moves at once where the tensors allow it: 16 bytes of bf16.
pub(crate) const PACK: i64 = 8;
const PACK_ALIGNMENT_BYTES: usize = 16;

const COMMON: &str = include_str!("../../cuda/common.cuh");

/// A file of `cuda/`, which defines one kernel of the same name.
struct Source {
    name: &'static str,
    /// Its name in libtorch's profiler.
    range_name: &'static str,
    text: &'static str,
}

macro_rules! sources {
    ($($name:literal),*) => {
        [$(Source {
            name: $name,
            range_name: concat!("tidepool::", $name, "\0"),
            text: include_str!(concat!("../../cuda/", $name, ".cu")),
        }),*]
    };
}

static SOURCES: [Source; 18] = sources![
    "add_rms_norm",
    "rms_norm_backward",
    "rotate",
    "rotate_backward",
    "gate",
    "gate_backward",
    "grouped_linear",
    "grouped_matmul",
    "sum_rows",
    "quantised_linear",
    "dequantise",
    "convolution_step",
    "recurrent_step",
    "head_statistics",
    "logit_gradient",
    "attend_pages",
    "merge_parts",
    "sample_tokens"
];

/// One of our kernels, specialised for a type and for some sizes.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Program {
    /// Its place in [`SOURCES`].
    source: usize,
    element: &'static str,
    constants: Vec<(&'static str, i64)>,
}

impl Program {
    /// The kernel `name`, for a model that computes in `kind`, moving `pack` elements at once.
    pub(crate) fn new(name: &str, kind: Kind, pack: i64) -> Self {
        let source = SOURCES.iter().position(|source| source.name == name).expect("the kernel has a source");
        let element = match kind {
            Kind::Float => "float",
            Kind::BFloat16 => "Bf16",
            Kind::Half => "F16",
            other => panic!("no kernel computes in {other:?}"),
        };
        Self { source, element, constants: vec![("PACK", pack)] }
    }

    pub(crate) fn with(mut self, name: &'static str, value: i64) -> Self {
        self.constants.push((name, value));
        self
    }

    /// The name of every kernel that has a source.
    pub(crate) fn all_names() -> impl Iterator<Item = &'static str> {
        SOURCES.iter().map(|source| source.name)
    }

    /// The kernel's name.
    pub fn name(&self) -> &'static str {
        SOURCES[self.source].name
    }

    /// What the driver loads on a card of compute `capability`, as 86 for 8.6. It needs NVRTC, but no card.
    pub fn compile(&self, capability: u32) -> Result<Vec<u8>> {
        let constants = self.constants.iter().map(|(name, value)| format!("#define {name} {value}\n"));
        let defines = format!("#define ELEMENT {}\n{}", self.element, String::from_iter(constants));
        nvrtc::compile(self.name(), &[&defines, COMMON, SOURCES[self.source].text].concat(), capability)
    }

    pub(super) fn range_name(&self) -> &'static CStr {
        CStr::from_bytes_with_nul(SOURCES[self.source].range_name.as_bytes()).expect("it ends in a zero")
    }
}

/// The widest pack in which rows of `width` elements of all the contiguous `tensors` can be moved.
pub(crate) fn pack_for<'a>(width: i64, tensors: impl IntoIterator<Item = &'a Tensor>) -> i64 {
    let is_aligned = |tensor: &Tensor| tensor.data_ptr().addr().is_multiple_of(PACK_ALIGNMENT_BYTES);
    if width % PACK == 0 && tensors.into_iter().all(is_aligned) { PACK } else { 1 }
}
