//! The device that a run gets, and its budget.

use anyhow::Result;
use tch::{Device, Kind};
use tidepool_config::{ByteSize, DeviceKind, Precision, Run, input_error, setting_error, unknown_name};
use tidepool_device::SpillFolder;
use tidepool_systems::{DevicesPlugin, RealDevice};
use tidepool_torch::{available_memory_bytes, gpus, has_fast_bf16};
use tidepool_world::Budget;

/// The cards that `plan` knows, with their memory in GiB as CUDA reports it, rounded down.
const CARDS: [(&str, u64); 9] = [
    ("A100", 79),
    ("A100-40GB", 39),
    ("B200", 178),
    ("H100", 79),
    ("H200", 139),
    ("L4", 21),
    ("L40S", 44),
    ("RTX4090", 23),
    ("RTX5090", 31),
];
/// More than this for each core only slows a run, and by the thousand they exhaust the process.
const MOST_THREADS_PER_CORE: usize = 8;

/// Where and in what the run computes.
#[derive(Debug, Clone)]
pub struct Hardware {
    pub name: String,
    pub device: Device,
    pub threads: usize,
    pub kind: Kind,
    pub budget: Budget,
}

impl Hardware {
    /// This machine's device. The choices are written back into `run`.
    pub fn find(run: &mut Run) -> Result<Self> {
        let gpus = if run.devices.kind == DeviceKind::Cpu {
            Vec::new()
        } else {
            gpus().map_err(|error| input_error!("{error:#}"))?
        };
        match gpus.first() {
            Some(gpu) => Self::settle(run, &gpu.name, Device::Cuda(gpu.index), gpu.free_bytes, gpu.has_bf16),
            None if run.devices.kind == DeviceKind::Cuda => Err(setting_error!(
                "devices.kind",
                "there is no CUDA device; check `CUDA_VISIBLE_DEVICES`, or use `Cpu`"
            )),
            None => Self::settle(run, "CPU", Device::Cpu, available_memory_bytes()?, has_fast_bf16(Device::Cpu)),
        }
    }

    /// An idle card of the kind called `name`, to plan for.
    pub fn of_card(run: &mut Run, name: &str) -> Result<Self> {
        let Some(&(name, gibibytes)) = CARDS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
            return Err(input_error!("--devices: {}", unknown_name("card", name, &CARDS.map(|(known, _)| known))));
        };
        Self::settle(run, name, Device::Cuda(0), gibibytes << 30, true)
    }

    /// The plugin that runs jobs on it.
    pub fn plugin(&self, spill_folder: SpillFolder) -> DevicesPlugin {
        DevicesPlugin {
            real: Some(RealDevice { device: self.device, threads: self.threads, spill_folder }),
            ..self.simulated(self.budget)
        }
    }

    /// The plugin that only counts bytes and time, at a round speed for its kind.
    pub fn simulated(&self, budget: Budget) -> DevicesPlugin {
        let simulated_flops_per_s = if self.device.is_cuda() { 2e14 } else { 5e10 * self.threads as f64 };
        DevicesPlugin { name: self.name.clone(), budget, real: None, simulated_flops_per_s }
    }

    fn settle(run: &mut Run, name: &str, device: Device, free_bytes: u64, prefers_bf16: bool) -> Result<Self> {
        run.devices.kind = if device.is_cuda() { DeviceKind::Cuda } else { DeviceKind::Cpu };
        if run.policy.precision == Precision::Auto {
            run.policy.precision = if prefers_bf16 { Precision::Bf16 } else { Precision::F32 };
        }
        let kind = if run.policy.precision == Precision::Bf16 { Kind::BFloat16 } else { Kind::Float };

        // libtorch counts physical cores, and the standard library knows of cgroup limits.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = *run.devices.threads.get_or_insert_with(|| cores.min(tch::get_num_threads().max(1) as usize));
        if threads > MOST_THREADS_PER_CORE * cores {
            return Err(setting_error!(
                "devices.threads",
                "{threads} is far more than the {cores} cores here; lower it"
            ));
        }

        let host_bytes = match run.devices.host_memory {
            Some(ByteSize(bytes)) => bytes,
            None if device.is_cuda() => available_memory_bytes()? / 2,
            None => 0,
        };
        let shared_bytes = if device.is_cuda() { 0 } else { host_bytes };
        // A tenth is left for libraries' workspaces and the allocator's gaps.
        let ByteSize(device_bytes) =
            run.devices.memory.unwrap_or(ByteSize(free_bytes.saturating_sub(shared_bytes) / 10 * 9));
        if device_bytes + shared_bytes > free_bytes {
            let (asked, free) = (ByteSize(device_bytes + shared_bytes), ByteSize(free_bytes));
            tracing::warn!("the `devices` settings allow {asked} on the {name}, but only {free} is free");
        }
        // Main memory may have swap behind it. A GPU's has nothing.
        let device_bytes = if device.is_cuda() { device_bytes.min(free_bytes) } else { device_bytes };
        Ok(Self { name: name.into(), device, threads, kind, budget: Budget { device_bytes, host_bytes } })
    }
}
