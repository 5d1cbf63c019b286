//! The path from a config to a run that can be carried out: gather its inputs, plan its shapes, and settle both.

use anyhow::Result;
use tidepool_config::Run;

use crate::hardware::{MemoryClaimant, Target};
use crate::inputs::{Inputs, Task};
use crate::library::Library;
use crate::open_settings::note_open_settings;
use crate::plan::Plan;
use crate::resolved::ResolvedRun;

/// A resolved run, with the plan that shows that it fits.
pub struct PlannedRun {
    pub resolved: ResolvedRun,
    pub plan: Plan,
    /// Keeps other runs on this machine out of the memory that the plan counts on, until it is dropped.
    pub claimant: MemoryClaimant,
}

/// Checks that `run` fits the memory that other runs leave, and fills in every setting that it left open.
pub fn resolve(mut run: Run, task: Task, library: &Library, target: Target<'_>) -> Result<PlannedRun> {
    note_open_settings(&mut run);
    let claimant = MemoryClaimant::announce(&run, target);
    let mut inputs = Inputs::gather(run, task, library, target)?;
    inputs.models.require_tokenizer()?;

    let share = claimant.find_share(&inputs.hardware, &inputs.run)?;
    if let Some(share) = &share {
        inputs.hardware = share.hardware.clone();
    }
    let plan = Plan::of(&inputs)?;
    if let Some(share) = share {
        share.claim(&plan.memory_demand());
    }
    plan.require_fit()?;

    let prompt_headroom = plan.prompt_headroom(&inputs);
    let resolved = ResolvedRun::settled(inputs, plan.shapes, prompt_headroom);
    Ok(PlannedRun { resolved, plan, claimant })
}
