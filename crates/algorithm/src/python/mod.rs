//! Advantage functions and policy losses in Python. The names of a function's parameters say which columns it needs.

pub(crate) mod advantage;
pub(crate) mod loss;
mod wire;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tidepool_python::{CodeLocation, Handler, PythonCode};

const USUAL_TIMEOUT_S: f64 = 600.0;

#[derive(Deserialize)]
struct Description {
    /// The function's name.
    name: String,
    /// Those of the offered columns that it takes.
    columns: BTreeSet<String>,
}

/// A function of the user's, in a worker of its own or in the caller.
struct PythonFunction {
    code: PythonCode<Description>,
    timeout: Duration,
    name: String,
    columns: BTreeSet<String>,
}

impl PythonFunction {
    /// Loads the function at once, since a run's needs follow from its parameters, which may name any of `offered`.
    fn start(
        handler: Handler,
        location: CodeLocation,
        function: Option<String>,
        kwargs: Map<String, Value>,
        timeout_s: f64,
        offered: &[&str],
    ) -> Result<Self> {
        let timeout = tidepool_python::timeout(timeout_s)?;
        let code =
            PythonCode::<Description>::new(handler, location, json!({"function": function, "kwargs": kwargs}), 1)?;
        let description = code.start(&json!({"offered": offered}))?;
        Ok(Self { name: description.name.clone(), columns: description.columns.clone(), timeout, code })
    }

    fn takes(&self, column: &str) -> bool {
        self.columns.contains(column)
    }

    fn call<R: DeserializeOwned>(&self, arguments: &impl Serialize) -> Result<R> {
        let result = self.code.lease().and_then(|mut worker| worker.call("compute", arguments, self.timeout));
        result.map_err(|error| anyhow!("`{}` failed: {error}", self.name))
    }
}
