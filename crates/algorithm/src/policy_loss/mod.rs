//! The main term of the policy's loss.

mod clipped;
mod function;
mod mixed;
mod supervised;
mod weighted;

use tidepool_config::Registry;

use self::function::Losses;
pub use self::function::PolicyLossFn;

pub(crate) fn policy_losses() -> Losses {
    let mut registry = Registry::new("policy loss");
    registry.register("python", crate::python::loss::build);
    clipped::register(&mut registry);
    weighted::register(&mut registry);
    supervised::register(&mut registry);
    mixed::register(&mut registry);
    registry
}
