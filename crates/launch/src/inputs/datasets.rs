//! Opens the data sets that a config names.

use std::sync::Arc;

use anyhow::Result;
use tidepool_config::{Run, Schema, Source, setting_error};
use tidepool_dataset::Dataset;
use tidepool_reward::Agent;

use super::task::Task;
use crate::library::Library;

/// The rows of a run, not yet tokenised.
pub struct Datasets {
    /// The rows of `data.train`. An evaluation that has no use for those has the held-out rows here too.
    pub training: Arc<Dataset>,
    /// The rows of `data.eval`, and those that `data.eval_fraction` takes from the training rows.
    pub held_out: Option<Arc<Dataset>>,
    /// The demonstrations of `data.expert`.
    pub expert: Option<Arc<Dataset>>,
}

impl Datasets {
    /// Opens the rows of `run` for an algorithm that trains on `schema`. Hub commits are written back into `run`.
    pub fn open(
        run: &mut Run,
        task: Task,
        schema: Schema,
        library: &Library,
        agent: Option<&dyn Agent>,
    ) -> Result<Self> {
        let data = run.data.clone();
        let generated_schema = if agent.is_some() { Schema::Tasks } else { Schema::Rollouts };
        let schema = if schema.is_generated() { generated_schema } else { schema };
        let held_out_schema = if run.has_rewards() { generated_schema } else { schema };
        if data.eval_fraction > 0.0 && held_out_schema != schema {
            let remedy = "remove the rewards to measure their loss, or name prompts in `data.eval`";
            return Err(setting_error!(
                "data.eval_fraction",
                "would hold out given responses, which rewards cannot score; {remedy}"
            ));
        }
        // A reward that is only for some sources may name those of the training rows.
        let rewards_name_sources = run.rewards.iter().any(|reward| !reward.sources.is_empty());
        if task == Task::Evaluate && data.eval_fraction == 0.0 && !rewards_name_sources {
            let rows =
                Arc::new(library.open_dataset(held_out_schema, &mut run.data.eval, &data, "data.eval", agent)?);
            return Ok(Self { training: rows.clone(), held_out: Some(rows), expert: None });
        }

        let open_if_listed = |schema, sources: &mut [Source], setting| {
            (!sources.is_empty()).then(|| library.open_dataset(schema, sources, &data, setting, agent)).transpose()
        };
        let mut training = library.open_dataset(schema, &mut run.data.train, &data, "data.train", agent)?;
        let mut held_out = open_if_listed(held_out_schema, &mut run.data.eval, "data.eval")?;
        if data.eval_fraction > 0.0 {
            let [kept, taken] = training.split(data.eval_fraction)?;
            training = kept;
            held_out = held_out.into_iter().chain([taken]).reduce(Dataset::followed_by);
        }
        let expert = open_if_listed(Schema::Demonstrations, &mut run.data.expert, "data.expert")?;
        Ok(Self { training: Arc::new(training), held_out: held_out.map(Arc::new), expert: expert.map(Arc::new) })
    }

    /// The data sets whose rows are prompts for the policy to complete, or tasks for an agent.
    pub fn prompts(&self) -> Vec<&Dataset> {
        let all = [&self.training].into_iter().chain(&self.held_out);
        all.map(Arc::as_ref).filter(|dataset| dataset.schema().is_generated()).collect()
    }

    /// Whether any row of any of the data sets has an image.
    pub fn has_images(&self) -> bool {
        [&self.training].into_iter().chain(&self.held_out).chain(&self.expert).any(|dataset| dataset.has_images())
    }
}
