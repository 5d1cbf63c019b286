//! Episodes of several sequences, as an agent plays them.
//!
//! Rewards are compared among episodes, so filters and advantage functions get each as one sample, with its responses
//! laid end to end. A model's pass needs every response after its own prompt, so it gets the sequences apart.

use serde::{Deserialize, Serialize};
use tidepool_image::PlacedImages;

use crate::{Routes, Sample};

/// What a later sequence of an episode has of its own, while it is joined to the first.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Branch {
    /// Where its response starts in the joined one.
    start: usize,
    prompt: Vec<u32>,
    temperature: Option<f64>,
    routes: Routes,
    #[serde(default, skip_serializing_if = "PlacedImages::is_empty")]
    images: PlacedImages,
}

impl Sample {
    /// Joins `sequence` to this sample, as one more sequence of its episode.
    pub fn add_branch(&mut self, mut sequence: Self) {
        for (own, added) in self.columns_mut().into_iter().zip(sequence.columns_mut()) {
            own.append(added);
        }
        let Self { prompt, response, mask, temperature, routes, images, .. } = sequence;
        self.branches.push(Branch { start: self.response.len(), prompt, temperature, routes, images });
        self.response.extend(response);
        self.mask.extend(mask);
    }

    /// Its sequences, in order. Each has the episode's reward, and its own part of every column.
    pub fn into_sequences(mut self) -> Vec<Self> {
        let mut sequences = Vec::new();
        for Branch { start, prompt, temperature, routes, images } in
            std::mem::take(&mut self.branches).into_iter().rev()
        {
            let mut sequence = Self {
                prompt,
                response: self.response.split_off(start),
                mask: self.mask.split_off(start),
                temperature,
                routes,
                images,
                is_branch: true,
                offset: self.offset + start,
                group: self.group,
                run: self.run,
                reward: self.reward,
                greedy_reward: self.greedy_reward,
                is_truncated: self.is_truncated,
                ..Self::default()
            };
            for (joined, own) in self.columns_mut().into_iter().zip(sequence.columns_mut()) {
                *own = joined.split_off(start.min(joined.len()));
            }
            sequences.push(sequence);
        }
        sequences.push(self);
        sequences.reverse();
        sequences
    }

    /// Joins again what [`into_sequences`](Self::into_sequences) has split.
    pub fn rejoin(sequences: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut samples = Vec::<Self>::new();
        for sequence in sequences {
            match samples.last_mut() {
                Some(episode) if sequence.is_branch => episode.add_branch(sequence),
                _ => samples.push(sequence),
            }
        }
        samples
    }

    /// The most sampled tokens that follow each other in one of its sequences.
    pub(crate) fn longest_turn(&self) -> usize {
        let mut longest = 0;
        let mut earlier = &self.mask[..];
        for start in self.branches.iter().rev().map(|branch| branch.start).chain([0]) {
            let (before, sequence) = earlier.split_at(start);
            let turns = sequence.split(|is_sampled| !is_sampled);
            longest = turns.map(<[bool]>::len).fold(longest, usize::max);
            earlier = before;
        }
        longest
    }

    fn columns_mut(&mut self) -> [&mut Vec<f64>; 11] {
        [
            &mut self.sampled_logprobs,
            &mut self.old_logprobs,
            &mut self.reference_logprobs,
            &mut self.teacher_logprobs,
            &mut self.values,
            &mut self.entropies,
            &mut self.sum_pi_squared,
            &mut self.necs,
            &mut self.token_rewards,
            &mut self.advantages,
            &mut self.returns,
        ]
    }
}
