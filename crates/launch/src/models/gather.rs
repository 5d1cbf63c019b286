//! Finds each model that a run needs, and checks all of it but the weights.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::Value;
use tidepool_algorithm::{Need, Objective};
use tidepool_config::{self as config, Data, Run, setting_error};
use tidepool_model::Output;
use tidepool_rollout::StopStrings;
use tidepool_systems::{Critic, Policy, RewardModel, Role, Teacher};
use tidepool_tokenizer::{Tokenizer, current_date};

use super::locate;
use super::model::{ModelSettings, RunModel};
use super::saved::SavedModel;
use super::vision::{Images, VisionSettings};
use crate::hardware::Hardware;
use crate::inputs::Task;
use crate::library::Library;

/// The models that the algorithm uses. The reference follows from the policy.
pub struct Models {
    pub policy: RunModel,
    pub critic: Option<RunModel>,
    pub teacher: Option<RunModel>,
    pub reward_model: Option<RunModel>,
    /// The policy's tokenizer. `None` if the model has only its `config.json`, which is enough for a plan.
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// How long the tokenizer took to load.
    pub tokenizer_time: Duration,
}

impl Models {
    /// The policy alone, for `task`, whose prompts describe `tools`.
    pub fn of_policy(
        run: &mut Run,
        task: Task,
        hardware: &Hardware,
        library: &Library,
        tools: Vec<Value>,
        images: Images,
    ) -> Result<Self> {
        let images = match run.policy.load_vision_tower {
            Some(false) if images == Images::Surely => {
                let remedy = "leave it out, or set `data.image_column` to \"\" to train on the text alone";
                return Err(setting_error!("policy.load_vision_tower", "is false, but the data has images; {remedy}"));
            }
            Some(false) => Images::Never,
            Some(true) => Images::Surely,
            None => images,
        };
        let is_frozen = run.policy.freeze_vision_tower;
        let config::Policy {
            model,
            revision,
            config_overrides,
            load_weights,
            lora,
            quantization,
            processor_overrides,
            ..
        } = &mut run.policy;
        let mut data = run.data.clone();
        data.chat_template_args.extend((!tools.is_empty()).then(|| ("tools".into(), tools.into())));
        let mut tokenizer = None;
        let mut tokenizer_time = Duration::ZERO;
        let settings = ModelSettings {
            section: Policy::NAME,
            model,
            revision,
            overrides: config_overrides,
            lora: lora.as_mut(),
            quantization,
            is_trained: task != Task::Evaluate,
            loads_weights: *load_weights,
            vision: VisionSettings { images, is_frozen, processor_overrides },
        };
        let policy = settings.open(Output::Tokens, hardware, library, |source| {
            let started = Instant::now();
            tokenizer = source.file("tokenizer.json")?.map(|_| Tokenizer::load(source, &data)).transpose()?;
            tokenizer_time = started.elapsed();
            Ok(tokenizer.as_ref().map(|tokenizer| tokenizer.vocabulary_size()))
        })?;
        let encoder = policy.network.architecture.encoder();
        run.policy.load_vision_tower = Some(encoder.is_some());
        if let Some((encoder, processor)) = encoder.zip(policy.network.image_processor.clone()) {
            tokenizer = tokenizer.map(|own| own.with_images(processor, encoder.outline.image_token_id)).transpose()?;
        }
        let tokenizer = tokenizer.map(Arc::new);
        Ok(Self { policy, critic: None, teacher: None, reward_model: None, tokenizer, tokenizer_time })
    }

    /// Opens every model that `objective` needs. Their commits and adapters' settings are written back into `run`.
    pub fn gather(
        run: &mut Run,
        task: Task,
        objective: &Objective,
        hardware: &Hardware,
        library: &Library,
        tools: Vec<Value>,
        images: Images,
    ) -> Result<Self> {
        let is_date_open = run.data.template_date.is_none();
        run.data.template_date.get_or_insert_with(current_date);
        let has_tools = !tools.is_empty();
        let mut models = Self::of_policy(run, task, hardware, library, tools, images)?;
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
            if critic.model == run.policy.model && critic.lora.is_some() {
                critic.quantization = critic.quantization.or(run.policy.quantization);
            }
            let config::Critic { model, revision, config_overrides, load_weights, lora, quantization, .. } = critic;
            let settings = ModelSettings {
                section: Critic::NAME,
                model,
                revision,
                overrides: config_overrides,
                lora: lora.as_mut(),
                quantization,
                is_trained: true,
                loads_weights: *load_weights,
                vision: models.vision_like_policy(),
            };
            models.critic = Some(models.open_with_same_tokens(settings, Output::Value, hardware, library)?);
        }
        if let Some(teacher) = run.teacher.as_mut().filter(|_| objective.needs(Need::TeacherLogprobs)) {
            models.teacher = Some(models.open_teacher(teacher, hardware, library)?);
        }
        if let Some(config::RewardModel { model, revision, config_overrides, quantization, .. }) = &mut run.reward_model
        {
            let settings = ModelSettings {
                section: RewardModel::NAME,
                model,
                revision,
                overrides: config_overrides,
                lora: None,
                quantization,
                is_trained: false,
                loads_weights: true,
                vision: VisionSettings { images: Images::Never, ..models.vision_like_policy() },
            };
            models.reward_model = Some(settings.open(Output::Score, hardware, library, |_| Ok(None))?);
        }
        Ok(models)
    }

    /// The policy's tokenizer, or the error that says what is missing.
    pub fn require_tokenizer(&self) -> Result<Arc<Tokenizer>> {
        self.tokenizer.clone().map_or_else(|| Tokenizer::load(&self.policy.source, &Data::default()).map(Arc::new), Ok)
    }

    /// Whether any of them has activations that f16 cannot hold.
    pub fn overflow_f16(&self) -> bool {
        self.all().any(|model| model.network.architecture.outline.overflows_f16)
    }

    /// The longest sequence that every model which is given the policy's tokens can take.
    pub fn max_positions(&self) -> usize {
        self.trained()
            .chain(&self.teacher)
            .map(|model| model.network.architecture.max_positions)
            .fold(usize::MAX, usize::min)
    }

    pub fn all(&self) -> impl Iterator<Item = &RunModel> {
        self.trained().chain(&self.teacher).chain(&self.reward_model)
    }

    pub fn trained(&self) -> impl Iterator<Item = &RunModel> {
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

    /// A model that reads the policy's sequences needs an encoder if the policy has one. It is never trained.
    fn vision_like_policy(&self) -> VisionSettings<'_> {
        let images = if self.policy.network.architecture.encoder().is_some() { Images::Surely } else { Images::Never };
        VisionSettings { images, is_frozen: true, processor_overrides: &self.policy.processor_overrides }
    }

    /// A teacher that is an adapter is opened over its base model.
    fn open_teacher(&self, teacher: &mut config::Teacher, hardware: &Hardware, library: &Library) -> Result<RunModel> {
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
        let settings = ModelSettings {
            section: Teacher::NAME,
            model: &model,
            revision: &mut teacher.revision,
            overrides: &teacher.config_overrides,
            lora: lora.as_mut(),
            quantization: &mut teacher.quantization,
            is_trained: false,
            loads_weights: true,
            vision: self.vision_like_policy(),
        };
        self.open_with_same_tokens(settings, Output::Tokens, hardware, library)
    }

    /// Opens a model that is given the policy's token ids, and so must have its vocabulary.
    fn open_with_same_tokens(
        &self,
        settings: ModelSettings<'_>,
        output: Output,
        hardware: &Hardware,
        library: &Library,
    ) -> Result<RunModel> {
        let path = format!("{}.model", settings.section);
        let vocabulary = self.policy.network.vocabulary;
        let model = settings.open(output, hardware, library, |source| {
            if let Some(own) = self.tokenizer.as_ref().filter(|_| source.name() != self.policy.source.name())
                // A checkpoint's critic has none of its own.
                && (output != Output::Value || source.file("tokenizer.json")?.is_some())
                && !own.is_read_by(&Tokenizer::load(source, &Data::default())?)
            {
                return Err(setting_error!(
                    path,
                    "its tokenizer is not the policy's, so it would misread the policy's tokens; \
                     use a model of the same family"
                ));
            }
            Ok(Some(vocabulary as usize))
        })?;
        if model.network.architecture.outline.vocab_size < vocabulary {
            return Err(setting_error!(
                path,
                "it embeds fewer tokens than the policy's {vocabulary}; use a model of the same family"
            ));
        }
        model.require_same_images_as(&self.policy)?;
        Ok(model)
    }
}
