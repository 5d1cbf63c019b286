//! Finds each model that a run needs, and checks all of it but the weights.

mod adapter_base;
mod adapter_eos;
mod files;
mod locate;
mod saved;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tidepool_algorithm::{Need, Objective};
use tidepool_config::{self as config, Data, Run, SettingError, setting_error};
use tidepool_data::{ModelSource, Tokenizer, current_date};
use tidepool_model::{Architecture, Lora, Network, Output};
use tidepool_rollout::StopStrings;
use tidepool_systems::{Critic, Policy, RewardModel, Role, Teacher};

pub use self::files::checksum;
pub use self::locate::{keep_starting_weights, locate, use_as_policy};
pub use self::saved::SavedModel;
use crate::hardware::Hardware;

/// One model of a run.
pub struct Member {
    /// Its section in the config.
    pub section: &'static str,
    pub source: ModelSource,
    pub network: Arc<Network>,
    /// The adapter that it starts from.
    pub adapter: Option<PathBuf>,
    /// The folder of the trained tensors that its reference has, if those are not the ones that it starts from.
    pub reference: Option<PathBuf>,
    pub loads_weights: bool,
}

/// The models that the algorithm uses. The reference follows from the policy.
pub struct Models {
    pub policy: Member,
    pub critic: Option<Member>,
    pub teacher: Option<Member>,
    pub reward_model: Option<Member>,
    /// The policy's. None if the model has only its `config.json`, which is enough for a plan.
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub tokenizer_time: Duration,
}

/// What each model's section says of it.
struct Choice<'a> {
    section: &'static str,
    model: &'a str,
    revision: &'a mut Option<String>,
    overrides: &'a Map<String, Value>,
    lora: Option<&'a mut config::Lora>,
    loads_weights: bool,
}

impl Models {
    /// The policy alone, whose prompts describe `tools`.
    pub fn of_policy(run: &mut Run, hardware: &Hardware, tools: Vec<Value>) -> Result<Self> {
        let (config::Policy { model, revision, config_overrides, load_weights, lora, .. }, data) =
            (&mut run.policy, &mut run.data.clone());
        data.chat_template_args.extend((!tools.is_empty()).then(|| ("tools".into(), tools.into())));
        let (mut tokenizer, mut tokenizer_time) = (None, Duration::ZERO);
        let choice = Choice {
            section: Policy::NAME,
            model,
            revision,
            overrides: config_overrides,
            lora: lora.as_mut(),
            loads_weights: *load_weights,
        };
        let policy = choice.open(Output::Tokens, hardware, |source| {
            let started = Instant::now();
            tokenizer =
                source.file("tokenizer.json")?.map(|_| Tokenizer::load(source, data).map(Arc::new)).transpose()?;
            tokenizer_time = started.elapsed();
            Ok(tokenizer.as_ref().map(|tokenizer| tokenizer.vocabulary_size()))
        })?;
        Ok(Self { policy, critic: None, teacher: None, reward_model: None, tokenizer, tokenizer_time })
    }

    /// Their commits and adapters' settings are written back into `run`.
    pub fn gather(run: &mut Run, objective: &Objective, hardware: &Hardware, tools: Vec<Value>) -> Result<Self> {
        let is_date_open = run.data.template_date.is_none();
        run.data.template_date.get_or_insert_with(current_date);
        let has_tools = !tools.is_empty();
        let mut models = Self::of_policy(run, hardware, tools)?;
        models.policy.reference = run.policy.reference.clone().filter(|_| objective.needs(Need::ReferenceLogprobs));
        // Only a config whose prompts may depend on the date keeps it.
        let prints_date = models.tokenizer.as_ref().is_some_and(|tokenizer| tokenizer.prints_date());
        run.data.template_date.take_if(|_| is_date_open && !prints_date && run.reward_model.is_none());
        if let Some(tokenizer) = models.tokenizer.as_ref().filter(|_| has_tools && run.data.chat) {
            tokenizer.tool_call_format().map_err(|error| setting_error!("environment", "{error}"))?;
        }
        if let Some(critic) = run.critic.as_mut().filter(|_| objective.value_loss.is_some()) {
            if critic.model.is_empty() {
                critic.model = run.policy.model.clone();
                critic.revision = critic.revision.take().or_else(|| run.policy.revision.clone());
                critic.config_overrides =
                    run.policy.config_overrides.clone().into_iter().chain(critic.config_overrides.clone()).collect();
            }
            let config::Critic { model, revision, config_overrides, load_weights, lora, .. } = critic;
            let choice = Choice {
                section: Critic::NAME,
                model,
                revision,
                overrides: config_overrides,
                lora: lora.as_mut(),
                loads_weights: *load_weights,
            };
            models.critic = Some(models.open_with_same_tokens(choice, Output::Value, hardware)?);
        }
        if let Some(teacher) = run.teacher.as_mut().filter(|_| objective.needs(Need::TeacherLogprobs)) {
            models.teacher = Some(models.open_teacher(teacher, hardware)?);
        }
        if let Some(config::RewardModel { model, revision, config_overrides, .. }) = &mut run.reward_model {
            let choice = Choice {
                section: RewardModel::NAME,
                model,
                revision,
                overrides: config_overrides,
                lora: None,
                loads_weights: true,
            };
            models.reward_model = Some(choice.open(Output::Score, hardware, |_| Ok(None))?);
        }
        Ok(models)
    }

    /// The policy's tokenizer, or the error that says what is missing.
    pub fn require_tokenizer(&self) -> Result<Arc<Tokenizer>> {
        self.tokenizer.clone().map_or_else(|| Tokenizer::load(&self.policy.source, &Data::default()).map(Arc::new), Ok)
    }

    /// The longest sequence that every model which is given the policy's tokens can take.
    pub fn max_positions(&self) -> usize {
        self.trained()
            .chain(&self.teacher)
            .map(|member| member.network.architecture.max_positions)
            .fold(usize::MAX, usize::min)
    }

    pub fn all(&self) -> impl Iterator<Item = &Member> {
        self.trained().chain(&self.teacher).chain(&self.reward_model)
    }

    pub fn trained(&self) -> impl Iterator<Item = &Member> {
        [&self.policy].into_iter().chain(&self.critic)
    }

    /// What ends the policy's completions at any of `strings`. `None` if there are none.
    pub fn stop_strings(&self, strings: &[String]) -> Option<StopStrings> {
        let tokenizer = self.tokenizer.clone().filter(|_| !strings.is_empty())?;
        Some(StopStrings {
            strings: strings.into(),
            ends_with_any: Arc::new(move |ids, strings| tokenizer.ends_with_any(ids, strings)),
        })
    }

    /// A teacher that is an adapter is opened over its base model.
    fn open_teacher(&self, teacher: &mut config::Teacher, hardware: &Hardware) -> Result<Member> {
        let mut model = teacher.model.clone();
        let mut lora = None;
        if let Some(SavedModel { folder, base: Some(base), training }) = locate::find(Teacher::NAME, &model)? {
            if training.is_some_and(|training| !training.policy.load_weights) {
                let remedy = "give the result of `tidepool export --merge`";
                return Err(setting_error!("teacher.model", "the adapter's base weights are random; {remedy}"));
            }
            model = base.name;
            teacher.revision = teacher.revision.take().or(base.revision);
            lora.insert(config::Lora::default()).adapter = Some(folder);
        }
        let choice = Choice {
            section: Teacher::NAME,
            model: &model,
            revision: &mut teacher.revision,
            overrides: &teacher.config_overrides,
            lora: lora.as_mut(),
            loads_weights: true,
        };
        self.open_with_same_tokens(choice, Output::Tokens, hardware)
    }

    /// For a model that is given the policy's token ids.
    fn open_with_same_tokens(&self, choice: Choice<'_>, output: Output, hardware: &Hardware) -> Result<Member> {
        let (path, vocabulary) = (format!("{}.model", choice.section), self.policy.network.vocabulary);
        let member = choice.open(output, hardware, |source| {
            if let Some(own) = self.tokenizer.as_ref().filter(|_| source.name() != self.policy.source.name())
                // A checkpoint's critic has none of its own.
                && (output != Output::Value || source.file("tokenizer.json")?.is_some())
                && !own.is_read_by(&Tokenizer::load(source, &Data::default())?)
            {
                return Err(setting_error!(path, "its tokenizer is not the policy's, so it would misread the policy's tokens; use a model of the same family"));
            }
            Ok(Some(vocabulary as usize))
        })?;
        if member.network.architecture.vocab_size < vocabulary {
            return Err(setting_error!(
                path,
                "it embeds fewer tokens than the policy's {vocabulary}; use a model of the same family"
            ));
        }
        Ok(member)
    }
}

impl Choice<'_> {
    /// `count_tokens` gives the size of the tokenizer, if that is known.
    fn open(
        self,
        output: Output,
        hardware: &Hardware,
        count_tokens: impl FnOnce(&ModelSource) -> Result<Option<usize>>,
    ) -> Result<Member> {
        let Self { section, model, revision, overrides, mut lora, loads_weights } = self;
        let source = ModelSource::open(model, revision.as_deref())?;
        *revision = source.commit().map(Into::into);
        let in_own_section = |error: anyhow::Error| match error.downcast_ref::<SettingError>() {
            Some(fault) => setting_error!(fault.path.replacen(Policy::NAME, section, 1), "{}", fault.message),
            None => error,
        };
        let architecture = Architecture::parse_as(output, source.config(), overrides)
            .map_err(in_own_section)
            .with_context(|| unusable(&source))?;
        let adapters = lora
            .as_deref_mut()
            .map(|settings| resolve_lora(settings, &architecture, &format!("{section}.lora")))
            .transpose()?;
        let tokens = count_tokens(&source)?.unwrap_or(architecture.vocab_size as usize);
        let kernels =
            if section == Policy::NAME { hardware.kernels_to_generate(&architecture) } else { hardware.kernels };
        let network = Network::new(architecture, hardware.kind, tokens, hardware.device.is_cuda(), hardware.threads)
            .with_kernels(kernels)
            .with_lora(adapters);
        Ok(Member {
            section,
            source,
            network: Arc::new(network),
            adapter: lora.and_then(|lora| lora.adapter.clone()),
            reference: None,
            loads_weights,
        })
    }
}

/// The adapters that `settings`, which are at `path` in the config, ask for. What they left open is filled in.
fn resolve_lora(settings: &mut config::Lora, architecture: &Architecture, path: &str) -> Result<Lora> {
    let lora = match &settings.adapter {
        Some(folder) => {
            let lora = Lora::read(folder, architecture).with_context(|| unusable_adapter(folder))?;
            lora.require_match(settings, architecture, path).map(|()| lora)?
        }
        None => Lora::new(settings, architecture, path)?,
    };
    lora.write_to(settings);
    Ok(lora)
}

fn unusable(source: &ModelSource) -> String {
    format!("cannot use the model {}", source.name().escape_debug())
}

fn unusable_adapter(folder: &Path) -> String {
    format!("cannot use the adapter {}", folder.display())
}
