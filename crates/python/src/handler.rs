//! The kinds of worker, and the Python modules that make up each.

/// A module of `tidepool_worker`: its name and its source.
pub(crate) type Module = (&'static str, &'static str);

macro_rules! modules {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../python/tidepool_worker/", $name, ".py")))),*]
    };
}

/// What every worker loads first.
pub(crate) const COMMON_MODULES: &[Module] = modules!("reaper", "protocol", "later_imports", "user_code", "images");

/// What a worker is for.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Handler {
    /// The reward functions of one file or module.
    Reward,
    /// The `math` reward, which calls math-verify.
    Math,
    /// An environment, or tools.
    Environment,
    /// An agent that is a function of the user's.
    Agent,
    /// An agent that plays an environment of the `verifiers` library.
    Verifiers,
    /// An agent that plays against an OpenEnv server.
    OpenEnv,
    /// An advantage function.
    Advantage,
    /// A policy loss.
    Loss,
    /// Logging to Weights & Biases.
    Wandb,
}

impl Handler {
    /// The modules that it needs beside the common ones. The last has the class `Handler`.
    pub(crate) fn modules(self) -> &'static [Module] {
        match self {
            Self::Reward => modules!("hash_marker", "lenient", "reward_arguments", "rewards"),
            Self::Math => modules!("hash_marker", "math_reward"),
            Self::Environment => modules!("tool_schema", "environments"),
            Self::Agent => modules!("interrupts", "loop_watch", "episode_host", "function_agent"),
            Self::Verifiers => modules!("interrupts", "loop_watch", "episode_host", "verifiers_agent"),
            Self::OpenEnv => modules!("interrupts", "loop_watch", "episode_host", "openenv_agent"),
            Self::Advantage => modules!("columns", "advantage"),
            Self::Loss => modules!("columns", "loss"),
            Self::Wandb => modules!("wandb_sink"),
        }
    }

    /// The name of the module that has the class `Handler`.
    pub(crate) fn name(self) -> &'static str {
        self.modules().last().expect("a handler has a module").0
    }

    /// The longest reply. Those of the algorithm's parts have a number for each token that they were sent.
    pub(crate) fn max_reply_bytes(self) -> u64 {
        match self {
            Self::Advantage | Self::Loss => u64::MAX,
            _ => 64 << 20,
        }
    }
}
