//! Stock vLLM servers, as one engine. A push is a Hugging Face folder, which their development routes load.

mod completions;
mod description;
mod folder;
mod link;
mod module_tree;
mod replica;
mod round;
mod tied_head;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use serde_json::Value;
use tch::Kind;
use tidepool_config::Vllm;
use tidepool_model::{ExportWriter, MODEL_WEIGHTS, Network};
use tidepool_rollout::updates::{
    Bucket, GenerationEngine, GenerationServer, Metadata, Probe, Reconciled, Staging, TensorSpec,
};
use tidepool_rollout::{Completer, Sampling};

use self::folder::{Pushed, SharedFolder};
use self::link::Link;
use self::replica::Replica;
use self::round::Round;
use self::tied_head::TiedHead;

/// What the servers are wanted for.
pub struct Duty<'a> {
    /// The model's name, for messages.
    pub model: &'a str,
    /// Its shape and precision.
    pub network: &'a Arc<Network>,
    /// How the completions that are trained on are sampled. None if the servers only get weights.
    pub sampling: Option<&'a Sampling>,
    /// The longest prompt with its completion.
    pub longest_sequence: usize,
}

/// Servers that have been found fit for a [`Duty`].
pub struct VllmServers {
    replicas: Vec<Arc<Replica>>,
    network: Arc<Network>,
    concurrency: usize,
}

/// Those servers, with a folder to send them weights through.
#[derive(Clone)]
pub struct VllmEngine(Arc<Shared>);

struct Shared {
    servers: VllmServers,
    folder: SharedFolder,
    next_probe: Mutex<Option<Probe>>,
    /// Kept for any replica that restarts.
    last_push: Mutex<Option<Pushed>>,
}

impl VllmServers {
    /// Checks each server in `settings`, and changes nothing on any.
    pub fn connect(settings: &Vllm, api_key: Option<&str>, duty: &Duty<'_>) -> Result<Self> {
        settings.admit_secrets()?;
        let examine =
            |url: &String| Replica::examine(Link::new(url, api_key.map(Into::into), settings)?, settings, duty);
        let replicas = in_parallel(&settings.urls, examine)?.into_iter().map(Arc::new).collect();
        Ok(Self { replicas, network: duty.network.clone(), concurrency: settings.concurrency })
    }

    /// Whether what answers at `url` is vLLM.
    pub fn is_at(url: &str) -> Result<bool> {
        let reply = Link::new(url, None, &Vllm::default())?.get::<Value>("version");
        Ok(reply.is_ok_and(|reply| reply["version"].is_string()))
    }

    /// Sends weights through `folder`, which they must see at the same path. It is emptied now, and removed at the end.
    pub fn through(self, folder: &Path) -> Result<VllmEngine> {
        let folder = SharedFolder::claim(folder)?;
        let (next_probe, last_push) = Default::default();
        Ok(VllmEngine(Arc::new(Shared { servers: self, folder, next_probe, last_push })))
    }

    /// What they would round away need not be written.
    fn file_kind(&self) -> Kind {
        let is_bf16 = |replica: &Arc<Replica>| replica.description.dtype.as_deref() == Some("bfloat16");
        if self.replicas.iter().all(is_bf16) { Kind::BFloat16 } else { self.network.kind }
    }
}

impl GenerationEngine for VllmEngine {
    fn tensor_parallel_size(&self) -> usize {
        let sizes = self.0.servers.replicas.iter().map(|replica| replica.description.modules.tensor_parallel_size());
        sizes.fold(1, i64::max) as usize
    }

    fn address(&self) -> String {
        Vec::from_iter(self.0.servers.replicas.iter().map(|replica| replica.link.address())).join(", ")
    }

    /// No route lists tensors. The shapes have been compared, and vLLM converts whatever type it loads.
    fn metadata(&self) -> Result<Metadata> {
        let Network { architecture, kind, .. } = &*self.0.servers.network;
        Ok(architecture.parameters().map(|one| (one.name, TensorSpec::new(*kind, one.shape))).collect())
    }

    fn begin(&self, tensors: &[(String, TensorSpec)], version: u64) -> Result<Box<dyn Staging>> {
        let (servers, pushed) = (&self.0.servers, self.0.folder.next(version));
        let (kind, shapes) =
            (servers.file_kind(), tensors.iter().map(|(name, spec)| (name.clone(), spec.shape.clone())));
        let config = vec![servers.network.architecture.config_file(kind)];
        let writer = ExportWriter::start(&pushed.path, &config, (MODEL_WEIGHTS, kind), shapes)
            .with_context(|| cannot_write(&pushed))?;
        let head = TiedHead::start(&servers.network.architecture, &pushed.path, kind)
            .with_context(|| cannot_write(&pushed))?;
        Ok(Box::new(Draft { engine: self.clone(), writer, head, pushed }))
    }
}

impl GenerationServer for VllmEngine {
    fn expect(&self, probe: Probe) {
        *locked(&self.0.next_probe) = Some(probe);
    }

    fn reconcile(&self) -> Result<Reconciled> {
        let last_push = locked(&self.0.last_push);
        let pushed = last_push.as_ref().context("no weights have been pushed")?;
        let all = in_parallel(&self.0.servers.replicas, |replica| replica.reconcile(pushed))?;
        Ok(Reconciled {
            reloads: all.iter().map(|one| one.reloads).sum(),
            probe_gap: all.iter().map(|one| one.probe_gap).fold(0.0, f64::max),
        })
    }

    fn completer(&self) -> Box<dyn Completer> {
        let VllmServers { replicas, network, concurrency } = &self.0.servers;
        Box::new(Round::new(replicas, *concurrency, network.vocabulary as u32))
    }

    fn stop_waiting(&self) {
        self.0.servers.replicas.iter().for_each(|replica| replica.link.stop_waiting());
    }
}

/// A push whose folder is being written.
struct Draft {
    writer: ExportWriter,
    head: Option<TiedHead>,
    pushed: Pushed,
    engine: VllmEngine,
}

impl Staging for Draft {
    fn write(&mut self, bucket: &Bucket) -> Result<()> {
        let copied = self.head.as_mut().map_or(Ok(()), |head| head.copy_from(bucket));
        copied.and_then(|()| self.writer.append(&bucket.values)).with_context(|| cannot_write(&self.pushed))
    }

    fn commit(self: Box<Self>) -> Result<()> {
        let Self { writer, head, mut pushed, engine: VllmEngine(shared) } = *self;
        let finished = writer.finish().and_then(|()| head.map_or(Ok(()), |head| head.move_into(&pushed.path)));
        finished.with_context(|| cannot_write(&pushed))?;
        pushed.probe = locked(&shared.next_probe).take();
        let mut last_push = locked(&shared.last_push);
        let pushed = &*last_push.insert(pushed);
        in_parallel(&shared.servers.replicas, |replica| replica.load(pushed)).map(drop)
    }
}

fn cannot_write(pushed: &Pushed) -> String {
    format!("cannot write the weights to {}", pushed.path.display())
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let work = &work;
    std::thread::scope(|scope| {
        let start = |item| std::thread::Builder::new().name("vllm".into()).spawn_scoped(scope, move || work(item));
        let threads = items.iter().map(start).collect::<Result<Vec<_>, _>>().context("cannot start a thread")?;
        threads.into_iter().map(|thread| thread.join().ok().context("a request's thread panicked")?).collect()
    })
}
