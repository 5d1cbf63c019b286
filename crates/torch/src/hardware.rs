//! What the hardware is good at.

use std::sync::LazyLock;

use tch::{Device, Kind};

use crate::cuda_driver;
use crate::gpus::FIRST_BF16_CAPABILITY;

/// The compute capability of Volta, the first generation with matrix units, which take f16.
const FIRST_F16_CAPABILITY: u32 = 70;

/// Whether bf16 is a clear gain over f32 on `device`. That takes matrix units: AMX on a CPU, or Ampere's on a GPU.
pub fn has_fast_bf16(device: Device) -> bool {
    match device {
        Device::Cuda(index) => compute_capability(index).is_some_and(|capability| capability >= FIRST_BF16_CAPABILITY),
        _ => CPU.contains(" amx_bf16"),
    }
}

/// The type in which `device` multiplies fastest.
pub fn fastest_kind(device: Device) -> Kind {
    match device {
        Device::Cuda(index) => fastest_kind_of_card(compute_capability(index).unwrap_or_default()),
        _ if has_fast_bf16(device) => Kind::BFloat16,
        _ => Kind::Float,
    }
}

/// The same for a card of compute `capability`.
pub fn fastest_kind_of_card(capability: u32) -> Kind {
    match capability {
        FIRST_BF16_CAPABILITY.. => Kind::BFloat16,
        FIRST_F16_CAPABILITY.. => Kind::Half,
        _ => Kind::Float,
    }
}

/// What messages call a floating-point type.
pub fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::BFloat16 => "bf16",
        Kind::Half => "f16",
        _ => "f32",
    }
}

/// The compute capability of `gpu`, as in 90 for an H100.
pub fn compute_capability(gpu: usize) -> Option<u32> {
    static CAPABILITIES: LazyLock<Vec<u32>> = LazyLock::new(cuda_driver::capabilities);
    CAPABILITIES.get(gpu).copied()
}

/// The kernel's description of the first processor.
static CPU: LazyLock<String> = LazyLock::new(|| {
    let all = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    all.split("\n\n").next().unwrap_or_default().into()
});
