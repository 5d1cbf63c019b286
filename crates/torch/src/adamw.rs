//! The AdamW update of one flat buffer.

use tch::{Device, Tensor};

use crate::host::{Elements, parallel_for};

/// One AdamW update, with the arithmetic of `torch.optim.AdamW`.
#[derive(Debug, Clone, Copy)]
pub struct AdamW {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the first and second moments.
    pub betas: (f64, f64),
    /// Added to the denominator.
    pub eps: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// This update's number, from 1.
    pub number: f64,
    /// The factor by which clipping scales the gradient.
    pub gradient_scale: f64,
}

impl AdamW {
    /// Updates `weights` and both moments. All four are distinct f32 vectors of one length.
    pub fn apply(&self, weights: &mut Tensor, gradient: &Tensor, moments: &mut [Tensor; 2]) {
        if weights.device() == Device::Cpu {
            self.apply_fused(weights, gradient, moments);
        } else {
            self.apply_generic(weights, gradient, moments);
        }
    }

    /// The device-generic twin of [`apply`](Self::apply).
    pub fn apply_generic(&self, weights: &mut Tensor, gradient: &Tensor, [first, second]: &mut [Tensor; 2]) {
        let gradient = gradient * self.gradient_scale;
        let _ = first.lerp_(&gradient, 1.0 - self.betas.0);
        let _ = second.lerp_(&gradient.square(), 1.0 - self.betas.1);
        let denominator = second.sqrt() / self.root_correction() + self.eps;
        *weights *= self.retained();
        *weights -= &*first * self.step_size() / denominator;
    }

    /// One pass over memory, where the twin makes a dozen.
    fn apply_fused(&self, weights: &mut Tensor, gradient: &Tensor, [first, second]: &mut [Tensor; 2]) {
        let count = weights.numel();
        let mut buffers = [&*weights, gradient, first, second];
        assert!(buffers.iter().all(|buffer| buffer.numel() == count));
        let elements = buffers.map(Elements::<f32>::of);
        buffers.sort_by_key(|buffer| buffer.data_ptr());
        assert!(buffers.is_sorted_by(|a, b| a.data_ptr().addr() + count * size_of::<f32>() <= b.data_ptr().addr()));

        let (beta_1, beta_2) = self.betas;
        let [scale, fresh_1, beta_2, fresh_2] =
            [self.gradient_scale, 1.0 - beta_1, beta_2, 1.0 - beta_2].map(|x| x as f32);
        let [retained, step_size, root_correction, eps] =
            [self.retained(), self.step_size(), self.root_correction(), self.eps].map(|x| x as f32);
        parallel_for(count, 1 << 15, |range| {
            // SAFETY: the buffers are borrowed and do not overlap, and each call has its own range.
            let [weights, gradient, first, second] = elements.each_ref().map(|all| unsafe { all.part(range.clone()) });
            for (((weight, gradient), first), second) in weights.iter_mut().zip(gradient).zip(first).zip(second) {
                let gradient = *gradient * scale;
                *first += fresh_1 * (gradient - *first);
                *second = *second * beta_2 + fresh_2 * gradient * gradient;
                *weight = *weight * retained - step_size * *first / (second.sqrt() / root_correction + eps);
            }
        });
    }

    fn retained(&self) -> f64 {
        1.0 - self.lr * self.weight_decay
    }

    fn step_size(&self) -> f64 {
        self.lr / (1.0 - self.betas.0.powf(self.number))
    }

    fn root_correction(&self) -> f64 {
        (1.0 - self.betas.1.powf(self.number)).sqrt()
    }
}
