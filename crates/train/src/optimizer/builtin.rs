//! AdamW and SGD, with PyTorch's arithmetic and its names for their state.

use anyhow::{Context, Result};
use tch::Tensor;
use tidepool_config::{AdamWArgs, OptimizerKind, Registry, SgdArgs};

use super::rule::{ParameterInfo, ParameterUpdate, StateTensor, UpdateRule, UpdateTensors};

/// The optimizers that a config can name as its `kind`.
pub type Optimizers = Registry<Box<dyn UpdateRule>>;

/// A registry that holds AdamW and SGD.
pub fn builtin_optimizers() -> Optimizers {
    let mut optimizers = Optimizers::new("optimizer");
    optimizers.register(OptimizerKind::ADAMW.name(), |args: AdamWArgs| {
        args.validate()?;
        Ok(Box::new(AdamW(args)))
    });
    optimizers.register(OptimizerKind::SGD.name(), |args: SgdArgs| {
        args.validate()?;
        Ok(Box::new(Sgd(args)))
    });
    optimizers
}

struct AdamW(AdamWArgs);

impl UpdateRule for AdamW {
    fn state(&self, _: &ParameterInfo) -> Result<Vec<StateTensor>> {
        Ok(vec![StateTensor::like_parameter("exp_avg"), StateTensor::like_parameter("exp_avg_sq")])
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
            betas: self.0.betas,
            eps: self.0.eps,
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
