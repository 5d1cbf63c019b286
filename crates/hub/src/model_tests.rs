//! [`ModelSource`] against a small hub.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;
use tidepool_testing::{assert_mentions, refusal};

use crate::ModelSource;
use crate::client::HubSettings;
use crate::client::test_server::{Fault, Hub, commit, failure};

const CONTENT: &str = r#"{"commit": COMMIT}"#;
const TEMPLATE: &str = "chat_template.jinja";
const FILES: [(&str, &str); 3] =
    [("config.json", CONTENT), ("tokenizer.json", CONTENT), ("model.safetensors", CONTENT)];
/// A model's files, as a test puts them in the cache.
const CACHED_FILES: [(&str, &str); 3] = [("config.json", "{}"), ("tokenizer.json", "{}"), ("model.safetensors", "")];
const CACHE_FOLDER: &str = "models--acme--tiny";

/// A hub whose model `acme/tiny` has `FILES` and the `others`.
fn hub_with(others: &[&str]) -> Hub {
    let hub = Hub::start();
    let others = Vec::from_iter(others.iter().map(|&name| (name, CONTENT)));
    hub.publish("acme/tiny", &[&FILES[..], &others].concat(), Value::Null);
    hub
}

fn open(hub: &Hub, id: &str) -> Result<ModelSource> {
    ModelSource::open_hub(id, None, hub.settings())
}

fn open_offline(hub: &Hub) -> Result<ModelSource> {
    ModelSource::open_hub("acme/tiny", None, hub.offline_settings())
}

/// Opens the model by its commit, as a resumed run does, and every rank but the first.
fn open_pinned(settings: HubSettings) -> Result<ModelSource> {
    ModelSource::open_hub("acme/tiny", Some(&commit(0)), settings)
}

/// Every file that a run asks for.
fn all_files(source: Result<ModelSource>) -> Result<Vec<PathBuf>> {
    let source = source?;
    let mut files = [source.weight_files()?, source.companion_files()?].concat();
    files.extend(source.additional_chat_templates()?.into_iter().map(|(_, path)| path));
    Ok(files)
}

/// Leaves the marks of the files that transformers' `from_pretrained` asks for and does not find.
fn mark_absent(hub: &Hub, names: &[&str]) {
    for name in names {
        hub.leave_in_cache(&format!("{CACHE_FOLDER}/.no_exist/COMMIT/{name}"), "");
    }
}

#[test]
fn opening_fetches_only_the_config_and_pins_the_commit() {
    let hub = hub_with(&[]);
    let source = open(&hub, "acme/tiny").unwrap();
    assert_eq!(hub.take_requests(), ["HEAD config.json", "HEAD config.json", "GET config.json"]);

    hub.state().head = 1;
    assert_eq!(std::fs::read_to_string(&source.weight_files().unwrap()[0]).unwrap(), r#"{"commit": 0}"#);
    assert_eq!(open(&hub, "acme/tiny").unwrap().config()["commit"], 1);
    assert_eq!(open_offline(&hub).unwrap().config()["commit"], 1);
}

#[test]
fn a_second_run_makes_one_request_and_an_offline_or_pinned_run_none() {
    let hub = hub_with(&[]);
    assert_mentions(&refusal(open_offline(&hub)), &["not in the cache", "HF_HUB_OFFLINE"]);

    let first = all_files(open(&hub, "acme/tiny")).unwrap();
    let snapshot = hub.cache.path().join(CACHE_FOLDER).join("snapshots").join(commit(0));
    assert_eq!(first, [snapshot.join("model.safetensors"), snapshot.join("tokenizer.json")]);
    hub.take_requests();
    assert_eq!(all_files(open(&hub, "acme/tiny")).unwrap(), first);
    assert_eq!(all_files(open_offline(&hub)).unwrap(), first);
    assert_eq!(all_files(open_pinned(hub.settings())).unwrap(), first);
    assert_eq!(hub.take_requests(), ["HEAD config.json"]);
}

#[test]
fn named_templates_are_downloaded_and_found_again_offline() {
    let hub = hub_with(&[
        "additional_chat_templates/tool_use.jinja",
        "additional_chat_templates/rag.jinja",
        "additional_chat_templates/notes.txt",
        "additional_chat_templates/old/rag.jinja",
    ]);
    let templates = open(&hub, "acme/tiny").unwrap().additional_chat_templates().unwrap();
    assert_eq!(Vec::from_iter(templates.iter().map(|(name, _)| name)), ["rag", "tool_use"]);
    assert_eq!(open_offline(&hub).unwrap().additional_chat_templates().unwrap(), templates);

    std::fs::remove_file(&templates[1].1).unwrap();
    let message = refusal(open_offline(&hub).unwrap().additional_chat_templates());
    assert_mentions(&message, &["tool_use.jinja", "not in the cache"]);
}

#[test]
fn a_template_that_is_not_cached_is_not_taken_for_absent() {
    let hub = hub_with(&[TEMPLATE]);
    hub.leave_snapshot(CACHE_FOLDER, &CACHED_FILES);
    let message = refusal(open_offline(&hub).unwrap().file(TEMPLATE));
    assert_mentions(
        &message,
        &["does not say whether acme/tiny has chat_template.jinja", "HF_HUB_OFFLINE", "snapshots"],
    );

    for (fault, cause) in [(Fault::RateLimited, "429, and asked for a pause of 3600 s"), (Fault::Unavailable, "500")] {
        hub.inject(fault);
        assert_mentions(&failure(open(&hub, "acme/tiny").unwrap().file(TEMPLATE)), &[TEMPLATE, cause]);
    }

    // A rate limit that made the run fall back on the cache does not keep it from asking for what it needs.
    hub.inject(Fault::RateLimited);
    let source = open(&hub, "acme/tiny").unwrap();
    hub.inject(Fault::None);
    assert!(source.file(TEMPLATE).unwrap().is_some());
}

#[test]
fn what_hf_download_left_is_used_offline() {
    let hub = Hub::start();
    hub.leave_snapshot(CACHE_FOLDER, &CACHED_FILES);
    hub.leave_tree(CACHE_FOLDER, &CACHED_FILES);
    assert_eq!(all_files(open_offline(&hub)).unwrap().len(), 2);

    // `--include` leaves the whole listing, and only some of the files.
    hub.leave_tree(CACHE_FOLDER, &[&CACHED_FILES[..], &[(TEMPLATE, "")]].concat());
    assert_mentions(&refusal(all_files(open_offline(&hub))), &[TEMPLATE, "not in the cache"]);
}

#[test]
fn what_from_pretrained_left_is_used_offline_and_while_the_hub_is_down() {
    let hub = Hub::start();
    hub.leave_snapshot(CACHE_FOLDER, &CACHED_FILES);
    hub.leave_snapshot(CACHE_FOLDER, &[("additional_chat_templates/tool_use.jinja", "")]);
    mark_absent(&hub, &["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", TEMPLATE]);
    assert_mentions(&refusal(all_files(open_offline(&hub))), &["generation_config.json"]);

    // transformers asks for that file only for a model that generates.
    let config = format!("{CACHE_FOLDER}/snapshots/COMMIT/config.json");
    hub.leave_in_cache(&config, r#"{"architectures": ["Qwen3ForSequenceClassification"]}"#);
    assert_eq!(all_files(open_offline(&hub)).unwrap().len(), 3);

    hub.leave_in_cache(&config, r#"{"architectures": ["Qwen3ForCausalLM"]}"#);
    mark_absent(&hub, &["generation_config.json"]);
    assert_eq!(all_files(open_offline(&hub)).unwrap().len(), 3);
    for fault in [Fault::Unavailable, Fault::RateLimited] {
        hub.inject(fault);
        assert_eq!(all_files(open_pinned(hub.settings())).unwrap().len(), 3, "{fault:?}");
    }
}

#[test]
fn a_pinned_model_from_a_bare_mirror_is_used_while_the_mirror_is_down() {
    let hub = hub_with(&[]);
    hub.inject(Fault::ServesOnlyFiles);
    let first = all_files(open(&hub, "acme/tiny")).unwrap();
    hub.inject(Fault::Unavailable);
    assert_eq!(all_files(open_pinned(hub.settings())).unwrap(), first);
    assert_eq!(all_files(open_offline(&hub)).unwrap(), first);

    // Such a 404 is believed only for want of a newer answer.
    hub.publish("acme/tiny", &[(TEMPLATE, "")], Value::Null);
    hub.inject(Fault::ServesOnlyFiles);
    assert!(open_pinned(hub.settings()).unwrap().file(TEMPLATE).unwrap().is_some());
}

#[test]
fn an_unreachable_hub_is_given_up_once_and_then_the_cache_is_used() {
    for (fault, cause) in [(Fault::Silent, "sent nothing for 1s"), (Fault::Unavailable, "answered 500")] {
        let hub = hub_with(&[]);
        open(&hub, "acme/tiny").unwrap().companion_files().unwrap();
        hub.inject(fault);
        assert_mentions(&failure(open(&hub, "acme/other")), &[cause, &hub.endpoint, "HF_ENDPOINT"]);

        let source = open(&hub, "acme/tiny").unwrap();
        hub.take_requests();
        assert_eq!(source.companion_files().unwrap().len(), 1);
        assert_mentions(&failure(source.weight_files()), &["model.safetensors", cause]);
        assert_eq!(hub.take_requests(), [""; 0]);
    }
}

#[test]
fn retry_after_is_obeyed() {
    // The tests' own pauses are zero, so every retry comes too early unless the header is read.
    std::thread::scope(|scope| {
        for (request, status) in [("HEAD config", 429), ("HEAD config", 503), ("GET model", 429), ("LIST", 429)] {
            scope.spawn(move || {
                let hub = hub_with(&["additional_chat_templates/tool_use.jinja"]);
                hub.inject(Fault::AsksToWait { request, status });
                let files = all_files(open(&hub, "acme/tiny")).unwrap();
                assert_eq!(files.len(), 3, "{request}");
                assert_eq!(std::fs::read_to_string(&files[0]).unwrap(), r#"{"commit": 0}"#);
            });
        }
    });
}

#[test]
fn two_runs_that_start_together_download_each_file_once() {
    let hub = hub_with(&[]);
    let sources = [(); 2].map(|()| open(&hub, "acme/tiny").unwrap());
    let together = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        for source in &sources {
            scope.spawn(|| {
                together.wait();
                source.weight_files().unwrap()
            });
        }
    });
    assert_eq!(hub.take_requests().iter().filter(|request| *request == "GET model.safetensors").count(), 1);
}

#[test]
#[ignore = "outlasts the 10 s for which hf-hub waits for a lock"]
fn a_long_download_by_python_is_waited_for() {
    let hub = hub_with(&[]);
    let source = open(&hub, "acme/tiny").unwrap();
    let etag = tidepool_checkpoint::Checksum::of(br#"model.safetensors{"commit": 0}"#);
    let lock = std::fs::File::open(hub.leave_in_cache(&format!(".locks/{CACHE_FOLDER}/{etag}.lock"), "")).unwrap();
    lock.lock().unwrap();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| source.weight_files());
        std::thread::sleep(std::time::Duration::from_secs(12));
        hub.leave_in_cache(&format!("{CACHE_FOLDER}/blobs/{etag}"), "Python's copy");
        drop(lock);
        assert_eq!(std::fs::read_to_string(&waiting.join().unwrap().unwrap()[0]).unwrap(), "Python's copy");
    });
}

#[test]
fn a_download_that_stalls_is_given_up() {
    let hub = hub_with(&[]);
    hub.inject(Fault::StallsMidFile);
    assert_mentions(&failure(open(&hub, "acme/tiny")), &["config.json", "sent nothing"]);
}

#[test]
fn an_error_page_does_not_stay_in_the_cache() {
    let hub = hub_with(&[]);
    hub.inject(Fault::SendsErrorPage);
    assert_mentions(&failure(open(&hub, "acme/tiny")), &["4 bytes instead of 13"]);
    hub.inject(Fault::None);
    assert_eq!(open(&hub, "acme/tiny").unwrap().config()["commit"], 0);
}

#[test]
fn mistakes_are_the_users_and_name_the_fix() {
    let hub = hub_with(&[]);
    assert_mentions(&refusal(open(&hub, "acme/absent")), &["no model acme/absent", "check the id"]);
    assert_mentions(&refusal(open(&hub, "acme/private")), &["private", "HF_TOKEN"]);
    assert_mentions(&refusal(open(&hub, "acme/gated")), &["gated", "HF_TOKEN"]);
    assert_mentions(&refusal(open(&hub, "./models/tiny")), &["neither a folder nor a hub id"]);
    assert_mentions(&refusal(ModelSource::open_hub("acme/tiny", Some("v9"), hub.settings())), &["no revision `v9`"]);

    hub.publish("acme/pickled", &[("config.json", "{}"), ("pytorch_model.bin", "")], Value::Null);
    assert_mentions(&refusal(open(&hub, "acme/pickled").unwrap().weight_files()), &["only as pytorch_model.bin"]);
    assert!(!hub.take_requests().contains(&"GET pytorch_model.bin".into()));
}

#[test]
fn a_token_opens_a_gated_model() {
    let hub = Hub::start();
    hub.publish("acme/gated", &FILES, Value::Null);
    ModelSource::open_hub("acme/gated", None, hub.settings_with_token("member")).unwrap();
}
