//! Reinforcement-learning post-training for language models.
//!
//! A run is a [`bevy_ecs`] world. [`Setup`] checks a [`Config`] and gives the plugins that carry it out; add your own,
//! then [`run`] the app.
//!
//! ```no_run
//! use tidepool::prelude::*;
//!
//! # fn main() -> anyhow::Result<()> {
//! let setup = Setup::new(&Config::quick_start(&[])?, None)?;
//! tidepool::run(App::new().add_plugins(setup.plugins()))
//! # }
//! ```
//!
//! What this crate exports is the public API. The `tidepool-*` crates behind it are internal.

mod plugins;
mod run_folder;
mod setup;
mod shapes;

pub use setup::Setup;
pub use tidepool_config::{Config, InputError};
pub use tidepool_world::run;
pub use {bevy_app, bevy_ecs, tch};

/// What a plugin needs.
pub mod prelude {
    pub use bevy_app::{App, AppExit, Plugin, Update};
    pub use bevy_ecs::prelude::*;
    pub use tidepool_device::{Contents, RegisterKernel, StageContext};
    pub use tidepool_model::{Model, Shard};
    pub use tidepool_systems::Policy;
    pub use tidepool_world::{
        Access, AdvanceSystems, Finished, Footprint, Job, Metrics, PartOf, Residency, ResourceKind, Stage, Step,
        TickSystems, Trained, Waker, WeightVersion, record_failure,
    };

    pub use crate::{Config, Setup};
}
