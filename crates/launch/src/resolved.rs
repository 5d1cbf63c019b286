//! A run with nothing left to choose.

use crate::inputs::Inputs;
use crate::shapes::Shapes;

/// A run's inputs, with the shapes that it works in. It cannot be changed, and every plugin's settings come from it.
pub struct ResolvedRun {
    inputs: Inputs,
    shapes: Shapes,
}

impl ResolvedRun {
    /// The run that `inputs` would be in `shapes`, for the planner to simulate.
    pub fn candidate(inputs: &Inputs, shapes: Shapes) -> Self {
        Self { inputs: inputs.clone(), shapes }
    }

    /// The run that is carried out. Its config records `shapes` and the longest prompts, so that it repeats the run.
    ///
    /// Where the config has no limit, a prompt may be `prompt_headroom` times as long as the longest that was sampled.
    pub fn settled(mut inputs: Inputs, shapes: Shapes, prompt_headroom: usize) -> Self {
        shapes.write_to(&mut inputs.run);
        let context = shapes.context(&inputs);
        let training_limit = inputs.training.limit_to(prompt_headroom, context);
        let held_out_limit = inputs.held_out.as_mut().map(|split| split.limit_to(prompt_headroom, context));
        // An agent's rows are not prompts.
        if inputs.agent.is_none() {
            inputs.run.data.max_prompt_tokens = Some(training_limit);
            inputs.run.eval.max_prompt_tokens = held_out_limit.or(inputs.run.eval.max_prompt_tokens);
        }
        Self { inputs, shapes }
    }

    pub fn inputs(&self) -> &Inputs {
        &self.inputs
    }

    pub fn shapes(&self) -> &Shapes {
        &self.shapes
    }

    /// The longest sequence that both the models and the KV cache take.
    pub fn context(&self) -> usize {
        self.shapes.context(&self.inputs)
    }
}
