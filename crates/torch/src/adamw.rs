//! The AdamW update of one flat buffer.

use tch::{Device, Kind, Tensor};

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

/// An update that has all the memory it needs, so that it cannot fail half way for lack of any.
pub struct PreparedAdamW {
    settings: AdamW,
    number: Tensor,
    /// What clipping divides the gradient by. With none, the gradient is left as it is.
    divisor: Option<Tensor>,
}

impl AdamW {
    /// Allocates what an update on `device` needs.
    pub fn prepare(self, device: Device) -> PreparedAdamW {
        // Filled on the device, because a copy from the host would wait for it.
        let scalar = |value: f64| Tensor::full([], value, (Kind::Float, device));
        let divisor = (self.gradient_scale != 1.0).then(|| scalar(self.gradient_scale.recip()));
        PreparedAdamW { settings: self, number: scalar(self.number), divisor }
    }

    /// Prepares the update, and [applies](PreparedAdamW::apply) it.
    pub fn apply(&self, weights: &mut Tensor, gradient: &Tensor, moments: &mut [Tensor; 2]) {
        self.prepare(weights.device()).apply(weights, gradient, moments);
    }
}

impl PreparedAdamW {
    /// Updates `weights` and both moments in one pass over memory, without waiting for the device.
    ///
    /// All four are distinct, contiguous f32 tensors of one shape. `gradient` is clipped in place.
    pub fn apply(&self, weights: &mut Tensor, gradient: &Tensor, [first, second]: &mut [Tensor; 2]) {
        let Self { settings, number, divisor } = self;
        let buffers = [&*weights, gradient, first, second];
        let options = (Kind::Float, number.device());
        let fits = |buffer: &Tensor| {
            (buffer.kind(), buffer.device()) == options && buffer.size() == weights.size() && buffer.is_contiguous()
        };
        assert!(buffers.into_iter().all(fits), "libtorch's CPU kernel does not check its buffers");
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
                settings.lr,
                settings.betas.0,
                settings.betas.1,
                settings.weight_decay,
                settings.eps,
            )
        };
        status.into_result().expect("libtorch errors are panics, as in tch");
    }
}
