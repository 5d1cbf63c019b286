//! One push, cut into buckets.

use anyhow::{Context, Result, ensure};
use tch::Tensor;

use super::{Bucket, Staging, TensorSpec, WeightUpdater};

/// A push that has begun. Unless it is [committed](WeightUpdater::commit), the engine stays as it was.
pub struct Push {
    /// None after a failure.
    staging: Option<Box<dyn Staging>>,
    unsent: std::vec::IntoIter<(String, TensorSpec)>,
    bucket_bytes: u64,
    version: u64,
}

impl Push {
    pub(super) fn start(updater: &WeightUpdater, tensors: Vec<(String, TensorSpec)>, version: u64) -> Result<Self> {
        let staging = Some(updater.engine.begin(&tensors, version)?);
        Ok(Self { staging, unsent: tensors.into_iter(), bucket_bytes: updater.bucket_bytes, version })
    }

    /// Sends the next `tensors`, filling each bucket before the next. It keeps no reference to them.
    pub fn send(&mut self, tensors: impl IntoIterator<Item = Tensor>) -> Result<()> {
        let mut staging = self.staging.take().context("the push has failed already")?;
        let (mut pieces, mut views, mut filled) = (Vec::new(), Vec::<Tensor>::new(), 0);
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
            let (flat, mut at) = (tensor.f_reshape(-1)?, 0);
            let room = (self.bucket_bytes / spec.kind.elt_size_in_bytes() as u64).clamp(1, i64::MAX as u64) as i64;
            while at < flat.numel() as i64 {
                if filled >= room
                    || views.last().is_some_and(|last| (last.kind(), last.device()) != (spec.kind, flat.device()))
                {
                    flush(&mut pieces, &mut views)?;
                    filled = 0;
                }
                let count = (flat.numel() as i64 - at).min(room - filled);
                pieces.push((name.clone(), at..at + count));
                views.push(flat.narrow(0, at, count));
                (at, filled) = (at + count, filled + count);
            }
        }
        flush(&mut pieces, &mut views)?;
        self.staging = Some(staging);
        Ok(())
    }

    /// Returns its version.
    pub(super) fn commit(mut self) -> Result<u64> {
        if let Some((name, _)) = self.unsent.next() {
            anyhow::bail!("the push ends before `{name}` was sent");
        }
        self.staging.context("the push has failed already")?.commit().map(|()| self.version)
    }
}
