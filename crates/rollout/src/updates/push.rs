//! Sends one version of the weights, in buckets of bounded size.

use anyhow::{Context, Result, ensure};
use tch::Tensor;

use super::{Bucket, GenerationEngine, Staging, TensorSpec};

/// A push that has begun. Unless it is [committed](super::WeightUpdater::commit), the engine stays as it was.
pub struct Push {
    /// The engine's side of the push. It is None after a failure.
    staging: Option<Box<dyn Staging>>,
    unsent: std::vec::IntoIter<(String, TensorSpec)>,
    bucket_bytes: u64,
    version: u64,
}

impl Push {
    pub(super) fn start(
        engine: &dyn GenerationEngine,
        tensors: Vec<(String, TensorSpec)>,
        version: u64,
        bucket_bytes: u64,
    ) -> Result<Self> {
        let staging = Some(engine.begin(&tensors, version)?);
        Ok(Self { staging, unsent: tensors.into_iter(), bucket_bytes, version })
    }

    /// Sends the next `tensors`, filling each bucket before the next. It keeps no reference to them.
    pub fn send(&mut self, tensors: impl IntoIterator<Item = Tensor>) -> Result<()> {
        let mut staging = self.staging.take().context("the push has failed already")?;
        let mut pieces = Vec::new();
        let mut views = Vec::<Tensor>::new();
        let mut filled = 0;
        let mut flush = |pieces: &mut Vec<_>, views: &mut Vec<Tensor>| {
            let values = match std::mem::take(views) {
                views if views.is_empty() => return Ok(()),
                mut views if views.len() == 1 => views.remove(0),
                views => Tensor::f_cat(&views, 0)?,
            };
            staging.write(&Bucket { pieces: std::mem::take(pieces), values })
        };
        for tensor in tensors {
            let (name, spec) = self.unsent.next().context("the push has more tensors than it began with")?;
            ensure!(TensorSpec::of(&tensor) == spec, "`{name}` is not of the type and shape that the push began with");
            let flat = tensor.f_reshape(-1)?;
            let mut at = 0;
            let room = (self.bucket_bytes / spec.kind.elt_size_in_bytes() as u64).clamp(1, i64::MAX as u64) as i64;
            while at < flat.numel() as i64 {
                // A bucket holds one type, on one device.
                let is_unlike = |last: &Tensor| last.kind() != spec.kind || last.device() != flat.device();
                if filled >= room || views.last().is_some_and(is_unlike) {
                    flush(&mut pieces, &mut views)?;
                    filled = 0;
                }
                let count = (flat.numel() as i64 - at).min(room - filled);
                pieces.push((name.clone(), at..at + count));
                views.push(flat.narrow(0, at, count));
                at += count;
                filled += count;
            }
        }
        flush(&mut pieces, &mut views)?;
        self.staging = Some(staging);
        Ok(())
    }

    /// Has the engine switch to the new weights, and returns their version.
    pub(super) fn commit(mut self) -> Result<u64> {
        if let Some((name, _)) = self.unsent.next() {
            anyhow::bail!("the push ends before `{name}` was sent");
        }
        self.staging.context("the push has failed already")?.commit().map(|()| self.version)
    }
}
