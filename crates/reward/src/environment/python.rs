//! An environment or tools in Python. An instance has a worker to itself for a whole episode.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tidepool_config::{redact, setting_error};
use tidepool_dataset::Example;
use tidepool_python::{CodeLocation, Handler, Lease, PythonCode, timeout};
use tidepool_tokenizer::Action;

use super::{Closing, Environment, Observation, Session};
use crate::python_row::{PythonRow, SampleRow};

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Args {
    file: Option<String>,
    module: Option<String>,
    class: Option<String>,
    kwargs: Map<String, Value>,
    tools: Vec<String>,
    timeout_s: f64,
    workers: usize,
}

impl Default for Args {
    fn default() -> Self {
        Self {
            file: None,
            module: None,
            class: None,
            kwargs: Map::new(),
            tools: Vec::new(),
            timeout_s: 30.0,
            workers: 32,
        }
    }
}

#[derive(Deserialize)]
struct Description {
    tools: Vec<Value>,
    gives_rewards: bool,
}

struct PythonEnvironment {
    code: Arc<PythonCode<Description>>,
    timeout: Duration,
    has_instance: bool,
}

struct PythonSession {
    code: Arc<PythonCode<Description>>,
    timeout: Duration,
    /// The worker that holds the episode's state. Plain functions need none, since any worker can call them.
    worker: Option<Lease>,
    /// What `reset` returned: text to add to the prompt, messages to replace it, or null.
    opening: Value,
}

pub(super) fn build(
    Args { file, module, class, kwargs, tools, timeout_s, workers }: Args,
) -> Result<Box<dyn Environment>> {
    if class.is_none() && tools.is_empty() {
        return Err(setting_error!("class", "name a class with `reset` and `step` here, or functions in `tools`"));
    }
    if class.is_none() && !kwargs.is_empty() {
        return Err(setting_error!("kwargs", "are for a `class`, and there is none; remove them"));
    }
    let arguments = json!({"class_name": class, "tools": tools, "kwargs": kwargs});
    let code = Arc::new(PythonCode::new(Handler::Environment, CodeLocation::new(file, module)?, arguments, workers)?);
    Ok(Box::new(PythonEnvironment { code, timeout: timeout(timeout_s)?, has_instance: class.is_some() }))
}

impl Environment for PythonEnvironment {
    fn reset(&self, example: &Example, seed: u64) -> Result<Box<dyn Session>> {
        #[derive(Serialize)]
        struct Reset<'a> {
            row: PythonRow<'a>,
            seed: u64,
        }
        let mut worker = self.has_instance.then(|| self.code.lease()).transpose()?;
        let opening =
            worker.as_mut().map(|worker| worker.call("reset", &Reset { row: example.into(), seed }, self.timeout));
        Ok(Box::new(PythonSession {
            code: self.code.clone(),
            timeout: self.timeout,
            opening: opening.transpose()?.unwrap_or_default(),
            worker,
        }))
    }

    fn start(&self, example: &Example) -> Result<()> {
        self.code.start(&SampleRow { row: example.into() }).map(drop)
    }

    fn tools(&self) -> Vec<Value> {
        self.code.description().map(|description| description.tools.clone()).unwrap_or_default()
    }

    fn gives_rewards(&self) -> bool {
        self.code.description().is_some_and(|description| description.gives_rewards)
    }

    fn concurrency(&self) -> usize {
        if self.has_instance { self.code.workers() } else { self.code.workers().max(256) }
    }

    fn checksum(&self) -> Option<String> {
        self.code.checksum()
    }
}

impl Session for PythonSession {
    fn step(&mut self, action: &Action) -> Result<Observation> {
        let mut observation: Observation = match &mut self.worker {
            Some(worker) => worker.call("step", action, self.timeout)?,
            None if action.calls.is_empty() => Observation::done(),
            None => self.code.lease()?.call("step", action, self.timeout)?,
        };
        if observation.failed_calls > 0 {
            // A tool's exception may quote its key, and the policy's messages are logged.
            for message in &mut observation.messages {
                if let Some(Value::String(content)) = message.get_mut("content") {
                    *content = redact(content);
                }
            }
        }
        Ok(observation)
    }

    fn opening(&self) -> Option<&str> {
        self.opening.as_str()
    }

    fn prompt(&self) -> Option<&[Value]> {
        self.opening.as_array().map(Vec::as_slice)
    }

    fn close(&mut self) -> Result<Closing> {
        let closing = self.worker.take().map(|mut worker| worker.call("close", &json!({}), self.timeout));
        Ok(closing.transpose()?.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use tidepool_testing::{assert_mentions, folder, refusal};

    use super::*;
    use crate::testing::dataset;

    const CODE: &str = r#"
from typing import Literal
async def scale(x: float, by: int | None = 2, unit: Literal["m", "km"] = "m"):
    """Scales a length.

    Args:
        x: The length,
            in units.
    """
    return {"length": x * by}
class Counter:
    def reset(self, answer, seed): self.total = 0; return f"Reach {answer} ({seed})."
    def add(self, amount: int): self.total += amount; return self.total
    def get_reward(self): return self.total / 10
class Needy(Counter):
    def reset(self, level): pass
def vague(anything, counters: list[Counter], drink: str = "tea", **others):
    """Args:
        drink: A drink (choices: tea or coffee)
    """
"#;

    fn open(class: Option<&str>, tools: &[&str]) -> Result<(Box<dyn Environment>, Example)> {
        let folder = folder(&[("code.py", CODE)]);
        let rows = dataset(r#"{"prompt": "a", "answer": 7}"#)?;
        let file = Some(folder.path().join("code.py").display().to_string());
        let tools = tools.iter().map(|&name| name.into()).collect();
        let environment = build(Args { file, class: class.map(Into::into), tools, ..Args::default() })?;
        let example = rows.get(0)?;
        environment.start(&example).map(|()| (environment, example))
    }

    fn call(session: &mut dyn Session, calls: &[&str]) -> Observation {
        let text = calls.iter().map(|call| format!("<tool_call>{call}</tool_call>")).collect();
        session.step(&Action::parse(text, tidepool_tokenizer::ToolCallFormat::Hermes, &[])).unwrap()
    }

    #[test]
    fn functions_are_described_and_called_and_a_bad_call_is_answered() {
        let (tools, example) = open(None, &["scale"]).unwrap();
        let properties = json!({"x": {"type": "number", "description": "The length, in units."}, "by": {"type": "integer", "nullable": true}, "unit": {"type": "string", "enum": ["m", "km"]}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["x"]});
        assert_eq!(
            tools.tools(),
            [
                json!({"type": "function", "function": {"name": "scale", "description": "Scales a length.", "parameters": parameters}})
            ]
        );
        let mut session = tools.reset(&example, 0).unwrap();
        let answer = call(
            &mut *session,
            &[r#"{"name": "scale", "arguments": {"x": 2}}"#, r#"{"name": "scale"}"#, r#"{"name": "eval"}"#, "?"],
        );
        assert_eq!(
            (&answer.messages[0], answer.failed_calls, answer.is_done),
            (&json!({"role": "tool", "name": "scale", "content": "{\"length\": 4}"}), 3, false)
        );
        assert_mentions(&json!(answer.messages).to_string(), &["TypeError", "no tool `eval`", "must be JSON"]);
        assert!(call(&mut *session, &[]).is_done && !tools.gives_rewards());
    }

    #[test]
    fn schemas_equal_those_of_transformers_to_the_order_of_their_keys() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/tools.py");
        let recorded = include_str!("../../../../tests/fixtures/expected/tool_schemas.json");
        let expected: Vec<Value> = serde_json::from_str(recorded).unwrap();
        let tools = expected.iter().map(|schema| schema["function"]["name"].as_str().unwrap().into()).collect();
        let environment = build(Args { file: Some(file.into()), tools, ..Args::default() }).unwrap();
        environment.start(&dataset(r#"{"prompt": "a"}"#).unwrap().get(0).unwrap()).unwrap();
        assert_eq!(json!(environment.tools()).to_string(), json!(expected).to_string());
    }

    #[test]
    fn a_function_that_transformers_would_refuse_is_described_as_far_as_it_can_be() {
        let (tools, _) = open(None, &["vague"]).unwrap();
        let properties = json!({
            "anything": {},
            "counters": {"type": "array", "items": {}},
            "drink": {"type": "string", "description": "A drink (choices: tea or coffee)"},
        });
        let parameters = json!({"type": "object", "properties": properties, "required": ["anything", "counters"]});
        assert_eq!(tools.tools()[0]["function"], json!({"name": "vague", "description": "", "parameters": parameters}));
    }

    #[test]
    fn each_episode_has_its_own_instance_even_after_the_file_has_gone() {
        let (counters, example) = open(Some("Counter"), &[]).unwrap();
        let mut sessions = [3, 4].map(|seed| counters.reset(&example, seed).unwrap());
        assert_eq!(sessions[1].opening(), Some("Reach 7 (4)."));
        for index in [0, 1, 0] {
            call(&mut *sessions[index], &[r#"{"name": "add", "arguments": {"amount": 5}}"#]);
        }
        let closings = sessions.map(|mut session| session.close().unwrap());
        assert_eq!(
            (closings[0].reward, closings[1].reward, &closings[0].attributes["total"]),
            (Some(1.0), Some(0.5), &json!(10))
        );
        assert_mentions(&refusal(open(Some("Needy"), &[]).map(drop)), &["`reset` needs `level`"]);
    }
}
