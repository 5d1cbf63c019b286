//! A small hub on the loopback interface, with a cache of its own and faults that a test can inject.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use hf_hub::HFClientBuilder;
use serde_json::{Value, json};
use tempfile::TempDir;
use tidepool_checkpoint::Checksum;
use tidepool_config::InputError;

use super::HubSettings;
use super::retry::Timeouts;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    Silent,
    Unavailable,
    StallsMidFile,
    SendsErrorPage,
    /// Answers 429 for good, and asks for a pause of an hour.
    RateLimited,
    /// Refuses the first request that starts with `request`, and all like it for the second that `Retry-After` names.
    AsksToWait {
        request: &'static str,
        status: u16,
    },
    /// As some mirrors: there are no listings, and a 404 names no commit.
    ServesOnlyFiles,
}

#[derive(Default)]
pub struct State {
    pub fault: Fault,
    /// The commit that `main` points to. `COMMIT` in a file's content stands for the commit that is asked for.
    pub head: u8,
    repositories: HashMap<String, Repository>,
    requests: Vec<String>,
    stalled: Vec<TcpStream>,
    first_refusal: Option<Instant>,
}

struct Repository {
    files: BTreeMap<String, String>,
    card: Value,
}

pub struct Hub {
    pub endpoint: String,
    pub cache: TempDir,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let served = state.clone();
        std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &served)));
        Self { endpoint, cache: TempDir::new().unwrap(), state }
    }

    /// Serves `files`, each a path and a content, as `id`. That is `acme/NAME` or `datasets/acme/NAME`.
    pub fn publish(&self, id: &str, files: &[(&str, &str)], card: Value) {
        let files = files.iter().map(|(path, content)| (path.to_string(), content.to_string())).collect();
        self.state().repositories.insert(id.into(), Repository { files, card });
    }

    pub fn settings(&self) -> HubSettings {
        self.settings_with_token("guest")
    }

    pub fn settings_with_token(&self, token: &str) -> HubSettings {
        let client = HFClientBuilder::new().endpoint(&self.endpoint).cache_dir(self.cache.path()).token(token);
        let stalls = matches!(self.state().fault, Fault::Silent | Fault::StallsMidFile);
        let silence = Duration::from_secs(if stalls { 1 } else { 60 });
        let all_pauses = Duration::from_secs(60);
        let timeouts = Timeouts { answer: silence, progress: silence, first_pause: Duration::ZERO, all_pauses };
        HubSettings { client, offline: false, timeouts }
    }

    pub fn offline_settings(&self) -> HubSettings {
        HubSettings { offline: true, ..self.settings() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn inject(&self, fault: Fault) {
        self.state().fault = fault;
    }

    /// The requests since the last call, as `HEAD config.json` or `LIST`.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state().requests)
    }

    /// Writes a file as Python would have left it in the cache. `COMMIT` in `path` stands for the first commit.
    pub fn leave_in_cache(&self, path: &str, content: &str) -> PathBuf {
        let path = self.cache.path().join(path.replace("COMMIT", &commit(0)));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path
    }

    /// Leaves `files` in the cache's `folder`, as the commit that `main` names.
    pub fn leave_snapshot(&self, folder: &str, files: &[(&str, &str)]) {
        self.leave_in_cache(&format!("{folder}/refs/main"), &commit(0));
        for (path, content) in files {
            self.leave_in_cache(&format!("{folder}/snapshots/COMMIT/{path}"), content);
        }
    }

    /// Leaves the listing that `hf download` keeps.
    pub fn leave_tree(&self, folder: &str, files: &[(&str, &str)]) {
        let entry = |(path, content): &(&str, &str)| (path.to_string(), json!({"size": content.len(), "blob_id": "0"}));
        let tree = json!({"format_version": 1, "files": serde_json::Map::from_iter(files.iter().map(entry))});
        self.leave_in_cache(&format!("{folder}/trees/COMMIT.json"), &tree.to_string());
    }
}

/// The hash of the commit that tests call `number`.
pub fn commit(number: u8) -> String {
    format!("{number:040}")
}

/// The message of an error that must not be blamed on the user.
#[track_caller]
pub fn failure(result: Result<impl std::fmt::Debug>) -> String {
    let error = result.unwrap_err();
    assert!(!InputError::caused(&error), "an input error: {error:#}");
    format!("{error:#}")
}

struct Request {
    method: String,
    id: String,
    revision: String,
    /// `None` asks for the listing.
    file: Option<String>,
    is_from_member: bool,
}

impl Request {
    fn read(stream: &TcpStream) -> Option<Self> {
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let mut words = lines.first()?.split(' ');
        let method = words.next()?.to_owned();
        let path = words.next()?.replace("%20", " ");
        let (id, revision, file) = match path.strip_prefix("/api/") {
            Some(path) => {
                let (id, revision) = path.trim_start_matches("models/").split_once("/revision/")?;
                (id, revision, None)
            }
            None => {
                let (id, rest) = path[1..].split_once("/resolve/")?;
                let (revision, file) = rest.split_once('/')?;
                (id, revision, Some(file.to_owned()))
            }
        };
        let is_from_member = lines.iter().any(|line| line.ends_with("Bearer member"));
        Some(Self { method, id: id.into(), revision: revision.into(), file, is_from_member })
    }

    fn summary(&self) -> String {
        self.file.as_ref().map_or("LIST".into(), |file| format!("{} {file}", self.method))
    }
}

struct Response {
    status: u16,
    headers: String,
    body: String,
}

impl Response {
    fn error(status: u16, headers: &str) -> Self {
        Self { status, headers: headers.into(), body: "oops".into() }
    }
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) {
    let Some(request) = Request::read(&stream) else { return };
    let mut state = state.lock().unwrap();
    state.requests.push(request.summary());
    let Response { status, headers, body } = state.refuse(&request).unwrap_or_else(|| state.serve(&request));
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
    let reply = match (request.method.as_str(), state.fault) {
        (_, Fault::Silent) => return state.stalled.push(stream),
        ("GET", Fault::StallsMidFile) => {
            state.stalled.push(stream.try_clone().unwrap());
            head + &body[..3]
        }
        ("GET", _) => head + &body,
        _ => head,
    };
    stream.write_all(reply.as_bytes()).ok();
}

impl State {
    /// The answer that the injected fault gives in place of the right one.
    fn refuse(&mut self, request: &Request) -> Option<Response> {
        match self.fault {
            Fault::Unavailable => Some(Response::error(500, "")),
            Fault::RateLimited => Some(Response::error(429, "retry-after: 3600\r\n")),
            Fault::SendsErrorPage if request.method == "GET" => Some(Response::error(500, "")),
            Fault::ServesOnlyFiles if request.file.is_none() => Some(Response::error(404, "")),
            Fault::AsksToWait { request: start, status } if request.summary().starts_with(start) => {
                let is_early = self.first_refusal.get_or_insert_with(Instant::now).elapsed() < Duration::from_secs(1);
                is_early.then(|| Response::error(status, "retry-after: 1\r\n"))
            }
            _ => None,
        }
    }

    fn serve(&self, request: &Request) -> Response {
        let repository = match (request.id.as_str(), self.repositories.get(&request.id)) {
            ("acme/gated", _) if !request.is_from_member => return Response::error(401, "x-error-code: GatedRepo\r\n"),
            ("acme/private", _) => return Response::error(401, ""),
            (_, None) => return Response::error(404, "x-error-code: RepoNotFound\r\n"),
            (_, Some(repository)) => repository,
        };
        let Some(number) = request.revision.parse().ok().or((request.revision == "main").then_some(self.head)) else {
            return Response::error(404, "x-error-code: RevisionNotFound\r\n");
        };
        let Some(file) = &request.file else {
            let files = Vec::from_iter(repository.files.keys().rev().map(|path| json!({"rfilename": path})));
            let info = json!({"id": request.id, "sha": commit(number), "cardData": repository.card, "siblings": files});
            return Response { status: 200, headers: String::new(), body: info.to_string() };
        };
        let commit_header = format!("x-repo-commit: {}\r\n", commit(number));
        match repository.files.get(file) {
            Some(content) => {
                let body = content.replace("COMMIT", &number.to_string());
                let headers =
                    format!("{commit_header}etag: \"{}\"\r\n", Checksum::of(format!("{file}{body}").as_bytes()));
                Response { status: 200, headers, body }
            }
            None if self.fault == Fault::ServesOnlyFiles => Response::error(404, ""),
            None => Response::error(404, &format!("{commit_header}x-error-code: EntryNotFound\r\n")),
        }
    }
}
