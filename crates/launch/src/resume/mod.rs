//! Resuming and branching. [`Start`] fills a config in from the run that it continues, before it is resolved, and
//! afterwards checks that the two are the same run.

mod comparison;
mod encodings;
mod errors;
mod former_defaults;
mod hub_inputs;
mod lineage;
mod logs;
mod reference;
mod restarts;
mod restoring;
mod settings;
mod start;

pub use self::errors::{AlreadyFinished, NothingTrained};
pub use self::hub_inputs::hub_rules;
pub use self::logs::prepare_logs;
pub use self::restoring::plan_restoring;
pub use self::start::Start;
