//! The agents that every config can name, and their settings.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tidepool_config::{Registry, setting_error};
use tidepool_python::{CodeLocation, Handler};

use super::Agent;
use super::python::PythonAgent;

/// The tasks that an agent lists are held in memory.
const MAX_TASKS: usize = 1_000_000;
const USUAL_TASKS: usize = 1000;

/// A registry that holds `python`, `verifiers` and `openenv`.
pub fn builtin_agents() -> Registry<Box<dyn Agent>> {
    let mut registry = Registry::new("agent");
    registry.register("python", function_agent);
    registry.register("verifiers", verifiers_agent);
    registry.register("openenv", openenv_agent);
    registry
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct FunctionArgs {
    file: Option<String>,
    module: Option<String>,
    function: Option<String>,
    kwargs: Map<String, Value>,
}

fn function_agent(FunctionArgs { file, module, function, kwargs }: FunctionArgs) -> Result<Box<dyn Agent>> {
    let arguments = json!({"function": function.as_deref().unwrap_or("agent"), "kwargs": kwargs});
    PythonAgent::boxed(Handler::Agent, CodeLocation::new(file, module)?, arguments)
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct VerifiersArgs {
    /// The installed taskset.
    id: String,
    /// What verifiers takes under `env`.
    env: Map<String, Value>,
    /// How many of the taskset's first tasks are used. `None` is all.
    tasks: Option<usize>,
}

fn verifiers_agent(VerifiersArgs { id, env, tasks }: VerifiersArgs) -> Result<Box<dyn Agent>> {
    if id.is_empty() {
        return Err(setting_error!("id", r#"is required; name an installed taskset, as in `id: "gsm8k"`"#));
    }
    tasks.map_or(Ok(()), check_task_count)?;
    let arguments = json!({"taskset": id, "settings": env, "num_tasks": tasks, "most_tasks": MAX_TASKS});
    PythonAgent::boxed(Handler::Verifiers, CodeLocation::BuiltIn, arguments)
}

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct OpenEnvArgs {
    /// The server's address.
    url: String,
    /// The arguments of every `reset`, beside its seed.
    reset: Map<String, Value>,
    /// How many seeds there are to play.
    tasks: usize,
}

impl Default for OpenEnvArgs {
    fn default() -> Self {
        Self { url: String::new(), reset: Map::new(), tasks: USUAL_TASKS }
    }
}

fn openenv_agent(OpenEnvArgs { url, reset, tasks }: OpenEnvArgs) -> Result<Box<dyn Agent>> {
    if !["http://", "https://"].iter().any(|scheme| url.starts_with(scheme)) {
        return Err(setting_error!("url", r#"must be the server's address, as in `url: "http://127.0.0.1:8000"`"#));
    }
    check_task_count(tasks)?;
    PythonAgent::boxed(Handler::OpenEnv, CodeLocation::BuiltIn, json!({"url": url, "reset": reset, "num_tasks": tasks}))
}

fn check_task_count(tasks: usize) -> Result<()> {
    if !(1..=MAX_TASKS).contains(&tasks) {
        return Err(setting_error!("tasks", "must be from 1 to {MAX_TASKS}, not {tasks}"));
    }
    Ok(())
}
