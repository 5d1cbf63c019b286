use std::fs;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::{Buckets, Curves, Point};
use crate::RunFiles;

/// Keys come and go, and a long one shifts the rest, so that the quick search often misses.
fn line(step: u64, scale: f64) -> Map<String, Value> {
    let mut metrics = Map::from_iter([("step".into(), step.into())]);
    if step % 5 < 2 {
        metrics.insert("a/".repeat(60) + "loss", 9.into());
    }
    if step % 1000 == 7 {
        metrics.insert("rare".into(), json!(step as f64));
    }
    metrics.insert("loss".into(), if step % 11 == 10 { Value::Null } else { json!(scale * step as f64) });
    metrics
}

#[test]
fn curves_equal_the_parsed_log_while_it_grows_and_after_it_is_wound_back() {
    let folder = TempDir::new().unwrap();
    let run = RunFiles { folder: folder.path().into() };
    let mut curves = Curves::default();
    for (num_steps, scale, keys) in [
        (3, 1.0, &["loss"][..]),
        (9_000, 1.0, &["rare"]),
        (20_000, 1.0, &["loss", "rare", "absent"]),
        (20_000, 1.0, &["loss"]),
        (25_000, -1.0, &["loss"]),
        (2, 0.5, &["loss", "rare"]),
    ] {
        let lines = Vec::from_iter((0..num_steps).map(|step| line(step, scale)));
        let log = String::from_iter(lines.iter().map(|line| format!("{}\n", json!(line))));
        fs::write(folder.path().join("metrics.jsonl"), log + r#"{"step":99999,"loss":1,"#).unwrap();
        curves.update(&run, &Vec::from_iter(keys.iter().map(|&key| key.into()))).unwrap();
        for &key in keys {
            let point = |line: &Map<String, Value>| Some((line["step"].as_u64()?, line.get(key)?.clone()));
            let found = Vec::from_iter(curves.points(key).iter().map(|&(step, value)| (step, Value::from(value))));
            assert_eq!(found, Vec::from_iter(lines.iter().filter_map(point)), "{key} of {num_steps}");
        }
        assert_eq!(curves.last_step(), Some(num_steps - 1));
        assert!(curves.keys.contains("loss") && !curves.keys.contains("step"));
    }
}

#[test]
fn long_curves_share_their_buckets_and_keep_their_spikes() {
    let curve =
        |steps| -> Vec<Point> { (0..steps).map(|step| (step, if step == 4321 { 51.0 } else { 1.0 })).collect() };
    let buckets = Buckets::covering(0..=19_999, 1);
    assert_eq!(buckets.ranges().nth(86), Some((4300, 4349)));
    let long = buckets.summarise(&curve(20_000));
    assert_eq!([long.least[86], long.mean[86], long.most[86]], [Some(1.0), Some(2.0), Some(51.0)]);
    let short = buckets.summarise(&curve(4_350));
    assert_eq!((short.mean.len(), short.mean[86], short.mean[87]), (long.mean.len(), Some(2.0), None));

    let zoomed = Buckets::covering(4320..=4322, 1);
    assert_eq!(zoomed.summarise(&curve(20_000)).mean, [Some(1.0), Some(51.0), Some(1.0)]);
    assert_eq!(Vec::from_iter(Buckets::covering(3..=11, 5).ranges()), [(3, 4), (5, 9), (10, 11)]);
    assert!(Buckets::covering(0..=u64::MAX, u64::MAX).ranges().count() <= 2);
}
