//! The trait that an optimizer implements. Offload, sharding and checkpoints all follow from its answers.

use anyhow::Result;
use tch::{Device, Tensor};
use tidepool_model::ParameterRole;
use tidepool_torch::EightBits;

/// An optimizer's arithmetic, such as AdamW's or Muon's.
///
/// A rule holds settings only. Its state is in tensors that Tidepool creates, offloads, shards and saves.
pub trait UpdateRule: Send + Sync + 'static {
    /// The tensors that the rule keeps for `parameter`. An error refuses the parameter, before any weight is loaded.
    fn state(&self, parameter: &ParameterInfo) -> Result<Vec<StateTensor>>;

    /// Whether an update must see `parameter` whole and in its own shape. Ranks then gather it.
    ///
    /// Otherwise the rule must treat each element alone. It is given flat tensors, which may span several parameters
    /// and may begin or end within one.
    fn needs_whole(&self, parameter: &ParameterInfo) -> bool;

    /// The most memory that [`update`](Self::update) allocates at once, for weights of `shape`.
    fn scratch_bytes(&self, shape: &[i64]) -> u64;

    /// About how many floating-point operations an update of weights of `shape` takes. Plans estimate times from it.
    fn flops(&self, shape: &[i64]) -> u64 {
        12 * shape.iter().product::<i64>() as u64
    }

    /// Changes the weights and the state in place. It runs on the device's thread.
    fn update(&self, update: ParameterUpdate<'_>) -> Result<()>;
}

/// A trained parameter, as it is before any rank takes its part.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ParameterInfo {
    /// The parameter's name in a checkpoint.
    pub name: String,
    /// The parameter's shape in a checkpoint.
    pub shape: Vec<i64>,
    /// What the parameter is to the model.
    pub role: ParameterRole,
}

/// An f32 tensor that a rule keeps for a parameter. It starts as zeros, and is saved as `<parameter>.<name>`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StateTensor {
    pub(super) name: &'static str,
    /// `None` if it has the parameter's shape.
    pub(super) own_shape: Option<Vec<i64>>,
    /// How it is held between updates, if that is not in f32.
    pub(super) eight_bits: Option<EightBits>,
}

impl StateTensor {
    /// State with one number for each weight. Ranks shard it as they shard the gradient.
    pub fn like_parameter(name: &'static str) -> Self {
        Self { name, own_shape: None, eight_bits: None }
    }

    /// The same, held in one byte for each weight between updates. The rule still sees f32, a few weights at a time,
    /// so it must not [need the parameter whole](UpdateRule::needs_whole).
    pub fn in_eight_bits(name: &'static str, way: EightBits) -> Self {
        Self { eight_bits: Some(way), ..Self::like_parameter(name) }
    }

    /// State of any other `shape`, for a rule that [needs the parameter whole](UpdateRule::needs_whole). Every rank
    /// keeps all of it.
    pub fn with_shape(name: &'static str, shape: impl Into<Vec<i64>>) -> Self {
        Self { own_shape: Some(shape.into()), ..Self::like_parameter(name) }
    }
}

/// One update of some weights.
pub struct ParameterUpdate<'a> {
    /// The learning rate, after the schedule and the group's scale.
    pub lr: f64,
    /// The weight decay, which the rule applies.
    pub weight_decay: f64,
    /// The number of this update, from 1. Skipped updates do not count.
    pub number: u64,
    /// The factor on the gradient, which clips it and takes out any loss scale.
    pub gradient_scale: f64,
    /// Where the tensors are.
    pub device: Device,
    pub(super) fetch_tensors: &'a mut dyn FnMut() -> Result<UpdateTensors>,
}

/// The contiguous f32 tensors of a [`ParameterUpdate`].
#[derive(Debug)]
#[non_exhaustive]
pub struct UpdateTensors {
    /// The master weights, to be changed in place.
    pub weights: Tensor,
    /// The gradient. Nothing reads it afterwards, so it can serve as scratch.
    pub gradient: Tensor,
    /// The state, to be changed in place, in the order that [`UpdateRule::state`] gave.
    pub state: Vec<Tensor>,
}

impl ParameterUpdate<'_> {
    /// The tensors to update, with the gradient clipped.
    ///
    /// If an allocation fails before this call, the update is tried again with more room. After it, the run fails.
    pub fn tensors(self) -> Result<UpdateTensors> {
        let gradient_scale = self.gradient_scale;
        let mut tensors = self.unclipped_tensors()?;
        tensors.gradient *= gradient_scale;
        Ok(tensors)
    }

    /// Like [`tensors`](Self::tensors), for a fused kernel that applies `gradient_scale` itself.
    pub fn unclipped_tensors(self) -> Result<UpdateTensors> {
        (self.fetch_tensors)()
    }
}
