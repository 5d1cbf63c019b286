//! Checks a config and gathers all that it names but the weights, cheapest first, so that a mistake shows early.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tidepool_algorithm::Objective;
use tidepool_config::{Run, setting_error, unknown_name};
use tidepool_data::{Dataset, EncodedPrompt, ModelSource, Rewards, Tokenizer, builtin_rewards};
use tidepool_model::{Architecture, Network};
use tidepool_rollout::Sampling;
use tidepool_world::ResourceKind;

use crate::hardware::Hardware;
use crate::model_files::{resolve_lora, unusable};
use crate::prompt_sample;

/// What a run has to do, and what with.
pub struct Workload {
    /// With every default filled in, but for the shapes.
    pub run: Run,
    pub objective: Objective,
    pub rewards: Arc<Rewards>,
    pub hardware: Hardware,
    pub source: ModelSource,
    pub network: Arc<Network>,
    /// None if the model has only its `config.json`, which is enough for a plan.
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub tokenizer_time: Duration,
    pub training: Split,
    pub held_out: Option<Split>,
}

/// The training data or the held-out data.
pub struct Split {
    pub dataset: Arc<Dataset>,
    pub max_new_tokens: usize,
    /// Some prompts that fit, longest first. Not empty.
    pub sample: Vec<EncodedPrompt>,
    /// The longest prompt, if the config says.
    limit: Option<usize>,
}

impl Workload {
    /// With `card`, for that kind of GPU in place of this machine's device.
    pub fn gather(mut run: Run, card: Option<&str>) -> Result<Self> {
        run.validate()?;
        check_kinds(&run)?;
        let objective = Objective::resolve(&mut run.algorithm)?;
        let rewards = Arc::new(Rewards::build(&builtin_rewards(), &mut run.rewards)?);
        check_best_metric(&run, &rewards)?;
        let open = |files: &[String], path| {
            let dataset = Dataset::open(files, &run.data, path)?;
            rewards.check(&dataset).map(|()| dataset)
        };
        let training = open(&run.data.train, "data.train")?;
        let held_out = (!run.data.eval.is_empty()).then(|| open(&run.data.eval, "data.eval")).transpose()?;
        if let Some(path) = &run.data.chat_template
            && let Err(error) = std::fs::read(path)
        {
            return Err(setting_error!(
                "data.chat_template",
                "cannot read {}: {error}; give the path of a Jinja file",
                path.display()
            ));
        }
        let hardware = match card {
            Some(name) => Hardware::of_card(&mut run, name)?,
            None => Hardware::find(&mut run)?,
        };

        let source = ModelSource::open(&run.policy.model, run.policy.revision.as_deref())?;
        run.policy.revision = source.commit().map(Into::into);
        let architecture =
            Architecture::parse(source.config(), &run.policy.config_overrides).with_context(|| unusable(&source))?;
        let lora = run.policy.lora.as_mut().map(|lora| resolve_lora(lora, &architecture, "policy.lora")).transpose()?;
        let started = Instant::now();
        let tokenizer =
            source.file("tokenizer.json")?.map(|_| Tokenizer::load(&source, &run.data).map(Arc::new)).transpose()?;
        let tokenizer_time = started.elapsed();
        let tokenizer_size =
            tokenizer.as_ref().map_or(architecture.vocab_size as usize, |tokenizer| tokenizer.vocabulary_size());
        let network =
            Network::new(architecture, hardware.kind, tokenizer_size, hardware.device.is_cuda(), hardware.threads)
                .with_lora(lora);
        if let Some(id) = run.rollout.stop_token_ids.iter().find(|&&id| i64::from(id) >= network.vocabulary) {
            return Err(setting_error!(
                "rollout.stop_token_ids",
                "{id} is not a token; this model's ids are below {}",
                network.vocabulary
            ));
        }

        let split = |dataset, limits, paths| Split::new(dataset, tokenizer.as_deref(), &run, &network, limits, paths);
        let training = split(
            training,
            (run.data.max_prompt_tokens, run.rollout.max_new_tokens),
            ("data.max_prompt_tokens", "rollout.max_new_tokens"),
        )?;
        let held_out_tokens = run.eval.max_new_tokens.unwrap_or(run.rollout.max_new_tokens);
        let held_out = held_out
            .map(|dataset| {
                split(
                    dataset,
                    (run.eval.max_prompt_tokens, held_out_tokens),
                    ("eval.max_prompt_tokens", "eval.max_new_tokens"),
                )
            })
            .transpose()?;
        Ok(Self {
            run,
            objective,
            rewards,
            hardware,
            source,
            network: Arc::new(network),
            tokenizer,
            tokenizer_time,
            training,
            held_out,
        })
    }

    /// The longest prompt of the samples, with its longest completion.
    pub fn longest_sequence(&self) -> usize {
        let longest = |split: &Split| split.longest_prompt(1, usize::MAX) + split.max_new_tokens;
        longest(&self.training).max(self.held_out.as_ref().map_or(0, longest))
    }

    /// How training batches are sampled.
    pub fn sampling(&self, stop_ids: Vec<u32>) -> Sampling {
        let rollout = &self.run.rollout;
        Sampling {
            temperature: rollout.temperature,
            top_k: rollout.top_k,
            top_p: rollout.top_p,
            max_new_tokens: rollout.max_new_tokens,
            stop_ids,
        }
    }
}

impl Split {
    /// The longest prompt that the run takes: the config's limit or `factor` times the sample's longest, within `context`.
    pub fn longest_prompt(&self, factor: usize, context: usize) -> usize {
        self.limit.unwrap_or(factor * self.sample[0].ids.len()).min(context - self.max_new_tokens)
    }

    /// The paths are the settings that the two limits come from.
    fn new(
        dataset: Dataset,
        tokenizer: Option<&Tokenizer>,
        run: &Run,
        network: &Network,
        (max_prompt_tokens, max_new_tokens): (Option<usize>, usize),
        (prompt_path, path): (&str, &str),
    ) -> Result<Self> {
        let (limit, context) = match run.rollout.kv_cache_tokens {
            Some(tokens) if tokens < network.architecture.max_positions => ("`rollout.kv_cache_tokens`", tokens),
            _ => ("the model's context", network.architecture.max_positions),
        };
        let room = context.saturating_sub(max_new_tokens).min(max_prompt_tokens.unwrap_or(usize::MAX));
        let mut sample = prompt_sample::sample(&dataset, tokenizer)?;
        let shortest = sample.iter().rev().map(|prompt| prompt.ids.len()).find(|&length| length > 0);
        // If all of the longest rows are too long, the longest that is not may be as long as there is room for.
        if sample.iter().filter(|prompt| prompt.ids.len() > room).count() >= prompt_sample::ROWS
            && shortest <= Some(room)
        {
            sample[0].ids.truncate(room);
        }
        sample.retain(|prompt| (1..=room).contains(&prompt.ids.len()));
        match shortest {
            _ if !sample.is_empty() => {
                Ok(Self { dataset: Arc::new(dataset), max_new_tokens, sample, limit: max_prompt_tokens.map(|_| room) })
            }
            Some(length) if max_prompt_tokens == Some(room) => Err(setting_error!(
                prompt_path,
                "the shortest prompt tried has {length} tokens, so {room} leaves none; raise it"
            )),
            Some(length) => Err(setting_error!(
                path,
                "{max_new_tokens} leaves {room} tokens for a prompt, as {limit} is {context}, and the shortest one tried has {length}; \
                 lower it, or shorten the prompts"
            )),
            None => Err(tidepool_config::input_error!(
                "the prompts from {} on have no tokens; check `data.prompt_column`",
                dataset.get(0).origin
            )),
        }
    }
}

fn check_kinds(run: &Run) -> Result<()> {
    let known: Vec<_> = ResourceKind::BUILT_IN.iter().map(|kind| kind.0).collect();
    for (path, kinds) in [("devices.pin", &run.devices.pin), ("devices.offload", &run.devices.offload)] {
        if let Some(kind) = kinds.iter().find(|kind| !known.contains(&kind.as_str())) {
            return Err(setting_error!(path, "{}", unknown_name("kind of resource", kind, &known)));
        }
    }
    match run.devices.pin.iter().find(|kind| run.devices.offload.contains(kind)) {
        Some(kind) => Err(setting_error!("devices.offload", "`{kind}` is also in `devices.pin`; remove it from one")),
        None => Ok(()),
    }
}

fn check_best_metric(run: &Run, rewards: &Rewards) -> Result<()> {
    let (name, keys) =
        (&run.checkpoint.best_metric, ["reward"].into_iter().chain(rewards.names().iter().map(AsRef::as_ref)));
    let known: Vec<_> = keys.map(|key| format!("eval/{key}")).collect();
    if run.checkpoint.keep_best == 0 {
        Ok(())
    } else if run.data.eval.is_empty() {
        Err(setting_error!(
            "checkpoint.keep_best",
            "needs evaluations to choose by; name held-out files in `data.eval`"
        ))
    } else if !known.contains(name) {
        let known: Vec<_> = known.iter().map(String::as_str).collect();
        Err(setting_error!("checkpoint.best_metric", "{}", unknown_name("metric", name, &known)))
    } else {
        Ok(())
    }
}
