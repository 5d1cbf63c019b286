//! AdamW and SGD, with PyTorch's arithmetic and its names for their state.

use anyhow::{Context, Result};
use tch::Tensor;
use tidepool_config::{AdamWArgs, OptimizerKind, Registry, SgdArgs};
use tidepool_torch::EightBits;

use super::rule::{ParameterInfo, ParameterUpdate, StateTensor, UpdateRule, UpdateTensors};

const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];

/// The optimizers that a config can name as its `kind`.
pub type Optimizers = Registry<Box<dyn UpdateRule>>;

/// A registry that holds AdamW, with its moments in f32 or in 8 bits, and SGD.
pub fn builtin_optimizers() -> Optimizers {
    let mut optimizers = Optimizers::new("optimizer");
    optimizers.register(OptimizerKind::ADAMW.name(), |args: AdamWArgs| {
        args.validate()?;
        Ok(Box::new(AdamW { args, moments: MOMENTS.map(StateTensor::like_parameter) }))
    });
    optimizers.register(OptimizerKind::ADAMW_8BIT.name(), |args: AdamWArgs| {
        args.validate()?;
        let [first, second] = MOMENTS;
        let moments = [
            StateTensor::in_eight_bits(first, EightBits::Signed),
            StateTensor::in_eight_bits(second, EightBits::Positive),
        ];
        Ok(Box::new(AdamW { args, moments }))
    });
    optimizers.register(OptimizerKind::SGD.name(), |args: SgdArgs| {
        args.validate()?;
        Ok(Box::new(Sgd(args)))
    });
    optimizers
}

struct AdamW {
    args: AdamWArgs,
    moments: [StateTensor; 2],
}

impl UpdateRule for AdamW {
    fn state(&self, _: &ParameterInfo) -> Result<Vec<StateTensor>> {
        Ok(self.moments.to_vec())
    }

    fn needs_whole(&self, _: &ParameterInfo) -> bool {
        false
    }

    fn scratch_bytes(&self, _: &[i64]) -> u64 {
        0
    }

    fn update(&self, update: ParameterUpdate<'_>) -> Result<()> {
        let settings = tidepool_torch::AdamW {
            lr: update.lr,
            betas: self.args.betas,
            eps: self.args.eps,
            weight_decay: update.weight_decay,
            number: update.number as f64,
            gradient_scale: update.gradient_scale,
        };
        // This allocates, so it comes first: until the tensors are taken, the update can be tried again.
        let kernel = settings.prepare(update.device);
        let UpdateTensors { mut weights, gradient, state } = update.unclipped_tensors()?;
        let mut moments: [Tensor; 2] = state.try_into().ok().context("AdamW has two moments")?;
        kernel.apply(&mut weights, &gradient, &mut moments);
        Ok(())
    }
}

struct Sgd(SgdArgs);

impl UpdateRule for Sgd {
    fn state(&self, _: &ParameterInfo) -> Result<Vec<StateTensor>> {
        let has_momentum = self.0.momentum > 0.0;
        Ok(if has_momentum { vec![StateTensor::like_parameter("momentum_buffer")] } else { Vec::new() })
    }

    fn needs_whole(&self, _: &ParameterInfo) -> bool {
        false
    }

    fn scratch_bytes(&self, _: &[i64]) -> u64 {
        0
    }

    fn update(&self, update: ParameterUpdate<'_>) -> Result<()> {
        let ParameterUpdate { lr, weight_decay, .. } = update;
        let UpdateTensors { mut weights, mut gradient, mut state } = update.tensors()?;
        if let Some(mut velocity) = state.pop() {
            velocity *= self.0.momentum;
            velocity += &gradient;
            gradient.copy_(&velocity);
        }
        gradient *= lr;
        weights *= 1.0 - lr * weight_decay;
        weights -= gradient;
        Ok(())
    }
}
