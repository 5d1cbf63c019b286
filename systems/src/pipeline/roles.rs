//! The markers that say which of a run's models an entity is.

use bevy_ecs::prelude::*;

/// A marker of one of the models.
pub trait Role: Component + Default {
    /// Its entity's name, its section in the config, and its folder in a checkpoint.
    const NAME: &str;
    /// The phase in which it is created.
    const LOAD_PHASE: &str;
}

macro_rules! roles {
    ($($(#[$doc:meta])* $role:ident = $name:literal,)*) => {$(
        $(#[$doc])*
        #[derive(Component, Debug, Default, Clone)]
        pub struct $role;

        impl Role for $role {
            const NAME: &str = $name;
            const LOAD_PHASE: &str = concat!("load_", $name);
        }
    )*};
}

roles! {
    /// Marks the model that generates and is trained.
    Policy = "policy",
    /// Marks the policy as it was before step 1.
    Reference = "reference",
    /// Marks the model that estimates values.
    Critic = "critic",
    /// Marks the model that distillation imitates.
    Teacher = "teacher",
    /// Marks the model that scores completions.
    RewardModel = "reward_model",
}
