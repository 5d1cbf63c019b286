//! A local server with the routes of vLLM that a run uses. It samples from the twin, and a test can make it misbehave.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};
use tch::{Kind, Tensor};
use tidepool_config::{Purpose, RandomKey};

use crate::support::{Twin, model_folder, read_json, read_weights};

pub struct StandIn {
    pub url: String,
    state: Arc<Mutex<State>>,
}

pub struct State {
    base: PathBuf,
    twin: Twin,
    version: Value,
    pub is_paused: bool,
    pub is_processed: bool,
    pub device: &'static str,
    pub quantization: Option<&'static str>,
    /// How often it has been resumed, which a run does once for each push.
    pub pushes: usize,
    pub calls: Vec<Call>,
    script: Option<Box<dyn FnMut(&Call, &mut State) -> Option<Answer> + Send>>,
}

#[derive(Clone)]
pub struct Call {
    pub route: String,
    pub body: Value,
    pub api_key: Option<String>,
}

pub enum Answer {
    Reply(u16, String),
    HangUp,
    /// Nothing, until the client leaves.
    Stall,
}

impl Call {
    /// Whether it asks for completions, and is not a probe.
    pub fn is_rollout(&self) -> bool {
        self.route == "v1/completions" && self.body["prompt_logprobs"].is_null()
    }
}

impl From<Value> for Answer {
    fn from(body: Value) -> Self {
        Self::Reply(200, body.to_string())
    }
}

impl StandIn {
    /// Serves the fixture called `model`.
    pub fn start(model: &str) -> Self {
        Self::serving(model_folder(model))
    }

    /// Serves the model in the folder `base`.
    pub fn serving(base: PathBuf) -> Self {
        tidepool_torch::install_cpu_allocator();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = State {
            twin: Twin::load(&base),
            base,
            version: "default".into(),
            is_paused: false,
            is_processed: false,
            device: "cuda",
            quantization: None,
            pushes: 0,
            calls: Vec::new(),
            script: None,
        };
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(state));
        let shared = Arc::downgrade(&state);
        std::thread::spawn(move || {
            for (stream, state) in listener.incoming().flatten().map_while(|stream| Some((stream, shared.upgrade()?))) {
                std::thread::spawn(move || serve(stream, &state));
            }
        });
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Shows `script` each call first. If it gives no answer, the usual one is sent.
    pub fn follow(&self, script: impl FnMut(&Call, &mut State) -> Option<Answer> + Send + 'static) {
        self.state().script = Some(Box::new(script));
    }

    pub fn behave(&self) {
        self.state().script = None;
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut reader = BufReader::new(stream.try_clone().ok()?);
    let head = Vec::from_iter((&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
    let mut body = vec![0; header("content-length: ").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    let call = Call {
        route: head.first()?.split([' ', '?']).nth(1)?[1..].into(),
        body: serde_json::from_slice(&body).unwrap_or_default(),
        api_key: header("authorization: Bearer ").map(Into::into),
    };
    let answer = tch::no_grad(|| state.lock().unwrap().take(call));
    match answer {
        Answer::Reply(status, text) => {
            write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{text}", text.len())
                .ok()
        }
        Answer::HangUp => None,
        Answer::Stall => reader.read(&mut [0]).ok().map(drop),
    }
}

impl State {
    /// Puts it in the state of a new process.
    pub fn restart(&mut self) {
        self.twin = Twin::load(&self.base);
        self.version = "default".into();
        self.is_paused = false;
    }

    /// Whether its weights score a fixed sequence as `expected` does.
    pub fn holds(&self, expected: &Twin) -> bool {
        let gap = self.twin.distributions(&[5, 40, 17]) - expected.distributions(&[5, 40, 17]);
        gap.abs().max().double_value(&[]) < 1e-4
    }

    fn take(&mut self, call: Call) -> Answer {
        self.calls.push(call.clone());
        let mut script = self.script.take();
        let scripted = script.as_mut().and_then(|script| script(&call, self));
        self.script = script;
        scripted.unwrap_or_else(|| match &*call.route {
            "v1/completions" if self.is_paused => Answer::Stall,
            "collective_rpc" => self.reload(call.body["kwargs"]["weights_path"].as_str().unwrap().as_ref()),
            _ => self.answer(&call).map_or(Answer::Reply(404, r#"{"detail": "Not Found"}"#.into()), Answer::from),
        })
    }

    /// What a sound server says. None if it has no such route.
    pub fn answer(&mut self, Call { route, body, .. }: &Call) -> Option<Value> {
        Some(match &**route {
            "health" => Value::Null,
            "version" => json!({"version": "0.32.0"}),
            "v1/models" => json!({"data": [{"id": "tiny", "max_model_len": 512}]}),
            "server_info" => json!({"vllm_config": {
                "model_config": {"dtype": "torch.float32", "quantization": self.quantization},
                "device_config": {"device": self.device},
            }}),
            "is_paused" => json!({"is_paused": self.is_paused}),
            "pause" | "resume" => {
                self.is_paused = route == "pause";
                self.pushes += usize::from(!self.is_paused);
                json!({})
            }
            "reset_prefix_cache" => json!({"success": true}),
            "weight_info" => json!({"weight_version": self.version}),
            "update_weight_version" => {
                self.version = body["new_version"].clone();
                json!({"success": true})
            }
            "v1/completions" => {
                let choices = (0..body["n"].as_u64().unwrap()).rev().map(|index| self.choice(body, index));
                json!({"choices": Vec::from_iter(choices)})
            }
            _ => return None,
        })
    }

    /// Loads a push as vLLM does. It keeps its own `config.json`, and any tensor that the push lacks.
    fn reload(&mut self, folder: &Path) -> Answer {
        assert!(self.is_paused);
        let pushed = read_weights(folder);
        // Without a head in the push, vLLM on a CPU keeps the one that it has, even if that is tied.
        let is_tied = read_json::<Value>(folder.join("config.json"))["tie_word_embeddings"] == true;
        assert_eq!(pushed["lm_head.weight"].equal(&pushed["model.embed_tokens.weight"]), is_tied);

        let mut weights = read_weights(&self.base);
        let embeddings = weights["model.embed_tokens.weight"].shallow_clone();
        weights.entry("lm_head.weight".into()).or_insert(embeddings);
        for (name, tensor) in pushed {
            match weights.get_mut(&name) {
                Some(held) if held.size() == tensor.size() => *held = tensor,
                _ => {
                    return Answer::Reply(
                        500,
                        json!({"error": {"message": format!("cannot load {name}")}}).to_string(),
                    );
                }
            }
        }
        let loaded = tempfile::tempdir().unwrap();
        for name in ["config.json", "tokenizer.json"] {
            fs::copy(self.base.join(name), loaded.path().join(name)).unwrap();
        }
        Tensor::write_safetensors(&Vec::from_iter(weights), loaded.path().join("model.safetensors")).unwrap();
        self.twin = Twin::load(loaded.path());
        json!({"results": [null]}).into()
    }

    fn choice(&self, body: &Value, index: u64) -> Value {
        let list = |key: &str| serde_json::from_value::<Vec<u32>>(body[key].clone()).unwrap();
        let prompt = list("prompt");
        let stop_ids = list("stop_token_ids");
        let key = RandomKey::new(body["seed"].as_u64().unwrap_or(0) + index, Purpose::Rollout);
        let mut ids = Vec::new();
        let mut logprobs = Vec::new();
        let mut likeliest = Vec::new();
        while ids.len() < body["max_tokens"].as_u64().unwrap() as usize
            && ids.last().is_none_or(|id| !stop_ids.contains(id))
        {
            let raw = self.twin.distributions(&[&prompt[..], &ids].concat()).get(-1);
            let processed = process(&raw, body["temperature"].as_f64().unwrap(), body["top_k"].as_i64().unwrap());
            let below = processed.exp().cumsum(0, Kind::Double).le(f64::from(key.with(ids.len() as u64).uniform()));
            let id = below.sum(Kind::Int64).int64_value(&[]).min(raw.size()[0] - 1);
            let reported = if self.is_processed { processed.clamp_min(-9999.0) } else { raw };
            let highest = reported.topk(2, 0, true, true).0;
            likeliest.push(json!({"first": highest.double_value(&[0]), "second": highest.double_value(&[1])}));
            logprobs.push(reported.double_value(&[id]));
            ids.push(id as u32);
        }
        let rows = self.twin.distributions(&prompt);
        let of_prompt = prompt.iter().zip(-1..).map(|(&id, row)| {
            (row >= 0).then(|| json!({id.to_string(): {"logprob": rows.double_value(&[row, id.into()])}}))
        });
        json!({
            "index": index,
            "finish_reason": if stop_ids.contains(ids.last().unwrap()) { "stop" } else { "length" },
            "token_ids": ids,
            "logprobs": {"token_logprobs": logprobs, "top_logprobs": likeliest},
            "prompt_logprobs": (!body["prompt_logprobs"].is_null()).then(|| Vec::from_iter(of_prompt)),
        })
    }
}

/// The log-probabilities that a token is drawn with.
fn process(raw: &Tensor, temperature: f64, top_k: i64) -> Tensor {
    let (scaled, kept) = if temperature == 0.0 { (raw.copy(), 1) } else { (raw / temperature, top_k) };
    let least = if kept == 0 { scaled.min() } else { scaled.topk(kept, 0, true, true).0.min() };
    scaled.masked_fill(&scaled.lt_tensor(&least), f64::NEG_INFINITY).log_softmax(0, Kind::Double)
}
