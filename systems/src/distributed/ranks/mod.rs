//! Keeps the ranks' worlds in step.
//!
//! Every rank runs the same systems on the same plain data: prompts, rewards, the buffer and the cut into updates. Only
//! the work on tensors is divided. What one rank learns alone, it tells the others in an exchange on the host's thread:
//! its completions after each round, and its metrics and any request to stop in each [`step_sync`].

pub(crate) mod peers;
mod step_sync;

use std::sync::Arc;

use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::{Commands, IntoScheduleConfigs, On, Res, any_with_component};
use tidepool_api::device::{Kernels, RegisterKernel};
use tidepool_api::distributed::Cluster;
use tidepool_api::world::{AdvanceSystems, Halted, RunEnded, Stop};

use self::peers::{Abandoned, AgreedStop, Peers};
use crate::pipeline::steps::advance_step;

/// Has this rank agree with the others.
#[derive(Clone)]
pub struct RanksPlugin {
    /// The connection to all the ranks.
    pub cluster: Arc<Cluster>,
}

impl Plugin for RanksPlugin {
    fn build(&self, app: &mut App) {
        // A job's last stage waits for the GPU, so no job that had a failed collective is taken for a success.
        let cluster = self.cluster.clone();
        app.world_mut().get_resource_or_init::<Kernels>().set_fault_check(move || cluster.check());

        let stop = app.world().resource::<Stop>().clone();
        let syncs = (step_sync::apply_reports, step_sync::start_sync).chain().before(advance_step);
        let note_stop = |mut commands: Commands| commands.insert_resource(AgreedStop::Now);
        app.insert_resource(Peers::new(self.cluster.clone(), stop))
            .register_kernel(step_sync::exchange_reports)
            .add_systems(Update, syncs.in_set(AdvanceSystems::Step))
            .add_systems(Update, note_stop.run_if(any_with_component::<Abandoned>).in_set(AdvanceSystems::Retire))
            .add_observer(wait_for_other_ranks);
    }
}

/// A launcher kills the rest when one rank ends, so none may end while another is still saving.
fn wait_for_other_ranks(ended: On<RunEnded>, peers: Res<Peers>, halted: Option<Res<Halted>>) {
    if ended.message.is_none() || halted.is_some() {
        let _ = peers.cluster.everyone.exchange("end the run", &());
    }
    peers.cluster.abandon();
}
