//! Configs on disk.

use std::fs;
use std::path::Path;

use encoding_rs::{GBK, UTF_16LE, WINDOWS_1252};
use tidepool_config::{Config, decode_text};

use crate::{check_error, load, minimal_with};

#[test]
fn every_shipped_config_loads() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../assets/configs");
    for entry in fs::read_dir(&folder).unwrap() {
        Config::from_file(&entry.unwrap().path(), &[]).unwrap();
    }
    let quick_start = Config::quick_start(&[]).unwrap().run;
    assert_eq!(quick_start, Config::from_file(&folder.join("sums.ron"), &[]).unwrap().run);
    assert_eq!(quick_start.data.train, ["builtin:sums/train.jsonl".into()]);
}

#[test]
fn paths_are_relative_to_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("run.ron");
    let base = folder.path().display();
    fs::create_dir(folder.path().join("local")).unwrap();
    for (model, expected) in [
        ("local", format!("{base}/local")),
        ("./missing", format!("{base}/missing")),
        ("~/model", std::env::home_dir().unwrap().join("model").display().to_string()),
        ("org/model", "org/model".into()),
    ] {
        let text = minimal_with("").replace("org/model", model).replace("train:", "chat_template: \"t.jinja\", train:");
        fs::write(&file, text).unwrap();
        let run = Config::from_file(&file, &[]).unwrap().run;
        assert_eq!(run.policy.model, expected);
        assert_eq!(run.data.train, [format!("{base}/a.jsonl").as_str().into()]);
        assert_eq!(run.data.chat_template, Some(folder.path().join("t.jinja")));
    }
}

#[test]
fn spelling_and_encoding_do_not_change_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("run.ron");
    let text = minimal_with("// é\nsteps: 1000, algorithm: (name: \"a\")").replace("a.jsonl", "/a.jsonl");
    let with_bom = format!("\u{feff}{text}");
    for bytes in [
        with_bom.clone().into_bytes(),
        with_bom.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        with_bom.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        text.replace('\n', "\r\n").into(),
        text.replace('\n', "\r").into(),
        text.replace("1000", "1_000 /* a /* nested */ comment */").into(),
        text.replace("\"a\"", "r#\"a\"#,").into(),
        format!("#![enable(implicit_some)]\nRun {text} // the end").into(),
    ] {
        fs::write(&file, bytes).unwrap();
        assert_eq!(Config::from_file(&file, &[]).unwrap().run, load(&text, &[]).unwrap().run);
    }
}

#[test]
fn json_as_python_dumps_it_is_a_config() {
    let json = r#"{"policy": {"model": "a/b", "precision": "Bf16", "lora": null}, "rewards": [{"name": "boxed"}],
        "data": {"train": ["a.jsonl"], "system_prompt": "Caf\u00e9 \ud83d\ude00"}}"#;
    let ron = r#"Run(policy: (model: "a/b", precision: Bf16), rewards: [(name: "boxed")],
        data: (train: ["a.jsonl"], system_prompt: "Café 😀"))"#;
    assert_eq!(load(json, &[]).unwrap().run, load(ron, &[]).unwrap().run);
}

#[test]
fn what_is_no_config_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("run.ron");
    let check = |path: &Path, expected: String| check_error(&Config::from_file(path, &[]).unwrap_err(), &expected);
    check(folder.path(), format!("{} is a folder", folder.path().display()));
    check(&file, format!("cannot read the config {}", file.display()));
    for (bytes, expected) in [
        (vec![], " is empty"),
        (b"(\n\xe9)".to_vec(), ":2: the text is not UTF-8"),
        (vec![0; 2 << 20], " is over 1 MiB"),
    ] {
        fs::write(&file, bytes).unwrap();
        check(&file, format!("{}{expected}", file.display()));
    }
}

#[test]
fn a_byte_order_mark_counts_for_more_than_the_stated_encoding() {
    assert_eq!(decode_text("a", b"caf\xc3\xa9", None).unwrap(), "café");
    assert_eq!(decode_text("a", b"caf\xe9", Some(WINDOWS_1252)).unwrap(), "café");
    assert_eq!(decode_text("a", b"\xef\xbb\xbfcaf\xc3\xa9", Some(WINDOWS_1252)).unwrap(), "café");
    assert_eq!(decode_text("a", b"\xfe\xff\0h\0i", Some(UTF_16LE)).unwrap(), "hi");
    assert_eq!(decode_text("a", b"h\0i\0", Some(UTF_16LE)).unwrap(), "hi");
    assert_eq!(decode_text("a", b"h\0i\0", None).unwrap(), "h\0i\0");
}

#[test]
fn malformed_text_is_refused_with_its_line() {
    let check = |bytes: &[u8], stated, expected| check_error(&decode_text("a", bytes, stated).unwrap_err(), expected);
    check(b"a real \xef\xbf\xbd\n\n\xe9", None, "a:3: the text is not UTF-8");
    check(b"one\r\ntwo\r\xe9\n", None, "a:3: the text is not UTF-8");
    check(b"\xff\xfea\0\n\0\0\xd8b\0", None, "a:2: the text is not UTF-16LE");
    check(b"\xff\xfea\0\n\0b", None, "a:2: the text is not UTF-16LE");
    check(b"\xc4\xe3\n\xff", Some(GBK), "a:2: the text is not GBK");
}
