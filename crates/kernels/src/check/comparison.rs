//! Makes a case's random inputs, and judges how far a fast path's results are from its twin's.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};
use tidepool_torch::to_vec;

use super::verdict::Scope;
use crate::kernel::Kernels;

/// Makes the inputs of one case, and keeps the largest difference seen.
pub(super) struct Comparison {
    pub device: Device,
    pub kind: Kind,
    pub scope: Scope,
    /// The set that holds only the kernel under test.
    pub fast: Kernels,
    pub largest_error: f64,
}

impl Comparison {
    /// Normal numbers in the model's type.
    pub fn noise(&self, shape: &[i64]) -> Tensor {
        self.wide_noise(shape).to_kind(self.kind)
    }

    /// Normal numbers in f32. They are drawn on the CPU, so they are the same on every card.
    pub fn wide_noise(&self, shape: &[i64]) -> Tensor {
        Tensor::randn(shape, (Kind::Float, Device::Cpu)).to_device(self.device)
    }

    /// Runs `operation` with the fast path and without, and compares each of its results.
    pub fn both_ways(&mut self, operation: impl Fn(Kernels) -> Vec<Tensor>) -> Result<()> {
        let actual = operation(self.fast);
        actual.iter().zip(&operation(Kernels::GENERIC)).try_for_each(|(actual, expected)| self.expect(actual, expected))
    }

    /// Fails if `actual` differs from `expected` by more than rounding explains.
    pub fn expect(&mut self, actual: &Tensor, expected: &Tensor) -> Result<()> {
        ensure!(actual.size() == expected.size(), "its result is {:?}, not {:?}", actual.size(), expected.size());
        let actual = to_vec::<f64>(actual);
        let expected = to_vec::<f64>(expected);
        ensure!(actual.iter().all(|value| value.is_finite()), "its result is not finite");

        let largest = expected.iter().fold(f64::MIN_POSITIVE, |largest, value| value.abs().max(largest));
        let error = actual.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max) / largest;
        // A step is up to 2^-7 of a value in bf16 and 2^-10 in f16, and a twin rounds several times.
        let tolerance = match self.kind {
            Kind::Float => 2e-5,
            Kind::Half => 3e-3,
            _ => 2e-2,
        };
        ensure!(error <= tolerance, "it differs from its twin by {error:.1e} of the largest value");
        self.largest_error = self.largest_error.max(error);
        Ok(())
    }
}
