//! Checks a trainer's pushes against what an engine holds, and counts their versions.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, bail, ensure};
use tch::Tensor;
use tidepool_config::input_error;

use super::push::Push;
use super::{GenerationEngine, Metadata, TensorSpec};

const DEFAULT_BUCKET_BYTES: u64 = 256 << 20;

/// Something that stamps samples with the version of the weights that made them.
pub trait Collector: Send + Sync {
    /// Counts one more update.
    fn increment_version(&self) -> Result<()>;
}

/// Pushes weights to one engine.
pub struct WeightUpdater {
    engine: Arc<dyn GenerationEngine>,
    bucket_bytes: u64,
    metadata: Metadata,
    tensor_parallel_size: usize,
    is_open: bool,
    version: AtomicU64,
    collectors: Vec<Weak<dyn Collector>>,
    post_hooks: Vec<Box<dyn Fn() + Send + Sync>>,
}

impl WeightUpdater {
    /// Asks `engine` what it holds.
    pub fn new(engine: Arc<dyn GenerationEngine>) -> Result<Self> {
        Ok(Self {
            metadata: engine.metadata()?,
            tensor_parallel_size: engine.tensor_parallel_size(),
            engine,
            bucket_bytes: DEFAULT_BUCKET_BYTES,
            is_open: false,
            version: 0.into(),
            collectors: Vec::new(),
            post_hooks: Vec::new(),
        })
    }

    /// Sends at most `bytes` at once, in place of 256 MiB. A larger tensor is sent in several buckets.
    #[must_use]
    pub fn with_bucket_bytes(self, bytes: u64) -> Self {
        Self { bucket_bytes: bytes, ..self }
    }

    /// Opens the engine for updates. Any `metadata` replaces what it reported.
    pub fn init(&mut self, metadata: Option<Metadata>) -> Result<()> {
        self.engine.open()?;
        if let Some(metadata) = metadata {
            self.metadata = metadata;
        }
        self.is_open = true;
        Ok(())
    }

    /// What pushes are checked against.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The engine's tensor-parallel size, as it was when the updater was made.
    pub fn tensor_parallel_size(&self) -> usize {
        self.tensor_parallel_size
    }

    /// An engine counts as one worker, whatever its replicas.
    pub fn worker_ids(&self) -> Vec<usize> {
        vec![0]
    }

    /// The version of the last push that took effect, or 0.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Relaxed)
    }

    /// Pushes `weights` as the next version. With none, it only warns.
    pub fn push_weights(&self, weights: &[(String, Tensor)]) -> Result<()> {
        if self.is_open && weights.is_empty() {
            tracing::warn!("there are no weights to push");
            return Ok(());
        }
        let tensors = weights.iter().map(|(name, tensor)| (name.clone(), TensorSpec::of(tensor))).collect();
        let mut push = self.begin(tensors, self.version() + 1)?;
        push.send(weights.iter().map(|(_, tensor)| tensor.shallow_clone()))?;
        self.commit(push)
    }

    /// Starts a push whose `tensors` need not all exist at once. Their names, types and shapes are checked here.
    pub fn begin(&self, tensors: Vec<(String, TensorSpec)>, version: u64) -> Result<Push> {
        ensure!(self.is_open, "the updater has not been opened; call `init` first");
        let address = self.engine.address();
        let mut unsent = self.metadata.clone();
        for (name, spec) in &tensors {
            match unsent.remove(name) {
                Some(held) if held == *spec => {}
                Some(TensorSpec { kind, shape }) => {
                    let TensorSpec { kind: our_kind, shape: our_shape } = spec;
                    return Err(input_error!(
                        "`{name}` is {our_kind:?} {our_shape:?}, but {address} holds {kind:?} {shape:?}"
                    ));
                }
                None if self.metadata.contains_key(name) => return Err(input_error!("`{name}` is in the push twice")),
                None => return Err(input_error!("{address} has no tensor `{name}`; it holds another model")),
            }
        }
        Push::start(self.engine.as_ref(), tensors, version, self.bucket_bytes)
    }

    /// Has a complete `push` take effect. Then each collector's version rises by one, and the hooks run.
    pub fn commit(&self, push: Push) -> Result<()> {
        self.version.store(push.commit()?, Ordering::Relaxed);
        for (index, collector) in self.collectors().into_iter().enumerate() {
            if let Err(error) = collector.context("it is gone").and_then(|collector| collector.increment_version()) {
                tracing::warn!("collector {index} keeps its version: {error:#}");
            }
        }
        self.post_hooks.iter().for_each(|hook| hook());
        Ok(())
    }

    /// Has `hook` run after each push, after those registered before it.
    pub fn register_post_hook(&mut self, hook: impl Fn() + Send + Sync + 'static) {
        self.post_hooks.push(Box::new(hook));
    }

    /// Has each push raise the version of `collector`, which this does not keep alive.
    pub fn register_collector(&mut self, collector: &Arc<dyn Collector>) {
        let collector = Arc::downgrade(collector);
        if !self.collectors.iter().any(|other| other.ptr_eq(&collector)) {
            self.collectors.push(collector);
        }
    }

    /// Every collector that was registered. One that has been dropped is None.
    pub fn collectors(&self) -> Vec<Option<Arc<dyn Collector>>> {
        self.collectors.iter().map(Weak::upgrade).collect()
    }

    /// The only collector, if there is one. It is an error if there are several.
    pub fn collector(&self) -> Result<Option<Arc<dyn Collector>>> {
        match &self.collectors[..] {
            [_, _, ..] => bail!("{} collectors are registered; use `collectors`", self.collectors.len()),
            only => Ok(only.first().and_then(Weak::upgrade)),
        }
    }

    /// Raises every collector's version, with no push.
    pub fn increment_version(&self) -> Result<()> {
        self.collectors().into_iter().flatten().try_for_each(|collector| collector.increment_version())
    }
}
