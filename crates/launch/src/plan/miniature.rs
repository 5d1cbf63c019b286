//! The few groups that a simulation runs in place of a whole step. Their size follows the shapes, and not the batch.

use tidepool_algorithm::GroupFilter;
use tidepool_collective::Mesh;
use tidepool_config::Schema;
use tidepool_dataset::EncodedPrompt;
use tidepool_systems::experience::Prompts;
use tidepool_systems::{BufferPlugin, SimulatedOutputsPlugin, SimulatedRound};
use tidepool_tokenizer::Transcript;
use tidepool_train::SimulationScale;

use crate::app::buffer_plugin;
use crate::inputs::{DataSplit, Inputs};
use crate::resolved::ResolvedRun;

/// Groups that fill this many micro-batches show how any number of them would pack.
const MICRO_BATCHES: usize = 16;

/// Which of a data set's sampled prompts a simulation runs.
#[derive(Debug, Clone, Copy)]
pub(super) enum PromptChoice {
    /// The longest prompts. The first is made `stretch` times as long.
    Longest { stretch: usize },
    /// An even pick of the prompts that were not sampled for their length.
    Usual,
}

/// A scaled-down step: a few groups that fill micro-batches as the whole batch would.
pub(super) struct Miniature<'a> {
    inputs: &'a Inputs,
    wanted_tokens: usize,
    choice: PromptChoice,
    context: usize,
}

impl<'a> Miniature<'a> {
    pub fn new(resolved: &'a ResolvedRun, choice: PromptChoice) -> Self {
        let inputs = resolved.inputs();
        let largest = resolved.shapes().micro_batch_tokens.max(inputs.run.train.score_micro_batch_tokens.unwrap_or(0));
        let wanted_tokens = largest.saturating_mul(MICRO_BATCHES);
        Self { inputs, wanted_tokens, choice, context: resolved.context() }
    }

    /// The run's buffer, with rounds and steps that are smaller by one factor.
    pub fn buffer(&self) -> BufferPlugin {
        let real = buffer_plugin(self.inputs);
        let real_groups = real.prompts_per_round.min(real.groups_per_step);
        let members = self.members(&self.inputs.training, self.inputs.objective.group_size);
        let groups = self.groups(&self.inputs.training, real_groups, members);
        let shrink = |count: usize| (count * groups).div_ceil(real_groups);
        BufferPlugin {
            prompts_per_round: shrink(real.prompts_per_round),
            groups_per_step: shrink(real.groups_per_step),
            ..real
        }
    }

    /// What supplies the prompts and completions of [`buffer`](Self::buffer), and of evaluations, to the rank of
    /// `mesh`.
    pub fn simulated_outputs(&self, mesh: &Mesh) -> SimulatedOutputsPlugin {
        let Inputs { run, objective, .. } = self.inputs;
        let real = buffer_plugin(self.inputs);
        let buffer = self.buffer();
        let training = self.round(&self.inputs.training, buffer.rounds().0, real.rounds().0, objective.group_size);
        let held_out = self.inputs.held_out.as_ref().map(|split| {
            let groups = self.groups(split, split.dataset.len(), self.members(split, run.eval.samples));
            let mut round = self.round(split, groups, split.dataset.len(), run.eval.samples);
            if !split.generates() {
                // An evaluation takes every row, and most are far shorter than those that are simulated.
                let simulated_tokens: usize = round.prompts.0.iter().map(|prompt| prompt.ids.len()).sum();
                round.scale.groups = (estimated_tokens(split) as f64 / simulated_tokens as f64).max(1.0);
            }
            round
        });

        let expert_rows = objective.strategy.expert_rows(buffer.groups_per_step * training.members).unwrap_or(0).max(1);
        let longest_expert = self.longest_prompt(&self.inputs.training) + self.inputs.training.max_new_tokens;
        let step_groups = real.groups_per_step as f64 / buffer.groups_per_step as f64;
        SimulatedOutputsPlugin {
            batch_scale: SimulationScale { groups: step_groups, ..training.scale },
            training,
            expert: self.inputs.expert.as_ref().map(|split| self.prompts(split, expert_rows, longest_expert)),
            held_out,
            reward_model_tokens: self
                .inputs
                .reward_model_tokens(self.stretch(), self.context)
                .filter(|_| mesh.generator().is_some()),
            num_generators: mesh.generator().filter(|_| !run.has_server()).map_or(1, |(_, count)| count),
        }
    }

    fn round(&self, split: &DataSplit, groups: usize, real_groups: usize, real_members: usize) -> SimulatedRound {
        let members = self.members(split, real_members);
        let scale = SimulationScale {
            groups: real_groups as f64 / groups as f64,
            members: real_members as f64 / members as f64,
        };
        SimulatedRound { prompts: self.prompts(split, groups, self.longest_prompt(split)), members, scale }
    }

    /// How many of a group's `real` completions are simulated.
    fn members(&self, split: &DataSplit, real: usize) -> usize {
        // A filter may want rewards that differ, which takes two.
        let fewest = if self.inputs.objective.filter == GroupFilter::All { 1 } else { 2 };
        if split.generates() { real.min(self.wanted_tokens.div_ceil(split.max_new_tokens).max(fewest)) } else { real }
    }

    /// How many of `real` groups are simulated: one with the longest prompt, and enough usual ones.
    fn groups(&self, split: &DataSplit, real: usize, members: usize) -> usize {
        let group_tokens = self.candidates(split)[0].ids.len() + members * split.max_new_tokens;
        real.min(1 + self.wanted_tokens.div_ceil(group_tokens))
    }

    fn stretch(&self) -> usize {
        if let PromptChoice::Longest { stretch } = self.choice { stretch } else { 1 }
    }

    fn longest_prompt(&self, split: &DataSplit) -> usize {
        split.longest_prompt(self.stretch(), self.context)
    }

    fn candidates<'s>(&self, split: &'s DataSplit) -> &'s [EncodedPrompt] {
        if let PromptChoice::Usual = self.choice { usual_prompts(split) } else { &split.sample }
    }

    /// `count` prompts of `split`. If they are to be the longest, the first gets `longest` tokens.
    fn prompts(&self, split: &DataSplit, count: usize, longest: usize) -> Prompts {
        let candidates = self.candidates(split);
        let prompt = |index: usize| match self.choice {
            PromptChoice::Longest { .. } => {
                let mut prompt = candidates[index % candidates.len()].clone();
                if index == 0 {
                    prompt.ids.resize(longest, 0);
                }
                prompt
            }
            PromptChoice::Usual => candidates[(2 * index + 1) * candidates.len() / (2 * count)].clone(),
        };
        Prompts((0..count).map(|index| made_distinct(prompt(index), index as u32, split)).collect())
    }
}

/// A sample holds the longest rows and as many of the first, unless it holds them all.
pub(super) fn usual_prompts(split: &DataSplit) -> &[EncodedPrompt] {
    let is_whole = split.sample.len() == split.dataset.len();
    if is_whole { &split.sample } else { &split.sample[split.sample.len() / 2..] }
}

/// About how many tokens all the rows of `split` have.
fn estimated_tokens(split: &DataSplit) -> usize {
    let tokens = |prompts: &[EncodedPrompt]| prompts.iter().map(|prompt| prompt.ids.len()).sum::<usize>();
    let usual = usual_prompts(split);
    let num_unsampled = split.dataset.len().saturating_sub(split.sample.len());
    tokens(&split.sample) + num_unsampled * tokens(usual) / usual.len()
}

/// Gives `prompt` the last token `id`, so that its completions are not merged with those of a repeat of it.
fn made_distinct(mut prompt: EncodedPrompt, id: u32, split: &DataSplit) -> EncodedPrompt {
    *prompt.ids.last_mut().expect("sampled prompts have tokens") = id;
    // Given responses share nothing, and all of each is learned.
    let length = prompt.ids.len().max(2);
    let num_responses = if split.dataset.schema() == Schema::Preferences { 2 } else { 1 };
    let transcript = |member| Transcript {
        ids: [vec![id], vec![member; length - 1]].concat(),
        mask: (0..length).map(|at| at > 0).collect(),
        images: prompt.images.clone(),
    };
    prompt.transcripts = (0..num_responses).filter(|_| !split.generates()).map(transcript).collect();
    prompt
}
