//! An engine in another program. The trainer checks it with a probe, and saves the run if it fails.

use std::sync::Arc;

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{Commands, Entity, IntoScheduleConfigs, On, Res, Resource};
use tidepool_api::algorithm::{Need, Sample};
use tidepool_api::device::to_vec;
use tidepool_api::device::{RegisterKernel, StageContext};
use tidepool_api::model::Model;
use tidepool_api::train::{PassSettings, ScoreColumns, SimulationScale};
use tidepool_api::updates::{GenerationServer, Probe, Unreachable};
use tidepool_api::world::{Access, RunEnded, Stage, Stop, TickSystems};

use crate::pipeline::scoring::Scorer;

/// Has a server generate, in place of the ranks.
#[derive(Resource, Clone)]
pub struct ServerPlugin {
    /// The connection to the server. Only rank 0 of a real run has one.
    pub server: Option<Arc<dyn GenerationServer>>,
    /// The tokens that the server and the trainer both score, at least two.
    pub probe: Vec<u32>,
}

/// Hands the server the trainer's scores.
struct ExpectProbe(Entity);

impl Plugin for ServerPlugin {
    fn build(&self, app: &mut App) {
        let plugin = self.clone();
        app.insert_resource(self.clone())
            .register_kernel(move |&ExpectProbe(column), context| plugin.expect(column, context))
            .add_systems(Update, stop_waiting.run_if(is_stopping).in_set(TickSystems::Report))
            .add_observer(|_: On<RunEnded>, plugin: Res<ServerPlugin>| stop_waiting(plugin));
    }
}

impl ServerPlugin {
    /// The stages that score the probe with the policy as it is now.
    pub(super) fn probe_stages(
        &self,
        commands: &mut Commands,
        model: &Model,
        scorer: &Scorer,
        step: Entity,
    ) -> Vec<Stage> {
        let sample = Sample::new(self.probe[..1].into(), self.probe[1..].into());
        let (columns, creation) = ScoreColumns::spawn(commands, step, [Need::OldLogprobs], sample.response.len());
        let scorer = Scorer { pass: PassSettings { temperature: 1.0, ..scorer.pass }, ..scorer.clone() };
        let share = scorer.limits.share(&Arc::from([sample]), &[0], &model.mesh.replicas, SimulationScale::default());
        let passes = scorer.passes(commands, model, &share, &columns);
        let column = columns.0[&Need::OldLogprobs];
        let expect = Stage::new(ExpectProbe(column)).needs(Access::Consume, [column]);
        [creation].into_iter().chain(passes).chain(columns.share(&model.mesh.replicas)).chain([expect]).collect()
    }

    fn expect(&self, column: Entity, context: &StageContext<'_>) -> Result<()> {
        if let Some(server) = &self.server {
            server.expect(Probe { ids: self.probe.clone(), logprobs: to_vec(&context.tensor(column)?) });
        }
        Ok(())
    }
}

/// Whatever stops the run may have stopped the server too, and the checkpoint must not wait for that.
fn stop_waiting(plugin: Res<ServerPlugin>) {
    plugin.server.iter().for_each(|server| server.stop_waiting());
}

fn is_stopping(stop: Res<Stop>) -> bool {
    stop.requested().is_some()
}

/// The trainer's state is sound whatever the server has done, so the run is saved.
pub(crate) fn stop_for_server(stop: &Stop, error: &anyhow::Error) {
    if error.is::<Unreachable>() { stop.request(format!("{error:#}")) } else { stop.fail(format!("{error:#}")) }
}
