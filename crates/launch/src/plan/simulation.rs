//! Runs the real systems over a simulated pool, and records what they do.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bevy_app::{App, Update};
use bevy_ecs::prelude::*;
use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use tidepool_collective::Mesh;
use tidepool_model::{Model, ShardOf};
use tidepool_rollout::DecodeEstimate;
use tidepool_systems::experience::{Experience, UpdateBatch, Updates, Usage};
use tidepool_systems::{InspectionPlugin, Ledger, SAMPLE_BYTES, TrainingSettings};
use tidepool_train::common_prefix;
use tidepool_world::{
    Access, Budget, Cadence, Finished, Footprint, Host, Job, JobProgress, Metrics, ResourceKind, Step, TickSystems,
};

use super::miniature::{Miniature, PromptChoice};
use crate::app::{self, Mode, SimulatedRank};
use crate::inputs::Inputs;
use crate::resolved::ResolvedRun;
use crate::shapes::Shapes;

/// The first step starts from a fresh load, and the second from where every later one does.
const STEPS: u64 = 2;

/// What a simulated run did.
#[derive(Resource, Debug, Default)]
pub struct Simulation {
    /// The figures of each phase. Its peak is over all steps, and the rest is from the last step that had the phase.
    pub phases: IndexMap<&'static str, Phase>,
    /// The bytes of each kind of resource that models keep.
    pub model_state: IndexMap<&'static str, u64>,
    /// Every kind of resource that it had.
    pub kinds: IndexSet<ResourceKind>,
    pub updates: usize,
    pub micro_batches: usize,
    pub trained_tokens: usize,
    /// How a training round is generated, if that is done here.
    pub decoding: Option<DecodeEstimate>,
    /// The most bytes of weights that generation keeps in a lower tier, and streams.
    pub streamed_weight_bytes: u64,
    /// The main memory that a step's samples take on each training rank.
    pub sample_bytes: u64,
    pub least_budget_bytes: u64,
    pub peak_host_bytes: u64,
    pub peak_disk_bytes: u64,
}

#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct Phase {
    pub peak_bytes: u64,
    pub flops: u64,
    pub moved_host_bytes: u64,
    pub moved_disk_bytes: u64,
    /// What generation copies of the weights that do not fit, in all its passes.
    pub streamed_bytes: u64,
    /// Its time with its waits for transfers, at the device's speed. Reports give it only if that speed is known.
    #[serde(skip)]
    pub seconds: f64,
    /// How often it runs.
    #[serde(skip)]
    pub cadence: Cadence,
    /// The step that the figures are from.
    #[serde(skip)]
    step: u64,
}

impl Phase {
    /// What the phase offloads and fetches.
    pub fn moved_bytes(&self) -> u64 {
        self.moved_host_bytes + self.moved_disk_bytes
    }
}

/// Simulates `inputs` in `shapes`, on the longest prompts. Fails with an input error if some stage does not fit
/// `budget`.
pub fn simulate(inputs: &Inputs, shapes: &Shapes, budget: Budget) -> Result<Simulation> {
    simulate_stretched(inputs, shapes, budget, 1)
}

/// Like [`simulate`], with one prompt of each batch made `factor` times as long.
pub fn simulate_stretched(inputs: &Inputs, shapes: &Shapes, budget: Budget, factor: usize) -> Result<Simulation> {
    simulate_ranks(inputs, shapes, budget, PromptChoice::Longest { stretch: factor })
}

/// Like [`simulate`], with prompts of usual length, which is for time and not for memory.
pub fn simulate_usual(inputs: &Inputs, shapes: &Shapes, budget: Budget) -> Result<Simulation> {
    simulate_ranks(inputs, shapes, budget, PromptChoice::Usual)
}

fn simulate_ranks(inputs: &Inputs, shapes: &Shapes, budget: Budget, choice: PromptChoice) -> Result<Simulation> {
    // The first rank of each kind gets the largest slices and the longest groups.
    let grid = inputs.hardware.mesh.grid;
    let resolved = ResolvedRun::candidate(inputs, *shapes);
    let of_rank = |rank| finish(simulated_app(&resolved, budget, choice, rank));
    let mut simulation = of_rank(0)?;
    if grid.generators > 0 {
        simulation.merge_rank(of_rank(grid.trainers)?);
    }
    Ok(simulation)
}

impl Simulation {
    /// Makes each figure that of the fuller rank.
    fn merge_rank(&mut self, other: Self) {
        for (name, theirs) in other.phases {
            let own = self.phases.entry(name).or_default();
            own.cadence = theirs.cadence;
            let peak_bytes = own.peak_bytes.max(theirs.peak_bytes);
            let seconds = own.seconds.max(theirs.seconds);
            *own = Phase { peak_bytes, seconds, ..if theirs.flops > own.flops { theirs } else { *own } };
        }
        self.kinds.extend(other.kinds);
        self.streamed_weight_bytes = self.streamed_weight_bytes.max(other.streamed_weight_bytes);
        self.decoding = self.decoding.or(other.decoding);
        self.least_budget_bytes = self.least_budget_bytes.max(other.least_budget_bytes);
        self.peak_host_bytes = self.peak_host_bytes.max(other.peak_host_bytes);
        self.peak_disk_bytes = self.peak_disk_bytes.max(other.peak_disk_bytes);
    }
}

/// Simulates every rank, and publishes them in `folder` as a run would be.
pub fn publish(inputs: &Inputs, shapes: &Shapes, budget: Budget, folder: &Path) -> Result<()> {
    let ranks = inputs.hardware.mesh.grid.ranks();
    let resolved = ResolvedRun::candidate(inputs, *shapes);
    (0..ranks).try_for_each(|rank| {
        let mut app = simulated_app(&resolved, budget, PromptChoice::Longest { stretch: 1 }, rank);
        app.add_plugins(InspectionPlugin {
            folder: folder.into(),
            rank: (rank, ranks),
            event_log_bytes: u64::MAX,
            last_step: inputs.last_step().min(STEPS),
            message: (budget != inputs.hardware.budget)
                .then(|| "the run does not fit, so this is under the least budget that would do".into()),
        });
        finish(app).map(drop)
    })
}

fn finish(mut app: App) -> Result<Simulation> {
    tidepool_world::run(&mut app)?;
    Ok(app.world_mut().remove_resource().expect("every simulation has one"))
}

fn simulated_app(resolved: &ResolvedRun, budget: Budget, choice: PromptChoice, rank: usize) -> App {
    let inputs = resolved.inputs();
    let mesh = Arc::new(Mesh::new(inputs.hardware.mesh.grid, rank));
    let sample = &inputs.training.sample;
    let shared_tokens = sample.iter().map(|prompt| common_prefix(&prompt.ids, &sample[0].ids)).min();
    let miniature = Miniature::new(resolved, choice);
    let simulated_rank = SimulatedRank {
        budget,
        last_step: inputs.last_step().min(STEPS),
        buffer: miniature.buffer(),
        simulated_outputs: miniature.simulated_outputs(&mesh),
        shared_tokens: shared_tokens.filter(|_| inputs.training.generates()).unwrap_or(0),
        mesh,
    };
    let plugins = app::plugins(Mode::Simulate(resolved, Box::new(simulated_rank)));
    let recording = (record_kinds, record_jobs, record_decoding, record_batches, record_step);
    let mut app = App::new();
    app.add_plugins(plugins)
        .init_resource::<Simulation>()
        .add_systems(Update, recording.chain().in_set(TickSystems::Report));
    app
}

fn record_kinds(mut simulation: ResMut<Simulation>, resources: Query<&Footprint, Added<Footprint>>) {
    simulation.kinds.extend(resources.iter().map(|footprint| footprint.kind));
}

fn record_jobs(
    mut simulation: ResMut<Simulation>,
    jobs: Query<(&Job, &JobProgress), Added<Job>>,
    footprints: Query<&Footprint>,
    step: Single<&Step>,
) {
    let mut jobs: Vec<_> = jobs.iter().collect();
    jobs.sort_by_key(|(job, _)| job.ticket());
    for (job, progress) in jobs {
        let fetched = job.stages.iter().flat_map(|stage| &stage.needs).filter(|need| need.access == Access::Fetch);
        let fetched_bytes =
            footprints.iter_many(fetched.map(|need| need.resource)).flatten().map(|one| one.bytes).sum();
        simulation.streamed_weight_bytes = simulation.streamed_weight_bytes.max(fetched_bytes);

        let phase = simulation.phases.entry(job.phase).or_default();
        if phase.step != step.number {
            *phase = Phase { peak_bytes: phase.peak_bytes, step: step.number, ..Phase::default() };
        }
        phase.cadence = job.cadence;
        let flops = job.stages.iter().map(|stage| stage.cost.flops.saturating_mul(stage.repeats));
        phase.flops = flops.fold(phase.flops, u64::saturating_add);
        phase.streamed_bytes += job.stages.iter().map(|stage| stage.cost.fetched_bytes).sum::<u64>();
        let moved = |key| progress.metrics.get(key).unwrap_or(0.0) as u64;
        phase.moved_host_bytes += moved("memory/moved_host_bytes");
        phase.moved_disk_bytes += moved("memory/moved_disk_bytes");
    }
}

fn record_decoding(
    mut simulation: ResMut<Simulation>,
    rounds: Query<(&Experience, &DecodeEstimate), Added<DecodeEstimate>>,
) {
    for (_, &estimate) in rounds.iter().filter(|(experience, _)| experience.usage == Usage::Training) {
        simulation.decoding = Some(estimate);
    }
}

fn record_batches(
    mut simulation: ResMut<Simulation>,
    batch: Single<(&Experience, &Updates), Added<Updates>>,
    state: Query<&Footprint, With<ShardOf>>,
    trained: Query<&Model, With<TrainingSettings>>,
) {
    let (Experience { usage: Usage::Training, .. }, Updates { all, .. }) = *batch else { return };
    let total = |of: fn(&UpdateBatch) -> usize| all.iter().map(|update| of(update) * update.repeats as usize).sum();
    simulation.updates = total(|_| 1);
    simulation.micro_batches = total(|update| update.share.num_micro_batches);
    simulation.trained_tokens = total(|update| update.share.num_tokens);
    simulation.model_state.clear();
    for footprint in &state {
        *simulation.model_state.entry(footprint.kind.0).or_default() += footprint.bytes;
    }
    // Each update has gradients of its own, but a model has only one set at a time.
    let own_elements = |model: &Model| model.mesh.shards.share(model.network.trained_count() as i64).count() as u64;
    let gradient_bytes = trained.iter().map(|model| own_elements(model) * size_of::<f32>() as u64).sum();
    simulation.model_state.insert(ResourceKind::GRADIENTS.0, gradient_bytes);
    simulation.model_state.sort_keys();
}

fn record_step(
    mut simulation: ResMut<Simulation>,
    metrics: Single<&Metrics, Added<Finished>>,
    ledger: Single<&Ledger, Without<Host>>,
) {
    for (name, phase) in &mut simulation.phases {
        phase.peak_bytes =
            phase.peak_bytes.max(metrics.get(&format!("memory/{name}_peak_bytes")).unwrap_or(0.0) as u64);
        phase.seconds = metrics.get(&format!("timing/{name}_s")).unwrap_or(phase.seconds);
    }
    simulation.sample_bytes = simulation.sample_bytes.max(metrics.get(SAMPLE_BYTES).unwrap_or(0.0) as u64);
    simulation.least_budget_bytes = ledger.least_budget_bytes;
    simulation.peak_host_bytes = ledger.peak_host_bytes;
    simulation.peak_disk_bytes = ledger.peak_disk_bytes;
}
