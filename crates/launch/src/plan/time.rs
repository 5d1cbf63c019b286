//! How long a step takes, and the one setting that would shorten it most.

use anyhow::Result;
use tidepool_config::{ByteSize, Precision};
use tidepool_rollout::ConcurrencyLimit;

use super::Plan;
use super::simulation::simulate_usual;
use crate::hardware::SpeedTest;
use crate::models::Models;
use crate::workload::Workload;

/// An estimate is too rough to recommend a setting that saves less than this share of a step.
pub(super) const LEAST_SAVING: f64 = 0.05;
/// A model with fewer parameters takes moments for a step.
const FEWEST_PARAMETERS_TO_WAIT_FOR: u64 = 10_000_000;
/// The phases of a round of generation. Another rank may run them while this one trains.
const ROUND_PHASES: [&str; 2] = ["generate", "reward_model"];

/// A setting, and the step that it would give.
#[derive(Debug, Clone)]
pub(super) struct Speedup {
    /// As `--set` takes it.
    pub setting: String,
    pub step_seconds: f64,
}

/// A setting that leaves the algorithm and the batch as they are.
#[derive(Debug, Clone, Copy)]
enum Change {
    DecodeSlots(usize),
    CacheTokens(Option<usize>),
    MicroBatchTokens(usize),
    NoRecompute,
    NoOffload,
    DefaultMemory,
    HostMemory(u64),
    Bf16,
}

/// How carefully a CPU is timed for `workload`.
pub(super) fn speed_test(workload: &Workload) -> SpeedTest {
    let is_tiny = workload.network().architecture.parameter_count() < FEWEST_PARAMETERS_TO_WAIT_FOR;
    if is_tiny { SpeedTest::GLANCE } else { SpeedTest::FOR_ESTIMATE }
}

impl Plan {
    /// The plan of `workload`, with the times of a step of usual prompts. Its memory is still for the longest.
    pub(super) fn timed(workload: &Workload) -> Result<Self> {
        let mut plan = Self::of(workload)?;
        if plan.fits() && plan.hardware.speed.is_some() {
            let usual = simulate_usual(workload, &plan.shapes, plan.hardware.budget)?;
            for (name, phase) in &mut plan.simulation.phases {
                phase.seconds = usual.phases.get(name).map_or(phase.seconds, |usual| usual.seconds);
            }
            plan.simulation.decoding = usual.decoding;
        }
        Ok(plan)
    }

    /// The estimated time of a step in which every completion has its full length. None if the run does not fit, or if
    /// the speed of its device is not known.
    pub fn step_seconds(&self) -> Option<f64> {
        self.hardware.speed.filter(|_| self.fits())?;
        let (round, training): (Vec<_>, Vec<_>) = self.step_phases().partition(|(name, _)| ROUND_PHASES.contains(name));
        let training_seconds: f64 = training.iter().map(|(_, phase)| phase.seconds).sum();
        // A round that has more groups than a step takes serves several steps.
        let share_of_round = (self.run.groups_per_step() as f64 / self.run.rollout.prompts_per_step as f64).min(1.0);
        let round_seconds = share_of_round * round.iter().map(|(_, phase)| phase.seconds).sum::<f64>();
        let overlap = self.run.sync.asynchronous;
        Some(if overlap { round_seconds.max(training_seconds) } else { round_seconds + training_seconds })
    }

    /// The changes that could help this run.
    fn changes(&self) -> Vec<Change> {
        let (run, shapes) = (&self.run, &self.shapes);
        let limit = self.simulation.decoding.map(|decoding| decoding.limit);
        let is_on_gpu = self.hardware.device.is_cuda();
        let moves = self.moved_bytes() > 0;
        // A GPU's default cache is all that is free, and a CPU's is not.
        let larger_cache = (!is_on_gpu).then(|| 4 * shapes.engine.kv_cache_tokens);
        let disk_bytes = self.simulation.peak_disk_bytes;
        let host_bytes = (self.simulation.peak_host_bytes + disk_bytes).next_multiple_of(1 << 30);
        let changes = [
            (limit == Some(ConcurrencyLimit::Slots), Change::DecodeSlots(4 * shapes.engine.decode_slots)),
            (
                limit == Some(ConcurrencyLimit::Cache) && larger_cache != run.rollout.kv_cache_tokens,
                Change::CacheTokens(larger_cache),
            ),
            (
                self.simulation.micro_batches > self.simulation.updates,
                Change::MicroBatchTokens(4 * shapes.micro_batch_tokens),
            ),
            (shapes.pass.recompute, Change::NoRecompute),
            (!run.devices.offload.is_empty(), Change::NoOffload),
            (run.devices.memory.is_some() && (moves || shapes.pass.recompute), Change::DefaultMemory),
            (is_on_gpu && disk_bytes > 0, Change::HostMemory(host_bytes)),
            (is_on_gpu && run.policy.precision == Precision::F32, Change::Bf16),
        ];
        changes.into_iter().filter_map(|(applies, change)| applies.then_some(change)).collect()
    }
}

/// Plans each change that could help `plan`, and returns the best if it saves enough. `workload` is left as it was.
pub(super) fn best_speedup(workload: &mut Workload, plan: &Plan) -> Option<Speedup> {
    let to_beat = (1.0 - LEAST_SAVING) * plan.step_seconds()?;
    let speedups = plan.changes().into_iter().filter_map(|change| {
        let step_seconds = change.plan(workload).ok()?.step_seconds()?;
        Some(Speedup { setting: change.setting(), step_seconds })
    });
    speedups.filter(|speedup| speedup.step_seconds <= to_beat).min_by(|a, b| a.step_seconds.total_cmp(&b.step_seconds))
}

impl Change {
    fn setting(self) -> String {
        match self {
            Self::DecodeSlots(slots) => format!("rollout.decode_slots={slots}"),
            Self::CacheTokens(Some(tokens)) => format!("rollout.kv_cache_tokens={tokens}"),
            Self::CacheTokens(None) => "rollout.kv_cache_tokens=None".into(),
            Self::MicroBatchTokens(tokens) => format!("train.micro_batch_tokens={tokens}"),
            Self::NoRecompute => "train.recompute=false".into(),
            Self::NoOffload => "'devices.offload=[]'".into(),
            Self::DefaultMemory => "devices.memory=None".into(),
            Self::HostMemory(bytes) => format!("devices.host_memory={}GiB", bytes >> 30),
            Self::Bf16 => "policy.precision=Bf16".into(),
        }
    }

    /// The plan of `workload` with this change, which is then undone.
    fn plan(self, workload: &mut Workload) -> Result<Plan> {
        let mut run = workload.run.clone();
        match self {
            Self::DecodeSlots(slots) => run.rollout.decode_slots = Some(slots),
            Self::CacheTokens(tokens) => run.rollout.kv_cache_tokens = tokens,
            Self::MicroBatchTokens(tokens) => run.train.micro_batch_tokens = Some(tokens),
            Self::NoRecompute => run.train.recompute = Some(false),
            Self::NoOffload => run.devices.offload.clear(),
            Self::DefaultMemory => run.devices.memory = None,
            Self::HostMemory(bytes) => run.devices.host_memory = Some(ByteSize(bytes)),
            Self::Bf16 => run.policy.precision = Precision::Bf16,
        }
        let hardware = workload.hardware.for_settings(&run);
        // A network's sizes depend on its precision.
        let models = matches!(self, Self::Bf16)
            .then(|| Models::gather(&mut run, &workload.objective, &hardware, Vec::new()))
            .transpose()?;

        let own_run = std::mem::replace(&mut workload.run, run);
        let own_hardware = std::mem::replace(&mut workload.hardware, hardware);
        let own_models = models.map(|models| std::mem::replace(&mut workload.models, models));
        let plan = Plan::timed(workload);
        workload.run = own_run;
        workload.hardware = own_hardware;
        if let Some(models) = own_models {
            workload.models = models;
        }
        plan
    }
}
