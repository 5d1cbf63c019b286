//! The stage that hands one segment's tensors to its rule.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bevy_ecs::prelude::Entity;
use tch::{Kind, Tensor};
use tidepool_algorithm::Rates;
use tidepool_collective::ProcessGroup;
use tidepool_device::StageContext;
use tidepool_torch::EightBits;
use tidepool_world::{Access, Retry, Stage};

use super::gather::Gather;
use super::gradient_norm::GradientNorm;
use super::rule::{ParameterUpdate, UpdateTensors};
use super::segment::Segment;

/// The fractional parts of its multiples spread more evenly over 0 to 1 than those of any other number.
const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;

pub(super) struct UpdateSegment {
    pub segment: Arc<Segment>,
    /// Whether the segment is its shard's last, after which the gradient is freed.
    pub is_last: bool,
    pub rates: Rates,
    /// The largest norm that clipping leaves. 0 turns clipping off.
    pub max_norm: f64,
    pub norm: Entity,
    pub update_count: Entity,
    pub gradient: Entity,
    pub master_weights: Entity,
    pub state: Option<Entity>,
    /// The copy to bring up to date afterwards. Only a shard's last segment has one.
    pub copy: Option<WeightCopy>,
}

/// A model's weights, where they are a copy of the master weights: in a lower precision, or of every rank's slice.
pub(super) struct WeightCopy {
    pub weights: Entity,
    /// The ranks whose slices make up the copy.
    pub slice_holders: ProcessGroup,
}

impl UpdateSegment {
    pub fn into_stage(self) -> Stage {
        let read = [self.norm, self.update_count];
        let copy = self.copy.as_ref().map(|copy| copy.weights);
        let written = [self.master_weights].into_iter().chain(self.state).chain(copy);
        let gradient = self.gradient;
        let gradient_access = if self.is_last { Access::Consume } else { Access::Write };
        let segment = self.segment.clone();
        Stage::new(self)
            .needs(Access::Read, read)
            .needs(Access::Write, written)
            .needs(gradient_access, [gradient])
            .costs(segment.flops(), segment.scratch_bytes())
            .retry(Retry::BeforeWriting)
    }

    pub fn run(&self, context: &mut StageContext<'_>) -> Result<()> {
        let norm = context.read(self.norm)?.scalars[0];
        if !norm.is_finite() {
            return Ok(());
        }
        let num_weights = self.segment.num_weights();
        if let Some(at_once) = self.segment.weights_at_once {
            for first in (0..num_weights).step_by(at_once as usize) {
                self.apply_to_decoded(first..num_weights.min(first + at_once), context)?;
            }
        } else if self.segment.gather.is_some() || num_weights > 0 {
            // A rank with no part of a parameter still takes part in gathering it.
            self.apply_to_all(context)?;
        }
        if let Some(copy) = &self.copy {
            let weights = context.tensor_mut(copy.weights)?;
            copy.slice_holders.part(&weights).copy_(&context.tensor(self.master_weights)?);
        }
        Ok(())
    }

    fn apply_to_all(&self, context: &mut StageContext<'_>) -> Result<()> {
        let Some(gather) = &self.segment.gather else { return self.apply_rule(context, Ok) };
        // Each whole tensor that the rule may change, with this rank's slice of it.
        let mut gathered = Vec::new();
        self.apply_rule(context, |own| self.gather_tensors(gather, own, &mut gathered))?;
        for (whole, mut slice) in gathered {
            gather.write_back(&whole, &mut slice);
        }
        Ok(())
    }

    /// Updates some of the segment's weights, which start at a block. Any state in 8 bits is in f32 meanwhile.
    fn apply_to_decoded(&self, weights: Range<i64>, context: &mut StageContext<'_>) -> Result<()> {
        let of_weights = |all: Tensor| all.slice(0, weights.start, weights.end, 1);
        let mut decoded = Vec::new();
        self.apply_rule(context, |own| {
            let decode = |tensor: Tensor| {
                let Some(way) = EightBits::of(tensor.kind()) else { return of_weights(tensor) };
                let blocks = tensor.slice(0, weights.start / EightBits::BLOCK, EightBits::num_blocks(weights.end), 1);
                let values = way.decode(&blocks);
                decoded.push((way, blocks, values.shallow_clone()));
                values.narrow(0, 0, weights.end - weights.start)
            };
            let state = own.state.into_iter().map(decode).collect();
            Ok(UpdateTensors { weights: of_weights(own.weights), gradient: of_weights(own.gradient), state })
        })?;
        let dither = (self.number(context)? as f64 * GOLDEN_RATIO).fract() as f32;
        for (way, blocks, values) in decoded {
            way.encode(&blocks, &values, dither);
        }
        Ok(())
    }

    /// Has the rule update what `prepare` makes of this rank's tensors.
    fn apply_rule(
        &self,
        context: &mut StageContext<'_>,
        mut prepare: impl FnMut(UpdateTensors) -> Result<UpdateTensors>,
    ) -> Result<()> {
        let group = &self.segment.assignment.group;
        let GradientNorm { norm, loss_scale } = GradientNorm::read(self.norm, context)?;
        let clipping = if self.max_norm > 0.0 { (self.max_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
        group.rule.update(ParameterUpdate {
            lr: group.lr(self.rates),
            weight_decay: group.weight_decay(self.rates),
            number: self.number(context)?,
            gradient_scale: clipping / loss_scale,
            device: context.device(),
            // Asking to write comes before any collective, so that a stage which has started one is never retried.
            fetch_tensors: &mut || prepare(self.own_tensors(context)?),
        })
    }

    /// The number of this update, from 1.
    fn number(&self, context: &StageContext<'_>) -> Result<u64> {
        Ok(context.read(self.update_count)?.scalars[0] as u64)
    }

    /// Flat views of what this rank holds of the segment.
    fn own_tensors(&self, context: &mut StageContext<'_>) -> Result<UpdateTensors> {
        let segment = &self.segment;
        let of_segment = |buffer: Tensor| buffer.narrow(0, segment.elements.start, segment.num_weights());
        let weights = of_segment(context.tensor_mut(self.master_weights)?);
        let gradient = of_segment(context.tensor_mut(self.gradient)?);
        let mut state = Vec::new();
        for &index in &segment.state_indices {
            state.push(match self.state.zip(index) {
                Some((resource, index)) => context.write(resource)?.tensors[index].shallow_clone(),
                None => Tensor::empty(0, (Kind::Float, context.device())),
            });
        }
        Ok(UpdateTensors { weights, gradient, state })
    }

    /// The whole tensors of which `own` are this rank's parts. Those to write back are added to `gathered`.
    fn gather_tensors(
        &self,
        gather: &Gather,
        own: UpdateTensors,
        gathered: &mut Vec<(Tensor, Tensor)>,
    ) -> Result<UpdateTensors> {
        let mut gather_to_change = |slice: Tensor| -> Result<Tensor> {
            let whole = gather.whole(&slice)?;
            gathered.push((whole.shallow_clone(), slice));
            Ok(whole)
        };
        let weights = gather_to_change(own.weights)?;
        let mut state = Vec::new();
        for (tensor, flat) in self.segment.assignment.state.iter().zip(own.state) {
            state.push(match &tensor.own_shape {
                Some(shape) => flat.view(&shape[..]),
                None => gather_to_change(flat)?,
            });
        }
        Ok(UpdateTensors { weights, gradient: gather.whole(&own.gradient)?, state })
    }
}
