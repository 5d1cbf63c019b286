//! Every reader, through [`Dataset`].

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::Result;
use proptest::prelude::*;
use serde_json::json;
use tidepool_checkpoint::Checksum;
use tidepool_config::{Data, Purpose, RandomKey, Schema, Source};
use tidepool_testing::{assert_mentions, folder, refusal};
use tidepool_tokenizer::Prompt;

use crate::order::{RowOrder, RowSequence};
use crate::testing::{dataset, dataset_as};
use crate::{DataFormats, Dataset, files};

const CLEAN: &str =
    "{\"prompt\": \"Café, \\\"ok\\\"?\", \"answer\": \"49\"}\n{\"prompt\": \"a\\nb\", \"answer\": \"0.5\"}\n";
const TABLE: &str = "prompt,answer\n\"Café, \"\"ok\"\"?\",49\n\"a\nb\",0.5\n";

fn contents(dataset: &Dataset) -> Vec<(Prompt, Vec<String>)> {
    dataset.iter().map(Result::unwrap).map(|example| (example.prompt.clone(), example.answers.clone())).collect()
}

fn open(sources: &mut [Source]) -> Result<Dataset> {
    Dataset::open(Schema::Rollouts, sources, &Data::default(), "data.eval", &DataFormats::default())
}

fn numbered(count: usize) -> String {
    (0..count).map(|row| format!("{{\"prompt\": \"{row}\"}}\n")).collect()
}

/// The ways in which the same text gets saved.
fn savings(text: &str) -> [Vec<u8>; 7] {
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(text.as_bytes()).unwrap();
    [
        text.into(),
        format!("\u{feff}\n{text}\n \n").into(),
        text.replace('\n', "\r\n").into(),
        text.trim_end_matches('\n').replace('\n', "\r").into(),
        utf16(&format!("\u{feff}{text}"), u16::to_be_bytes),
        utf16(&format!("\u{feff}{text}"), u16::to_le_bytes),
        packed.finish().unwrap(),
    ]
}

#[test]
fn files_as_people_save_them_equal_the_clean_one() {
    let cases = [
        ("a.jsonl", CLEAN.replace("\"49\"", "49.0").replace("\"0.5\"", "0.5")),
        ("a.json", CLEAN.replace("prompt", " Question").replace("answer", "ANSWER").replace("}\n{", "}\n\n\u{feff}{")),
        ("a.jsonl", format!("[\n{}]", CLEAN.replacen("}\n", "},\n", 1))),
        ("a.json", format!("{{\"version\": 1, \"data\": [{}]}}", CLEAN.replacen("}\n", "},", 1))),
        ("a.json", CLEAN.replace('{', "{\n")),
        ("a.json", r#"{"prompt": {"0": "Café, \"ok\"?", "1": "a\nb"}, "answer": {"0": 49.0, "1": 0.5}}"#.into()),
        ("a.json", r#"{"prompt": ["Café, \"ok\"?", "a\nb"], "answer": [49, 0.5]}"#.into()),
        ("a.csv", TABLE.into()),
        ("a.txt", format!("Questions, and more\n\n{}", TABLE.replace("prompt,answer", "Prompt , Answer"))),
        ("a.csv", "sep=;\nMy prompts;;\n;prompt;answer\n0;\"Café, \"\"ok\"\"?\";49\n;;\n1;\"a\nb\";0,5\n".into()),
        ("a.tsv", "question\tanswer\t\nCafé, \"ok\"?\t49\t\nquestion\tanswer\t\n\"a\nb\"\t0.5\n".into()),
    ];
    let clean = contents(&dataset(CLEAN).unwrap());
    for (name, text) in cases {
        for (index, bytes) in savings(&text).into_iter().enumerate() {
            let rows = dataset_as(name, bytes, |_| {}).unwrap_or_else(|error| panic!("{text} ({index}): {error}"));
            assert_eq!(contents(&rows), clean, "{text} ({index})");
        }
    }
    let legacy = encoding_rs::WINDOWS_1252.encode(TABLE).0;
    assert_eq!(
        contents(&dataset_as("a.csv", legacy, |source| source.encoding = Some("latin1".into())).unwrap()),
        clean
    );
}

#[test]
fn utf16_without_a_mark_is_read_only_if_it_is_stated() {
    for (name, text) in [("a.jsonl", CLEAN), ("a.csv", TABLE)] {
        let bytes = Vec::from_iter(text.replace('é', "e").encode_utf16().flat_map(u16::to_le_bytes));
        let stated = dataset_as(name, &bytes, |source| source.encoding = Some("UTF-16LE".into())).unwrap();
        assert_eq!(stated.get(0).unwrap().prompt.text(), "Cafe, \"ok\"?");
        assert_mentions(&refusal(dataset_as(name, &bytes, |_| {})), &[&format!("{name}:")]);
    }
}

#[test]
fn parquet_from_other_writers_loads() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/data");
    for writer in ["pandas", "datasets"] {
        for (kind, answers) in [("string", &["49"][..]), ("integer", &["49"]), ("list", &["49", "forty-nine"])] {
            let rows = open(&mut [format!("{folder}/{writer}_{kind}.parquet").as_str().into()]).unwrap();
            let first = rows.get(0).unwrap();
            assert_eq!(first.prompt, Prompt::Messages(vec![json!({"role": "user", "content": "Add 15 and 34."})]));
            assert_eq!((&*first.source, first.answers.join("|"), rows.len()), ("sums", answers.join("|"), 2));
            assert_mentions(first.columns().get(), &[r#""extra_info":{"index":0"#]);
            assert_mentions(rows.get(1).unwrap().columns().get(), &[r#""extra_info":null"#]);
        }
    }
    let whole = std::fs::read(format!("{folder}/pandas_list.parquet")).unwrap();
    for at in (0..whole.len()).step_by(7) {
        refusal(dataset_as("a.parquet", &whole[..at], |_| {}));
    }
}

#[test]
fn a_numeric_answer_keeps_every_digit() {
    for answer in ["7", "-0.10", "123456789012345678901234567890"] {
        assert_eq!(
            dataset(format!(r#"{{"prompt": "a", "answer": {answer} }}"#)).unwrap().get(0).unwrap().answers,
            [answer]
        );
    }
    let rows = dataset_as("a.csv", "prompt,answer,level,code\n12,007,3,01\nb,8,4,2", |_| {}).unwrap();
    assert_eq!(rows.get(0).unwrap().columns().get(), r#"{"prompt":"12","answer":"007","level":3,"code":"01"}"#);
}

#[test]
fn names_the_file_the_row_and_the_column() {
    let deep = format!(r#"{{"prompt": "a", "x": {}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    let long = format!(r#"{{"prompt": "{}"}}"#, "a".repeat(16 << 20));
    let cases: &[(&str, &[u8], &[&str])] = &[
        ("jsonl", b" \n\n", &["rows.jsonl has no rows"]),
        ("jsonl", b"prompt,answer\na,1", &["rows.jsonl:1", "`prompt,answer`", "JSON object"]),
        ("jsonl", b"{\"prompt\": \"a\"}\n{\"prompt\": 'b'}", &["rows.jsonl:2", "column 12"]),
        ("jsonl", b"{\"prompt\": \"a\"}\n{\"prompt\": \"caf\xe9\"}", &["rows.jsonl:2", "UTF-8", "encoding"]),
        ("json", b"[\n{\"prompt\": \"a\"},\n{\"prompt\" \"b\"}]", &["rows.json:3", "column 11"]),
        (
            "json",
            b"[\n{\"prompt\": \"a\"},\n{\"promt\": \"b\"}]",
            &["rows.json:3", "data.prompt_column", "mean `promt`"],
        ),
        ("json", b"[\n{\"prompt\": \"a\"}", &["rows.json:2", "the file ends before `,` or `]`"]),
        ("jsonl", br#"{"Prompt": "a", "PROMPT": "b"}"#, &["`Prompt` and `PROMPT`"]),
        ("jsonl", br#"{"prompt": "a", "answer": 1, "answer": 2}"#, &["`answer` and `answer`"]),
        ("jsonl", br#"{"prompt": null}"#, &["`prompt` is empty"]),
        ("jsonl", br#"{"prompt": [], "id": 1}"#, &["no messages"]),
        ("jsonl", br#"{"prompt": [{"speaker": "human", "value": "a"}]}"#, &["message 1", "`role`"]),
        ("jsonl", br#"{"prompt": [{"role": "user"}]}"#, &["message 1", "`content`"]),
        ("jsonl", br#"{"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}"#, &["message 1", "not text"]),
        ("jsonl", br#"{"prompt": "a", "score": NaN}"#, &["column 26", "write null"]),
        ("jsonl", br#"{"prompt": "a", "answer": "\ud800"}"#, &["`answer`", "rows.jsonl:1"]),
        ("jsonl", deep.as_bytes(), &["rows.jsonl:1", "64 levels"]),
        ("jsonl", long.as_bytes(), &["rows.jsonl:1", "16 MiB"]),
        ("csv", b"answer,prompt\n1,a\n\n2,\"b\n3,c\n", &["rows.csv:4, column `prompt`", "quote"]),
        ("csv", b"prompt,answer\n\"a\nb\",1\nc, d,2\n", &["rows.csv:4, column 3", "3 cells"]),
        ("csv", b"prompt,answer\na\n", &["rows.csv:2, column `answer`"]),
        ("csv", b"prompt;answer\na;1,000\n", &["rows.csv:2, column `answer`", "thousands or decimals"]),
        ("csv", b"prompt\n\"[{'role': 'user', 'content': 'a'}]\"", &["rows.csv:2, column `prompt`", "Python"]),
        ("csv", b"PK\x03\x04", &["workbook"]),
    ];
    for (extension, content, expected) in cases {
        assert_mentions(&refusal(dataset_as(&format!("rows.{extension}"), content, |_| {})), expected);
    }
}

#[test]
fn finds_files_or_names_the_setting() {
    let folder = folder(&[("b.jsonl", &numbered(2)), ("a.jsonl", &numbered(1)), (".hidden.jsonl", "x")]);
    let at = |name: &str| open(&mut [folder.path().join(name).to_str().unwrap().into()]);
    assert_eq!(
        Vec::from_iter(at("*.jsonl").unwrap().iter().map(|row| row.unwrap().source.to_string())),
        ["a", "b", "b"]
    );
    for name in ["x/test-00000-of-00002.jsonl", "x/test-00001-of-00002.jsonl", "y/test.jsonl"]
        .map(|name| folder.path().join(name))
    {
        std::fs::create_dir_all(name.parent().unwrap()).and_then(|()| std::fs::write(name, numbered(1))).unwrap();
    }
    assert_eq!(Vec::from_iter(at("*/*").unwrap().sources()), ["x/test", "y/test"]);
    assert_mentions(&refusal(at("")), &["data.eval[0]", "is a folder"]);
    assert_mentions(&refusal(at("absent")), &["cannot read", "absent"]);
    assert_mentions(&refusal(at("*.csv")), &["no file matches"]);
    assert_mentions(&refusal(open(&mut ["builtin:sums/evl.jsonl".into()])), &["mean `builtin:sums/eval.jsonl`"]);
}

#[test]
fn tells_a_misnamed_answer_column_from_a_gap() {
    let misnamed = dataset(r#"{"prompt": "a", "answers": "1"}"#).unwrap();
    assert_mentions(&misnamed.lacks_answer(0, "r").to_string(), &["data.answer_column", "mean `answers`"]);
    let gap = dataset("{\"prompt\": \"a\", \"answer\": 1}\n{\"prompt\": \"b\", \"answer\": null}").unwrap();
    assert_mentions(&gap.lacks_answer(1, "r").to_string(), &["rows.jsonl:2", "this row has none"]);
}

#[test]
fn a_template_and_a_system_prompt_make_the_prompt() {
    let with = |template: &str| {
        dataset_as("a.csv", "Topic,question\nsums,1 + {{ 1 }}", |source| {
            source.prompt_template = Some(template.into());
            source.system_prompt = Some("Be brief.".into());
        })
    };
    let expected = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "sums: 1 + {{ 1 }} \\boxed{}\n"}]);
    assert_eq!(json!(with("{{ topic }}: {{ prompt }} \\boxed{}\n").unwrap().get(0).unwrap().prompt), expected);
    assert_mentions(&refusal(with("{{ topc }}")), &["a.csv:2", "`Topic`"]);
    assert_mentions(&refusal(with("{question}")), &["prompt_template", "{{ question }}"]);
}

#[test]
fn slices_and_held_out_rows_do_not_overlap() {
    let texts = |rows: &Dataset| {
        Vec::from_iter(rows.iter().map(Result::unwrap).map(|row| row.prompt.text().parse::<usize>().unwrap()))
    };
    let slice = |skip, take| dataset_as("a.jsonl", numbered(20), |source| (source.skip, source.take) = (skip, take));
    assert_eq!(texts(&slice(17, Some(2)).unwrap()), [17, 18]);
    assert_ne!(slice(1, None).unwrap().checksum(), slice(2, None).unwrap().checksum());
    assert_mentions(&refusal(slice(20, None)), &["skip", "20 rows"]);
    let [kept, held_out] = slice(0, None).unwrap().split(0.25).unwrap().map(|rows| texts(&rows));
    assert_eq!((held_out.len(), BTreeSet::from_iter([kept.clone(), held_out].concat()).len(), kept.len()), (5, 20, 15));
}

#[test]
fn a_prompt_is_held_out_with_all_its_repeats() {
    let prompts = |rows: &Dataset| BTreeSet::from_iter(rows.iter().map(Result::unwrap).map(|row| row.prompt.text()));
    let repeated = || dataset_as("a.jsonl", numbered(20).repeat(5), |_| {}).unwrap();
    let two_sources = repeated().followed_by(dataset_as("b.jsonl", numbered(30), |_| {}).unwrap());
    for (rows, held_out_rows) in [(repeated(), 25), (two_sources, 25 + 8)] {
        let [kept, held_out] = rows.split(0.25).unwrap();
        assert!(prompts(&kept).is_disjoint(&prompts(&held_out)));
        assert_eq!(held_out.len(), held_out_rows);
    }
    let one_prompt = dataset_as("a.jsonl", numbered(1).repeat(8), |_| {}).unwrap();
    assert_eq!(one_prompt.split(0.25).unwrap().map(|rows| rows.len()), [6, 2]);
}

#[test]
fn without_repeats_the_held_out_rows_are_the_first_of_a_fixed_permutation() {
    let places = RandomKey::new(0, Purpose::HoldOut).permutation(20);
    let [_, held_out] = dataset_as("a.jsonl", numbered(20), |_| {}).unwrap().split(0.25).unwrap();
    let rows = held_out.iter().map(Result::unwrap).map(|row| row.prompt.text().parse::<usize>().unwrap());
    assert_eq!(Vec::from_iter(rows), Vec::from_iter((0..20).filter(|&row| places[row] < 5)));
}

#[test]
fn weights_set_the_mix_of_every_batch_and_each_source_has_its_own_epochs() {
    let weighted = |rows, weight| dataset_as("a.jsonl", numbered(rows), |source| source.weight = weight).unwrap();
    let sequence =
        RowSequence::new(&weighted(3, Some(3.0)).followed_by(weighted(50, None)), RowOrder::Shuffled { seed: 0 })
            .unwrap();
    let rows = Vec::from_iter((9_800..10_200).map(|position| sequence.row_at(position)));
    assert!(rows.chunks(4).all(|batch| batch.iter().filter(|&&row| row < 3).count() == 3));
    assert!((0..53).all(|row| rows.iter().filter(|&&one| one == row).count() == if row < 3 { 100 } else { 2 }));
}

#[test]
fn rows_on_disk_are_read_in_any_order_after_their_file_is_gone() {
    let row = |number: usize| json!({"prompt": format!("{number}{}", " ".repeat(100_000))});
    let rows = dataset(String::from_iter((0..100).map(|number| format!("{}\n", row(number))))).unwrap();
    for number in [99, 0, 42] {
        let example = rows.get(number).unwrap();
        assert_eq!(example.prompt.text(), row(number)["prompt"]);
        assert!(example.origin.ends_with(&format!("rows.jsonl:{}", number + 1)));
    }
}

#[test]
fn take_stops_reading_rows_but_the_checksum_is_of_the_whole_file() {
    for (name, text) in [
        ("a.jsonl", "{\"prompt\": \"a\"}\nbroken"),
        ("a.json", "[{\"prompt\": \"a\"}, broken"),
        ("a.csv", "prompt\na\n\"broken"),
    ] {
        let rows = dataset_as(name, text, |source| source.take = Some(1)).unwrap();
        let options = r#"{"path":"","skip":0,"take":1}"#;
        assert_eq!(rows.checksum(), Checksum::of(format!("{text}{options}").as_bytes()));
        refusal(dataset_as(name, text, |_| {}));
    }
    // The last row still decides the type of a column.
    let rows = dataset_as("a.csv", "prompt,level\na,1\nb,high", |source| source.take = Some(1)).unwrap();
    assert_eq!(rows.get(0).unwrap().columns().get(), r#"{"prompt":"a","level":"1"}"#);
}

#[test]
fn characters_and_line_endings_may_straddle_the_chunks_of_a_read() {
    // A line has an odd number of bytes, so over 64 Ki of them each of its bytes comes last in some chunk.
    let text = "éé\r\n".repeat(70_000).replace("é\r", "éx\r");
    let rows = dataset_as("a.csv", format!("prompt\r\n\"{text}\"\r\n"), |_| {}).unwrap();
    assert!(rows.get(0).unwrap().prompt.text() == text.replace('\r', ""));
}

#[test]
fn a_pipe_is_read_and_a_device_is_refused() {
    let folder = folder(&[]);
    let pipe = folder.path().join("rows.jsonl");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    let source = pipe.to_str().unwrap().into();
    let writer = std::thread::spawn(move || std::fs::write(pipe, CLEAN).unwrap());
    let from_pipe = open(&mut [source]).unwrap();
    writer.join().unwrap();
    assert_eq!(contents(&from_pipe), contents(&dataset(CLEAN).unwrap()));
    assert_mentions(&refusal(open(&mut ["/dev/zero".into()])), &["/dev/zero is a device"]);
}

#[test]
fn a_file_that_changes_while_it_is_read_is_refused() {
    let folder = folder(&[("a.jsonl", CLEAN)]);
    let path = folder.path().join("a.jsonl");
    let (file, _) = files::locate(&mut path.to_str().unwrap().into(), "data.train[0]", None).unwrap().remove(0);
    let outcome = file.read("data.train[0]", |_| Ok(std::fs::write(&path, CLEAN.repeat(2))?));
    assert_mentions(&refusal(outcome), &["a.jsonl changed while"]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::with_cases(128)
    })]

    #[test]
    fn any_text_is_read_back_and_any_cut_is_refused(text in "(?s).{0,20}", cut: prop::sample::Index) {
        let line = json!({"prompt": [{"role": "user", "content": text}], "answer": text}).to_string();
        let rows = dataset(&line).unwrap();
        let row = rows.get(0).unwrap();
        prop_assert_eq!((&row.prompt.text(), &row.answers[0]), (&text, &text));
        refusal(dataset(&line.as_bytes()[..cut.index(line.len())]));
    }

    #[test]
    fn any_table_is_read_back(prompts in prop::collection::vec("[a-cé\",;|\t\n ]{0,8}x", 1..6), delimiter in prop::sample::select(&b",;\t|"[..]), saving in 0..7_usize) {
        let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        writer.write_record(["prompt", "answer"]).unwrap();
        prompts.iter().for_each(|prompt| writer.write_record([prompt, "1"]).unwrap());
        let text = String::from_utf8(writer.into_inner().unwrap()).unwrap();
        let rows = dataset_as("a.csv", &savings(&text)[saving], |_| {}).unwrap();
        prop_assert_eq!(Vec::from_iter(rows.iter().map(Result::unwrap).map(|row| row.prompt.text())), prompts);
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_as_input(clean in prop::sample::select(&[CLEAN, TABLE][..]), edits: Vec<(prop::sample::Index, u8)>) {
        let mut bytes = clean.as_bytes().to_vec();
        edits.iter().take(3).for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        if let Err(error) = dataset_as("rows", bytes, |_| {}) {
            prop_assert!(tidepool_config::InputError::caused(&error) && error.to_string().contains("rows"), "{error}");
        }
    }
}
