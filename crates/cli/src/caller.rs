//! The command's side of `import tidepool`. The Python program that has started it gives the arguments, takes the
//! outcome, and has its callbacks called after each step.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use bevy_app::{App, Plugin, Update};
use bevy_ecs::prelude::*;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tidepool_device::RegisterKernel;
use tidepool_python::{Worker, WorkerError};
use tidepool_world::{AdvanceSystems, Evaluated, Host, Job, Metrics, PartOf, Stage, Step, Stop, Waker};

/// A callback may take as long as it likes, as when it waits for a person.
const PATIENCE: Duration = Duration::from_secs(1_000_000);

/// The Python program that has started this process.
#[derive(Clone)]
pub struct Caller(Arc<Mutex<Worker>>);

impl Caller {
    /// Connects to the caller, if there is one.
    pub fn find() -> Result<Option<Self>> {
        let worker = tidepool_python::has_caller().then(Worker::of_caller).transpose()?;
        Ok(worker.map(|worker| Self(Arc::new(Mutex::new(worker)))))
    }

    /// The rest of the command line. It may hold secrets, which other users could read in the real one.
    pub fn arguments(&self) -> Result<Vec<String>> {
        Ok(self.call("arguments", &json!({}))?)
    }

    /// Says that a run has its `folder`, and that it is to end with `last_step`.
    pub fn report_start(&self, folder: &Path, last_step: u64) -> Result<()> {
        Ok(self.call("started", &json!({"folder": folder.to_string_lossy(), "last_step": last_step}))?)
    }

    /// Hands over the `message` of the error that ends this process. False if the caller has not taken it.
    pub fn report_error(&self, message: &str) -> bool {
        self.call::<()>("failed", &json!({"message": message})).is_ok()
    }

    fn call<R: DeserializeOwned>(&self, method: &str, arguments: &Value) -> Result<R, WorkerError> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).call(method, arguments, PATIENCE)
    }
}

/// Has the caller's callbacks see each step once it has been evaluated. The next step waits for them.
pub struct CallbacksPlugin(pub Caller);

/// The stage that calls them.
struct RunCallbacks {
    step: u64,
    metrics: Map<String, Value>,
}

/// What they have decided.
#[derive(Component, Default, Deserialize)]
struct Decision {
    ends_run: bool,
}

impl Plugin for CallbacksPlugin {
    fn build(&self, app: &mut App) {
        let caller = self.0.clone();
        let stop = app.world().resource::<Stop>().clone();
        app.register_kernel(move |RunCallbacks { step, metrics }: &RunCallbacks, context| {
            let decision = caller.call("step", &json!({"number": step, "metrics": metrics}));
            context.output(decision.unwrap_or_else(|error| {
                stop.fail(format!("a callback failed: {error}"));
                Decision::default()
            }));
            Ok(())
        })
        .add_systems(Update, (run_callbacks, follow_decision).in_set(AdvanceSystems::Train));
    }
}

fn run_callbacks(
    mut commands: Commands,
    evaluated: Single<(Entity, &Step, &Metrics), Added<Evaluated>>,
    host: Single<Entity, With<Host>>,
) {
    let (entity, step, metrics) = *evaluated;
    let metrics = metrics.iter().map(|(key, value)| (key.into(), value.into())).collect();
    // This part outlasts the job, so that the step cannot finish before the decision is followed.
    let awaited = commands.spawn((Name::new("callbacks"), PartOf(entity))).id();
    let stage = Stage::new(RunCallbacks { step: step.number, metrics });
    commands.spawn((Job::new("callbacks", *host, [stage]).about(awaited), PartOf(entity)));
}

fn follow_decision(
    mut commands: Commands,
    decision: Single<(Entity, &Decision)>,
    mut step: Single<&mut Step>,
    waker: Res<Waker>,
) {
    let (awaited, decision) = *decision;
    // The step is then saved and exported, as any last step is.
    step.is_last |= decision.ends_run;
    commands.entity(awaited).despawn();
    waker.wake();
}
