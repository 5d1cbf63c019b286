//! All the replicas together, as one engine.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use serde_json::Value;
use tch::Kind;
use tidepool_config::Vllm;
use tidepool_model::{ExportWriter, MODEL_WEIGHTS, Network};
use tidepool_rollout::Completer;
use tidepool_rollout::updates::{
    Bucket, GenerationEngine, GenerationServer, Metadata, Probe, Reconciled, Staging, TensorSpec,
};

use super::completer::VllmCompleter;
use super::folder::{PushFolder, SharedFolder};
use super::http::HttpClient;
use super::replica::Replica;
use super::tied_head::TiedHead;
use crate::requirements::{EngineRequirements, tensors_of};

/// vLLM servers that have been checked against a run's [`EngineRequirements`].
pub struct VllmServers {
    replicas: Vec<Arc<Replica>>,
    network: Arc<Network>,
    concurrency: usize,
}

/// [`VllmServers`], with a folder to send them weights through.
#[derive(Clone)]
pub struct VllmEngine(Arc<Shared>);

struct Shared {
    servers: VllmServers,
    folder: SharedFolder,
    /// How the weights of the next push score the probe.
    next_probe: Mutex<Option<Probe>>,
    /// The last push, which is kept for any replica that restarts.
    last_push: Mutex<Option<PushFolder>>,
}

impl VllmServers {
    /// Checks each server in `settings`, and changes nothing on any.
    pub fn connect(settings: &Vllm, api_key: Option<&str>, requirements: &EngineRequirements<'_>) -> Result<Self> {
        settings.admit_secrets()?;
        let connect_one = |url: &String| {
            let http = HttpClient::new(url, api_key.map(Into::into), settings)?;
            Replica::connect(http, settings, requirements).map(Arc::new)
        };
        let replicas = in_parallel(&settings.urls, connect_one)?;
        Ok(Self { replicas, network: requirements.network.clone(), concurrency: settings.concurrency })
    }

    /// Whether what answers at `url` is vLLM.
    pub fn is_at(url: &str) -> Result<bool> {
        let reply = HttpClient::new(url, None, &Vllm::default())?.get::<Value>("version");
        Ok(reply.is_ok_and(|reply| reply["version"].is_string()))
    }

    /// An engine that sends weights through `folder`, which the servers must see at the same path.
    ///
    /// The folder is emptied now, and removed when the engine is dropped.
    pub fn into_engine(self, folder: &Path) -> Result<VllmEngine> {
        let folder = SharedFolder::claim(folder)?;

        Ok(VllmEngine(Arc::new(Shared {
            servers: self,
            folder,
            next_probe: Mutex::default(),
            last_push: Mutex::default(),
        })))
    }

    /// The type in which a push is written. Bits that every server would round away are left out.
    fn file_kind(&self) -> Kind {
        let is_bf16 = |replica: &Arc<Replica>| replica.info.dtype.as_deref() == Some("bfloat16");
        // A file of weights is bf16 or f32.
        if self.replicas.iter().all(is_bf16) || self.network.kind == Kind::BFloat16 {
            Kind::BFloat16
        } else {
            Kind::Float
        }
    }
}

impl GenerationEngine for VllmEngine {
    fn tensor_parallel_size(&self) -> usize {
        let sizes = self.0.servers.replicas.iter().map(|replica| replica.info.tensor_parallel_size);
        sizes.fold(1, usize::max)
    }

    fn address(&self) -> String {
        Vec::from_iter(self.0.servers.replicas.iter().map(|replica| replica.http.address())).join(", ")
    }

    /// No route lists tensors, so these are the policy's.
    /// The probe after each push shows whether they are the server's.
    fn metadata(&self) -> Result<Metadata> {
        Ok(tensors_of(&self.0.servers.network))
    }

    fn begin(&self, tensors: &[(String, TensorSpec)], version: u64) -> Result<Box<dyn Staging>> {
        let servers = &self.0.servers;
        let push = self.0.folder.next(version);
        let kind = servers.file_kind();
        let shapes = tensors.iter().map(|(name, spec)| (name.clone(), spec.shape.clone()));
        let config = vec![servers.network.architecture.config_file(kind)];
        let writer = ExportWriter::start(&push.path, &config, MODEL_WEIGHTS, kind, shapes)
            .with_context(|| cannot_write(&push))?;
        let head =
            TiedHead::start(&servers.network.architecture, &push.path, kind).with_context(|| cannot_write(&push))?;
        Ok(Box::new(StagedPush { engine: self.clone(), writer, head, push }))
    }
}

impl GenerationServer for VllmEngine {
    fn expect(&self, probe: Probe) {
        *lock(&self.0.next_probe) = Some(probe);
    }

    fn reconcile(&self) -> Result<Reconciled> {
        let last_push = lock(&self.0.last_push);
        let push = last_push.as_ref().context("no weights have been pushed")?;
        let checks = in_parallel(&self.0.servers.replicas, |replica| replica.reconcile(push))?;
        Ok(Reconciled {
            reloads: checks.iter().map(|check| check.reloads).sum(),
            probe_gap: checks.iter().map(|check| check.probe_gap).fold(0.0, f64::max),
        })
    }

    fn completer(&self) -> Box<dyn Completer> {
        let VllmServers { replicas, network, concurrency } = &self.0.servers;
        Box::new(VllmCompleter::new(replicas, *concurrency, network.vocabulary as u32))
    }

    fn stop_waiting(&self) {
        self.0.servers.replicas.iter().for_each(|replica| replica.http.stop_waiting());
    }
}

/// A push whose folder is being written.
struct StagedPush {
    writer: ExportWriter,
    head: Option<TiedHead>,
    push: PushFolder,
    engine: VllmEngine,
}

impl Staging for StagedPush {
    fn write(&mut self, bucket: &Bucket) -> Result<()> {
        let copied = self.head.as_mut().map_or(Ok(()), |head| head.copy_from(bucket));
        copied.and_then(|()| self.writer.append(&bucket.values)).with_context(|| cannot_write(&self.push))
    }

    fn commit(self: Box<Self>) -> Result<()> {
        let Self { writer, head, mut push, engine: VllmEngine(shared) } = *self;
        let finished = writer.finish().and_then(|()| head.map_or(Ok(()), |head| head.move_into(&push.path)));
        finished.with_context(|| cannot_write(&push))?;
        push.probe = lock(&shared.next_probe).take();
        let mut last_push = lock(&shared.last_push);
        let push = &*last_push.insert(push);
        in_parallel(&shared.servers.replicas, |replica| replica.load(push)).map(drop)
    }
}

fn cannot_write(push: &PushFolder) -> String {
    format!("cannot write the weights to {}", push.path.display())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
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
