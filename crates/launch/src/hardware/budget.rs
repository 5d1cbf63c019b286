//! Turns the memory that is free, and the `devices` settings, into a rank's budget.

use serde::{Deserialize, Serialize};
use tch::Device;
use tidepool_collective::Grid;
use tidepool_config::{ByteSize, Devices};
use tidepool_torch::tensor_room_bytes;
use tidepool_world::Budget;

/// An estimate of the buffers that NCCL allocates on a GPU for one communicator, outside libtorch's allocator.
const COMMUNICATOR_BYTES: u64 = 512 << 20;

/// One rank's part of some memory. On a CPU, the device's and the host's are the same memory.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct RankMemory {
    pub device_bytes: u64,
    pub host_bytes: u64,
}

/// What `settings` allow, before a GPU's allocator takes its part. Defaults divide up `available`.
pub fn allowed(settings: &Devices, device: Device, grid: Grid, available: RankMemory) -> RankMemory {
    let default_host_bytes = if device.is_cuda() { available.host_bytes / 2 } else { 0 };
    let host_bytes = settings.host_memory.map_or(default_host_bytes, |ByteSize(bytes)| bytes);
    let default_device_bytes = if device.is_cuda() {
        // A twentieth is left for kernels' code and graphs, which bypass the allocator.
        (available.device_bytes / 20 * 19).saturating_sub(grid.most_communicators() as u64 * COMMUNICATOR_BYTES)
    } else {
        // A tenth is left for libraries' workspaces and the allocator's gaps.
        available.device_bytes.saturating_sub(host_bytes) / 10 * 9
    };
    RankMemory { device_bytes: settings.memory.map_or(default_device_bytes, |ByteSize(bytes)| bytes), host_bytes }
}

/// The bytes that the device may take of what is `allowed`, and the budget for tensors within them.
pub fn budget_within(allowed: RankMemory, device: Device, free: RankMemory) -> (u64, Budget) {
    // Main memory may have swap behind it. A GPU's has nothing.
    let memory_bytes =
        if device.is_cuda() { allowed.device_bytes.min(free.device_bytes) } else { allowed.device_bytes };
    let device_bytes = if device.is_cuda() { tensor_room_bytes(memory_bytes) } else { memory_bytes };
    (memory_bytes, Budget { device_bytes, host_bytes: allowed.host_bytes })
}
