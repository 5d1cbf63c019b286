//! The algorithms and parts that a config can name.

use std::fmt;

use tidepool_config::{Part, Registry, Rollout};

use crate::{AdvantageFn, AlgorithmType, EntropyLossFn, KlFn, PolicyLossFn, SampleStrategy};
use crate::{advantage, correction, entropy, kl, policy_loss, preset, selection, shaping, strategy};

/// The algorithms and their parts, by name. The default has the built-in ones, and your own are registered beside them.
///
/// A part that builds to `None` is switched off.
#[derive(Debug)]
#[non_exhaustive]
pub struct Algorithms {
    /// For `algorithm.name`. They take no arguments.
    pub presets: Registry<Box<dyn AlgorithmType>>,
    /// For `algorithm.advantage`.
    pub advantages: Registry<Option<Box<dyn AdvantageFn>>>,
    /// For `algorithm.policy_loss`.
    pub policy_losses: Registry<Box<dyn PolicyLossFn>>,
    /// For `algorithm.kl_loss` and `algorithm.kl_penalty`.
    pub kl_fns: Registry<Option<Box<dyn KlFn>>>,
    /// For `algorithm.entropy_loss`.
    pub entropy_losses: Registry<Option<Box<dyn EntropyLossFn>>>,
    /// For `algorithm.sample_strategy`.
    pub sample_strategies: Registry<Box<dyn SampleStrategy>>,
}

impl Default for Algorithms {
    fn default() -> Self {
        Self {
            presets: preset::algorithm_types(),
            advantages: advantage::advantage_fns(),
            policy_losses: policy_loss::policy_losses(),
            kl_fns: kl::kl_fns(),
            entropy_losses: entropy::entropy_losses(),
            sample_strategies: strategy::sample_strategies(),
        }
    }
}

/// Lists it all, with defaults.
impl fmt::Display for Algorithms {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let presets = self.presets.describe().into_iter().map(|(name, alias)| {
            let built = self.presets.build(&Part::named(name), "algorithm").ok().filter(|_| alias.is_empty());
            let Some((algorithm, _)) = built else { return (name, alias) };
            let preset = algorithm.preset();
            let chosen =
                preset.parts.parts().into_iter().filter_map(|(field, part)| {
                    Some(format!(", {field}: {}", part.filter(|part| part.name != "none")?))
                });
            let data = match preset.schema {
                crate::Schema::Rollouts => format!("{} per prompt", preset.completions_per_prompt),
                schema => format!("{schema:?}").to_lowercase(),
            };
            (name, data + &chosen.collect::<String>())
        });
        let scalings = shaping::scalings();
        let shapings = shaping::shapings(shaping::LengthLimit::Response(Rollout::default().max_new_tokens));
        let filters = selection::group_filters();
        let corrections = correction::corrections();
        for (settings, entries) in [
            ("name", presets.collect()),
            ("reward_scaling", scalings.describe()),
            ("reward_shaping", shapings.describe()),
            ("group_filter", filters.describe()),
            ("sample_strategy", self.sample_strategies.describe()),
            ("advantage", self.advantages.describe()),
            ("policy_loss", self.policy_losses.describe()),
            ("importance_sampling", corrections.describe()),
            ("kl_loss and algorithm.kl_penalty", self.kl_fns.describe()),
            ("entropy_loss", self.entropy_losses.describe()),
        ] {
            writeln!(formatter, "algorithm.{settings}")?;
            entries
                .iter()
                .try_for_each(|(name, text)| writeln!(formatter, "{}", format!("  {name:<20} {text}").trim_end()))?;
            writeln!(formatter)?;
        }
        Ok(())
    }
}
