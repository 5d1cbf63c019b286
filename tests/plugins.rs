//! The job protocol, used through the public API alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tidepool::prelude::*;
use tidepool::tch::{Kind, Tensor};

use crate::support::{KL_LOSS, Trial};

/// After each step, adds the final norm's weights to a tensor of its own, and logs its mean.
struct RunningTotalPlugin;

#[derive(Resource)]
struct Total(Entity);

/// It changes before a step's update, so a stop must not save its latest value.
#[derive(Resource, Clone, Default, serde::Serialize, serde::Deserialize)]
struct StepsOpened(u32);

struct CreateTotal(Entity);

struct AddToTotal {
    weights: Entity,
    total: Entity,
}

impl Plugin for RunningTotalPlugin {
    fn build(&self, app: &mut App) {
        let saved = Saved::new("total.safetensors", [("total".into(), vec![32])]);
        let total = app
            .world_mut()
            .spawn((Name::new("running total"), Footprint::new(ResourceKind("total"), 32 * 4), saved))
            .id();
        app.insert_resource(Total(total))
            .register_kernel(|&CreateTotal(total), context| {
                context.create(total, Tensor::zeros(32, (Kind::Float, context.device())))
            })
            .register_kernel(|stage: &AddToTotal, context| {
                let mut total = context.tensor_mut(stage.total)?;
                total += context.tensor(stage.weights)?;
                context.metrics().add("total/mean", total.mean(None).double_value(&[]));
                Ok(())
            })
            .init_resource::<StepsOpened>()
            .save_resource::<StepsOpened>("steps_opened")
            .add_systems(Update, (create_total, add_to_total).chain().in_set(AdvanceSystems::Record));
    }
}

fn create_total(
    mut commands: Commands,
    step: Single<(Entity, &Step, &mut Metrics), Added<Step>>,
    policy: Single<&Model, With<Policy>>,
    (total, mut opened): (Res<Total>, ResMut<StepsOpened>),
) {
    let (entity, step, mut metrics) = step.into_inner();
    opened.0 += 1;
    metrics.set("total/opened", opened.0.into());
    if step.is_first {
        let stage = Stage::new(CreateTotal(total.0)).needs(Access::Create, [total.0]);
        commands.spawn((Job::new("total", policy.device, [stage]), PartOf(entity)));
    }
}

fn add_to_total(
    mut commands: Commands,
    step: Single<(Entity, &Step), Added<Trained>>,
    policy: Single<&Model, With<Policy>>,
    total: Res<Total>,
) {
    let weights = policy.weights.get(Shard::Head);
    let total = total.0;
    let stage = Stage::new(AddToTotal { weights, total }).needs(Access::Read, [weights]).needs(Access::Write, [total]);
    if !step.1.is_first {
        commands.spawn((Job::new("total", policy.device, [stage]), PartOf(step.0)));
    }
}

#[test]
fn a_plugins_tensors_and_plain_state_survive_a_stop_at_any_moment() {
    let trial = || {
        Trial::new("qwen2").set_all(&[
            "steps=6",
            "data.eval=builtin:sums/eval.jsonl",
            "eval=(every_steps: 3, max_new_tokens: 2)",
        ])
    };
    let with_total = |app: &mut App| {
        app.add_plugins(RunningTotalPlugin);
    };
    let broken = trial();
    // A step that has begun to change saved tensors goes on until it is whole. Any other is dropped.
    for (step, phase, saved) in
        [(2, "generate", 1), (3, "reward", 2), (3, "eval", 3), (5, "total", 5), (6, "export", 6)]
    {
        let stop = move |jobs: Query<&Job, Added<Job>>, current: Single<&Step>, stop: Res<Stop>| {
            if current.number == step && jobs.iter().any(|job| job.phase == phase) {
                stop.request("the test says so");
            }
        };
        // Runs until it is interrupted, so that the job cannot win the race with the stop.
        struct Linger;
        let linger = move |mut jobs: Query<&mut Job, Added<Job>>, current: Single<&Step>| {
            for mut job in jobs.iter_mut().filter(|job| current.number == step && job.phase == "export") {
                job.stages.insert(1, Stage::new(Linger));
            }
        };
        let ended = broken.try_run_with(|app| {
            with_total(app);
            app.add_systems(Update, (stop.in_set(TickSystems::Report), linger.in_set(TickSystems::Claim)));
            app.register_kernel(|Linger, context| {
                loop {
                    context.keep_going()?;
                    std::thread::yield_now();
                }
            });
        });
        assert!(ended.unwrap_err().is::<tidepool::Stopped>(), "{phase}");
        assert_eq!(broken.checkpoints().last(), Some(&format!("step_{saved}")), "{phase}");
    }
    assert!(!broken.path("out/model").exists());
    broken.run_with(with_total).assert_same_run(&trial().run_with(with_total));
}

/// Adds the stage that `make` gives to the end of each step's `train` job.
fn after_gradients(make: fn(&mut Commands, &Model) -> Stage) -> impl FnOnce(&mut App) {
    move |app| {
        let extend = move |mut commands: Commands,
                           mut jobs: Query<&mut Job, Added<Job>>,
                           policy: Single<&Model, With<Policy>>| {
            for mut job in jobs.iter_mut().filter(|job| job.phase == "train") {
                job.stages.push(make(&mut commands, &policy));
            }
        };
        app.add_systems(Update, extend.in_set(AdvanceSystems::Record));
    }
}

#[test]
fn a_plugin_adds_a_stage_and_a_tensor_of_its_own_to_every_step() {
    let trial = |steps| Trial::new("qwen2").set_all(&["policy.optimizer.lr=1e-2", &format!("steps={steps}")]);
    let extended = trial(3).run_with(|app| {
        app.add_plugins(RunningTotalPlugin);
    });
    let mut expected = 0.0;
    for step in 1..=3 {
        expected += trial(step).run().weights()["model.norm.weight"].mean(None).double_value(&[]);
        assert!((extended.metric(step, "total/mean") - expected).abs() < 1e-5);
        assert!(extended.metric(step, "timing/total_s") > 0.0);
    }
}

#[test]
fn a_failed_stage_names_its_cause_and_stops_all_that_follows() {
    struct Write(Entity);
    struct Panic;
    struct Unregistered;
    struct Nothing;
    fn fresh(commands: &mut Commands) -> [Entity; 1] {
        [commands.spawn((Name::new("notes"), Footprint::new(ResourceKind("notes"), 4))).id()]
    }
    let cases: [(fn(&mut Commands, &Model) -> Stage, &str); 6] = [
        (|_, model| Stage::new(Write(model.weights.get(Shard::Head))), "did not declare"),
        (
            |_, model| Stage::new(Write(model.weights.get(Shard::Head))).needs(Access::Read, model.weights.entities()),
            "did not declare",
        ),
        (|_, _| Stage::new(Panic), "`train` failed: libtorch: shape '[2]' is invalid for input of size 1"),
        (|_, _| Stage::new(Unregistered), "no kernel runs `Unregistered`"),
        (|commands, _| Stage::new(Nothing).needs(Access::Read, fresh(commands)), "no earlier stage creates `notes`"),
        (|commands, _| Stage::new(Nothing).needs(Access::Create, fresh(commands)), "did not create"),
    ];
    for (make, message) in cases {
        let trial = Trial::new("llama").set("steps=1");
        let outcome = trial.try_run_with(|app| {
            app.register_kernel(|&Write(resource), context| context.tensor_mut(resource).map(drop))
                .register_kernel(|Panic, _| {
                    let _ = Tensor::from(1).view(2);
                    Ok(())
                })
                .register_kernel(|Nothing, _| Ok(()));
            after_gradients(make)(app);
        });
        let error = format!("{:#}", outcome.unwrap_err());
        assert!(error.contains(message) && !error.contains('\n'), "{error}");
        assert!(!trial.path("out/model").exists() && trial.outcome().metrics.len() == 1);
    }
}

#[test]
fn the_world_does_not_tick_while_it_waits() {
    struct Wait;
    let ticks = Arc::new(AtomicUsize::new(0));
    let counted = ticks.clone();
    let outcome = Trial::new("llama").set("steps=1").run_with(|app| {
        app.add_systems(Update, move || {
            counted.fetch_add(1, SeqCst);
        });
        app.register_kernel(move |Wait, context| {
            let before = ticks.load(SeqCst);
            std::thread::sleep(Duration::from_millis(300));
            context.metrics().add("ticks", (ticks.load(SeqCst) - before) as f64);
            Ok(())
        });
        after_gradients(|_, _| Stage::new(Wait))(app);
    });
    // A few ticks may still be due for what ended just before. Polling would make hundreds.
    assert!(outcome.metric(1, "ticks") < 10.0, "{}", outcome.metric(1, "ticks"));
}

#[test]
fn a_step_leaves_no_entity_behind_and_versions_follow_updates() {
    let [short, long] = [1, 25].map(|steps| {
        let trial = Trial::new("llama").set_all(&[
            "algorithm=()",
            "train.updates_per_step=2",
            "data.eval=builtin:sums/eval.jsonl",
            "devices.offload=optimizer_state",
            "checkpoint.every_steps=2",
        ]);
        let mut app = trial.set(format!("steps={steps}")).try_run_with(|_| {}).unwrap();
        let world = app.world_mut();
        assert!(world.query::<&Residency>().iter(world).all(|residency| *residency != Residency::Unplaced));
        let (model, &version) = world.query_filtered::<(&Model, &WeightVersion), With<Policy>>().single(world).unwrap();
        assert!(version.0 == 2 * steps && model.weights.entities().all(|shard| world.get(shard) == Some(&version)));
        world.query::<Entity>().iter(world).count()
    });
    assert_eq!(short, long);
}

#[test]
fn a_resource_holds_the_bytes_that_its_footprint_states() {
    struct Measure(Entity, String, u64);
    fn measure_new_resources(mut jobs: Query<&mut Job, Added<Job>>, resources: Query<(&Name, &Footprint)>) {
        for mut job in &mut jobs {
            for stage in std::mem::take(&mut job.stages) {
                let created: Vec<_> =
                    stage.needs.iter().filter(|need| need.access == Access::Create).map(|need| need.resource).collect();
                job.stages.push(stage);
                job.stages.extend(created.into_iter().map(|resource| {
                    let (name, footprint) = resources.get(resource).unwrap();
                    Stage::new(Measure(resource, name.to_string(), footprint.bytes)).needs(Access::Read, [resource])
                }));
            }
        }
    }
    for precision in ["policy.precision=F32", "policy.precision=Bf16"] {
        let outcome = Trial::new("qwen3")
            .set_all(&[precision, "algorithm=(entropy_loss: (args: (entropy_coef: 0.1)))", KL_LOSS])
            .run_with(|app| {
                app.add_systems(Update, measure_new_resources.in_set(AdvanceSystems::Record));
                app.register_kernel(|Measure(resource, name, stated), context| {
                    let held: usize = context
                        .read(*resource)?
                        .tensors
                        .iter()
                        .map(|tensor| tensor.numel() * tensor.kind().elt_size_in_bytes())
                        .sum();
                    anyhow::ensure!(held as u64 == *stated, "{name} holds {held} bytes, not {stated}");
                    context.metrics().add("measured", 1.0);
                    Ok(())
                });
            });
        assert!(outcome.metric(0, "measured") > 10.0 && outcome.metric(1, "measured") > 10.0);
    }
}
