//! How long a step takes, and the one setting that would shorten it most.

use anyhow::Result;
use tidepool_config::{ByteSize, Precision};
use tidepool_rollout::ConcurrencyLimit;
use tidepool_world::{Budget, Cadence};

use super::outcome::{Plan, Speedup};
use super::simulation::{Simulation, simulate_usual};
use crate::hardware::SpeedTest;
use crate::inputs::Inputs;
use crate::library::Library;

/// An estimate is too rough to recommend a setting that saves less than this share of a step.
pub(super) const LEAST_SAVING: f64 = 0.05;
/// A model with fewer parameters takes moments for a step.
const FEWEST_PARAMETERS_TO_WAIT_FOR: u64 = 10_000_000;

/// A setting that leaves the algorithm and the batch as they are.
#[derive(Debug, Clone, Copy)]
enum Adjustment {
    DecodeSlots(usize),
    CacheTokens(Option<usize>),
    MicroBatchTokens(usize),
    NoRecompute,
    NoOffload,
    DefaultMemory,
    HostMemory(u64),
    Precision(Precision),
}

/// How carefully a CPU is timed for `inputs`.
pub(super) fn speed_test(inputs: &Inputs) -> SpeedTest {
    let is_tiny = inputs.network().architecture.parameter_count() < FEWEST_PARAMETERS_TO_WAIT_FOR;
    if is_tiny { SpeedTest::GLANCE } else { SpeedTest::FOR_ESTIMATE }
}

impl Plan {
    /// The plan of `inputs`, with the times of a step of usual prompts. Its memory is still for the longest.
    pub(super) fn timed(inputs: &Inputs) -> Result<Self> {
        let mut plan = Self::of(inputs)?;
        if plan.fits() && plan.hardware.speed.is_some() {
            let usual = simulate_usual(inputs, &plan.shapes, plan.hardware.budget)?;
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
        Some(self.seconds_of_step_in(&self.simulation))
    }

    fn seconds_of_step_in(&self, simulation: &Simulation) -> f64 {
        let seconds_of = |cadence| {
            simulation.phases.values().filter(|phase| phase.cadence == cadence).map(|phase| phase.seconds).sum::<f64>()
        };
        let training_seconds = seconds_of(Cadence::EveryStep);
        // A round that has more groups than a step takes serves several steps.
        let share_of_round = (self.run.groups_per_step() as f64 / self.run.rollout.prompts_per_step as f64).min(1.0);
        self.seconds_together(share_of_round * seconds_of(Cadence::EveryRound), training_seconds)
    }

    /// How long a step takes, if its generation and its training each take this long.
    pub(super) fn seconds_together(&self, round_seconds: f64, training_seconds: f64) -> f64 {
        if self.run.sync.asynchronous { round_seconds.max(training_seconds) } else { round_seconds + training_seconds }
    }

    /// The changes that could help this run.
    fn changes(&self, inputs: &Inputs) -> Vec<Adjustment> {
        let run = &self.run;
        let shapes = &self.shapes;
        let limit = self.simulation.decoding.map(|decoding| decoding.limit);
        let is_on_gpu = self.hardware.device.is_cuda();
        let moves = self.traffic_bytes() > 0;
        let fastest = self.hardware.fastest_precision;
        let can_narrow = fastest == Precision::Bf16 || (fastest == Precision::F16 && !inputs.models.overflow_f16());
        // A GPU's default cache is all that is free, and a CPU's is not.
        let larger_cache = (!is_on_gpu).then(|| 4 * shapes.engine.kv_cache_tokens);
        let disk_bytes = self.simulation.peak_disk_bytes;
        let host_bytes = (self.simulation.peak_host_bytes + disk_bytes).next_multiple_of(1 << 30);
        let changes = [
            (limit == Some(ConcurrencyLimit::Slots), Adjustment::DecodeSlots(4 * shapes.engine.decode_slots)),
            (
                limit == Some(ConcurrencyLimit::Cache) && larger_cache != run.rollout.kv_cache_tokens,
                Adjustment::CacheTokens(larger_cache),
            ),
            (
                self.simulation.micro_batches > self.simulation.updates,
                Adjustment::MicroBatchTokens(4 * shapes.micro_batch_tokens),
            ),
            (shapes.recompute, Adjustment::NoRecompute),
            (!run.devices.offload.is_empty(), Adjustment::NoOffload),
            (run.devices.memory.is_some() && (moves || shapes.recompute), Adjustment::DefaultMemory),
            (is_on_gpu && disk_bytes > 0, Adjustment::HostMemory(host_bytes)),
            (is_on_gpu && run.policy.precision == Precision::F32 && can_narrow, Adjustment::Precision(fastest)),
        ];
        changes.into_iter().filter_map(|(applies, change)| applies.then_some(change)).collect()
    }
}

/// How much shorter a step of `plan` would be in the same shapes if nothing had to move. None if nothing does.
pub(super) fn waiting_seconds(inputs: &Inputs, plan: &Plan) -> Result<Option<f64>> {
    let Some(step_seconds) = plan.step_seconds().filter(|_| plan.traffic_bytes() > 0) else { return Ok(None) };
    let mut shapes = plan.shapes;
    shapes.engine.memory_bytes = None;
    let mut inputs = inputs.clone();
    inputs.run.devices.offload.clear();
    let unmoved = simulate_usual(&inputs, &shapes, Budget::default())?;
    Ok(Some((step_seconds - plan.seconds_of_step_in(&unmoved)).max(0.0)))
}

/// Plans each change that could help `plan`, and returns the best if it saves enough.
pub(super) fn best_speedup(inputs: &Inputs, plan: &Plan, library: &Library) -> Option<Speedup> {
    let to_beat = (1.0 - LEAST_SAVING) * plan.step_seconds()?;
    let speedups = plan.changes(inputs).into_iter().filter_map(|change| {
        let step_seconds = change.plan(inputs, library).ok()?.step_seconds()?;
        Some(Speedup { setting: change.setting(), step_seconds })
    });
    speedups.filter(|speedup| speedup.step_seconds <= to_beat).min_by(|a, b| a.step_seconds.total_cmp(&b.step_seconds))
}

impl Adjustment {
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
            Self::Precision(precision) => format!("policy.precision={precision:?}"),
        }
    }

    /// The plan that `inputs` would have with this setting.
    fn plan(self, inputs: &Inputs, library: &Library) -> Result<Plan> {
        let mut run = inputs.run.clone();
        match self {
            Self::DecodeSlots(slots) => run.rollout.decode_slots = Some(slots),
            Self::CacheTokens(tokens) => run.rollout.kv_cache_tokens = tokens,
            Self::MicroBatchTokens(tokens) => run.train.micro_batch_tokens = Some(tokens),
            Self::NoRecompute => run.train.recompute = Some(false),
            Self::NoOffload => run.devices.offload.clear(),
            Self::DefaultMemory => run.devices.memory = None,
            Self::HostMemory(bytes) => run.devices.host_memory = Some(ByteSize(bytes)),
            Self::Precision(precision) => run.policy.precision = precision,
        }
        Plan::timed(&match self {
            // A network's sizes depend on its precision.
            Self::Precision(_) => inputs.with_models_of(run, library)?,
            _ => Inputs { hardware: inputs.hardware.for_settings(&run), run, ..inputs.clone() },
        })
    }
}
