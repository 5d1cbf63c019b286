//! The placement system, on simulated devices that fail if the budget is exceeded or a stage lacks its current data.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use tidepool::bevy_app::Startup;
use tidepool::bevy_ecs::schedule::{LogLevel, ScheduleBuildSettings};
use tidepool::prelude::*;
use tidepool_device::{Backend, Kernels, SimulatedDevice, Speed};
use tidepool_systems::{CollectPlugin, DevicesPlugin, Ledger, PlacementPlugin, StepsPlugin};
use tidepool_world::{Budget, JobProgress, Movement, Placement, WorldPlugin};

use crate::support::{Trial, seeded};

/// Resources are numbered, and a stage is its needs and its scratch.
type Script = Vec<(Vec<(usize, Access)>, u64)>;

/// One device's work. Each step publishes its jobs together.
#[derive(Debug, Clone, Default)]
struct Program {
    resources: Vec<(u64, Option<Pinning>, Option<Claim>)>,
    steps: Vec<Vec<Script>>,
    host_bytes: u64,
}

#[derive(Resource)]
struct Pool(Vec<(Program, u64)>);

/// A device, the index of its program, and the entities of that program's resources.
#[derive(Component)]
struct Running(usize, Vec<Entity>);

/// The first device's placements, with resources by number.
#[derive(Resource, Default)]
struct Record(Vec<Placement>);

impl Program {
    /// What its hungriest stage needs, worked out without the scheduler.
    fn largest_stage_bytes(&self) -> u64 {
        let mut live_pinned = Vec::new();
        let stage_bytes = |(needs, scratch): &(Vec<(usize, Access)>, u64)| {
            let mut held: Vec<_> = needs
                .iter()
                .filter(|need| need.1.is_on_device())
                .map(|&(resource, _)| resource)
                .chain(live_pinned.iter().copied())
                .collect();
            held.sort_unstable();
            held.dedup();
            live_pinned =
                held.iter().copied().filter(|&one| self.resources[one].1 == Some(Pinning::OnDevice)).collect();
            live_pinned.retain(|&one| !needs.contains(&(one, Access::Consume)));
            scratch + held.iter().map(|&resource| self.resources[resource].0).sum::<u64>()
        };
        self.steps.iter().flatten().flatten().map(stage_bytes).max().unwrap_or(0)
    }
}

/// Runs each program on a device of its own, under the budget beside it.
fn run(pool: Vec<(Program, u64)>) -> anyhow::Result<App> {
    let last_step = pool.iter().map(|(program, _)| program.steps.len()).max().unwrap() as u64;
    let unused =
        DevicesPlugin { name: "unused".into(), budget: Budget::default(), real: None, simulated_speed: Speed::NOMINAL };
    let mut app = App::new();
    app.add_plugins((WorldPlugin, PlacementPlugin, unused, CollectPlugin, StepsPlugin { steps: 0..=last_step }))
        .insert_resource(Pool(pool))
        .init_resource::<Kernels>()
        .init_resource::<Record>()
        .add_systems(Startup, spawn_pool)
        .add_systems(Update, publish_jobs.in_set(AdvanceSystems::Train))
        .add_systems(Update, record_placements.in_set(TickSystems::Report));
    tidepool::run(&mut app).map(|()| app)
}

fn spawn_pool(mut commands: Commands, pool: Res<Pool>, waker: Res<Waker>) {
    for (index, (program, device_bytes)) in pool.0.iter().enumerate() {
        let resources = program.resources.iter().map(|&(bytes, pinning, claim)| {
            let mut resource = commands.spawn(Footprint::new(ResourceKind("test"), bytes));
            pinning.map(|pinning| resource.insert(pinning).id());
            claim.map(|claim| resource.insert(claim).id());
            resource.id()
        });
        let running = Running(index, resources.collect());
        let budget = Budget { device_bytes: *device_bytes, host_bytes: program.host_bytes };
        commands.spawn((
            Device::default(),
            budget,
            Backend(Box::new(SimulatedDevice::new(budget, Speed::NOMINAL, waker.clone()))),
            running,
        ));
    }
}

fn publish_jobs(
    mut commands: Commands,
    pool: Res<Pool>,
    devices: Query<(Entity, &Running)>,
    step: Single<(Entity, &Step), Added<Step>>,
) {
    for (device, Running(index, resources)) in &devices {
        for script in pool.0[*index].0.steps.get(step.1.number as usize).into_iter().flatten() {
            let stage = |(needs, scratch): &(Vec<(usize, Access)>, u64)| {
                needs.iter().fold(Stage::new(()).costs(0, *scratch), |stage, &(resource, access)| {
                    stage.needs(access, [resources[resource]])
                })
            };
            commands.spawn((Job::new("work", device, script.iter().map(stage)), PartOf(step.0)));
        }
    }
}

fn record_placements(mut record: ResMut<Record>, jobs: Query<(&Job, &JobProgress), Added<Job>>) {
    let mut jobs: Vec<_> = jobs.iter().collect();
    jobs.sort_by_key(|(job, _)| job.ticket());
    record.0.extend(jobs.iter().flat_map(|(_, progress)| progress.placements.clone()));
}

/// Random stages over random resources. The last step reads whatever is left, so a lost resource cannot go unnoticed.
fn program() -> impl Strategy<Value = Program> {
    let pinning =
        prop_oneof![12 => Just(None), 1 => Just(Some(Pinning::OnDevice)), 2 => Just(Some(Pinning::Offloaded))];
    let claim = prop_oneof![Just(None), Just(Some(Claim::Next)), Just(Some(Claim::Later))];
    let bytes = prop_oneof![1 => Just(0_u64), 6 => 1..50_u64, 2 => 50..400_u64];
    let stage = (vec((any::<Index>(), 0..10_u8), 0..4), prop_oneof![Just(0_u64), 0..100_u64]);
    (vec((bytes, pinning, claim), 1..40), vec(vec(vec(stage, 1..25), 1..4), 1..4), prop_oneof![Just(0_u64), 0..600_u64])
        .prop_map(|(resources, steps, host_bytes)| {
            let mut last_access = vec![None; resources.len()];
            let mut stage = |(picks, scratch): (Vec<(Index, u8)>, u64)| {
                let mut needs: Vec<(usize, Access)> = Vec::new();
                for (pick, roll) in picks {
                    let resource = pick.index(last_access.len());
                    let access = match (last_access[resource], roll) {
                        (Some(Access::Consume), _) => continue,
                        _ if needs.iter().any(|&(other, _)| other == resource) => continue,
                        (None, _) => Access::Create,
                        (_, 0) => Access::Consume,
                        (_, 1..5) => Access::Write,
                        (_, 5) => Access::Stream,
                        (_, 6) if resources[resource].1 != Some(Pinning::OnDevice) => Access::Fetch,
                        _ => Access::Read,
                    };
                    last_access[resource] = Some(access);
                    needs.push((resource, access));
                }
                (needs, scratch)
            };
            let mut steps: Vec<Vec<Script>> = steps
                .into_iter()
                .map(|jobs| jobs.into_iter().map(|job| job.into_iter().map(&mut stage).collect()).collect())
                .collect();
            let survivors =
                (0..resources.len()).filter(|&one| last_access[one].is_some_and(|access| access != Access::Consume));
            steps.push(vec![survivors.map(|resource| (vec![(resource, Access::Read)], 0)).collect()]);
            Program { resources, steps, host_bytes }
        })
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_pool_finishes_within_any_budget_from_its_largest_stage_up(pool in vec((program(), prop_oneof![Just(0_u64), 0..800_u64]), 1..4)) {
        let least: Vec<_> = pool.iter().map(|(program, _)| program.largest_stage_bytes()).collect();
        let mut budgeted: Vec<_> = pool.into_iter().zip(&least).map(|((program, spare), least)| (program, least + spare)).collect();
        let mut app = run(budgeted.clone()).map_err(|error| TestCaseError::fail(format!("{error:#}")))?;
        for (Running(index, _), ledger) in app.world_mut().query::<(&Running, &Ledger)>().iter(app.world()) {
            prop_assert_eq!(ledger.least_budget_bytes, least[*index]);
        }
        if least[0] > 0 {
            budgeted[0].1 = least[0] - 1;
            prop_assert!(run(budgeted).is_err_and(|error| error.to_string().contains("raise `devices.memory`")));
        }
    }
}

/// The transfers that begin before each stage, as text, and how many each waits for.
fn moves(sizes: &[u64], budget: u64, script: &[(usize, Access)]) -> Vec<(String, u64)> {
    let resources = sizes.iter().map(|&bytes| (bytes, None, None)).collect();
    let steps = vec![vec![script.iter().map(|&need| (vec![need], 0)).collect()]];
    let mut app = run(vec![(Program { resources, steps, host_bytes: 0 }, budget)]).unwrap();
    let entities = app.world_mut().query::<&Running>().single(app.world()).unwrap().1.clone();
    let describe = |placement: &Placement| {
        let words = placement.before.iter().map(|transfer| {
            let verb = match transfer.movement {
                Movement::Store(_) => "store",
                Movement::Drop => "drop",
                Movement::Load(_) => "load",
                Movement::Forget => "forget",
                Movement::Stream => "stream",
            };
            format!("{verb} {}", entities.iter().position(|&one| one == transfer.resource).unwrap())
        });
        (words.collect::<Vec<_>>().join(", "), placement.awaited)
    };
    app.world().resource::<Record>().0.iter().map(describe).collect()
}

#[test]
fn the_furthest_goes_and_a_clean_copy_is_not_written_again() {
    use Access::{Create, Read};
    let script =
        [(0, Create), (1, Create), (2, Create), (0, Read), (1, Read), (0, Read), (2, Read), (0, Read), (1, Read)];
    let all: Vec<_> =
        moves(&[10; 3], 20, &script).into_iter().map(|(words, _)| words).filter(|words| !words.is_empty()).collect();
    assert_eq!(all.join(", "), "store 1, store 2, load 1, drop 1, load 2, drop 2, load 1");
}

#[test]
fn transfers_begin_early_and_only_the_stage_that_needs_them_waits() {
    use Access::{Consume, Create, Read, Write};
    let script = [
        (0, Create),
        (1, Create),
        (1, Write),
        (1, Write),
        (2, Create),
        (2, Consume),
        (1, Write),
        (1, Write),
        (0, Read),
    ];
    let expected = [("", 0), ("store 0", 0), ("", 0), ("", 0), ("", 1), ("", 1), ("load 0", 1), ("", 1), ("", 2)];
    assert_eq!(moves(&[10; 3], 20, &script), expected.map(|(words, awaited)| (words.into(), awaited)));
}

#[test]
fn the_schedule_has_no_ambiguous_order() {
    let trial = Trial::new("llama").set_all(&["algorithm=()", "data.eval=builtin:sums/eval.jsonl", "steps=1"]);
    trial.run_with(|app| {
        app.edit_schedule(Update, |schedule| {
            schedule.set_build_settings(ScheduleBuildSettings {
                ambiguity_detection: LogLevel::Error,
                ..Default::default()
            });
        });
    });
}
