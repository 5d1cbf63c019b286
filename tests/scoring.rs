//! A plugin that scores samples of its own, through the public API alone.

use tidepool::Plan;
use tidepool::anyhow::Result;
use tidepool::prelude::*;
use tidepool::scoring::{Need, Sample, Samples, ScoreRequest, Scored, Scoring};

use crate::library_ranks::with_ranks;
use crate::support::{KL_LOSS, Outcome, Rollout, Trial, Twin, model_folder};

const PROBE: &str = "plugins.probe.sequences=[[5, 6, 7, 8, 9], [10, 11, 12], [13, 14, 15, 16]]";
const COLUMNS: [Need; 3] = [Need::OldLogprobs, Need::ReferenceLogprobs, Need::Values];

/// After every step, scores each sequence from its third token on, and logs the sum of each column.
#[derive(Resource, Clone, serde::Serialize, serde::Deserialize)]
struct ProbePlugin {
    sequences: Vec<Vec<u32>>,
}

/// The entity that waits for the scores.
#[derive(Component)]
struct Probe(Samples);

impl Plugin for ProbePlugin {
    fn build(&self, app: &mut App) {
        let systems = (request_scores.pipe(record_failure), log_scores);
        app.insert_resource(self.clone()).add_systems(Update, systems.in_set(AdvanceSystems::Record));
    }
}

fn request_scores(
    mut commands: Commands,
    mut scoring: Scoring,
    plugin: Res<ProbePlugin>,
    steps: Query<Entity, Added<Whole>>,
) -> Result<()> {
    for step in &steps {
        let group = |ids: &Vec<u32>| vec![Sample::new(ids[..2].into(), ids[2..].into())];
        let samples = Samples::new(plugin.sequences.iter().map(group));
        let probe = commands.spawn((Probe(samples.clone()), PartOf(step))).id();
        scoring.request(probe, PartOf(step), &ScoreRequest::new(samples, COLUMNS).in_phase("probe"))?;
    }
    Ok(())
}

fn log_scores(mut commands: Commands, probes: Query<(Entity, &Probe, &Scored)>, mut metrics: Single<&mut Metrics>) {
    for (probe, Probe(samples), scored) in &probes {
        for column in COLUMNS {
            for (index, values) in samples.scores(scored, column).unwrap().into_iter().enumerate() {
                metrics.set(format!("probe/{column:?}/{index}"), values.iter().sum::<f32>().into());
            }
        }
        commands.entity(probe).despawn();
    }
}

fn library() -> Library {
    let mut library = Library::default();
    library.register_plugin("probe", |plugin: ProbePlugin| Ok(plugin));
    library
}

/// PPO with a KL loss has a policy, a reference and a critic.
fn ppo() -> Trial {
    let descent = ["policy.optimizer=(kind: Sgd, lr: 1.0)", "critic.optimizer=(kind: Sgd, lr: 0.1)"];
    Trial::new("llama").set_all(&["steps=1", r#"algorithm=(name: "ppo")"#, KL_LOSS, PROBE]).set_all(&descent)
}

fn run(trial: Trial) -> Result<Outcome> {
    trial.run_with_library(|own| *own = library(), |_| {})?;
    Ok(trial.outcome())
}

#[test]
fn a_plugin_reads_what_the_policy_the_reference_and_the_critic_make_of_its_samples() {
    let outcome = run(ppo()).unwrap();
    let reference = Twin::load(&model_folder("llama"));
    let policy = Twin::load(&outcome.folder.join("model"));
    for (index, ids) in [&[5, 6, 7, 8, 9][..], &[10, 11, 12], &[13, 14, 15, 16]].into_iter().enumerate() {
        let logged = |step, column: Need| outcome.metric(step, &format!("probe/{column:?}/{index}"));
        let expected = |twin: &Twin| {
            let rollout = Rollout::new(0, &ids[..2], ids[2..].into(), 0.0);
            twin.score(&[rollout], 1.0)[0].logprobs.sum(None).double_value(&[])
        };
        assert!((logged(1, Need::ReferenceLogprobs) - expected(&reference)).abs() < 1e-4);
        assert!((logged(1, Need::OldLogprobs) - expected(&policy)).abs() < 1e-4);
        assert!((expected(&policy) - expected(&reference)).abs() > 1e-3, "the policy has to have moved");
        // A new value head is 0, and one update moves it.
        assert!(logged(0, Need::Values) == 0.0 && logged(1, Need::Values) != 0.0);
    }
    assert!(outcome.metric(1, "timing/probe_s") > 0.0);
}

#[test]
fn a_plan_counts_a_plugins_passes() {
    let flops = |trial: Trial| {
        let plan = Plan::with_library(&trial.config(), None, &library()).unwrap();
        plan.to_json()["phases"]["probe"]["flops"].as_u64().unwrap()
    };
    let longer = format!("plugins.probe.sequences=[{:?}]", [7; 100]);
    assert!(flops(ppo()) > 0 && flops(ppo().set(longer)) > 2 * flops(ppo()));
}

#[test]
fn two_ranks_get_the_scores_that_one_gets() {
    with_ranks(library(), |launcher| {
        let single = run(ppo()).unwrap();
        let spread = ppo().set("devices.shard_weights=true");
        launcher.run(&spread, 2);
        let spread = spread.outcome();
        for key in COLUMNS.iter().flat_map(|column| (0..3).map(move |index| format!("probe/{column:?}/{index}"))) {
            assert!((spread.metric(1, &key) - single.metric(1, &key)).abs() < 1e-4, "{key}");
        }
    });
}

#[test]
fn a_request_that_cannot_be_met_says_why() {
    for (trial, expected) in [
        (Trial::new("llama").set(PROBE), "no model of this run gives the column `ReferenceLogprobs`"),
        (ppo().set("plugins.probe.sequences=[[5, 6]]"), "at least one token"),
        (ppo().set("plugins.probe.sequences=[[5, 6, 999999]]"), "has the token 999999"),
    ] {
        let message = format!("{:#}", run(trial).err().expect(expected));
        assert!(message.contains(expected), "{message}");
    }
}
