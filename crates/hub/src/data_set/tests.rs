//! Data sets on a small hub, and in folders that `save_to_disk` wrote.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use tidepool_config::Source;
use tidepool_testing::{assert_mentions, folder, refusal};

use super::{HubDataSet, saved_data_files};
use crate::client::HubSettings;
use crate::client::test_server::{Fault, Hub, commit, failure};

const TRAIN: &str = "data.train[0]";
const EVAL: &str = "data.eval[0]";
const CACHE_FOLDER: &str = "datasets--acme--sums";

/// A repository, and what `load_dataset` gave for it. `tests/reference/hub_layouts.py` writes these.
#[derive(Deserialize)]
struct Layout {
    /// Each holds one row, which is its own path.
    files: Vec<String>,
    /// The files that hold the card, and their text.
    cards: BTreeMap<String, String>,
    /// The README's card, as the hub sends it.
    card_data: Value,
    loads: Vec<Load>,
}

#[derive(Deserialize)]
struct Load {
    subset: Option<String>,
    /// The rows of each split.
    splits: BTreeMap<String, Vec<String>>,
}

fn source(subset: Option<&str>, split: Option<&str>) -> Source {
    let mut source = Source::from("hf:acme/sums");
    source.subset = subset.map(Into::into);
    source.split = split.map(Into::into);
    source
}

/// The contents of the files that `source` resolves to.
fn rows(data_set: &HubDataSet, source: &Source, setting: &str) -> Result<Vec<String>> {
    Ok(data_set.fetch(source, setting)?.iter().map(|(_, path)| std::fs::read_to_string(path).unwrap()).collect())
}

fn with_own_paths<'a>(paths: &[&'a str]) -> Vec<(&'a str, &'a str)> {
    paths.iter().map(|&path| (path, path)).collect()
}

/// A hub with the data set `acme/sums`, in which each file holds its own path.
fn hub_with(paths: &[&str], card: Value) -> Hub {
    let hub = Hub::start();
    hub.publish("datasets/acme/sums", &with_own_paths(paths), card);
    hub
}

fn open(settings: HubSettings) -> Result<HubDataSet> {
    HubDataSet::open("acme/sums", None, settings)
}

fn training_rows(data_set: Result<HubDataSet>) -> Result<Vec<String>> {
    rows(&data_set?, &source(None, None), TRAIN)
}

fn check_layout(name: &str, layout: &Layout, data_set: &HubDataSet) {
    for load in &layout.loads {
        let rows_of =
            |split: Option<&str>, setting| rows(data_set, &source(load.subset.as_deref(), split), setting).ok();
        let declared = load.splits.keys().map(String::as_str);
        for split in declared.chain(["train", "validation", "test"]) {
            assert_eq!(rows_of(Some(split), TRAIN).as_ref(), load.splits.get(split), "{name}, split {split}");
        }
        assert_eq!(rows_of(None, TRAIN).as_ref(), load.splits.get("train"), "{name}");
        let held_out = load.splits.get("test").or(load.splits.get("validation"));
        assert_eq!(rows_of(None, EVAL).as_ref(), held_out, "{name}");
    }
}

#[test]
fn layouts_give_the_splits_and_rows_that_datasets_gives() {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/expected/hub_layouts.json");
    let layouts: BTreeMap<String, Layout> = serde_json::from_slice(&std::fs::read(fixture).unwrap()).unwrap();
    assert!(layouts.len() >= 20);
    let hub = Hub::start();
    for (name, layout) in &layouts {
        let mut files = with_own_paths(&Vec::from_iter(layout.files.iter().map(String::as_str)));
        files.extend(layout.cards.iter().map(|(path, text)| (path.as_str(), text.as_str())));
        let id = format!("acme/{name}");
        hub.publish(&format!("datasets/{id}"), &files, layout.card_data.clone());
        check_layout(name, layout, &HubDataSet::open(&id, None, hub.settings()).unwrap());

        // After `hf download`, the card has to be read from the README.
        if !layout.cards.is_empty() {
            let folder = format!("datasets--downloaded--{name}");
            hub.leave_snapshot(&folder, &files);
            hub.leave_tree(&folder, &files);
            let downloaded = HubDataSet::open(&format!("downloaded/{name}"), None, hub.offline_settings());
            check_layout(name, layout, &downloaded.unwrap());
        }
    }
}

#[test]
fn layouts_that_datasets_refuses_are_read_where_their_meaning_is_plain() {
    let hub = Hub::start();
    let dotted = json!({"configs": [{"config_name": "default", "data_dir": "./x", "data_files": "./*.csv"}]});
    let all_of_data = json!({"configs": [{"config_name": "default", "data_files": "data/*"}]});
    let cases: [(&[&str], Value, Source, &[&str]); 8] = [
        (&["x/a.csv", "a.csv"], dotted, source(None, None), &["x/a.csv"]),
        (&["train.jsonl", "test.csv"], Value::Null, source(None, Some("test")), &["test.csv"]),
        (&["sums.jsonl", "eval.py", "a.png", "b.png"], Value::Null, source(None, None), &["sums.jsonl"]),
        (&["easy.csv", "hard.csv"], Value::Null, source(None, Some("hard")), &["hard.csv"]),
        (&["en/train.csv", "en/test.csv", "fr/train.csv"], Value::Null, source(Some("en"), None), &["en/train.csv"]),
        (&["train/en/a.csv", "train/fr/a.csv"], Value::Null, source(Some("fr"), None), &["train/fr/a.csv"]),
        (&["data/a.parquet", "data/a.jsonl"], all_of_data.clone(), source(None, None), &["data/a.parquet"]),
        (&["data/a.jsonl", "data/b.csv"], all_of_data, source(None, None), &["data/a.jsonl", "data/b.csv"]),
    ];
    for (paths, card, source, expected) in cases {
        hub.publish("datasets/acme/sums", &with_own_paths(paths), card);
        assert_eq!(rows(&open(hub.settings()).unwrap(), &source, TRAIN).unwrap(), expected);
    }
}

#[test]
fn what_cannot_be_read_is_refused_with_the_cause() {
    let hub = Hub::start();
    let card = |data_files: Value| json!({"configs": [{"config_name": "main", "data_files": data_files}]});
    let two_subsets = json!({"configs": [{"config_name": "main"}, {"config_name": "other"}]});
    let cases: [(&[&str], Value, Option<&str>, &str); 11] = [
        (&["test/unseen_in_train.jsonl"], Value::Null, None, "split: the data set has no split `train`; it has test"),
        (&["a.png"], Value::Null, None, "no Parquet, Arrow, JSON, CSV or TSV files"),
        (&["train.txt"], Value::Null, None, "`train.txt` is plain text"),
        (&["train.jsonl", "train2.zip"], Value::Null, None, "`train2.zip` is compressed"),
        (&["a.csv"], Value::Null, Some("main"), "declares no subsets, and has no folder `main`"),
        (
            &["a.csv"],
            two_subsets.clone(),
            None,
            r#"`(path: "hf:acme/sums", subset: "main")`; the data set has main, other"#,
        ),
        (&["a.csv"], two_subsets, Some("mian"), "did you mean `main`"),
        (&["a.csv"], card(json!(["a.csv", "b.csv"])), None, "names `b.csv`, which is not among its data files"),
        (&["a.csv"], card(json!("**.csv")), None, "bad glob `**.csv`"),
        (&["a.csv"], card(json!([{"split": "train"}])), None, "neither paths nor pairs"),
        (&["a.csv"], json!({"configs": [7]}), None, "has no `config_name`"),
    ];
    for (paths, card, subset, expected) in cases {
        hub.publish("datasets/acme/sums", &with_own_paths(paths), card);
        let outcome = open(hub.settings()).and_then(|data_set| rows(&data_set, &source(subset, None), TRAIN));
        assert_mentions(&refusal(outcome), &[expected]);
    }
    hub.publish("datasets/acme/sums", &[("README.md", "---\nconfigs: [\n---\n"), ("a.csv", "")], Value::Null);
    assert_mentions(&refusal(open(hub.settings())), &["the card of acme/sums is not valid"]);
    assert_mentions(&refusal(HubDataSet::open("acme/absent", None, hub.settings())), &["no data set acme/absent"]);
}

#[test]
fn a_cached_data_set_is_used_offline_and_while_the_hub_is_down() {
    let hub = hub_with(&["train.csv", "test.csv"], Value::Null);
    assert_mentions(&refusal(open(hub.offline_settings())), &["not in the cache", "HF_HUB_OFFLINE"]);
    assert_eq!(training_rows(open(hub.settings())).unwrap(), ["train.csv"]);

    // A newer commit whose files never arrived does not replace the one that is whole.
    hub.state().head = 1;
    assert_eq!(open(hub.settings()).unwrap().repository.commit(), commit(1));
    for fault in [Fault::Unavailable, Fault::RateLimited] {
        hub.inject(fault);
        let data_set = open(hub.settings()).unwrap();
        assert_eq!(data_set.repository.commit(), commit(0));
        assert_mentions(&failure(rows(&data_set, &source(None, None), EVAL)), &["cannot get test.csv"]);
        assert_eq!(training_rows(Ok(data_set)).unwrap(), ["train.csv"]);
    }

    hub.take_requests();
    let pinned = HubDataSet::open("acme/sums", Some(&commit(0)), hub.settings());
    assert_eq!(training_rows(pinned).unwrap(), ["train.csv"]);
    assert_eq!(training_rows(open(hub.offline_settings())).unwrap(), ["train.csv"]);
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
fn a_part_of_a_downloaded_data_set_is_not_taken_for_the_whole() {
    let hub = Hub::start();
    let files = with_own_paths(&["data/train-00000-of-00002.csv", "data/train-00001-of-00002.csv"]);
    hub.leave_snapshot(CACHE_FOLDER, &files[..1]);
    let offline_rows = || training_rows(open(hub.offline_settings()));
    assert_mentions(&refusal(offline_rows()), &["no list of the files", "lacks `data/train-*-of-00002`"]);

    // An older `hf download` keeps no listing.
    hub.leave_snapshot(CACHE_FOLDER, &files);
    assert_eq!(offline_rows().unwrap().len(), 2);

    hub.leave_tree(CACHE_FOLDER, &[&files[..], &[("data/train-00000-of-00001-more.csv", "")]].concat());
    assert_mentions(&refusal(offline_rows()), &["train-00000-of-00001-more.csv", "not in the cache"]);
}

fn save_dataset(folder: &Path, shards: &[&str]) {
    let shards = Vec::from_iter(shards.iter().map(|name| json!({"filename": name})));
    std::fs::create_dir_all(folder).unwrap();
    std::fs::write(folder.join("state.json"), json!({"_data_files": shards, "_split": null}).to_string()).unwrap();
}

#[test]
fn a_saved_folder_gives_the_shards_that_its_state_lists() {
    let root = folder(&[("dataset_dict.json", r#"{"splits": ["train", "validation", "hard"]}"#)]);
    save_dataset(&root.path().join("train"), &["b.arrow", "a.arrow"]);
    save_dataset(&root.path().join("validation"), &["c.arrow"]);
    save_dataset(&root.path().join("hard"), &["d.arrow"]);
    save_dataset(&root.path().join("empty"), &[]);
    save_dataset(&root.path().join("astray"), &["../train/a.arrow"]);
    let files = |path: &str, split: Option<&str>, setting| {
        let mut source = source(None, split);
        source.path = root.path().join(path).display().to_string();
        let relative = |file: &std::path::PathBuf| file.strip_prefix(root.path()).unwrap().display().to_string();
        anyhow::Ok(saved_data_files(&source, setting)?.map(|files| Vec::from_iter(files.iter().map(relative))))
    };
    assert_eq!(files("", None, TRAIN).unwrap().unwrap(), ["train/b.arrow", "train/a.arrow"]);
    assert_eq!(files("", None, EVAL).unwrap().unwrap(), ["validation/c.arrow"]);
    assert_eq!(files("", Some("hard"), EVAL).unwrap().unwrap(), ["hard/d.arrow"]);
    assert_eq!(files("hard", None, TRAIN).unwrap().unwrap(), ["hard/d.arrow"]);
    assert_eq!(files("rows.jsonl", None, TRAIN).unwrap(), None);

    assert_mentions(&refusal(files("", Some("test"), EVAL)), &["data.eval[0].split", "train, validation, hard"]);
    assert_mentions(&refusal(files("rows.jsonl", Some("test"), EVAL)), &["data.eval[0].split", "applies only"]);
    assert_mentions(&refusal(files("empty", None, TRAIN)), &["has no rows"]);
    assert_mentions(&refusal(files("astray", None, TRAIN)), &["outside it"]);
    std::fs::write(root.path().join("hard/state.json"), "{}").unwrap();
    assert_mentions(&refusal(files("hard", None, TRAIN)), &["state.json", "_data_files"]);
}
