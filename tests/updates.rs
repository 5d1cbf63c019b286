//! The weight updater, against an engine of the test's own and against `tidepool serve`.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use serde_json::json;
use tch::{Device, Kind, Tensor};
use tidepool::updates::{
    Bucket, Collector, GenerationEngine, Metadata, ServedEngine, Staging, TensorSpec, WeightUpdater,
};

use crate::support::{Server, Trial, model_folder, read_weights};

/// Holds `a` and `b` end to end, and notes the size of each bucket.
#[derive(Clone, Default)]
struct Recorder {
    held: Arc<Mutex<Vec<f32>>>,
    buckets: Arc<Mutex<Vec<usize>>>,
    staged: Vec<f32>,
}

impl GenerationEngine for Recorder {
    fn tensor_parallel_size(&self) -> usize {
        4
    }

    fn address(&self) -> String {
        "the recorder".into()
    }

    fn metadata(&self) -> Result<Metadata> {
        Ok(weights(0.0).iter().map(|(name, tensor)| (name.clone(), TensorSpec::of(tensor))).collect())
    }

    fn begin(&self, _: &[(String, TensorSpec)], _: u64) -> Result<Box<dyn Staging>> {
        Ok(Box::new(self.clone()))
    }
}

impl Staging for Recorder {
    fn write(&mut self, Bucket { pieces, values, .. }: &Bucket) -> Result<()> {
        assert_eq!(pieces.iter().map(|(_, range)| range.clone().count()).sum::<usize>(), values.numel());
        self.buckets.lock().unwrap().push(4 * values.numel());
        self.staged.extend(Vec::<f32>::try_from(values)?);
        ensure!(self.staged.iter().all(|&value| value < 100.0), "the line has dropped");
        Ok(())
    }

    fn commit(self: Box<Self>) -> Result<()> {
        *self.held.lock().unwrap() = self.staged;
        Ok(())
    }
}

fn weights(first: f64) -> Vec<(String, Tensor)> {
    let all = Tensor::arange(11, (Kind::Float, Device::Cpu)) + first;
    vec![("a".into(), all.narrow(0, 0, 6).view([2, 3])), ("b".into(), all.narrow(0, 6, 5))]
}

#[derive(Default)]
struct Counter(AtomicUsize, bool);

impl Collector for Counter {
    fn increment_version(&self) -> Result<()> {
        ensure!(!self.1, "it is broken");
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}

#[test]
fn a_push_is_checked_first_goes_in_bounded_buckets_and_counts_once() {
    tidepool_torch::install_cpu_allocator();
    let engine = Recorder::default();
    let calls = Arc::new(Mutex::new(Vec::new()));
    let counter = Arc::new(Counter::default());
    let mut updater = WeightUpdater::new(Arc::new(engine.clone())).unwrap().with_bucket_bytes(16);
    let refusal = |updater: &WeightUpdater, weights: &[_]| updater.push_weights(weights).unwrap_err().to_string();
    assert!(refusal(&updater, &weights(0.0)).contains("`init`") && updater.collector().unwrap().is_none());
    updater.init(None).unwrap();
    assert_eq!((updater.tensor_parallel_size(), updater.worker_ids()), (4, vec![0]));
    for name in ["first", "second"] {
        let calls = calls.clone();
        updater.register_post_hook(move || calls.lock().unwrap().push(name));
    }
    let [gone, broken, counted]: [Arc<dyn Collector>; 3] =
        [Arc::new(Counter::default()), Arc::new(Counter(0.into(), true)), counter.clone()];
    [&gone, &broken, &counted, &counted].into_iter().for_each(|collector| updater.register_collector(collector));
    drop(gone);

    updater.push_weights(&weights(0.0)).unwrap();
    assert_eq!(*engine.buckets.lock().unwrap(), [16, 16, 12]);
    let with_last = |name: &str, tensor| [weights(1.0).remove(0), (name.into(), tensor)];
    let last = weights(1.0).remove(1).1;
    assert!(
        refusal(&updater, &with_last("b", last.narrow(0, 0, 4)))
            .contains("`b` is Float [4], but the recorder holds Float [5]")
    );
    assert!(refusal(&updater, &with_last("b", last.to_kind(Kind::Double))).contains("Double"));
    assert!(refusal(&updater, &with_last("c", last)).contains("no tensor `c`"));
    updater.push_weights(&[]).unwrap();
    assert_eq!(engine.buckets.lock().unwrap().len(), 3);
    assert!(refusal(&updater, &weights(92.0)).contains("dropped"));

    assert_eq!(*engine.held.lock().unwrap(), Vec::from_iter((0..11_u8).map(f32::from)));
    assert_eq!(
        (updater.version(), counter.0.load(Ordering::Relaxed), &calls.lock().unwrap()[..]),
        (1, 1, &["first", "second"][..])
    );
    assert_eq!(Vec::from_iter(updater.collectors().iter().map(Option::is_some)), [false, true, true]);
    assert!(updater.collector().is_err() && updater.increment_version().is_err());
}

#[test]
fn a_server_takes_a_whole_push_and_stays_on_its_old_version_after_any_other() {
    let trained = Trial::new("llama").set("policy.optimizer.lr=0.05").run();
    let server = Server::start(&model_folder("llama"), &["--allow-updates", "--api-key", "key"]);
    let base = model_folder("llama");
    let expected = Server::start(&trained.folder.join("model"), &[]);
    let answer = |server: &Server| {
        let body = json!({"prompt": "1+1=", "max_tokens": 8, "temperature": 0, "logprobs": 1});
        let ask = || {
            server.request("completions", &body).bearer_auth("key").send().unwrap().json::<serde_json::Value>().unwrap()
        };
        // The first fills the prefix cache, which changes the rounding.
        [ask(), ask()][1]["choices"][0]["logprobs"].clone()
    };
    let engine = |server: &Server, key: &str| Arc::new(ServedEngine::new(&server.url, Some(key.into())).unwrap());
    let refusal = |engine| WeightUpdater::new(engine).err().unwrap().to_string();
    assert!(
        refusal(engine(&expected, "key")).contains("--allow-updates")
            && refusal(engine(&server, "other")).contains("API key")
    );

    let mut updater = WeightUpdater::new(engine(&server, "key")).unwrap().with_bucket_bytes(1000);
    updater.init(None).unwrap();
    let before = answer(&server);
    let new = || Vec::from_iter(trained.weights());
    let specs = |weights: &[(String, Tensor)]| {
        Vec::from_iter(weights.iter().map(|(name, tensor)| (name.clone(), TensorSpec::of(tensor))))
    };
    for count in [3, new().len()] {
        let mut interrupted = updater.begin(specs(&new()), 1).unwrap();
        interrupted.send(new().into_iter().take(count).map(|(_, tensor)| tensor)).unwrap();
    }
    let mut turned = new();
    let mut infinite = new();
    turned[0].1 = turned[0].1.tr();
    infinite.last_mut().unwrap().1 /= 0.0;
    assert!(updater.push_weights(&infinite).unwrap_err().to_string().contains("not finite"));
    assert!(updater.push_weights(&new()[1..]).unwrap_err().to_string().contains("whole of the model"));
    // The server checks for itself too.
    let mut misled = WeightUpdater::new(engine(&server, "key")).unwrap();
    misled.init(Some(specs(&turned).into_iter().collect())).unwrap();
    assert!(misled.push_weights(&turned).unwrap_err().to_string().contains("should have"));
    assert_eq!((answer(&server), engine(&server, "key").version().unwrap()), (before.clone(), 0));

    for round in 1..=3 {
        updater.push_weights(&new()).unwrap();
        assert!(answer(&server) == answer(&expected) && answer(&server) != before);
        updater.push_weights(&Vec::from_iter(read_weights(&base))).unwrap();
        assert_eq!((answer(&server), engine(&server, "key").version().unwrap()), (before.clone(), 2 * round));
    }
}
