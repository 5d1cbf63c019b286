//! Checks a config and gathers what it names, cheapest first, so that a mistake shows before any weight is fetched.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use tidepool_algorithm::Objective;
use tidepool_config::{Config, Run, setting_error};
use tidepool_data::{Dataset, ModelSource, Order, PromptStream, Rewards, Tokenizer, builtin_rewards};
use tidepool_model::{Architecture, Export, Network, WeightFiles};
use tidepool_systems::SetupTimingPlugin;

use crate::run_folder;
use crate::shapes::{Hardware, Shapes};

/// A run that has passed its checks and has a folder. No weight is in memory yet.
pub struct Setup {
    /// With every default filled in.
    pub(crate) run: Run,
    pub(crate) folder: PathBuf,
    pub(crate) objective: Objective,
    pub(crate) rewards: Arc<Rewards>,
    pub(crate) hardware: Hardware,
    pub(crate) shapes: Shapes,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) stop_ids: Vec<u32>,
    pub(crate) training_prompts: Arc<PromptStream>,
    pub(crate) held_out_prompts: Option<Arc<PromptStream>>,
    pub(crate) network: Arc<Network>,
    pub(crate) files: Arc<WeightFiles>,
    pub(crate) export: Arc<Export>,
    pub(crate) timing: SetupTimingPlugin,
}

impl Setup {
    /// Checks `config`, downloads its model if need be, and creates the run folder: `out`, or a new one under `runs/`.
    pub fn new(config: &Config, out: Option<&Path>) -> Result<Self> {
        Self::gather(config.run.clone(), out).map_err(|error| config.locate(error))
    }

    /// The run folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The model, objective and sampling settings that the config resolved to, as lines for a person to read.
    pub fn summary(&self) -> String {
        let Run { policy, algorithm, rollout, .. } = &self.run;
        let (architecture, Hardware { device, threads, .. }) = (&self.network.architecture, self.hardware);
        let millions = architecture.parameter_count() as f64 / 1e6;
        let mut lines = vec![
            (
                "model",
                format!("{} ({}, {millions:.1}M parameters)", policy.model.escape_debug(), architecture.model_type),
            ),
            ("device", format!("{device:?}, {:?}, {threads} threads", policy.precision)),
            ("algorithm", format!("{}, {}", algorithm.name, algorithm.loss_agg_mode.as_deref().unwrap_or_default())),
        ];
        let parts = [
            ("  advantage", &algorithm.advantage),
            ("  policy loss", &algorithm.policy_loss),
            ("  KL loss", &algorithm.kl_loss),
            ("  entropy loss", &algorithm.entropy_loss),
        ];
        lines.extend(parts.into_iter().filter_map(|(label, part)| Some((label, part.as_ref()?.to_string()))));
        let top_k = rollout.top_k.map(|top_k| format!(", top-k {top_k}")).unwrap_or_default();
        let sampling = format!(
            "{} prompts x {}, up to {} tokens, temperature {}{top_k}, top-p {}, stop ids {:?}",
            rollout.prompts_per_step,
            rollout.completions_per_prompt,
            rollout.max_new_tokens,
            rollout.temperature,
            rollout.top_p,
            self.stop_ids
        );
        lines.extend([("sampling", sampling), ("run folder", self.folder.display().to_string())]);
        lines.iter().map(|(label, text)| format!("{label:<16}{text}\n")).collect()
    }

    fn gather(mut run: Run, out: Option<&Path>) -> Result<Self> {
        let started = Instant::now();
        run.validate()?;
        out.map(run_folder::check).transpose()?;
        let objective = Objective::resolve(&mut run.algorithm)?;
        let rewards = Rewards::build(&builtin_rewards(), &mut run.rewards)?;
        let open = |files: &[String], path| {
            let dataset = Dataset::open(files, &run.data, path)?;
            rewards.check(&dataset).map(|()| Arc::new(dataset))
        };
        let training = open(&run.data.train, "data.train")?;
        let held_out = (!run.data.eval.is_empty()).then(|| open(&run.data.eval, "data.eval")).transpose()?;
        let custom_template = custom_template(&run)?;
        let hardware = Hardware::settle(&mut run)?;
        warn_of_idle_settings(&run);

        let source = ModelSource::open(&run.policy.model, run.policy.revision.as_deref())?;
        let unusable = || format!("cannot use the model {}", source.name().escape_debug());
        let architecture = Architecture::parse(source.config(), &run.policy.config_overrides).with_context(unusable)?;
        let tokenizer_started = Instant::now();
        let tokenizer = Arc::new(Tokenizer::load(&source, &run.data)?);
        let generation_init = tokenizer_started.elapsed();
        let network = Arc::new(Network::new(architecture, hardware.kind, tokenizer.vocabulary_size()));
        let stop_ids = stop_ids(&run, &tokenizer, &network)?;
        let shapes = Shapes::settle(&mut run, &network, hardware.device);

        let stream = |dataset, order, max_new_tokens, path| {
            let stream =
                PromptStream::new(dataset, tokenizer.clone(), order, shapes.max_prompt_tokens(max_new_tokens, path)?);
            // One prompt is enough to show a broken template.
            stream.take(0, 1).map(|_| Arc::new(stream))
        };
        let order = if run.data.shuffle { Order::Shuffled { seed: run.seed } } else { Order::File };
        let training_prompts = stream(training, order, run.rollout.max_new_tokens, "rollout.max_new_tokens")?;
        let held_out_tokens = run.eval.max_new_tokens.unwrap_or(run.rollout.max_new_tokens);
        let held_out_prompts =
            held_out.map(|dataset| stream(dataset, Order::File, held_out_tokens, "eval.max_new_tokens")).transpose()?;

        let fetch_started = Instant::now();
        let files = Arc::new(WeightFiles::open(&source.weight_files()?, &network.architecture).with_context(unusable)?);
        let timing = SetupTimingPlugin { started, generation_init, weight_fetch: fetch_started.elapsed() };
        // The template comes last, so that the one that the model is trained with replaces its own.
        let companions = companions(&source)?.into_iter().chain(custom_template).collect();
        let folder = run_folder::create(out, &run)?;
        let export = Arc::new(Export { folder: folder.join(run_folder::MODEL), companions });
        Ok(Self {
            run,
            folder,
            objective,
            rewards: Arc::new(rewards),
            hardware,
            shapes,
            tokenizer,
            stop_ids,
            training_prompts,
            held_out_prompts,
            network,
            files,
            export,
            timing,
        })
    }
}

fn warn_of_idle_settings(run: &Run) {
    if run.data.eval.is_empty() && run.eval != Default::default() {
        tracing::warn!("`data.eval` names no file, so nothing is evaluated and the `eval` settings have no effect");
    }
    if run.rollout.completions_per_prompt == 1 {
        tracing::warn!("with one completion per prompt there is no group to compare with: the reward is the advantage");
    }
}

fn stop_ids(run: &Run, tokenizer: &Tokenizer, network: &Network) -> Result<Vec<u32>> {
    if let Some(id) = run.rollout.stop_token_ids.iter().find(|&&id| i64::from(id) >= network.vocabulary) {
        return Err(setting_error!(
            "rollout.stop_token_ids",
            "{id} is not a token; this model's ids are below {}",
            network.vocabulary
        ));
    }
    let mut ids = [tokenizer.end_of_sequence_ids(), &run.rollout.stop_token_ids].concat();
    ids.sort_unstable();
    ids.dedup();
    Ok(ids)
}

/// The file that `data.chat_template` names, as the export will have it.
fn custom_template(run: &Run) -> Result<Option<(String, Vec<u8>)>> {
    let Some(path) = &run.data.chat_template else { return Ok(None) };
    let contents = fs::read(path).map_err(|error| {
        setting_error!("data.chat_template", "cannot read {}: {error}; give the path of a Jinja file", path.display())
    })?;
    Ok(Some(("chat_template.jinja".into(), contents)))
}

/// Read now, so that nothing that happens to them during the run can cost its result.
fn companions(source: &ModelSource) -> Result<Vec<(String, Vec<u8>)>> {
    let read = |path: PathBuf| {
        let contents = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok((path.file_name().unwrap_or_default().to_string_lossy().into_owned(), contents))
    };
    source.companion_files()?.into_iter().map(read).collect()
}
