//! Saves the run in the background, and restores it.
//!
//! A save is one stage that streams every [`Saved`](tidepool_api::world::Saved) resource. So it copies nothing on the
//! device, reads each resource from the tier where it lies, and holds up only a stage that would change one before it
//! is written.

pub(crate) mod code_failure;
pub(crate) mod completion;
mod disk_thread;
pub(crate) mod export;
pub(crate) mod restore;
mod save;
pub(crate) mod settings;
mod shared;
pub(crate) mod state;
pub(crate) mod stop;
mod write;

use bevy_app::{App, Plugin, Startup, Update};
use bevy_ecs::prelude::*;
use tidepool_api::device::RegisterKernel;
use tidepool_api::world::{AdvanceSystems, TickSystems, record_failure};

use self::settings::CheckpointPlugin;
use self::state::SaveResource;

impl Plugin for CheckpointPlugin {
    fn build(&self, app: &mut App) {
        let systems = (
            save::note_milestone,
            save::collect_outcomes,
            save::rank_step,
            save::start_save.pipe(record_failure),
            save::report_last_failure.pipe(record_failure),
        );
        app.insert_resource(self.clone())
            .init_resource::<save::Scores>()
            .save_resource::<save::Scores>("scores")
            .init_resource::<save::Milestones>()
            .save_resource::<save::Milestones>("milestones")
            .register_kernel(write::stream_resources)
            .add_systems(Startup, save::start.pipe(record_failure))
            .add_systems(Update, state::take_snapshot.in_set(AdvanceSystems::Snapshot))
            .add_systems(Update, systems.chain().in_set(TickSystems::Save));
    }
}
