//! How a run reaches a generation engine, and the registry of the engines that a config can name.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use tidepool_config::{Part, Registry, redact, setting_error};
use tidepool_rollout::updates::GenerationServer;

use crate::requirements::EngineRequirements;

/// Where a config names its engine.
const SETTING: &str = "rollout.engine";

/// An engine's settings, and the way to reach it.
///
/// Every rank builds one, and so does `tidepool plan`, so building it must not start or contact anything.
pub trait EngineConnector: Send + Sync {
    /// Reaches or starts the engine, and fails if it cannot meet `requirements`. Only rank 0 of a real run calls this.
    ///
    /// The run has no folder yet, so an error here leaves nothing behind. Any [`GenerationServer`] can be returned.
    fn connect(&self, requirements: &EngineRequirements<'_>) -> Result<Box<dyn EngineConnection>>;
}

/// An engine that has been reached. Implement this yourself only if the engine needs the run's folder.
pub trait EngineConnection: Send {
    /// The engine that the run pushes weights to and asks for completions. The first push comes before any request.
    fn open(self: Box<Self>, run_folder: &Path) -> Result<Arc<dyn GenerationServer>>;
}

impl<Server: GenerationServer + 'static> EngineConnection for Server {
    fn open(self: Box<Self>, _run_folder: &Path) -> Result<Arc<dyn GenerationServer>> {
        Ok(Arc::new(*self))
    }
}

/// A registry for the engines that `rollout.engine` can name. It is empty, since vLLM has a section of its own.
pub fn engine_registry() -> Registry<Box<dyn EngineConnector>> {
    Registry::new("engine")
}

/// Builds the engine that `rollout.engine` names as `part`, and fills in the defaults of its arguments.
pub fn build_engine(
    registry: &Registry<Box<dyn EngineConnector>>,
    part: &mut Part,
) -> Result<Box<dyn EngineConnector>> {
    if part.name == "vllm" && !registry.names().contains(&"vllm") {
        return Err(setting_error!(SETTING, r#"vLLM has a section of its own; write `vllm: (urls: ["..."])` instead"#));
    }
    let (connector, with_defaults) = registry.build(part, SETTING)?;
    *part = with_defaults;
    Ok(Box::new(RegisteredEngine { name: part.name.clone(), connector }))
}

/// Reports a plugin's failure to connect against the setting that names it, as the user's to mend.
struct RegisteredEngine {
    name: String,
    connector: Box<dyn EngineConnector>,
}

impl EngineConnector for RegisteredEngine {
    fn connect(&self, requirements: &EngineRequirements<'_>) -> Result<Box<dyn EngineConnection>> {
        self.connector.connect(requirements).map_err(|error| {
            setting_error!(SETTING, "cannot use the engine `{}`: {}", self.name, redact(&format!("{error:#}")))
        })
    }
}
