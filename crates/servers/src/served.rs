//! A `tidepool serve` that allows updates. A push is one request, whose body is a safetensors file.

use std::collections::BTreeMap;
use std::io::{PipeWriter, Write};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reqwest::blocking::{Body, Client, RequestBuilder, Response};
use reqwest::{Method, Url};
use serde::{Deserialize, Serialize};
use tch::Kind;
use tidepool_checkpoint::{Dtype, tensor_header};
use tidepool_config::input_error;
use tidepool_rollout::updates::{Bucket, GenerationEngine, Metadata, Staging, TensorSpec};
use tidepool_torch::to_vec;

use crate::address::route_of;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A push also waits for the completions in progress.
const TIMEOUT: Duration = Duration::from_secs(3600);

/// What `GET /v1/weights` answers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ServedWeights {
    /// The version of the last push, or 0 if there has been none.
    pub version: u64,
    /// The type of every tensor: `F32` or `BF16`.
    pub dtype: Dtype,
    /// Each tensor's shape.
    pub tensors: BTreeMap<String, Vec<i64>>,
}

/// A running `tidepool serve --allow-updates`.
#[derive(Clone)]
pub struct ServedEngine {
    route: Url,
    api_key: Option<String>,
    client: Client,
}

impl ServedEngine {
    /// The server at `url`, with or without `/v1`. Nothing is sent yet.
    pub fn new(url: &str, api_key: Option<String>) -> Result<Self> {
        let route = route_of(url, "v1/weights")?;
        let client = Client::builder().connect_timeout(CONNECT_TIMEOUT).timeout(TIMEOUT).no_proxy().build()?;
        Ok(Self { route, api_key, client })
    }

    /// The version of the weights that the server generates with.
    pub fn version(&self) -> Result<u64> {
        Ok(self.weights()?.version)
    }

    fn weights(&self) -> Result<ServedWeights> {
        let reply = self.send(self.request(Method::GET, None).timeout(6 * CONNECT_TIMEOUT))?;
        reply.json().map_err(|_| input_error!("{} is not a `tidepool serve`", self.address()))
    }

    fn request(&self, method: Method, version: Option<u64>) -> RequestBuilder {
        let mut url = self.route.clone();
        url.set_query(version.map(|version| format!("version={version}")).as_deref());
        self.api_key.iter().fold(self.client.request(method, url), RequestBuilder::bearer_auth)
    }

    fn send(&self, request: RequestBuilder) -> Result<Response> {
        let reply = request
            .send()
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("cannot reach {}", self.address()))?;
        let status = reply.status();
        if status.is_success() {
            return Ok(reply);
        }
        let body = reply.json::<serde_json::Value>().unwrap_or_default();
        let message = format!(
            "{} answered {status}: {}",
            self.address(),
            body["error"]["message"].as_str().unwrap_or("no reason")
        );
        Err(if status.is_client_error() { input_error!("{message}") } else { anyhow!(message) })
    }
}

impl GenerationEngine for ServedEngine {
    fn address(&self) -> String {
        self.route.origin().ascii_serialization()
    }

    fn metadata(&self) -> Result<Metadata> {
        let ServedWeights { dtype, tensors, .. } = self.weights()?;
        let kind = if dtype == Dtype::BF16 { Kind::BFloat16 } else { Kind::Float };
        Ok(tensors.into_iter().map(|(name, shape)| (name, TensorSpec::new(kind, shape))).collect())
    }

    fn begin(&self, tensors: &[(String, TensorSpec)], version: u64) -> Result<Box<dyn Staging>> {
        let dtype = if tensors.iter().any(|(_, spec)| spec.kind == Kind::BFloat16) { Dtype::BF16 } else { Dtype::F32 };
        let (header, _) = tensor_header(dtype, tensors.iter().map(|(name, spec)| (name.clone(), spec.shape.clone())))?;
        let (body, pipe) = std::io::pipe()?;
        let engine = self.clone();
        let put = move || engine.send(engine.request(Method::PUT, Some(version)).body(Body::new(body))).map(drop);
        let reply = std::thread::Builder::new().name("push".into()).spawn(put).context("cannot start a thread")?;
        let mut upload = Upload { pipe, reply: Some(reply), last_byte: None };
        upload.send(&header)?;
        Ok(Box::new(upload))
    }
}

struct Upload {
    pipe: PipeWriter,
    reply: Option<JoinHandle<Result<()>>>,
    /// The last byte so far. It is held back, so that the file is whole only if the push is committed.
    last_byte: Option<u8>,
}

impl Upload {
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let Some((&last, rest)) = bytes.split_last() else { return Ok(()) };
        let written =
            self.pipe.write_all(self.last_byte.replace(last).as_slice()).and_then(|()| self.pipe.write_all(rest));
        // The reply says why the request has ended.
        written.or_else(|error| outcome(self.reply.take()).and(Err(error.into())))
    }
}

fn outcome(reply: Option<JoinHandle<Result<()>>>) -> Result<()> {
    reply.and_then(|reply| reply.join().ok()).context("the upload has failed")?
}

impl Staging for Upload {
    fn write(&mut self, bucket: &Bucket) -> Result<()> {
        bucket
            .values
            .split(1 << 20, 0)
            .iter()
            .try_for_each(|chunk| self.send(&to_vec::<u8>(&chunk.view_dtype(Kind::Uint8))))
    }

    fn commit(self: Box<Self>) -> Result<()> {
        let Self { mut pipe, reply, last_byte } = *self;
        let _ = pipe.write_all(last_byte.as_slice());
        drop(pipe);
        outcome(reply)
    }
}
