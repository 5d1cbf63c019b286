//! Keeps the memory that libtorch reserves on a GPU within a budget.
//!
//! The allocator reserves more than tensors hold: it maps whole pages, keeps freed blocks for reuse, and also serves
//! cuBLAS's workspaces. So tensors are planned within a part of the budget, and the allocator is capped at all of it.

use anyhow::Result;
use tch::Device;

use crate::gpu_stream::use_device;
use crate::{cuda_driver, shim};

/// An expandable segment grows by pages of this size.
const PAGE_BYTES: u64 = 20 << 20;
/// Room for libraries' workspaces, and for the first page of each of the allocator's pools.
const FIXED_HEADROOM_BYTES: u64 = 256 << 20;
/// One part in this many is left for the pages that tensors fill only partly.
const PARTS: u64 = 32;
/// The allocator cannot work in much less.
const LEAST_LIMIT_BYTES: u64 = 512 << 20;

/// The most that may be reserved under a budget. One too small for the allocator bounds only the tensors.
pub fn reserved_limit_bytes(budget_bytes: u64) -> u64 {
    budget_bytes.max(LEAST_LIMIT_BYTES)
}

/// The part of a GPU's budget that tensors may take.
pub fn tensor_room_bytes(budget_bytes: u64) -> u64 {
    let limit_bytes = reserved_limit_bytes(budget_bytes);
    budget_bytes.min(limit_bytes - limit_bytes / PARTS - FIXED_HEADROOM_BYTES)
}

/// The smallest budget of which tensors may take `tensor_bytes`.
pub fn budget_for_tensors(tensor_bytes: u64) -> u64 {
    if tensor_bytes <= tensor_room_bytes(LEAST_LIMIT_BYTES) {
        return tensor_bytes;
    }
    let needed_bytes = tensor_bytes.saturating_add(FIXED_HEADROOM_BYTES);
    needed_bytes.saturating_add((needed_bytes - 1) / (PARTS - 1))
}

/// Has the allocator of the GPU `device` fail rather than reserve more than `limit_bytes`, and makes it this thread's.
///
/// It also turns on expandable segments, unless the user's allocator settings decide that. With fixed segments, one
/// live tensor keeps a whole segment reserved, and offloading soon leaves no gap that is large enough.
pub fn limit_reserved_memory(device: Device, limit_bytes: u64) -> Result<()> {
    let Device::Cuda(index) = device else { return Ok(()) };
    use_device(device)?;
    if cuda_driver::can_map_pages(index) {
        // SAFETY: the call takes no pointer.
        unsafe { shim::tidepool_prefer_expandable_segments() }.into_result()?;
    }
    // libtorch compares a request with its cap before rounding it up to whole pages.
    let cap_bytes = i64::try_from(limit_bytes.saturating_sub(PAGE_BYTES)).unwrap_or(i64::MAX);
    // SAFETY: the call takes no pointer.
    Ok(unsafe { shim::tidepool_cap_reserved_bytes(index.try_into()?, cap_bytes) }.into_result()?)
}
