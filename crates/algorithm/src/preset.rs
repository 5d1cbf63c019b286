//! Algorithm types: a kind of data, and a default choice of parts.

use anyhow::Result;
use tidepool_config::{Algorithm, Args, NoArgs, Registry, Run, Schema};

/// An algorithm, as `algorithm.name` picks it.
pub trait AlgorithmType: Send + Sync {
    /// The parts and the data that the algorithm uses unless the config says otherwise.
    fn preset(&self) -> &Preset;

    /// Refuses a run that it cannot do, beyond what the parts' needs imply. The run has its defaults filled in.
    fn check(&self, _run: &Run) -> Result<()> {
        Ok(())
    }
}

/// An algorithm's defaults. Whether it has a critic, a reference or a teacher follows from what its parts need.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Preset {
    /// The kind of rows that the algorithm trains on.
    pub schema: Schema,
    /// The default of `rollout.completions_per_prompt`.
    pub completions_per_prompt: usize,
    /// The parts that it chooses. The parts that it leaves open are `none`, `default` or `ppo`.
    pub parts: Algorithm,
}

impl Preset {
    /// `parts` is RON, as the `algorithm` section of a config.
    pub fn new(schema: Schema, completions_per_prompt: usize, parts: &str) -> Result<Self> {
        Ok(Self { schema, completions_per_prompt, parts: Args::from_ron(parts)?.parse()? })
    }
}

impl AlgorithmType for Preset {
    fn preset(&self) -> &Preset {
        self
    }
}

const DAPO: &str = r#"group_filter: (name: "dynamic_sampling"), reward_shaping: (name: "overlong")"#;
const MIX: &str = r#"sample_strategy: (name: "mix")"#;

/// The name, the schema, the group size, then the advantage, policy loss and entropy loss, and anything else.
///
/// None has a KL loss. At the coefficient that is usual, it would load a second model and change almost nothing.
/// Most have groups of 16, since in smaller ones a model that is seldom right goes whole steps without a gradient.
const PRESETS: [(&str, Schema, usize, [&str; 3], &str); 23] = {
    use Schema::{Demonstrations, Preferences, Rollouts, Text};
    [
        ("sft", Demonstrations, 1, ["none", "sft", "none"], ""),
        ("cpt", Text, 1, ["none", "sft", "none"], ""),
        ("dpo", Preferences, 1, ["none", "dpo", "default"], ""),
        ("raft", Rollouts, 8, ["none", "sft", "none"], r#"group_filter: (name: "best_of_group")"#),
        ("ppo", Rollouts, 1, ["ppo", "ppo", "default"], ""),
        ("grpo", Rollouts, 16, ["grpo", "ppo", "default"], ""),
        ("dapo", Rollouts, 16, ["grpo", "ppo (clip_range_high: 0.28)", "default"], DAPO),
        ("reinforceplusplus", Rollouts, 16, ["reinforceplusplus", "ppo", "default"], ""),
        ("rloo", Rollouts, 16, ["rloo", "ppo", "default"], ""),
        ("opmd", Rollouts, 16, ["opmd", "opmd", "default"], ""),
        ("asymre", Rollouts, 16, ["asymre", "opmd", "none"], ""),
        ("topr", Rollouts, 16, ["reinforce", "topr", "default"], ""),
        ("cispo", Rollouts, 16, ["grpo", "cispo", "default"], ""),
        ("gspo", Rollouts, 16, ["grpo", "gspo", "default"], ""),
        ("sapo", Rollouts, 16, ["grpo", "sapo", "default"], ""),
        ("sppo", Rollouts, 16, ["opmd", "sppo", "none"], ""),
        ("rec", Rollouts, 16, ["rec", "rec", "default"], ""),
        ("mix", Rollouts, 8, ["grpo", "mix", "mix"], MIX),
        ("mix_chord", Rollouts, 8, ["grpo", "mix_chord", "mix"], MIX),
        ("multi_step_grpo", Rollouts, 8, ["step_wise_grpo", "ppo", "default"], ""),
        ("gigpo", Rollouts, 8, ["gigpo", "ppo", "default"], ""),
        ("on_policy_distill", Rollouts, 8, ["on_policy_distill", "ppo", "none"], ""),
        ("jsd", Rollouts, 8, ["jsd", "ppo", "none"], ""),
    ]
};

pub(crate) fn algorithm_types() -> Registry<Box<dyn AlgorithmType>> {
    let mut registry = Registry::<Box<dyn AlgorithmType>>::new("algorithm");
    for (name, schema, group_size, choices, more) in PRESETS {
        let fields = ["advantage", "policy_loss", "entropy_loss"].into_iter().zip(choices).map(|(field, choice)| {
            let (name, args) = choice.split_once(' ').unwrap_or((choice, "()"));
            format!("{field}: (name: {name:?}, args: {args}), ")
        });
        let parts = format!("({}{more})", fields.collect::<String>());
        registry.register(name, move |NoArgs| Ok(Box::new(Preset::new(schema, group_size, &parts)?)));
    }
    registry.alias("grpo_verl", "grpo", "()");
    registry
}
