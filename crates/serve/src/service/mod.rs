//! A model that completes prompts as they come. Its world has one job, which lasts until the weights are replaced.

mod choices;
mod driver;
mod reload;

use std::sync::Arc;

use anyhow::{Context, Result};
use bevy_app::{App, Update};
use bevy_ecs::prelude::{Added, Commands, Component, Entity, IntoScheduleConfigs, Name, Single, With, Without};
use crossbeam_channel::Sender;
use serde_json::{Value, json};
use tidepool_config::{ByteSize, Run, input_error};
use tidepool_data::Tokenizer;
use tidepool_device::{RegisterKernel, SpillFolder, StageContext};
use tidepool_model::{Blueprint, Model, Network};
use tidepool_rollout::{Demand, Engine, EngineLimits, Generation, Sampling, StopStrings};
use tidepool_systems::{CollectPlugin, PlacementPlugin, Policy, Role, StepsPlugin};
use tidepool_world::{AdvanceSystems, Device, Host, Job, PartOf, Stage, Step, WeightVersion, WorldPlugin};

pub use self::choices::{Choices, Delta, Order};
use self::driver::{Ask, Driver};
pub use self::reload::Reload;
use tidepool_launch::Models;
use tidepool_launch::usual_decode_slots;
use tidepool_launch::{Hardware, Target};

/// The way to ask for completions. The model stays loaded until every copy is dropped.
#[derive(Clone)]
pub struct Service {
    pub tokenizer: Arc<Tokenizer>,
    /// The longest sequence.
    pub context: usize,
    pub network: Arc<Network>,
    /// The ids that the model embeds are below this.
    vocabulary: usize,
    /// The system message for a conversation that has none.
    system_prompt: Option<String>,
    /// The ids that end every completion.
    stop_ids: Vec<u32>,
    /// The strings that end every completion. As in training, they are part of it.
    stop_strings: Option<StopStrings>,
    asks: Sender<Ask>,
    pub reloads: Sender<Reload>,
}

/// Keeps the step open between jobs.
#[derive(Component)]
struct Serving;

/// Why generation has ended: for new weights, or for good.
#[derive(Component)]
struct Paused(Option<Reload>);

/// The world, on its thread.
pub struct Running(std::thread::JoinHandle<Result<()>>);

impl Running {
    /// Waits for it to end, which it does when the service is dropped or on an error.
    pub fn join(self) -> Result<()> {
        self.0.join().ok().context("the engine's thread panicked")?
    }
}

impl Service {
    /// Returns once the policy of `run` is loaded.
    pub fn start(mut run: Run, max_context: Option<usize>) -> Result<(Self, Running)> {
        let hardware = Hardware::find(&mut run, Target::Here(Default::default()))?;
        let models = Models::of_policy(&mut run, &hardware, Vec::new())?;
        models.require_trained_bases()?;
        let tokenizer = models.require_tokenizer()?;
        let network = models.policy.network.clone();
        let widest = Sampling {
            temperature: 1.0,
            top_k: None,
            top_p: 0.5,
            min_p: 0.0,
            max_new_tokens: 1,
            stop_ids: Vec::new(),
            stop_strings: None,
            alternatives: 1,
        };
        let (limits, context) = fit(&network, &widest, hardware.budget.device_bytes, max_context)?;
        let blueprint = Blueprint {
            network: network.clone(),
            origin: Arc::new(models.policy.open_origin(run.seed)?),
            mesh: Arc::default(),
        };

        let ((asks, queue), (announce, loaded)) = (crossbeam_channel::unbounded(), crossbeam_channel::bounded(1));
        let (reloads, waiting_reloads) = crossbeam_channel::unbounded();
        let driver = Driver::new(queue, waiting_reloads);
        let driver = Arc::new(move |engine: &mut Engine<'_>, context: &mut StageContext<'_>| {
            let _ = announce.try_send(());
            driver.drive(engine, context).map(|reload| context.output(Paused(reload)))
        });
        let generate = Arc::new(move |commands: &mut Commands, model: &Model, loads: Vec<Stage>, serving: Entity| {
            let demand = Demand {
                tokens: usize::MAX >> 32,
                given_tokens: usize::MAX,
                longest: context,
                completions: usize::MAX,
            };
            let generation =
                Generation { model: model.clone(), driver: driver.clone(), demand, sampling: widest.clone(), limits };
            let stages = loads.into_iter().chain(generation.stages(commands, WeightVersion::default()));
            commands.spawn(Job::new("generate", model.device, stages).about(serving));
        });
        let generate_again = generate.clone();
        let start = move |mut commands: Commands,
                          step: Single<Entity, Added<Step>>,
                          device: Single<Entity, (With<Device>, Without<Host>)>| {
            let owner = commands.spawn((Name::new(Policy::NAME), Policy)).id();
            let (model, loads) = Model::spawn(&mut commands, owner, &blueprint, *device, None);
            let serving = commands.spawn((Serving, PartOf(*step))).id();
            generate(&mut commands, &model, loads, serving);
            commands.entity(owner).insert(model);
        };
        let go_on =
            move |mut commands: Commands, paused: Single<(Entity, &Paused)>, model: Single<&Model>| match *paused {
                (serving, Paused(Some(reload))) => {
                    commands.entity(serving).remove::<Paused>();
                    generate_again(&mut commands, &model, vec![reload.stage(&model)], serving);
                }
                (serving, Paused(None)) => commands.entity(serving).despawn(),
            };
        let world = move || {
            let (mut app, devices) = (App::new(), hardware.plugin(SpillFolder(std::env::temp_dir())));
            app.add_plugins((WorldPlugin, PlacementPlugin, devices, CollectPlugin, StepsPlugin { steps: 0..=0 }))
                .add_plugins((tidepool_model::register_kernels, tidepool_rollout::register_kernels))
                .register_kernel(reload::replace_weights)
                .add_systems(Update, (start, go_on).in_set(AdvanceSystems::Models));
            tidepool_world::run(&mut app)
        };
        let running =
            Running(std::thread::Builder::new().name("world".into()).spawn(world).context("cannot start a thread")?);
        match loaded.recv() {
            Ok(()) => {
                let vocabulary = network.architecture.vocab_size as usize;
                let service = Self {
                    stop_ids: [tokenizer.end_of_sequence_ids(), &run.rollout.stop_token_ids].concat(),
                    stop_strings: models.stop_strings(&run.rollout.stop),
                    system_prompt: run.data.system_prompt,
                    tokenizer,
                    context,
                    network,
                    vocabulary,
                    asks,
                    reloads,
                };
                Ok((service, running))
            }
            Err(_) => running.join().and(Err(anyhow::anyhow!("the engine ended before it was ready"))),
        }
    }

    /// The system prompt that the model was trained with, as a message.
    pub fn system_message(&self) -> Option<Value> {
        self.system_prompt.as_ref().map(|text| json!({"role": "system", "content": text}))
    }
}

/// The most slots and the longest context that fit `budget` beside the weights.
fn fit(
    network: &Network,
    sampling: &Sampling,
    budget: u64,
    max_context: Option<usize>,
) -> Result<(EngineLimits, usize)> {
    let max_positions = network.architecture.max_positions;
    let (spare, mut context) = (budget.saturating_sub(network.bytes()), max_context.unwrap_or(max_positions));
    if !(2..=max_positions).contains(&context) {
        return Err(input_error!("--max-context must be from 2 to the model's {max_positions}, not {context}"));
    }
    // On a CPU, the rest of memory is better left to others.
    let most_cache_bytes = if network.is_on_gpu { u64::MAX } else { 2 << 30 };
    let mut slots = usual_decode_slots(network, budget);
    loop {
        let limits =
            EngineLimits { decode_slots: slots, kv_cache_tokens: 0, prompt_tokens_per_pass: (8 * slots).max(32) };
        let room = spare.saturating_sub(limits.scratch_bytes(network, sampling, context));
        if room >= EngineLimits::cache_bytes(network, context).max(if slots > 1 { spare / 2 } else { 0 }) {
            return Ok((
                EngineLimits {
                    kv_cache_tokens: context.max(EngineLimits::cache_tokens(network, room.min(most_cache_bytes))),
                    ..limits
                },
                context,
            ));
        } else if slots > 1 {
            slots /= 2;
        } else if max_context.is_none() && context > 256 {
            (context, slots) = (context / 2, 64);
        } else {
            let (weights, budget) = (ByteSize(network.bytes()), ByteSize(budget));
            return Err(input_error!(
                "the model's {weights} and a context of {context} tokens do not fit in {budget}; raise `--memory`, lower `--max-context`, or use `--dtype bf16`"
            ));
        }
    }
}
