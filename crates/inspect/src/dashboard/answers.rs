//! What each route under `/api` answers.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

use super::runs::Runs;
use crate::comparison::Comparison;
use crate::curves::{Buckets, Curves};
use crate::rollouts::{MOST_FOLLOWED, Order, Page, RolloutLog};
use crate::run::METRICS;
use crate::{EventKind, RunFiles, trace};

const HELD_OUT: &str = "eval/reward";
const MOST_TIMELINE_STEPS: u64 = 50;
const IMAGE_TYPES: [(&str, &str); 5] =
    [("png", "image/png"), ("jpg", "image/jpeg"), ("webp", "image/webp"), ("gif", "image/gif"), ("bmp", "image/bmp")];

/// The query of a request. Each route reads some of it.
#[derive(Deserialize, Default)]
#[serde(default)]
pub(super) struct Question {
    run: String,
    /// The runs to compare, as a JSON list.
    runs: String,
    /// The metrics to draw, as a JSON list.
    keys: String,
    first: u64,
    last: Option<u64>,
    /// The fewest steps that one point of a curve averages.
    average: u64,
    search: String,
    sort: Order,
    page: usize,
    /// The index in its step of a completion whose prompt is followed.
    follow: Option<usize>,
    /// Whether equal settings are listed too.
    all: bool,
    /// An image's path in the run folder.
    image: String,
}

pub(super) fn answer(runs: &Runs, topic: &str, question: &Question) -> Result<Response> {
    let run = || runs.named(std::slice::from_ref(&question.run)).map(|mut found| found.remove(0));
    let compared = || runs.named(&serde_json::from_str::<Vec<String>>(&question.runs)?);
    let document = match topic {
        "runs" => run_names(runs),
        "snapshot" => snapshot(&run()?)?,
        "figures" => figures(runs, &run()?)?,
        "timeline" => timeline(&run()?, question),
        "trace" => trace(&run()?, &(question.first..=question.last_step()))?,
        "rollouts" => rollouts(runs, &run()?, question)?,
        "curves" => curves(runs, &compared()?, question)?,
        "settings" => settings(runs, &compared()?, question)?,
        "image" => return image(&run()?, &question.image),
        _ => bail!("there is no such route"),
    };
    Ok(Json(document).into_response())
}

impl Question {
    fn last_step(&self) -> u64 {
        self.last.unwrap_or(u64::MAX)
    }
}

fn run_names(runs: &Runs) -> Value {
    let all = runs.all();
    let last_logged = |run: &&RunFiles| run.folder.join(METRICS).metadata().and_then(|log| log.modified()).ok();
    let newest = all.iter().max_by_key(last_logged).map(RunFiles::name);
    json!({"runs": Vec::from_iter(all.iter().map(RunFiles::name)), "newest": newest})
}

fn snapshot(run: &RunFiles) -> Result<Value> {
    let mut snapshot = run.snapshot()?;
    snapshot.resources.clear();
    let moves = Vec::from_iter(snapshot.moves.iter().map(ToString::to_string));
    let jobs = Vec::from_iter(snapshot.jobs.iter().map(|job| snapshot.job_state(job)));
    let devices = Vec::from_iter((0..snapshot.devices.len()).map(|index| snapshot.device_name(Some(index))));
    Ok(json!({
        "headline": snapshot.headline(),
        "snapshot": snapshot,
        "moveTexts": moves,
        "jobStates": jobs,
        "deviceNames": devices,
    }))
}

/// The latest value of each metric.
fn figures(runs: &Runs, run: &RunFiles) -> Result<Value> {
    let mut latest = Value::from_iter(run.tail(METRICS, 64 << 10).into_iter().flatten());
    // The last evaluation may be long before those lines.
    let last_held_out = |curves: &[&Curves]| curves[0].points(HELD_OUT).last().map(|&(_, reward)| reward);
    latest[HELD_OUT] = runs.with_curves(std::slice::from_ref(run), &[HELD_OUT.into()], last_held_out)?.into();
    Ok(latest)
}

fn timeline(run: &RunFiles, question: &Question) -> Value {
    let last = question.last_step();
    let events = run.events(&(question.first.max(last.saturating_sub(MOST_TIMELINE_STEPS))..=last));
    let described = events.iter().map(|event| {
        let mut entry = json!(event);
        if let EventKind::Move(one) = &event.what {
            entry["text"] = one.to_string().into();
        }
        entry
    });
    described.collect()
}

fn curves(runs: &Runs, compared: &[RunFiles], question: &Question) -> Result<Value> {
    let keys = serde_json::from_str::<Vec<String>>(&question.keys)?;
    runs.with_curves(compared, &keys, |curves| {
        let last_logged = curves.iter().filter_map(|curves| curves.last_step()).max().unwrap_or(0);
        let buckets = Buckets::covering(question.first..=question.last_step().min(last_logged), question.average);
        let chart = |key: &String| {
            let lines: Vec<_> = curves.par_iter().map(|curves| buckets.summarise(curves.points(key))).collect();
            json!({"key": key, "lines": lines})
        };
        let logged = keys.iter().filter(|key| curves.iter().any(|curves| !curves.points(key).is_empty()));
        json!({
            "buckets": Vec::from_iter(buckets.ranges()),
            "width": buckets.width,
            "charts": Vec::from_iter(logged.map(chart)),
            "keys": BTreeSet::from_iter(curves.iter().flat_map(|curves| &curves.keys)),
        })
    })
}

fn settings(runs: &Runs, compared: &[RunFiles], question: &Question) -> Result<Value> {
    let compare =
        |curves: &[&Curves]| Comparison::of(&Vec::from_iter(compared.iter().zip(curves.iter().copied())), &[]);
    let mut comparison = runs.with_curves(compared, &Comparison::usual_metrics(), compare)??;
    if !question.all {
        comparison.keep_differences();
    }
    Ok(json!(comparison))
}

/// Null if the run has logged none.
fn rollouts(runs: &Runs, run: &RunFiles, question: &Question) -> Result<Value> {
    let Some(log) = RolloutLog::open(run)? else { return Ok(Value::Null) };
    let Some(step) = log.find(question.last_step())? else { return Ok(Value::Null) };
    if question.follow.is_some() && question.last != Some(step.step) {
        bail!("the step whose prompt was followed is no longer logged; go back to the whole step");
    }
    let completions = runs.completions(run, &log, &step, question.follow)?;
    let page = Page::of(&completions, &question.search, question.sort, question.page);
    Ok(json!({"step": step, "page": page, "mostFollowed": MOST_FOLLOWED}))
}

/// Only a file that is named as the run names its logged images is read.
fn image(run: &RunFiles, path: &str) -> Result<Response> {
    let media_type = || {
        let (checksum, extension) = path.strip_prefix("images/")?.split_once('.')?;
        let (_, media_type) = IMAGE_TYPES.iter().find(|(known, _)| *known == extension)?;
        checksum.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(*media_type)
    };
    let headers = [(header::CONTENT_TYPE, media_type().context("that is not a logged image")?)];
    Ok((headers, std::fs::read(run.folder.join(path))?).into_response())
}
