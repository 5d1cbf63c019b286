//! Events in the JSON trace format that Perfetto opens.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use anyhow::Result;
use serde_json::{Value, json};
use tidepool_config::input_error;

use crate::{Event, EventKind, RunFiles};

const JOBS: u32 = 1;
const TRANSFERS: u32 = 2;

/// For each device, a track of jobs, one of transfers, and a counter of the bytes of each kind.
pub fn trace(run: &RunFiles, steps: &RangeInclusive<u64>) -> Result<Value> {
    let snapshot = run.snapshot()?;
    let events = run.events(steps);
    if events.is_empty() {
        let logged = run.events(&(0..=u64::MAX));
        let held = logged
            .first()
            .zip(logged.last())
            .map_or("no step".into(), |(first, last)| format!("steps {} to {}", first.step, last.step));
        return Err(input_error!(
            "the event log has nothing of those steps; it holds {held}, and `log.event_log` sets its size"
        ));
    }
    let process = |device: Option<usize>| device.map_or(1, |index| index + 2);
    let memories =
        events.iter().filter_map(|event| if let EventKind::Memory(held) = &event.what { Some(held) } else { None });
    // A counter keeps its value until it is given another.
    let kinds = BTreeSet::from_iter(memories.flat_map(|held| held.resident.keys()));
    let names = (0..snapshot.devices.len()).map(Some).chain([None]).flat_map(|device| {
        let name = |what, track: u32, name: String| json!({"ph": "M", "name": what, "pid": process(device), "tid": track, "args": {"name": name}});
        [name("process_name", 0, snapshot.device_name(device)), name("thread_name", JOBS, "jobs".into()), name("thread_name", TRANSFERS, "transfers".into())]
    });
    let entries = events.iter().filter_map(|Event { step, start, end, what }| {
        let [start, end] = [start, end].map(|seconds| (seconds * 1e6).round() as u64);
        let slice = |name: String, device, track: u32, args: Value| json!({"ph": "X", "name": name, "pid": process(device), "tid": track, "ts": start, "dur": end.saturating_sub(start), "args": args});
        Some(match what {
            EventKind::Launch => return None,
            EventKind::Job { phase, device } => slice(phase.clone(), *device, JOBS, json!({"step": step})),
            EventKind::Move(one) => slice(format!("{} to {}", one.kind, one.to), Some(one.device), TRANSFERS, json!({"step": step, "bytes": one.bytes, "is_copied": one.is_copied, "move": one.to_string()})),
            EventKind::Memory(held) => {
                let bytes = Value::from_iter(kinds.iter().map(|&kind| (kind, held.resident.get(kind).copied().unwrap_or(0))));
                json!({"ph": "C", "name": "bytes", "pid": process(Some(held.device)), "ts": start, "args": bytes})
            }
        })
    });
    Ok(json!({"displayTimeUnit": "ms", "traceEvents": Vec::from_iter(names.chain(entries))}))
}
