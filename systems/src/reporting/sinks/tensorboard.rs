//! Writes TensorBoard's event files.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use prost::Message;
use serde_json::Value;
use tidepool_api::checkpoint::{append_to_log, replace_file, wait_for_room};

use super::json_lines::logged_steps;
use super::sink::{MetricSink, StepRecord};
use super::wandb::RunCard;

const FOLDER: &str = "tensorboard";
const SUFFIX: &str = ".tidepool";
const DT_STRING: i32 = 7;

/// The TensorBoard sink. Each launch replaces the folder's file with one that holds every earlier step once.
pub struct TensorBoard {
    card: RunCard,
    /// `metrics.jsonl`, for the steps that the file lacks.
    history: PathBuf,
    /// The event file, once this launch has written it.
    file: Option<PathBuf>,
}

impl TensorBoard {
    /// Nothing happens until the first step.
    pub fn new(card: RunCard, history: PathBuf) -> Self {
        Self { card, history, file: None }
    }

    fn open(&self, next: &StepRecord) -> Result<PathBuf> {
        let folder = self.card.folder.join(FOLDER);
        wait_for_room(|| fs::create_dir_all(&folder))?;
        let mut earlier = fs::read_dir(&folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        earlier.retain(|path| path.to_string_lossy().ends_with(SUFFIX));
        earlier.sort();
        let mut events = earlier.last().map_or(Ok(Vec::new()), |path| read_events(path))?;
        // The step that a run resumes with has its scalars logged again, but not its samples.
        let is_kept = |event: &Event| {
            event.summary.as_ref().and_then(|summary| summary.values.first()).is_some_and(|first| {
                first.tag != "run"
                    && (event.step < next.step
                        || (event.step == next.step && first.tensor.is_some() && next.samples.is_empty()))
            })
        };
        events.retain(is_kept);
        let logged_up_to =
            events.iter().filter(|event| event.step < next.step).map(|event| event.step + 1).max().unwrap_or(0);
        for (step, metrics) in logged_steps(&self.history, logged_up_to..next.step) {
            let scalars = metrics.iter().map(|(key, value)| Entry::scalar(key, value.as_f64().unwrap_or(f64::NAN)));
            events.push(Event::of(step, scalars));
        }
        events.sort_by_key(|event| event.step);
        let RunCard { name, labels, config, .. } = &self.card;
        let start = [
            Event { file_version: Some("brain.Event:2".into()), summary: None, ..Event::of(0, []) },
            Event::of(0, [Entry::text("run", &format!("name: {name}\nlabels: {}\n{config:#}", labels.join(", ")))]),
        ];
        let path = folder.join(format!("events.out.tfevents.{:.6}{SUFFIX}", now()));
        replace_file(&path, &Vec::from_iter(start.iter().chain(&events).flat_map(framed)))?;
        earlier.iter().try_for_each(fs::remove_file)?;
        Ok(path)
    }
}

impl MetricSink for TensorBoard {
    fn record(&mut self, record: &StepRecord) -> Result<()> {
        let mut bytes =
            framed(&Event::of(record.step, record.metrics.iter().map(|(key, value)| Entry::scalar(key, value))));
        let shown = record
            .samples
            .iter()
            .map(|one| format!("{}\n-> {}\nreward: {}\n\n", one.prompt, one.completion, Value::from(one.reward)));
        if !record.samples.is_empty() {
            bytes.extend(framed(&Event::of(record.step, [Entry::text("samples", &String::from_iter(shown))])));
        }
        // After a failed write the next step starts a new file, which takes what is missing from the history.
        let write = |file: PathBuf| Ok(append_to_log(&file, &bytes).map(|()| file)?);
        let file = self.file.take().map_or_else(|| self.open(record), Ok).and_then(write);
        self.file = Some(file.with_context(|| format!("cannot write in {}", self.card.folder.join(FOLDER).display()))?);
        Ok(())
    }
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn framed(event: &Event) -> Vec<u8> {
    let body = event.encode_to_vec();
    let length = (body.len() as u64).to_le_bytes();
    [&length[..], &masked_checksum(&length), &body, &masked_checksum(&body)].concat()
}

/// The events before the first that is torn.
fn read_events(path: &Path) -> Result<Vec<Event>> {
    let bytes = fs::read(path)?;
    let mut rest = &bytes[..];
    let next = || {
        let (length, after) = rest.split_first_chunk()?;
        let (body, after) = after.get(4..)?.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
        rest = after.strip_prefix(&masked_checksum(body))?;
        Event::decode(body).ok()
    };
    Ok(std::iter::from_fn(next).collect())
}

// The fields of TensorBoard's protocol buffers that are used here.

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Entry>,
}

#[derive(Message)]
struct Entry {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = "8")]
    tensor: Option<Tensor>,
    #[prost(message, optional, tag = "9")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct Tensor {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(string, tag = "8")]
    string_val: String,
}

#[derive(Message)]
struct Metadata {
    #[prost(message, optional, tag = "1")]
    plugin_data: Option<PluginData>,
}

#[derive(Message)]
struct PluginData {
    #[prost(string, tag = "1")]
    plugin_name: String,
}

impl Event {
    fn of(step: u64, values: impl IntoIterator<Item = Entry>) -> Self {
        Self {
            wall_time: now(),
            step,
            file_version: None,
            summary: Some(Summary { values: values.into_iter().collect() }),
        }
    }
}

impl Entry {
    fn scalar(tag: &str, value: f64) -> Self {
        Self { tag: tag.into(), simple_value: Some(value as f32), ..Self::default() }
    }

    /// TensorBoard renders text as Markdown, in which an indented block is shown as it is.
    fn text(tag: &str, text: &str) -> Self {
        let string_val =
            text.split(['\n', '\r']).map(|line| format!("    {}\n", line.replace(char::is_control, " "))).collect();
        let metadata = Some(Metadata { plugin_data: Some(PluginData { plugin_name: "text".into() }) });
        Self { tag: tag.into(), simple_value: None, tensor: Some(Tensor { dtype: DT_STRING, string_val }), metadata }
    }
}
