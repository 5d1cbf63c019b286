//! Takes a micro-batch's images through the encoder, with a stage for each of its parts.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use bevy_app::App;
use bevy_ecs::prelude::{Commands, Entity};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_image::PlacedImage;
use tidepool_model::{
    ENCODED_IMAGES, Encoder, EncoderMemory, EncoderState, FeatureCache, ImageFeatures, Model, PatchBatch, PerShard,
    Shard, idle,
};
use tidepool_world::{Access, ResourceKind, Stage};

use crate::micro_batch::MicroBatch;
use crate::pass_memory::F32_BYTES;
use crate::pass_stages::spawn;

/// What the stages of one pass through an encoder share.
#[derive(Debug)]
pub(crate) struct EncoderPass {
    model: Model,
    batch: Arc<MicroBatch>,
    /// Where the features go. It is the pass's own, so none is dropped before the text model has read it.
    features: Arc<FeatureCache>,
    /// The images that have no features when the first stage runs. An earlier pass may have encoded them all by then.
    patches: OnceLock<PatchBatch>,
    /// The [`EncoderState`] between two parts. It has no tensor if there is nothing to encode.
    state: Entity,
    handover: Option<Handover>,
}

/// The resources of a backward pass.
#[derive(Debug)]
struct Handover {
    /// Each part's input.
    inputs: Vec<Entity>,
    d_features: Entity,
    d_stream: Entity,
}

struct EncoderForward {
    pass: Arc<EncoderPass>,
    index: usize,
}

struct EncoderBackward {
    pass: Arc<EncoderPass>,
    index: usize,
    gradients: PerShard,
}

impl EncoderPass {
    /// The pass that gives `features` the images of `batch`. None if it has them all already.
    ///
    /// A backward pass follows if the encoder has any `gradients`.
    pub fn spawn(
        commands: &mut Commands,
        model: &Model,
        batch: &Arc<MicroBatch>,
        features: &Arc<FeatureCache>,
        gradients: Option<&PerShard>,
    ) -> Option<Arc<Self>> {
        let network = &model.network;
        let encoder = network.architecture.encoder()?;
        if model.frozen_encoder.is_some() && gather_known_features(model, batch, features).is_empty() {
            return None;
        }
        let num_tokens = batch.size.image_tokens;
        let mut spawn =
            |name: String, per_token| spawn(commands, name, ResourceKind::ACTIVATIONS, num_tokens * per_token);
        // Ranks that split the text model all find the whole gradient of the features. The optimizer sums what they
        // add, so only one of them may.
        let has_gradients = gradients.is_some_and(|all| encoder.shards().any(|shard| all.find(shard).is_some()));
        let handover = (has_gradients && network.process_group.index() == 0).then(|| {
            let memories = network.encoder_memories().enumerate();
            Handover {
                inputs: memories
                    .map(|(index, memory)| spawn(format!("input of encoder part {index}"), memory.input))
                    .collect(),
                d_features: spawn("gradient of image features".into(), encoder.feature_width() as u64 * F32_BYTES),
                d_stream: spawn("gradient of the encoder's stream".into(), network.encoder_state_bytes()),
            }
        });
        Some(Arc::new(Self {
            model: model.clone(),
            batch: batch.clone(),
            features: features.clone(),
            patches: OnceLock::new(),
            state: spawn("encoder's stream".into(), network.encoder_state_bytes()),
            handover,
        }))
    }

    pub fn d_features(&self) -> Option<Entity> {
        self.handover.as_ref().map(|handover| handover.d_features)
    }

    pub fn forward_stages(self: &Arc<Self>) -> Vec<Stage> {
        let stage = |(index, memory): (usize, EncoderMemory)| {
            let state_access = match index {
                0 => Access::Create,
                _ if self.is_last(index) => Access::Consume,
                _ => Access::Write,
            };
            self.through_part(
                Stage::new(EncoderForward { pass: self.clone(), index }),
                index,
                1,
                memory.forward_scratch,
            )
            .needs(state_access, [self.state])
            .needs(Access::Create, self.handover.as_ref().map(|handover| handover.inputs[index]))
        };
        self.model.network.encoder_memories().enumerate().map(stage).collect()
    }

    /// The stages that follow the text model's backward pass.
    pub fn backward_stages(self: &Arc<Self>, gradients: &PerShard) -> Vec<Stage> {
        let Some(Handover { inputs, d_features, d_stream }) = &self.handover else { return Vec::new() };
        let network = &self.model.network;
        let mut stages = Vec::new();
        for (index, memory) in network.encoder_memories().enumerate() {
            let cost = network.cost(Shard::Encoder(index));
            let stage = Stage::new(EncoderBackward { pass: self.clone(), index, gradients: gradients.clone() });
            let mut stage = self.through_part(stage, index, 3, memory.backward_scratch);
            stage.cost.scratch_bytes += cost.fixed_backward_bytes + network.product_bytes(cost.largest_parameter);
            let [of_features, of_stream] = match index {
                0 => [Access::Consume, Access::Consume],
                _ if self.is_last(index) => [Access::Read, Access::Create],
                _ => [Access::Read, Access::Write],
            };
            stages.push(
                stage
                    .needs(Access::Write, gradients.find(Shard::Encoder(index)))
                    .needs(Access::Consume, [inputs[index]])
                    .needs(of_features, [*d_features])
                    .needs(of_stream, [*d_stream]),
            );
        }
        stages.reverse();
        stages
    }

    /// Adds the needs and cost of a stage that does `work` times the forward pass of the part `index`.
    fn through_part(&self, stage: Stage, index: usize, work: u64, scratch_per_token: u64) -> Stage {
        let flops: u64 = self.batch.images().map(|placed| self.encoder().part_flops(index, placed)).sum();
        let scratch_bytes = self.batch.size.image_tokens * scratch_per_token + self.model.network.workspace_bytes();
        stage.needs(Access::Read, self.model.resources([Shard::Encoder(index)])).costs(work * flops, scratch_bytes)
    }

    fn encoder(&self) -> &Encoder {
        self.model.network.architecture.encoder().expect("only a model with an encoder has such a pass")
    }

    fn is_last(&self, index: usize) -> bool {
        index + 1 == self.encoder().num_parts()
    }

    fn patches(&self) -> &PatchBatch {
        let missing_images = || gather_known_features(&self.model, &self.batch, &self.features);
        self.patches.get_or_init(|| PatchBatch::new(&self.encoder().outline, missing_images()))
    }
}

/// What takes the place of an encoder's backward stages on a rank that has none, so that it sums the same `gradients`
/// in the same order as the others.
pub(crate) fn idle_encoder_backward(model: &Model, gradients: &PerShard) -> Vec<Stage> {
    let shards = Vec::from_iter(model.network.architecture.shards().filter(|shard| shard.is_of_encoder()));
    shards.into_iter().rev().map(|shard| idle().needs(Access::Write, gradients.find(shard))).collect()
}

/// Gives a pass's own `features` those that a frozen encoder has already, and returns the images that still have none.
fn gather_known_features(model: &Model, batch: &MicroBatch, features: &FeatureCache) -> Vec<PlacedImage> {
    let ids = || batch.images().map(|placed| placed.image.id());
    if let Some(encoder) = &model.frozen_encoder {
        features.insert(&encoder.features.get(ids()));
    }
    let known = features.get(ids());
    batch.images().filter(|placed| !known.contains(placed.image.id())).cloned().collect()
}

pub(super) fn register_kernels(app: &mut App) {
    app.register_kernel(encoder_forward).register_kernel(encoder_backward);
}

fn encoder_forward(&EncoderForward { ref pass, index }: &EncoderForward, context: &mut StageContext<'_>) -> Result<()> {
    let patches = pass.patches();
    if patches.images().is_empty() {
        return if index == 0 { context.create(pass.state, Vec::new()) } else { Ok(()) };
    }
    let mut state = if index == 0 {
        EncoderState::start(&pass.model.network, patches, context.device())?
    } else {
        let [stream, features] = context.write(pass.state)?.views()?;
        EncoderState { stream, features }
    };
    if let Some(handover) = &pass.handover {
        context.create(handover.inputs[index], state.stream.shallow_clone())?;
    }
    pass.model.encoder_part(index, context)?.forward(patches, &mut state)?;

    if pass.is_last(index) {
        let encoded = ImageFeatures::download(patches, &state.features);
        pass.features.insert(&encoded);
        pass.model.frozen_encoder.iter().for_each(|encoder| encoder.features.insert(&encoded));
        context.metrics().add(ENCODED_IMAGES, patches.images().len() as f64);
    } else if index == 0 {
        context.create(pass.state, vec![state.stream, state.features])?;
    } else {
        *context.write(pass.state)? = vec![state.stream, state.features].into();
    }
    Ok(())
}

fn encoder_backward(stage: &EncoderBackward, context: &mut StageContext<'_>) -> Result<()> {
    let &EncoderBackward { ref pass, index, ref gradients } = stage;
    let handover = pass.handover.as_ref().context("the encoder has kept nothing for a backward pass")?;
    let shard = Shard::Encoder(index);
    let gradients = pass.model.network.view(shard, &pass.model.gradients(gradients, [shard], context)?);
    let input = context.tensor(handover.inputs[index])?;
    let d_stream = if pass.is_last(index) { input.zeros_like() } else { context.tensor_mut(handover.d_stream)? };
    let d_features = context.tensor(handover.d_features)?;

    let part = pass.model.encoder_part(index, context)?;
    let d_input = part.backward(pass.patches(), &gradients, &input, d_stream, &d_features)?;
    if pass.is_last(index) {
        context.create(handover.d_stream, d_input)?;
    } else {
        *context.write(handover.d_stream)? = d_input.into();
    }
    Ok(())
}
