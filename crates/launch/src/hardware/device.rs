//! The device that a run gets, and its budget.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use tch::{Device, Kind};
use tidepool_collective::{Grid, Mesh, Rank};
use tidepool_config::{ByteSize, DeviceKind, Precision, Run, input_error, setting_error};
use tidepool_device::{Speed, SpillFolder};
use tidepool_kernels::{Kernels, check};
use tidepool_model::Architecture;
use tidepool_systems::{DevicesPlugin, RealDevice};
use tidepool_torch::{
    Gpu, available_memory_bytes, budget_for_tensors, fastest_kind, fastest_kind_of_card, gpus, reserved_limit_bytes,
};
use tidepool_world::Budget;

use super::budget::{RankMemory, allowed, budget_within};
use super::cards::Card;
use super::speed::SpeedTest;
use crate::grid::grid_of;
use crate::models::Models;

/// More than this for each core only slows a run, and by the thousand they exhaust the process.
const MOST_THREADS_PER_CORE: usize = 8;
/// A card that is given only by its memory is planned as one of the RTX 30 series.
const USUAL_CAPABILITY: u32 = 86;

/// Where and in what the run computes.
#[derive(Debug, Clone)]
pub struct Hardware {
    /// "CPU", or the name of the GPU.
    pub name: String,
    pub device: Device,
    /// The GPU as it was measured. `None` on a CPU, and for a card that is only planned for.
    gpu: Option<Gpu>,
    /// The fast paths that it may take.
    pub kernels: Kernels,
    pub threads: usize,
    /// The type that products are computed in.
    pub kind: Kind,
    /// The precision that is fastest on it.
    pub fastest_precision: Precision,
    /// `devices.memory`, or its default. On a GPU it bounds what the allocator reserves.
    pub memory_bytes: u64,
    /// What tensors may take. On a GPU that is somewhat less.
    pub budget: Budget,
    /// What was free for this rank when it started.
    pub(super) free: RankMemory,
    /// Its rates. They are known for the cards that `plan` knows, and for a CPU once it has been measured.
    pub speed: Option<Speed>,
    /// The process groups that this rank is in.
    pub mesh: Arc<Mesh>,
}

/// Which device a run gets.
#[derive(Debug, Clone, Copy)]
pub enum Target<'a> {
    /// One of this machine's.
    Here(Rank),
    /// The GPU that this rank has measured already, or the CPU if it has none.
    Measured(Rank, Option<&'a Gpu>),
    /// An idle card of this kind, to plan for, as in `H100`, `8xH100` or `16GiB`.
    Card(&'a str),
}

impl Hardware {
    /// Finds the device of `target`. Its kind, the precision and the threads are written back into `run`.
    pub fn find(run: &mut Run, target: Target<'_>) -> Result<Self> {
        match target {
            Target::Here(own_rank) => {
                let gpu = own_gpu(run, own_rank)?;
                Self::here(run, own_rank, gpu.as_ref())
            }
            Target::Measured(own_rank, gpu) => Self::here(run, own_rank, gpu),
            Target::Card(name) => Self::of_card(run, name),
        }
    }

    fn here(run: &mut Run, own_rank: Rank, gpu: Option<&Gpu>) -> Result<Self> {
        match gpu.filter(|_| run.devices.kind != DeviceKind::Cpu) {
            Some(gpu) => {
                let device = Device::Cuda(gpu.index);
                let found = Self::with_budget(run, own_rank, &gpu.name, device, gpu.free_bytes, fastest_kind(device))?;
                let kernels = check::kernels_for(gpu, found.kind).map_err(|error| input_error!("{error:#}"))?;
                Ok(Self { gpu: Some(gpu.clone()), kernels, ..found })
            }
            None if run.devices.kind == DeviceKind::Cuda => Err(setting_error!(
                "devices.kind",
                "there is no CUDA device; check `CUDA_VISIBLE_DEVICES`, or use `Cpu`"
            )),
            None => {
                let free_bytes = available_memory_bytes()? / own_rank.local_ranks as u64;
                Self::with_budget(run, own_rank, "CPU", Device::Cpu, free_bytes, fastest_kind(Device::Cpu))
            }
        }
    }

    fn of_card(run: &mut Run, cards: &str) -> Result<Self> {
        let counted = cards.split_once(['x', 'X']).and_then(|(count, name)| Some((count.parse().ok()?, name)));
        let name = counted.map_or(cards, |(_, name)| name);
        run.devices.ranks = counted.map(|(count, _)| count).or(run.devices.ranks);
        run.validate()?;
        let (name, capability, memory_bytes) = match name.parse::<ByteSize>() {
            // A bare number is more likely a card's name than its bytes.
            Ok(memory) if name.ends_with(['B', 'b']) => (format!("{memory} card"), USUAL_CAPABILITY, memory.0),
            _ => Card::named(name).map(|card| (card.name.into(), card.capability, card.memory_gib << 30))?,
        };
        let fastest = fastest_kind_of_card(capability);
        let card = Self::with_budget(run, Rank::default(), &name, Device::Cuda(0), memory_bytes, fastest)?;
        Ok(Self { kernels: Kernels::all_for_card(capability, card.kind), ..card })
    }

    /// Opens models with `open`. If `Auto` has chosen f16 for one that would overflow it, that is done again in f32.
    ///
    /// `asked` is the precision that the config had before this device was found.
    pub fn open_models(
        &mut self,
        run: &mut Run,
        asked: Precision,
        open: impl Fn(&mut Run, &Self) -> Result<Models>,
    ) -> Result<Models> {
        let models = open(run, self)?;
        if self.kind != Kind::Half || !models.overflow_f16() {
            return Ok(models);
        }
        if asked != Precision::Auto {
            tracing::warn!("the activations of this family are known to overflow f16; compute in f32 or bf16 instead");
            return Ok(models);
        }
        run.policy.precision = Precision::F32;
        *self = self.for_settings(run);
        open(run, self)
    }

    /// This device, under the memory settings and the precision of `run`.
    pub fn for_settings(&self, run: &Run) -> Self {
        let kind = kind_of(run.policy.precision);
        let speed = Card::of_product(&self.name).map(|card| card.speed(kind)).or(self.speed);
        let mut changed = Self { kind, speed, ..self.clone() };
        changed.divide(run, self.free);
        changed
    }

    /// This device, as rank 0 of `grid`.
    pub fn with_grid(&self, grid: Grid) -> Self {
        Self { mesh: Arc::new(Mesh::new(grid, 0)), ..self.clone() }
    }

    /// Sets the budget. Where `run` leaves it open, it is a part of `available`.
    pub(super) fn divide(&mut self, run: &Run, available: RankMemory) {
        let allowed = allowed(&run.devices, self.device, self.mesh.grid, available);
        (self.memory_bytes, self.budget) = budget_within(allowed, self.device, self.free);
    }

    /// Times a CPU. Its speed stays unknown if it has no memory for that.
    pub fn measure_speed(&mut self, test: SpeedTest) {
        if self.device.is_cuda() {
            return;
        }
        let measure = || {
            tch::set_num_threads(self.threads as i32);
            tidepool_torch::catch(|| test.speed(Device::Cpu, self.kind)).ok()
        };
        // The number of threads is a setting of the calling thread, whose own must not change.
        self.speed = std::thread::scope(|scope| scope.spawn(measure).join().ok().flatten());
        tidepool_torch::release_cached_memory(Device::Cpu);
    }

    /// The fast paths that a model of `architecture` may generate with.
    pub fn kernels_to_generate(&self, architecture: &Architecture) -> Kernels {
        let Some(gpu) = &self.gpu else { return self.kernels };
        let shapes =
            (0..architecture.num_layers()).filter_map(|layer| Some(architecture.attention(layer)?.as_cached()));
        let distinct_heads = BTreeSet::from_iter(shapes.map(|shape| [shape.heads, shape.kv_heads, shape.head_dim]));
        distinct_heads
            .into_iter()
            .fold(self.kernels, |kernels, heads| check::kernels_for_heads(gpu, kernels, self.kind, heads))
    }

    /// The plugin that runs jobs on it.
    pub fn plugin(&self, spill_folder: SpillFolder) -> DevicesPlugin {
        let reserved_limit_bytes = self.device.is_cuda().then(|| reserved_limit_bytes(self.memory_bytes));
        let real = RealDevice { device: self.device, threads: self.threads, reserved_limit_bytes, spill_folder };
        DevicesPlugin { real: Some(real), ..self.simulated(self.budget) }
    }

    /// The smallest `devices.memory` under which tensors may take `tensor_bytes`.
    pub fn memory_for(&self, tensor_bytes: u64) -> u64 {
        if self.device.is_cuda() { budget_for_tensors(tensor_bytes) } else { tensor_bytes }
    }

    /// The plugin that only counts bytes and time.
    pub fn simulated(&self, budget: Budget) -> DevicesPlugin {
        let simulated_speed = self.speed.unwrap_or(Speed::NOMINAL);
        DevicesPlugin { name: self.name.clone(), budget, real: None, simulated_speed }
    }

    fn with_budget(
        run: &mut Run,
        own_rank: Rank,
        name: &str,
        device: Device,
        free_bytes: u64,
        fastest_kind: Kind,
    ) -> Result<Self> {
        run.devices.kind = if device.is_cuda() { DeviceKind::Cuda } else { DeviceKind::Cpu };
        let fastest_precision = match fastest_kind {
            Kind::BFloat16 => Precision::Bf16,
            Kind::Half => Precision::F16,
            _ => Precision::F32,
        };
        if run.policy.precision == Precision::Auto {
            run.policy.precision = fastest_precision;
        }
        let kind = kind_of(run.policy.precision);

        // libtorch counts physical cores, and the standard library knows of cgroup limits.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = *run.devices.threads.get_or_insert_with(|| {
            // torchrun limits libtorch to one thread, unless the user has said otherwise.
            own_rank.share_of_cores(cores).min(tch::get_num_threads() as usize).max(1)
        });
        if threads > MOST_THREADS_PER_CORE * cores {
            return Err(setting_error!(
                "devices.threads",
                "{threads} is far more than the {cores} cores here; lower it"
            ));
        }

        let grid = grid_of(run)?;
        let free = RankMemory {
            device_bytes: free_bytes,
            host_bytes: available_memory_bytes()? / own_rank.local_ranks as u64,
        };
        let allowed = allowed(&run.devices, device, grid, free);
        let asked = ByteSize(allowed.device_bytes + if device.is_cuda() { 0 } else { allowed.host_bytes });
        if asked.0 > free_bytes {
            let free = ByteSize(free_bytes);
            tracing::warn!("the `devices` settings allow {asked} on the {name}, but only {free} is free");
        }
        let (memory_bytes, budget) = budget_within(allowed, device, free);
        let mesh = Arc::new(Mesh::new(grid, own_rank.rank));
        Ok(Self {
            name: name.into(),
            device,
            gpu: None,
            kernels: Kernels::GENERIC,
            threads,
            kind,
            fastest_precision,
            memory_bytes,
            budget,
            free,

            speed: Card::of_product(name).map(|card| card.speed(kind)),
            mesh,
        })
    }
}

fn kind_of(precision: Precision) -> Kind {
    match precision {
        Precision::Bf16 => Kind::BFloat16,
        Precision::F16 => Kind::Half,
        _ => Kind::Float,
    }
}

/// The GPU of the rank at `own_rank`, with the memory that is free on it. None if the run is to use the CPU.
pub fn own_gpu(run: &Run, own_rank: Rank) -> Result<Option<Gpu>> {
    let gpus = if run.devices.kind == DeviceKind::Cpu {
        Vec::new()
    } else {
        gpus(Some(own_rank.local_rank)).map_err(|error| input_error!("{error:#}"))?
    };
    // A launcher may show each rank only its own.
    let is_bound = gpus.len() == 1 && std::env::var_os("SLURM_LOCALID").is_some() && std::env::var_os("RANK").is_none();
    if (1..own_rank.local_ranks).contains(&gpus.len()) && !is_bound {
        let ranks = own_rank.local_ranks;
        let found = gpus.len();
        return Err(setting_error!(
            "devices.ranks",
            "this machine has {ranks} ranks but {found} GPU(s); each needs its own"
        ));
    }
    Ok(gpus.into_iter().nth(if is_bound { 0 } else { own_rank.local_rank }))
}

/// Where what fits neither the device nor the host goes: the folder that `run` names, or else `default`.
pub fn spill_folder(run: &Run, default: &Path) -> SpillFolder {
    SpillFolder(run.devices.spill_folder.clone().unwrap_or_else(|| default.into()))
}
