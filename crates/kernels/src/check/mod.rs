//! Compares each fast path with its twin on a card, before a run relies on it.
//!
//! The comparison runs in a child process, because a faulty kernel can crash its process or spoil its CUDA context.
//! The verdicts are remembered for each kind of card, driver and build of the program.

mod attention_cases;
mod cache;
mod cases;
mod child;
mod comparison;
mod grouped_cases;
mod recurrent_cases;
mod verdict;

use anyhow::{Result, bail};
use tch::{Device, Kind};
use tidepool_torch::{Gpu, fastest_kind};

use crate::kernel::{Kernel, Kernels};
use crate::paged::TileShape;
use cache::VerdictCache;
use verdict::Scope;
pub use verdict::{Report, Verdict};

/// The variable that overrides the check: `generic` uses no fast path, and `unchecked` uses them all.
const CHOICE_VARIABLE: &str = "TIDEPOOL_GPU_KERNELS";

/// The fast paths that a run in `kind` may use on `gpu`. It checks them unless the verdicts are cached, and warns of each fault.
pub fn kernels_for(gpu: &Gpu, kind: Kind) -> Result<Kernels> {
    match std::env::var(CHOICE_VARIABLE).unwrap_or_default().as_str() {
        "" => {}
        "generic" => return Ok(Kernels::GENERIC),
        "unchecked" => return Ok(Kernels::all_on(gpu.index, kind)),
        other => bail!("{CHOICE_VARIABLE} is {other:?}; set it to `generic` or `unchecked`, or unset it"),
    }
    Ok(verdicts(gpu, Scope::new(None, kind)).usable())
}

/// Those of the card's `kernels` that may generate with a model's query heads, key-value heads and head size.
///
/// Attention to the KV cache is compiled for each shape of heads, so the card's own check does not vouch for it.
pub fn kernels_for_heads(gpu: &Gpu, kernels: Kernels, kind: Kind, heads: [i64; 3]) -> Kernels {
    let [query_heads, kv_heads, head_dim] = heads;
    let is_used = kernels.has(Kernel::AttendPages) && TileShape::new(query_heads, kv_heads, head_dim).is_some();
    let is_overridden = std::env::var_os(CHOICE_VARIABLE).is_some_and(|choice| !choice.is_empty());
    if !is_used || is_overridden || verdicts(gpu, Scope::new(Some(heads), kind)).usable().has(Kernel::AttendPages) {
        return kernels;
    }
    kernels.without(Kernel::AttendPages)
}

/// Reads the verdicts from the cache or else runs the check, and warns of each fault.
fn verdicts(gpu: &Gpu, scope: Scope) -> Report {
    let cache = VerdictCache::open(gpu, scope);
    let report = cache.load().unwrap_or_else(|| {
        match scope.heads {
            None => {
                tracing::info!("comparing the GPU kernels with their generic twins, once for this {}", gpu.name)
            }
            Some(_) => tracing::info!("comparing attention with its generic twin, once for this model's heads"),
        }
        cache.store(child::examine(gpu, scope))
    });
    for (kernel, verdict) in &report.0 {
        if verdict.is_fault() {
            tracing::warn!("on the {}, the kernel {kernel} {verdict}; its slower generic twin replaces it", gpu.name);
        }
    }
    report
}

/// Checks every fast path on `gpu` afresh, in f32 and in its fastest type, and remembers the verdicts.
pub fn examine(gpu: &Gpu) -> Report {
    let scope = Scope::new(None, fastest_kind(Device::Cuda(gpu.index)));
    VerdictCache::open(gpu, scope).store(child::examine(gpu, scope))
}
