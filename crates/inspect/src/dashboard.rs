//! `tidepool dashboard`: an embedded page, and read-only routes for it on loopback.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::{Path, Query, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tidepool_config::input_error;

use crate::curves::Curves;
use crate::run::METRICS;
use crate::{EventKind, RunFiles, names_loopback, serve_http, trace};

macro_rules! embed {
    ($($name:literal),*) => { [$((concat!("/", $name), include_str!(concat!("../web/", $name)))),*] };
}

const FILES: [(&str, &str); 9] = embed!(
    "index.html",
    "style.css",
    "main.js",
    "common.js",
    "memory.js",
    "curves.js",
    "rollouts.js",
    "vendor/uPlot.iife.min.js",
    "vendor/uPlot.min.css"
);
/// Even if some text were taken for markup, it could run nothing and reach nothing.
const POLICY: &str =
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const HELD_OUT: &str = "eval/reward";
const MOST_TIMELINE_STEPS: u64 = 50;
const REQUEST_PATIENCE: Duration = Duration::from_secs(10);
/// Each may hold a run's whole event log in memory.
const MOST_ANSWERS_AT_ONCE: usize = 4;

/// A server that is listening.
pub struct Dashboard {
    listener: TcpListener,
    runs: Arc<Runs>,
}

struct Runs {
    /// Each is a run, or holds some.
    roots: Vec<PathBuf>,
    curves: Mutex<HashMap<String, Curves>>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct QueryParameters {
    run: String,
    /// The metrics that are asked for, as a JSON list.
    keys: String,
    first: u64,
    last: Option<u64>,
}

impl Dashboard {
    /// Listens on `port`, for the runs that `roots` are or hold.
    pub fn bind(roots: Vec<PathBuf>, port: u16) -> Result<Self> {
        let runs = Arc::new(Runs { roots, curves: Mutex::default() });
        for root in runs.roots.iter().filter(|root| within(root).is_empty()) {
            RunFiles::open(root)?;
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .map_err(|error| input_error!("cannot listen on port {port}: {error}; give another `--port`"))?;
        Ok(Self { listener, runs })
    }

    /// The address that the dashboard listens on.
    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Answers until the process ends.
    pub fn serve(self) -> Result<()> {
        let mut router = Router::new().route("/api/{topic}", get(answer));
        for (path, text) in FILES {
            let kind = path.rsplit('.').next().unwrap_or_default().replace("js", "javascript");
            let headers = [(header::CONTENT_TYPE, format!("text/{kind}; charset=utf-8"))];
            router = router
                .route(path.trim_end_matches("index.html"), get(move || std::future::ready((headers.clone(), text))));
        }
        let router = router.layer(middleware::from_fn(guard)).with_state(self.runs);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(MOST_ANSWERS_AT_ONCE)
            .enable_all()
            .build()?;
        Ok(runtime.block_on(serve_http(self.listener, router, REQUEST_PATIENCE))?)
    }
}

async fn guard(request: Request, next: Next) -> Response {
    if !request.headers().get(header::HOST).and_then(|host| host.to_str().ok()).is_some_and(names_loopback) {
        return (StatusCode::FORBIDDEN, "the dashboard answers only as localhost").into_response();
    }
    let mut response = next.run(request).await;
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn answer(
    State(runs): State<Arc<Runs>>,
    Path(topic): Path<String>,
    Query(query): Query<QueryParameters>,
) -> Response {
    match tokio::task::spawn_blocking(move || runs.answer(&topic, &query)).await.map_err(Into::into).flatten() {
        Ok(answer) => Json(answer).into_response(),
        Err(error) => (StatusCode::NOT_FOUND, format!("{error:#}")).into_response(),
    }
}

/// The run that `root` is, or those that it holds, with `runs/10` after `runs/9`.
fn within(root: &std::path::Path) -> Vec<RunFiles> {
    let children = root.read_dir().into_iter().flatten().filter_map(|entry| RunFiles::at(&entry.ok()?.path()));
    let mut runs = RunFiles::at(root).map_or_else(|| children.collect(), |run| vec![run]);
    runs.sort_by_key(|run| {
        (run.folder.file_name().and_then(|name| name.to_str()?.parse::<u64>().ok()), run.folder.clone())
    });
    runs
}

impl Runs {
    /// A request can only choose among these, and so never names a path.
    fn all(&self) -> IndexMap<String, RunFiles> {
        self.roots.iter().flat_map(|root| within(root)).map(|run| (run.folder.display().to_string(), run)).collect()
    }

    fn answer(&self, topic: &str, query: &QueryParameters) -> Result<Value> {
        let runs = self.all();
        let last = query.last.unwrap_or(u64::MAX);
        if topic == "runs" {
            return Ok(runs
                .iter()
                .map(|(name, run)| json!({"name": name, "status": run.snapshot().unwrap_or_default().status}))
                .collect());
        }
        let run = runs.get(&query.run).context("there is no such run")?;
        Ok(match topic {
            "snapshot" => {
                let mut snapshot = run.snapshot()?;
                snapshot.resources.clear();
                let moves = Vec::from_iter(snapshot.moves.iter().map(ToString::to_string));
                let mut metrics = run.tail(METRICS, 64 << 10);
                // The last evaluation may be long ago.
                let mut all = self.curves.lock().unwrap_or_else(PoisonError::into_inner);
                let held_out =
                    all.entry(query.run.clone()).or_default().read(run, &[HELD_OUT.into()])?.remove(HELD_OUT);
                metrics.extend(
                    held_out
                        .and_then(|mut points| points.pop())
                        .map(|(_, value)| Map::from_iter([(HELD_OUT.into(), value.into())])),
                );
                json!({"headline": snapshot.headline(), "snapshot": snapshot, "moves": moves, "metrics": metrics})
            }
            "timeline" => {
                let events = run.events(&(query.first.max(last.saturating_sub(MOST_TIMELINE_STEPS))..=last));
                let described = events.iter().map(|event| {
                    let mut entry = json!(event);
                    if let EventKind::Move(one) = &event.what {
                        entry["text"] = one.to_string().into();
                    }
                    entry
                });
                described.collect()
            }
            "curves" => {
                let mut all = self.curves.lock().unwrap_or_else(PoisonError::into_inner);
                let curves = all.entry(query.run.clone()).or_default();
                json!({"points": curves.read(run, &serde_json::from_str::<Vec<String>>(&query.keys)?)?, "keys": curves.keys})
            }
            "rollouts" => json!(run.rollouts(last)?),
            "trace" => trace(run, &(query.first..=last))?,
            _ => anyhow::bail!("there is no such route"),
        })
    }
}
