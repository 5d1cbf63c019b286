//! The output head. Training takes it a slice of the vocabulary at a time, so tokens x vocabulary need not be held.
//!
//! Shapes: R rows of hidden states, H hidden size, V vocabulary, S its slice, T targets (a row may have several).

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_collective::Team;
use tidepool_torch::{add_matmul, linear, softmax_slopes, softmax_sums};

use crate::layout::{EMBED_TOKENS, FINAL_NORM, LM_HEAD};
use crate::operations::RmsNorm;
use crate::{Buffers, Network};

/// Views of the final norm and the output weights.
#[derive(Debug)]
pub struct Head {
    norm: RmsNorm,
    /// [V, H], or this rank's rows of that.
    lm_head: Tensor,
    team: Team,
    /// The tokens of each of its members.
    tokens: Vec<Range<i64>>,
}

/// The tokens whose log-probabilities are wanted, and how to take them.
#[derive(Debug)]
pub struct Targets {
    /// \[T\] The row that predicts each.
    pub rows: Tensor,
    /// \[T\] Their ids.
    pub tokens: Tensor,
    /// What logits are divided by.
    pub temperature: f64,
    /// S.
    pub vocabulary_slice: i64,
}

/// How much is worked out for each row, beside its targets' log-probabilities.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// Only what the backward pass needs.
    Plain,
    /// Its entropy too.
    Entropies,
    /// And its sums of squared probabilities.
    Squares,
}

impl Detail {
    /// What [`Scores`] then holds for each row.
    pub fn bytes_per_row(self) -> u64 {
        (size_of::<f64>() + (self.num_sums() - 1) * size_of::<f32>()) as u64
    }

    fn num_sums(self) -> usize {
        [1, 2, 4][self as usize]
    }
}

/// What the head says of its targets.
#[derive(Debug)]
pub struct Scores {
    /// \[T\]
    pub logprobs: Tensor,
    /// \[R\] The log of each row's normalising sum, in f64.
    pub log_totals: Tensor,
    /// \[R\], if asked for.
    pub entropies: Option<Tensor>,
    /// \[R\] The sums of `p²` and of `p² (entropy + ln p)`, if asked for.
    pub squares: Option<[Tensor; 2]>,
}

impl Scores {
    /// As a device stores them.
    pub fn into_tensors(self) -> Vec<Tensor> {
        [self.logprobs, self.log_totals]
            .into_iter()
            .chain(self.entropies)
            .chain(self.squares.into_iter().flatten())
            .collect()
    }

    /// Views of what [`into_tensors`](Self::into_tensors) gave.
    pub fn view(tensors: &[Tensor]) -> Self {
        let get = |index: usize| tensors.get(index).map(Tensor::shallow_clone);
        let [logprobs, log_totals] = [0, 1].map(|index| tensors[index].shallow_clone());
        Self { logprobs, log_totals, entropies: get(2), squares: get(3).zip(get(4)).map(Into::into) }
    }
}

impl Head {
    /// The indices and numbers that scoring holds for each target.
    pub const SCRATCH_PER_TARGET: u64 = 16 * size_of::<i64>() as u64;

    /// The most that scoring or its backward pass holds for each row: a few slices of logits, and the norm's work.
    pub fn scratch_per_row(network: &Network, vocabulary_slice: usize) -> u64 {
        let slice = (vocabulary_slice as u64).min(network.vocabulary as u64);
        let per_slice_totals = 16 * (network.vocabulary as u64).div_ceil(slice);
        (3 * slice + per_slice_totals + 7 * network.architecture.hidden_size as u64) * size_of::<f32>() as u64
    }

    /// Views the buffers of the [head shards](crate::Architecture::head_shards).
    pub fn view(network: &Network, buffers: &Buffers<'_>) -> Self {
        let (team, norm) = (network.team.clone(), RmsNorm::view(&network.architecture, buffers, FINAL_NORM));
        let tokens = Vec::from_iter((0..team.size()).map(|index| network.tokens_of(index)));
        let lm_head = output_weights(buffers, tokens[team.index()].end - tokens[team.index()].start);
        Self { norm, lm_head: lm_head.expect("the head shards have output weights"), team, tokens }
    }

    /// All the logits [R, V] of `hidden` [R, H], in f32 and after temperature.
    pub fn logits(&self, hidden: &Tensor, temperature: f64) -> Result<Tensor> {
        let own = logits(&self.norm.forward(hidden), &self.lm_head, temperature);
        self.team.join("join logits", own, 1, |index| self.tokens[index].end - self.tokens[index].start)
    }

    /// Scores `targets`, given `hidden` [R, H]. Each slice's logits are added to `kept`, if there is one.
    pub fn score(
        &self,
        hidden: &Tensor,
        targets: &Targets,
        detail: Detail,
        mut kept: Option<&mut Vec<Tensor>>,
    ) -> Result<Scores> {
        let normed = self.norm.forward(hidden);
        let mut chosen = Tensor::zeros(targets.tokens.size(), (Kind::Float, hidden.device()));
        let mut by_slice = Vec::new();
        for slice in self.slices(targets) {
            let logits = logits(&normed, &slice.weight, targets.temperature);
            chosen = logits.take(&slice.places).where_self(&slice.holds_target, &chosen);
            if let Some(kept) = &mut kept {
                // Taking the sums may overwrite them.
                kept.push(logits.copy());
            }
            by_slice.push(Tensor::stack(&softmax_sums(logits, detail.num_sums()), 0));
        }
        // To the whole, a rank's tokens are one more slice.
        let own = merge_sums(&Tensor::stack(&by_slice, 2)).unsqueeze(2);
        let sums = merge_sums(&self.team.join("normalise logits", own, 2, |_| 1)?).unbind(0);
        let chosen = self.team.sum("find the targets' logits", chosen)?;
        let entropies = sums.get(1).map(|by_log| -by_log);
        let squares = entropies
            .as_ref()
            .filter(|_| detail == Detail::Squares)
            .map(|entropies| [sums[2].to_kind(Kind::Float), (&sums[3] + &sums[2] * entropies).to_kind(Kind::Float)]);
        Ok(Scores {
            logprobs: (chosen - sums[0].index_select(0, &targets.rows)).to_kind(Kind::Float),
            log_totals: sums[0].copy(),
            entropies: entropies.map(|entropies| entropies.to_kind(Kind::Float)),
            squares,
        })
    }

    /// Adds to `gradients` and returns the gradient of `hidden`, given those of each target's log-probability and entropy.
    /// Logits that [`score`](Self::score) has not `kept` are computed again, with the same bits.
    pub fn backward(
        &self,
        gradients: &Buffers<'_>,
        hidden: &Tensor,
        targets: &Targets,
        (scores, kept): (&Scores, Vec<Tensor>),
        (d_logprobs, d_entropies): (&Tensor, Option<&Tensor>),
    ) -> Result<Tensor> {
        // What rounding the log totals to f32 loses is made up for row by row, which costs no pass over the logits.
        let rounded_totals = scores.log_totals.to_kind(Kind::Float);
        let lost = (&scores.log_totals - &rounded_totals).to_kind(Kind::Float);
        let by_row = |d_targets: &Tensor| {
            (lost.zeros_like().index_add(0, &targets.rows, d_targets) * (-&lost).exp() / -targets.temperature)
                .unsqueeze(1)
        };
        let (d_chosen, mut constants) = (d_logprobs / targets.temperature, by_row(d_logprobs));
        // The entropy's slope at a logit is -p (log p + entropy).
        let slopes = scores.entropies.as_ref().zip(d_entropies.map(by_row)).map(|(entropies, slopes)| {
            constants += (entropies - &lost).unsqueeze(1) * &slopes;
            slopes
        });
        let normed = self.norm.forward(hidden);
        let mut d_normed = hidden.zeros_like();
        let d_weights = output_weights(gradients, self.lm_head.size()[0]);
        let mut d_weights = d_weights.iter().flat_map(|all| all.split(targets.vocabulary_slice, 0));
        let mut kept = kept.into_iter();
        for slice in self.slices(targets) {
            let mut d_logits = kept.next().unwrap_or_else(|| logits(&normed, &slice.weight, targets.temperature));
            softmax_slopes(&mut d_logits, &rounded_totals.unsqueeze(1), &constants, slopes.as_ref());
            let _ = d_logits.view(-1).index_add_(0, &slice.places, &(&d_chosen * &slice.holds_target));
            let d_logits = d_logits.to_kind(normed.kind());
            if let Some(mut d_weight) = d_weights.next() {
                add_matmul(&mut d_weight, &d_logits.tr(), &normed);
            }
            add_matmul(&mut d_normed, &d_logits, &slice.weight);
        }
        self.team.sum("add up the head", self.norm.backward(gradients, hidden, &d_normed))
    }

    fn slices(&self, targets: &Targets) -> impl Iterator<Item = Slice> {
        let firsts = (self.tokens[self.team.index()].start..).step_by(targets.vocabulary_slice as usize);
        self.lm_head.split(targets.vocabulary_slice, 0).into_iter().zip(firsts).map(|(weight, first)| {
            let (columns, width) = (&targets.tokens - first, weight.size()[0]);
            let clamped = columns.clamp(0, width - 1);
            Slice { holds_target: clamped.eq_tensor(&columns), places: &targets.rows * width + clamped, weight }
        })
    }
}

struct Slice {
    /// [S, H]
    weight: Tensor,
    /// \[T\] Whether each target's token is in the slice.
    holds_target: Tensor,
    /// \[T\] If so, its place in the slice's flattened logits.
    places: Tensor,
}

/// From the [`softmax_sums`] of some slices [sums, R, slices] to those of their union [sums, R].
fn merge_sums(by_slice: &Tensor) -> Tensor {
    let (sums, total) = (by_slice.unbind(0), |terms: Tensor| terms.sum_dim_intlist(1, false, None));
    let (log_shares, mut merged) = (sums[0].log_softmax(1, Kind::Double), vec![sums[0].logsumexp(1, false)]);
    merged.extend(sums.get(1).map(|by_log| total(log_shares.exp() * (by_log + &log_shares))));
    if let [_, _, squares, by_log] = &sums[..] {
        let weights = (&log_shares * 2_f64).exp();
        merged.extend([total(squares * &weights), total((by_log + squares * log_shares) * weights)]);
    }
    Tensor::stack(&merged, 0)
}

fn output_weights(buffers: &Buffers<'_>, vocabulary: i64) -> Option<Tensor> {
    [LM_HEAD, EMBED_TOKENS].iter().find_map(|&module| Some(buffers.get(&[module], "weight")?.narrow(0, 0, vocabulary)))
}

fn logits(normed: &Tensor, weight: &Tensor, temperature: f64) -> Tensor {
    let mut logits = linear(normed, weight).to_kind(Kind::Float);
    if temperature != 1.0 {
        logits /= temperature;
    }
    logits
}
