//! Data files and chat templates that would take all memory or time, run under a cap on both.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use arrow_array::{ArrayRef, DictionaryArray, Int8Array, RecordBatch, StringArray};
use arrow_ipc::CompressionType;
use arrow_ipc::writer::{FileWriter, IpcWriteOptions};
use flate2::Compression;
use flate2::write::GzEncoder;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use crate::support::*;

const MIB: usize = 1 << 20;
/// Loading libtorch and its CUDA libraries alone takes over 512 MiB of this.
const MEMORY_CAP: usize = 1536 * MIB;
/// Seconds of CPU time, which a busy machine does not stretch. No run here needs a tenth of it.
const TIME_CAP_S: u32 = 120;

/// One step of a tiny model, on the data file `name`.
fn trial_on(name: &str) -> Trial {
    Trial::new("qwen3").set("steps=1").set(format!("data.train=[{name:?}]"))
}

/// The trial's run, which fails if it allocates more than the cap, or computes for too long.
fn capped(trial: &Trial) -> Command {
    let mut command = trial.command(&format!("prlimit --pid $$ --data={MEMORY_CAP} --cpu={TIME_CAP_S} &&"));
    // A thread's stack and heap count towards the cap, so their number must not follow the machine's cores.
    command.envs(["RAYON_NUM_THREADS", "OMP_NUM_THREADS", "MALLOC_ARENA_MAX"].map(|name| (name, "1")));
    command
}

fn launch_capped(trial: &Trial) -> Ended {
    capped(trial).output().unwrap().into()
}

/// Trains under the caps, and gives the most memory that the run was seen to have allocated and touched.
///
/// The kernel's own peak also counts the pages of libtorch, which vary from run to run by more than a small file does.
fn peak_heap_bytes(trial: &Trial) -> usize {
    let mut run = capped(trial).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut peak_kib = 0;
    while run.try_wait().unwrap().is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", run.id())).unwrap();
        if let Some(field) = status.lines().find_map(|line| line.strip_prefix("RssAnon:")) {
            peak_kib = peak_kib.max(field.trim_end_matches("kB").trim().parse().unwrap());
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ended::from(run.wait_with_output().unwrap()).succeeded();
    assert!(peak_kib > 0);
    peak_kib * 1024
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Writes the file `name`, in the format that its extension says. Each row has a short prompt and 8 KiB of notes.
fn write_rows(trial: &Trial, name: &str, num_rows: usize) {
    let notes = "word".repeat(2048);
    let prompts = Vec::from_iter((0..num_rows).map(|number| format!("Row {number}.")));
    let objects = || prompts.iter().map(|prompt| format!(r#"{{"prompt": "{prompt}", "notes": "{notes}"}}"#));
    let batches = || {
        prompts.chunks(64).map(|prompts| {
            let prompt_column: ArrayRef = Arc::new(StringArray::from_iter_values(prompts));
            let notes_column: ArrayRef = Arc::new(StringArray::from_iter_values(prompts.iter().map(|_| &notes)));
            RecordBatch::try_from_iter([("prompt", prompt_column), ("notes", notes_column)]).unwrap()
        })
    };
    let schema = batches().next().unwrap().schema();

    let mut file = File::create(trial.path(name)).unwrap();
    match name.split_once('.').unwrap().1 {
        "jsonl" => objects().for_each(|row| writeln!(file, "{row}").unwrap()),
        "jsonl.gz" => file.write_all(&gzipped(Vec::from_iter(objects()).join("\n").as_bytes())).unwrap(),
        "json" => write!(file, "[{}]", Vec::from_iter(objects()).join(",")).unwrap(),
        "csv" => {
            writeln!(file, "prompt,notes").unwrap();
            prompts.iter().for_each(|prompt| writeln!(file, "{prompt},{notes}").unwrap());
        }
        "parquet" => {
            let properties = WriterProperties::builder().set_dictionary_enabled(false).build();
            let mut writer = ArrowWriter::try_new(file, schema, Some(properties)).unwrap();
            batches().for_each(|batch| writer.write(&batch).unwrap());
            writer.close().unwrap();
        }
        _ => {
            let mut writer = arrow_ipc::writer::StreamWriter::try_new(file, &schema).unwrap();
            batches().for_each(|batch| writer.write(&batch).unwrap());
            writer.finish().unwrap();
        }
    }
}

#[test]
fn memory_does_not_follow_the_size_of_a_data_file() {
    const FILE_BYTES: usize = 48 * MIB;
    let peak_with = |name, num_rows| {
        let trial = trial_on(name);
        write_rows(&trial, name, num_rows);
        peak_heap_bytes(&trial)
    };
    let baseline = peak_with("rows.jsonl", 200);
    for name in ["rows.jsonl", "rows.jsonl.gz", "rows.json", "rows.csv", "rows.parquet", "rows.arrow"] {
        let growth = peak_with(name, FILE_BYTES / 8192).saturating_sub(baseline);
        eprintln!("{name}: {} MiB more", growth / MIB);
        assert!(growth < FILE_BYTES / 2, "{name} of {FILE_BYTES} bytes takes {growth} more");
    }
}

#[test]
fn only_a_large_data_set_needs_the_temporary_folder() {
    let launch = |take: usize| {
        let trial = trial_on("rows.jsonl").set(format!("data.train[0].take={take}"));
        write_rows(&trial, "rows.jsonl", 1200);
        Ended::from(capped(&trial).env("TMPDIR", trial.path("absent")).output().unwrap())
    };
    launch(100).succeeded();
    launch(1200).said(1, &["cannot keep the rows", "absent", "set TMPDIR"]);
}

#[test]
fn a_row_that_expands_to_6_gib_is_refused_at_the_limit() {
    // A gzip file may have many members, so the same MiB is packed only once.
    let endless = |item: &str| gzipped(item.repeat(MIB / item.len()).as_bytes()).repeat(6 * 1024);
    let letters = endless("a");
    let messages = endless(&format!(r#"{{"role": "user", "content": "{}"}},"#, "a".repeat(1000)));
    let turns = endless(&format!(r#"{{"from": "human", "value": "{}"}},"#, "a".repeat(1000)));
    let words = endless(&format!(r#""{}","#, "a".repeat(1000)));
    for (name, start, rest, place) in [
        ("rows.jsonl.gz", "{\"prompt\": \"a\"}\n{\"prompt\": \"", &letters, "rows.jsonl.gz:2"),
        ("rows.jsonl.gz", "{\"messages\": [", &messages, "rows.jsonl.gz:1"),
        ("rows.jsonl.gz", "{\"conversations\": [", &turns, "rows.jsonl.gz:1"),
        ("rows.jsonl.gz", "{\"id\": 1, \"words\": [", &words, "rows.jsonl.gz:1"),
        ("rows.json.gz", "[\n{\"prompt\": \"a\"},\n{\"prompt\": \"", &letters, "rows.json.gz:3"),
        ("rows.json.gz", "{\"data\": [{\"prompt\": \"", &letters, "rows.json.gz:1"),
        ("rows.csv.gz", "", &letters, "rows.csv.gz:1"),
        ("rows.csv.gz", &format!("prompt\n{}\"", "a\n".repeat(40)), &letters, "rows.csv.gz:42"),
    ] {
        let trial = trial_on(name);
        fs::write(trial.path(name), [gzipped(start.as_bytes()).as_slice(), rest].concat()).unwrap();
        launch_capped(&trial).said(2, &[place, "over the limit of 16 MiB"]);
    }
}

fn prompts_and_notes(num_rows: usize, notes: ArrayRef) -> RecordBatch {
    let prompts: ArrayRef = Arc::new(StringArray::from_iter_values((0..num_rows).map(|row| format!("Row {row}."))));
    RecordBatch::try_from_iter([("prompt", prompts), ("notes", notes)]).unwrap()
}

#[test]
fn a_long_value_that_a_parquet_dictionary_repeats_is_refused_at_the_limit() {
    let value = Arc::new(StringArray::from_iter_values(["a".repeat(20 * MIB)]));
    let batch = prompts_and_notes(64, Arc::new(DictionaryArray::new(Int8Array::from(vec![0; 64]), value)));
    let trial = trial_on("rows.parquet");
    let properties = WriterProperties::builder()
        .set_dictionary_page_size_limit(32 * MIB)
        .set_statistics_enabled(EnabledStatistics::None)
        .build();
    let file = File::create(trial.path("rows.parquet")).unwrap();
    let mut writer = ArrowWriter::try_new(file, batch.schema(), Some(properties)).unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
    launch_capped(&trial).said(2, &["rows.parquet", "over the limit of 16 MiB"]);
}

#[test]
fn a_batch_of_ordinary_rows_that_share_a_text_may_expand_by_any_factor() {
    const NUM_ROWS: usize = 40_000;
    let shared = "word".repeat(2048);
    let batch = prompts_and_notes(NUM_ROWS, Arc::new(StringArray::from_iter_values(vec![shared.as_str(); NUM_ROWS])));
    let trial = trial_on("rows.feather").set("data.train[0].take=100");
    let options = IpcWriteOptions::default().try_with_compression(Some(CompressionType::ZSTD)).unwrap();
    let file = File::create(trial.path("rows.feather")).unwrap();
    let mut writer = FileWriter::try_new_with_options(file, &batch.schema(), options).unwrap();
    writer.write(&batch).unwrap();
    writer.finish().unwrap();
    launch_capped(&trial).succeeded();
}

#[test]
fn damage_to_a_gzip_file_is_not_blamed_on_a_row() {
    let rows = String::from_iter((0..500).map(|row| format!("{{\"prompt\": \"Row {row}.\"}}\n")));
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(rows.repeat(20).as_bytes()).unwrap();
    let mut bytes = encoder.finish().unwrap();
    let first_brace = bytes.iter().position(|&byte| byte == b'}').unwrap();
    bytes[first_brace] = b'|';
    let trial = trial_on("rows.jsonl.gz");
    fs::write(trial.path("rows.jsonl.gz"), bytes).unwrap();
    launch_capped(&trial).said(2, &["damaged gzip file"]);
}

#[test]
fn a_template_may_build_a_long_text_line_by_line() {
    let lines = "a line of forty characters, more or less\n".repeat(3000);
    let rows = format!("{}\n{{\"prompt\": \"Short.\"}}\n", serde_json::json!({"prompt": lines}));
    let template = "{% set ns = namespace(t='') %}{% for line in prompt.splitlines() %}\
                    {% set ns.t = ns.t ~ loop.index ~ ': ' ~ line %}{% endfor %}{{ ns.t }}";
    let trial = trial_on("rows.jsonl").set(format!("data.prompt_template={template}"));
    fs::write(trial.path("rows.jsonl"), rows).unwrap();
    launch_capped(&trial).succeeded();
}

/// A template that starts `ns.a` as `first`, sets it to `next` again and again, and prints it.
fn feedback_loop(first: &str, next: &str) -> String {
    format!(
        "{{% set ns = namespace(a={first}) %}}{{% for _ in range(100000) %}}{{% set ns.a = {next} %}}{{% endfor %}}{{{{ ns.a }}}}"
    )
}

#[test]
fn a_template_that_would_never_end_is_stopped() {
    const WORK: &str = "over the limit on work";
    const CHAIN: &str = "over the limit of 2000";
    let loops = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}";
    let cases = [
        (loops.to_owned(), WORK),
        (format!("{{% if 'Add' in messages[0].content %}}{loops}{{% endif %}}"), WORK),
        ("{% for a in range(100000) %}{{ 'a' * 100000 }}{% endfor %}".into(), WORK),
        (feedback_loop("'a'", "ns.a ~ ns.a"), WORK),
        (feedback_loop("[1]", "ns.a + ns.a"), WORK),
        (feedback_loop("1", "[ns.a, ns.a]"), WORK),
        (feedback_loop("[1]", "ns.a[:]").repeat(3), WORK),
        (feedback_loop("1", "[ns.a]"), "over the limit of 200 levels"),
        (feedback_loop("1", "{'a': ns}"), "hold itself"),
        ("{% macro f(a, n) %}{{ f([a, a], n - 1) if n else a ~ '' }}{% endmacro %}{{ f(1, 50) }}".into(), WORK),
        ("{{ [[0] * 99999999] * 99999999 }}".into(), WORK),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "was stopped: recursion limit"),
        (
            "{% set ns = namespace(a=1) %}{% set ns.a | default(ns, true) %}{% endset %}{{ ns ~ '' }}".into(),
            "hold itself",
        ),
        (format!("{}{{{{ a ~ '' }}}}{}", "{% for a in [[a, a]] %}".repeat(45), "{% endfor %}".repeat(45)), WORK),
        ("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}".into(), "recursion limit"),
        ("{% include 'chat' %}".into(), "recursion limit"),
        ("{% if true %}".repeat(50_000), "recursion limit"),
        (format!("{{{{ {}1 }}}}", "(".repeat(100_000)), CHAIN),
        (format!("{{{{ {}1 }}}}", "1 + ".repeat(100_000)), CHAIN),
        (format!("{{{{ {}1 }}}}", "not ".repeat(100_000)), CHAIN),
        (format!("{{{{ a{} }}}}", ".a".repeat(100_000)), CHAIN),
        (format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(50_000)), CHAIN),
    ];
    for (template, cause) in cases {
        let trial = Trial::of_copy("qwen3");
        fs::write(trial.path("model/chat_template.jinja"), &template).unwrap();
        eprintln!("{template:.120}");
        launch_capped(&trial).said(2, &["chat_template.jinja", cause]);
    }
}
