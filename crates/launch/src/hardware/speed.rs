//! Measures the rates that bound any program on a device.

use std::time::{Duration, Instant};

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tidepool_device::Speed;
use tidepool_torch::{GpuStream, HostBuffer, linear};

/// A GPU gets this many calls between two waits, so that the time of a launch does not count.
const GPU_CALLS_PER_ROUND: u32 = 8;

/// How much memory and time a measurement takes.
#[derive(Debug, Clone, Copy)]
pub struct SpeedTest {
    copied_bytes: usize,
    /// How long one trial of one rate lasts.
    patience: Duration,
    /// Of each rate's trials the best counts, so that a moment's other work does not.
    copy_trials: usize,
    product_trials: usize,
}

impl SpeedTest {
    /// Far more memory than any cache holds, and long enough for a card's clock to settle.
    pub const THOROUGH: Self =
        Self { copied_bytes: 512 << 20, patience: Duration::from_secs(1), copy_trials: 1, product_trials: 1 };
    /// About three seconds. On a shared processor, the product rate can halve for a second or two.
    pub const FOR_ESTIMATE: Self =
        Self { copied_bytes: 128 << 20, patience: Duration::from_millis(50), copy_trials: 4, product_trials: 50 };
    /// For a model so small that no estimate is worth a wait.
    pub const GLANCE: Self =
        Self { copied_bytes: 16 << 20, patience: Duration::from_millis(10), copy_trials: 1, product_trials: 1 };

    /// Measures `device`, with products in `kind`.
    pub fn speed(self, device: Device, kind: Kind) -> Result<Speed> {
        Ok(Speed {
            bandwidth: self.bandwidth(device)?,
            host_bandwidth: self.host_bandwidth(device)?,
            product_rate: self.product_rate(device, kind)?,
        })
    }

    /// The bytes that are read and written in a second, in a copy within the device.
    fn bandwidth(self, device: Device) -> Result<f64> {
        let source = Tensor::ones((self.copied_bytes / size_of::<f32>()) as i64, (Kind::Float, device));
        let mut target = source.zeros_like();
        let copies = self.calls_per_second(device, self.copy_trials, || Ok(target.f_copy_(&source)?))?;
        Ok(copies * 2.0 * self.copied_bytes as f64)
    }

    fn product_rate(self, device: Device, kind: Kind) -> Result<f64> {
        // The operands vary, since a card that multiplies zeros draws less power and runs faster.
        let side: i64 = if device.is_cuda() { 8192 } else { 1024 };
        let matrix = Tensor::arange(side * side, (Kind::Float, device)).sin_().to_kind(kind).view([side, side]);
        let products = self.calls_per_second(device, self.product_trials, || {
            drop(linear(&matrix, &matrix));
            Ok(())
        })?;
        Ok(products * 2.0 * (side as f64).powi(3))
    }

    /// The bytes that are copied to main memory and back in a second, one way at a time.
    fn host_bandwidth(self, device: Device) -> Result<f64> {
        let mut tensor = Tensor::ones(self.copied_bytes as i64, (Kind::Uint8, device));
        let mut host = HostBuffer::new(self.copied_bytes, device)?;
        let round_trips = self.calls_per_second(device, self.copy_trials, || {
            host.copy_from(&tensor)?;
            host.copy_to(&mut tensor)
        })?;
        Ok(round_trips * 2.0 * self.copied_bytes as f64)
    }

    fn calls_per_second(self, device: Device, trials: usize, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
        let finish = || if device.is_cuda() { GpuStream::current(device)?.synchronize() } else { Ok(()) };
        // The first call loads libraries and touches pages.
        call()?;
        finish()?;

        let calls_per_round = if device.is_cuda() { GPU_CALLS_PER_ROUND } else { 1 };
        let mut best_rate = 0.0;
        for _ in 0..trials {
            let start = Instant::now();
            let mut calls = 0;
            while calls == 0 || start.elapsed() < self.patience {
                (0..calls_per_round).try_for_each(|_| call())?;
                finish()?;
                calls += calls_per_round;
            }
            best_rate = f64::max(best_rate, f64::from(calls) / start.elapsed().as_secs_f64());
        }
        Ok(best_rate)
    }
}
