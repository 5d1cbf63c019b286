//! [`ModelSource`] against a small hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use hf_hub::HFClientBuilder;
use tempfile::TempDir;
use tidepool_config::InputError;

use super::ModelSource;
use super::download::Patience;
use super::hub::HubSettings;
use crate::testing::{assert_mentions, refusal};

#[derive(Clone, Copy, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    Silent,
    Unavailable,
    StallsMidFile,
    SendsErrorPage,
}

#[derive(Default)]
struct State {
    fault: Fault,
    /// The commit that `main` points to. Every file's content names its commit.
    head: u8,
    requests: Vec<String>,
    stalled: Vec<TcpStream>,
}

struct Hub {
    endpoint: String,
    cache: TempDir,
    state: Arc<Mutex<State>>,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let served = state.clone();
        std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &served)));
        Self { endpoint, cache: TempDir::new().unwrap(), state }
    }

    fn settings(&self) -> HubSettings {
        let client = HFClientBuilder::new().endpoint(&self.endpoint).cache_dir(self.cache.path());
        let stalls = matches!(self.state.lock().unwrap().fault, Fault::Silent | Fault::StallsMidFile);
        let wait = Duration::from_secs(if stalls { 1 } else { 60 });
        let patience = Patience { answer: wait, progress: wait };
        HubSettings { client: client.token("guest").retry_max_attempts(0), offline: false, patience }
    }

    fn open(&self, id: &str) -> Result<ModelSource> {
        ModelSource::open_hub(id, None, self.settings())
    }

    fn inject(&self, fault: Fault) {
        self.state.lock().unwrap().fault = fault;
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) {
    let lines: Vec<_> = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
    let Some(request) = lines.first() else { return };
    if request.contains("/api/datasets/") {
        let card = r#"{"configs": [{"config_name": "main", "data_files": [{"split": "train", "path": "main/train-*"}, {"split": "test", "path": "main/test-*"}]}, {"config_name": "other"}]}"#;
        let files = ["main/train-1.csv", "main/train-0.csv", "main/test-0.csv", "other/train.csv", "README.md"]
            .map(|name| serde_json::json!({"rfilename": name}));
        let (head, card) = (state.lock().unwrap().head, if request.contains("acme/plain") { "null" } else { card });
        let body = format!(
            r#"{{"id": "x", "sha": "{head:040}", "cardData": {card}, "siblings": {}}}"#,
            serde_json::json!(files)
        );
        let status = if request.contains("acme/absent") { 404 } else { 200 };
        return drop(write!(
            stream,
            "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        ));
    }
    let is_data = request.contains("/datasets/");
    let request = request.replace("/datasets/", "/");
    let [method, "", "acme", model, "resolve", revision, file, ..] = request.split([' ', '/']).collect::<Vec<_>>()[..]
    else {
        panic!("unexpected request {request}");
    };
    let mut state = state.lock().unwrap();
    state.requests.push(format!("{method} {file}"));

    let commit = if revision == "main" { state.head.into() } else { revision.parse().unwrap_or(u32::MAX) };
    let is_member = lines.iter().any(|line| line.ends_with("Bearer member"));
    let weights = if model == "pickled" { "pytorch_model.bin" } else { "model.safetensors" };
    let (status, code) = match model {
        _ if state.fault == Fault::Unavailable => (503, ""),
        "gated" if !is_member => (401, "GatedRepo"),
        "private" => (401, ""),
        "absent" => (404, "RepoNotFound"),
        _ if commit == u32::MAX => (404, "RevisionNotFound"),
        _ if !is_data && !["config.json", "tokenizer.json", weights].contains(&file) => (404, "EntryNotFound"),
        _ => (200, ""),
    };
    let content = format!(r#"{{"commit": {commit}}}"#);
    let (status, content) = match (method, state.fault) {
        ("GET", Fault::SendsErrorPage) => (500, "oops"),
        _ => (status, content.as_str()),
    };
    let head = format!(
        "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\netag: \"{file}{commit}\"\r\n\
         x-repo-commit: {commit:040}\r\nx-error-code: {code}\r\n\r\n",
        content.len()
    );
    let reply = match (method, state.fault) {
        (_, Fault::Silent) => return state.stalled.push(stream),
        ("GET", Fault::StallsMidFile) => {
            state.stalled.push(stream.try_clone().unwrap());
            head + &content[..3]
        }
        ("GET", _) => head + content,
        _ => head,
    };
    stream.write_all(reply.as_bytes()).ok();
}

/// The message of an error that must not be blamed on the user.
#[track_caller]
fn failure(result: Result<impl std::fmt::Debug>) -> String {
    let error = result.unwrap_err();
    assert!(!InputError::caused(&error), "an input error: {error:#}");
    format!("{error:#}")
}

#[test]
fn opening_fetches_only_the_config_and_pins_the_commit() {
    let hub = Hub::start();
    let source = hub.open("acme/tiny").unwrap();
    assert_eq!(hub.take_requests(), ["HEAD config.json", "HEAD config.json", "GET config.json"]);

    hub.state.lock().unwrap().head = 1;
    assert_eq!(std::fs::read_to_string(&source.weight_files().unwrap()[0]).unwrap(), r#"{"commit": 0}"#);
    assert_eq!(hub.open("acme/tiny").unwrap().config()["commit"], 1);
}

#[test]
fn a_second_run_makes_one_request_and_an_offline_run_none() {
    let hub = Hub::start();
    let files = |source: ModelSource| [source.weight_files().unwrap(), source.companion_files().unwrap()].concat();
    let offline = || ModelSource::open_hub("acme/tiny", None, HubSettings { offline: true, ..hub.settings() });
    assert_mentions(&refusal(offline()), &["not in the cache", "HF_HUB_OFFLINE"]);

    let first = files(hub.open("acme/tiny").unwrap());
    let snapshot = hub.cache.path().join("models--acme--tiny/snapshots").join("0".repeat(40));
    assert_eq!(first, [snapshot.join("model.safetensors"), snapshot.join("tokenizer.json")]);
    hub.take_requests();
    assert_eq!(files(hub.open("acme/tiny").unwrap()), first);
    assert_eq!(files(offline().unwrap()), first);
    assert_eq!(hub.take_requests(), ["HEAD config.json"]);
}

#[test]
fn an_unreachable_hub_is_tried_once_and_then_the_cache_is_used() {
    for (fault, cause) in [(Fault::Silent, "sent nothing for 1s"), (Fault::Unavailable, "answered 503")] {
        let hub = Hub::start();
        hub.open("acme/tiny").unwrap().file("tokenizer.json").unwrap();
        hub.inject(fault);
        assert_mentions(&failure(hub.open("acme/other")), &[cause, &hub.endpoint, "HF_ENDPOINT"]);

        hub.take_requests();
        let source = hub.open("acme/tiny").unwrap();
        assert_eq!(source.companion_files().unwrap().len(), 1);
        assert_mentions(&failure(source.weight_files()), &["model.safetensors", cause]);
        assert_eq!(hub.take_requests(), ["HEAD config.json"]);
    }
}

#[test]
fn a_download_that_stalls_is_given_up() {
    let hub = Hub::start();
    hub.inject(Fault::StallsMidFile);
    assert_mentions(&failure(hub.open("acme/tiny")), &["config.json", "sent nothing"]);
}

#[test]
fn an_error_page_does_not_stay_in_the_cache() {
    let hub = Hub::start();
    hub.inject(Fault::SendsErrorPage);
    assert_mentions(&failure(hub.open("acme/tiny")), &["4 bytes instead of 13"]);
    hub.inject(Fault::None);
    assert_eq!(hub.open("acme/tiny").unwrap().config()["commit"], 0);
}

#[test]
fn mistakes_are_the_users_and_name_the_fix() {
    let hub = Hub::start();
    assert_mentions(&refusal(hub.open("acme/absent")), &["no model acme/absent", "check the id"]);
    assert_mentions(&refusal(hub.open("acme/private")), &["private", "HF_TOKEN"]);
    assert_mentions(&refusal(hub.open("acme/gated")), &["gated", "HF_TOKEN"]);
    assert_mentions(&refusal(hub.open("./models/tiny")), &["neither a folder nor a hub id"]);
    assert_mentions(&refusal(ModelSource::open_hub("acme/tiny", Some("v9"), hub.settings())), &["no revision `v9`"]);

    assert_mentions(&refusal(hub.open("acme/pickled").unwrap().weight_files()), &["only as pytorch_model.bin"]);
    assert!(!hub.take_requests().contains(&"GET pytorch_model.bin".into()));
}

#[test]
fn a_token_opens_a_gated_model() {
    let hub = Hub::start();
    let settings = hub.settings();
    let settings = HubSettings { client: settings.client.token("member"), ..settings };
    ModelSource::open_hub("acme/gated", None, settings).unwrap();
}

#[test]
fn a_data_set_is_found_by_its_card_or_its_file_names_and_pinned() {
    let hub = Hub::start();
    let fetch = |id: &str, subset: Option<&str>, setting: &str, offline| {
        let mut source = tidepool_config::Source::default();
        source.subset = subset.map(Into::into);
        let files = super::hub_data::fetch(id, &mut source, setting, HubSettings { offline, ..hub.settings() })?;
        assert!(files.iter().all(|(_, path)| path.is_file()) && source.revision == Some("0".repeat(40)));
        anyhow::Ok(Vec::from_iter(files.into_iter().map(|(name, _)| name)))
    };
    assert_mentions(&refusal(fetch("acme/sums", Some("main"), "data.train[0]", true)), &["HF_HUB_OFFLINE"]);
    for offline in [false, true] {
        assert_eq!(
            fetch("acme/sums", Some("main"), "data.train[0]", offline).unwrap(),
            ["main/train-0.csv", "main/train-1.csv"]
        );
        assert_eq!(fetch("acme/sums", Some("main"), "data.eval[0]", offline).unwrap(), ["main/test-0.csv"]);
        assert_eq!(fetch("acme/plain", Some("other"), "data.train[0]", offline).unwrap(), ["other/train.csv"]);
    }
    assert_mentions(
        &refusal(fetch("acme/sums", None, "data.train[0]", false)),
        &["data.train[0].subset", "main, other"],
    );
    assert_mentions(
        &refusal(fetch("acme/plain", Some("other"), "data.eval[0]", false)),
        &["data.eval[0].split", "`test`"],
    );
    assert_mentions(&refusal(fetch("acme/absent", None, "data.train[0]", false)), &["no data set acme/absent"]);
}
