//! From rewards and scores to advantages.

mod clipping;
mod distillation;
mod episode;
mod function;
mod group;
mod token;

use tidepool_config::{NoArgs, Registry};

use self::function::Advantages;
pub use self::function::{AdvantageContext, AdvantageFn};
pub use self::group::baseline_of;

pub(crate) fn advantage_fns() -> Advantages {
    let mut registry = Registry::new("advantage");
    registry.register("none", |NoArgs| Ok(None));
    registry.register("python", crate::python::advantage::build);
    group::register(&mut registry);
    episode::register(&mut registry);
    token::register(&mut registry);
    distillation::register(&mut registry);
    clipping::register(&mut registry);
    registry
}
