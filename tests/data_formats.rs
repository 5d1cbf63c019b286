//! A run on a data format that a plugin registers. The trait itself is tested in `tidepool-dataset`.

use std::io::BufRead;

use serde_json::json;
use tidepool::Library;
use tidepool::anyhow::Result;
use tidepool::data::{DataFile, DataFormat, RowSink};

use crate::support::Trial;

/// One prompt on each line.
struct PromptLines;

impl DataFormat for PromptLines {
    fn accepts(&self, file: &DataFile<'_>) -> bool {
        file.extension() == "prompts"
    }

    fn read_rows(&self, file: &DataFile<'_>, rows: &mut RowSink<'_>) -> Result<()> {
        for (line, number) in file.text().lines().zip(1..) {
            let row = json!({"prompt": line.map_err(|error| file.error(error))?});
            if rows.push(&format!("{}:{number}", file.name()), &row.to_string())?.is_break() {
                break;
            }
        }
        Ok(())
    }
}

#[test]
fn a_run_trains_on_the_rows_of_a_registered_format() {
    let trial = Trial::new("llama").set("steps=1");
    let file = trial.path("train.prompts");
    std::fs::write(&file, "Add 1 and 2.\nAdd 3 and 4.\n").unwrap();
    let trial = trial.set(format!("data.train=[{file:?}]"));
    assert!(trial.refusal().contains("train.prompts"));

    let register = |library: &mut Library| {
        library.formats.register(PromptLines);
    };
    trial.run_with_library(register, |_| {}).unwrap();
    let rollouts = trial.outcome().rollouts;
    let count = |prompt| rollouts.iter().filter(|rollout| rollout["prompt"].to_string().contains(prompt)).count();
    assert_eq!([count("Add 1 and 2."), count("Add 3 and 4.")], [8, 8]);
}
