//! The AdamW update of one flat buffer.

use tch::{Kind, Tensor};

use crate::operators;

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
    /// Updates `weights` and both moments in one pass over memory, without waiting for the device.
    ///
    /// All four are distinct, contiguous f32 tensors of one shape. `gradient` is clipped in place.
    pub fn apply(&self, weights: &mut Tensor, gradient: &Tensor, [first, second]: &mut [Tensor; 2]) {
        let buffers = [&*weights, gradient, first, second];
        let options = (Kind::Float, weights.device());
        let fits = |buffer: &Tensor| {
            (buffer.kind(), buffer.device()) == options && buffer.size() == weights.size() && buffer.is_contiguous()
        };
        assert!(buffers.into_iter().all(fits), "libtorch's CPU kernel does not check its buffers");
        // Filled on the device, because a copy from the host would wait for it.
        let scalar = |value: f64| Tensor::full([], value, options);
        let number = scalar(self.number);
        // With no divisor, the gradient is not written back.
        let divisor = (self.gradient_scale != 1.0).then(|| scalar(self.gradient_scale.recip()));
        let [weights, gradient, first, second] = buffers.map(Tensor::as_ptr);
        // SAFETY: the pointers are live tensors, or null for no divisor, and the buffers were checked above.
        let status = unsafe {
            operators::tidepool_fused_adamw(
                weights,
                gradient,
                first,
                second,
                number.as_ptr(),
                divisor.as_ref().map_or(std::ptr::null(), Tensor::as_ptr),
                self.lr,
                self.betas.0,
                self.betas.1,
                self.weight_decay,
                self.eps,
            )
        };
        status.into_result().expect("libtorch errors are panics, as in tch");
    }
}
