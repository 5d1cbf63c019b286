//! The views, on files that are written here.

use std::fs;

use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::style::Color;
use serde_json::json;
use tempfile::TempDir;

use crate::top::Screen;
use crate::*;

fn eviction(layer: usize) -> Move {
    let kind = "optimizer_state".into();
    let model = Some("policy".into());
    let reason = "generate needs".into();
    Move {
        kind,
        model,
        names: vec![format!("layer {layer}")],
        bytes: 1 << 20,
        to: Location::Host,
        is_copied: true,
        reason,
        wanted_bytes: Some(410 << 20),
        ..Move::default()
    }
}

fn job(step: u64, start: f64) -> Event {
    Event { step, start, end: start + 1.0, what: EventKind::Job { phase: "train".into(), device: Some(0) } }
}

fn running() -> (TempDir, RunFiles) {
    let bytes_by_kind = [("weights".into(), 512 << 20), ("kv_cache".into(), 256 << 20)].into();
    let mut snapshot = Snapshot {
        format: FORMAT,
        status: Status::Running,
        process: Process::current(),
        step: 3,
        last_step: 9,
        waiting_for: Some("generate".into()),
        devices: vec![Device { name: "CPU".into(), capacity_bytes: 1 << 30, bytes_by_kind, ..Device::default() }],
        jobs: vec![Job {
            phase: "generate".into(),
            device: Some(0),
            stage: "Generate".into(),
            finished_stages: 1,
            stages: 2,
            waiting_for: None,
        }],
        ..Snapshot::default()
    };
    [19, 12, 13, 15, 14, 16, 17, 18, 3].into_iter().for_each(|layer| merge_moves(&mut snapshot.moves, eviction(layer)));
    let folder = TempDir::new().unwrap();
    Writer::new(folder.path(), 0, 1 << 20).write(&[], snapshot).unwrap();
    fs::write(folder.path().join("metrics.jsonl"), "{\"step\":1,\"train/reward\":0.1}\n{\"step\":2,\"train/reward\":0.5,\"timing/tokens_per_s\":321.0}\n{\"step\":3,\"tr").unwrap();
    fs::write(
        folder.path().join("rollouts.jsonl"),
        format!("{}\n", json!({"step": 2, "prompt": "Hi", "text": "\u{1b}[2J\u{9b}1m\nend", "reward": 1})),
    )
    .unwrap();
    let run = RunFiles::open(folder.path()).unwrap();
    (folder, run)
}

fn rows(terminal: &mut Terminal<TestBackend>, screen: &Screen) -> Vec<String> {
    let buffer = terminal.draw(|frame| frame.render_widget(screen, frame.area())).unwrap().buffer;
    buffer
        .content
        .chunks(buffer.area.width.max(1).into())
        .map(|row| String::from_iter(row.iter().map(|cell| cell.symbol())).trim_end().into())
        .collect()
}

#[test]
fn top_shows_every_section_and_model_text_as_text() {
    let (_folder, run) = running();
    let mut terminal = Terminal::new(TestBackend::new(106, 14)).unwrap();
    let found = rows(&mut terminal, &Screen::read(&run, false).unwrap());
    assert!(found[0].ends_with("running step 3 of 9, waiting for generate"));
    assert_eq!(found[1], format!("CPU {}{}{} 768 MiB / 1.00 GiB", "W".repeat(40), "K".repeat(20), "·".repeat(20)));
    let expected = [
        "W weights  K kv cache",
        "generate         1/2     on CPU  running Generate",
        "reward       0.500  ▁█",
        "tokens/s       321  ▁",
        " 9.00 MiB  policy optimizer state, layers 3, 12-19, to host: generate needs 410 MiB",
        r"  1.00  Hi → \u{1b}[2J\u{9b}1m\nend",
    ];
    assert_eq!(Vec::from_iter(found[2..].iter().filter(|row| !row.is_empty() && !row.contains('─'))), expected);
    assert!(terminal.backend().buffer().content.iter().all(|cell| cell.fg == Color::Reset));
    rows(&mut terminal, &Screen::read(&run, true).unwrap());
    assert_eq!([4, 44].map(|column| terminal.backend().buffer()[(column, 1)].fg), [Color::Blue, Color::Green]);
}

#[test]
fn top_follows_a_resize_to_any_size_and_keeps_memory_longest() {
    let (_folder, run) = running();
    let mut terminal = Terminal::new(TestBackend::new(1, 1)).unwrap();
    let screen = Screen::read(&run, false).unwrap();
    for (width, height) in
        [0, 1, 7, 20, 30, 200].into_iter().flat_map(|width| (0..9).map(move |height| (width, height)))
    {
        terminal.backend_mut().resize(width, height);
        let found = rows(&mut terminal, &screen);
        assert!(width < 20 || height < 2 || found[1].starts_with("CPU WWW"), "{found:?}");
        assert!(!found.last().is_some_and(|row| row.contains('─')), "{found:?}");
    }
}

#[test]
fn the_event_log_is_bounded_and_a_launch_voids_what_it_will_redo() {
    let (folder, run) = running();
    let write = |events: &[Event]| Writer::new(folder.path(), 0, 4096).write(events, run.snapshot().unwrap()).unwrap();
    write(&Vec::from_iter((0..500).map(|step| job(step, step as f64))));
    assert!(
        ["events.jsonl", "events.older.jsonl"]
            .iter()
            .map(|name| folder.path().join("inspect").join(name).metadata().unwrap().len())
            .sum::<u64>()
            <= 4096
    );
    write(&[Event { what: EventKind::Launch, ..job(497, 0.0) }, job(498, 0.5)]);
    assert_eq!(
        Vec::from_iter(run.events(&(496..=499)).iter().map(|event| (event.step, event.start))),
        [(496, 496.0), (497, 497.0), (498, 498.5)]
    );
    assert!(trace(&run, &(1..=2)).unwrap_err().to_string().contains("to 498"));
}

#[test]
fn a_later_format_is_refused_and_a_folder_with_no_snapshot_opens() {
    let (folder, run) = running();
    fs::write(folder.path().join("inspect/snapshot.json"), r#"{"format": 2, "devices": 7}"#).unwrap();
    assert!(run.snapshot().unwrap_err().to_string().contains("a later one"));
    fs::write(folder.path().join("inspect/snapshot.json"), "").unwrap();
    assert_eq!(run.snapshot().unwrap().step, 2);
    fs::remove_dir_all(folder.path().join("inspect")).unwrap();
    assert_eq!(run.snapshot().unwrap().headline(), "unknown at step 2: the run has published no snapshot");
}

#[test]
fn a_crashed_runs_jobs_are_not_said_to_be_running() {
    let (folder, run) = running();
    let snapshot = Snapshot { status: Status::Crashed, ..run.snapshot().unwrap() };
    assert!(tables(&snapshot, false).contains("was running Generate"));
    fs::write(folder.path().join("inspect/snapshot.json"), json!(snapshot).to_string()).unwrap();
    let found = rows(&mut Terminal::new(TestBackend::new(80, 14)).unwrap(), &Screen::read(&run, false).unwrap());
    assert!(found.iter().any(|row| row.ends_with("was running Generate")), "{found:?}");
}

#[test]
fn several_devices_are_told_apart_in_every_view() {
    let (folder, run) = running();
    let mut snapshot = run.snapshot().unwrap();
    snapshot.devices.push(Device { scratch_bytes: 1 << 28, ..snapshot.devices[0].clone() });
    let second = Event { what: EventKind::Job { phase: "generate".into(), device: Some(1) }, ..job(1, 0.0) };
    Writer::new(folder.path(), 0, 4096).write(&[job(1, 0.0), second], snapshot.clone()).unwrap();
    assert!(tables(&snapshot, false).contains("CPU 1  768 MiB  256 MiB"));
    let found = rows(&mut Terminal::new(TestBackend::new(60, 4)).unwrap(), &Screen::read(&run, false).unwrap());
    assert!(found[1].starts_with("CPU 0 W") && found[1].contains("K·") && found[2].contains("K░"), "{found:?}");
    let trace = trace(&run, &(1..=1)).unwrap();
    assert_eq!(
        Vec::from_iter(
            trace["traceEvents"].as_array().unwrap().iter().filter(|one| one["ph"] == "X").map(|one| &one["pid"])
        ),
        [2, 3]
    );
}

#[test]
fn reserved_memory_is_shown_and_a_snapshot_without_it_still_opens() {
    let (folder, run) = running();
    let mut snapshot = run.snapshot().unwrap();
    snapshot.devices[0].reserved_bytes = Some(800 << 20);
    snapshot.devices[0].reserved_limit_bytes = Some(900 << 20);
    let shown = tables(&snapshot, false);
    assert!(shown.contains("RESERVED") && shown.contains("800 MiB of 900 MiB"), "{shown}");
    Writer::new(folder.path(), 0, 4096).write(&[], snapshot.clone()).unwrap();
    let found = rows(&mut Terminal::new(TestBackend::new(80, 14)).unwrap(), &Screen::read(&run, false).unwrap());
    assert_eq!(found[2], "reserved 800 MiB of 900 MiB on CPU");

    let mut older = serde_json::to_value(&snapshot).unwrap();
    older["devices"][0].as_object_mut().unwrap().retain(|key, _| !key.starts_with("reserved"));
    fs::write(folder.path().join("inspect/snapshot.json"), older.to_string()).unwrap();
    let shown = tables(&run.snapshot().unwrap(), false);
    assert!(shown.contains("768 MiB") && !shown.contains("RESERVED"), "{shown}");
}
