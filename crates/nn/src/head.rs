//! The output head. Training takes it a slice of the vocabulary at a time, so tokens x vocabulary need not be held.
//!
//! Shapes: R rows of hidden states, H hidden size, V vocabulary, S its slice, T targets (a row may have several).

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_kernels::{Kernel, LogitSlice, RowTargets, SoftmaxTerms};

use crate::graph::{BoundGraph, Residual};
use crate::layout::{Buffers, Shard};
use crate::network::Network;
use crate::operation::F32_BYTES;
use crate::routing::LayerContext;

/// cuBLAS has fast kernels only for products whose sides are multiples of this.
const GPU_ALIGNMENT: u64 = 8;

/// The head's graph, which is usually a norm, and the output weights.
#[derive(Debug)]
pub struct Head<'a> {
    network: &'a Network,
    graph: BoundGraph<'a>,
    /// [V, H], or this rank's rows of that. A few more may follow, which only align its products.
    lm_head: Tensor,
    /// The tokens of each of the ranks that split the vocabulary.
    tokens: Vec<Range<i64>>,
}

/// The gradients that a loss gives the head.
#[derive(Debug, Clone, Copy)]
pub struct HeadGradients<'a> {
    /// \[T\] That of each target's log-probability.
    pub logprobs: &'a Tensor,
    /// \[T\] That of the entropy at each target, if the loss has one.
    pub entropies: Option<&'a Tensor>,
}

/// The tokens whose log-probabilities are wanted, and how to take them.
#[derive(Debug)]
pub struct Targets {
    /// Their ids, and the row that predicts each.
    pub tokens: RowTargets,
    /// What logits are divided by.
    pub temperature: f64,
    /// How many rows of the output weights are multiplied at once.
    pub vocabulary_slice: i64,
}

/// How much is worked out for each row, beside its targets' log-probabilities.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// Only what the backward pass needs.
    Plain,
    /// The entropy too.
    Entropies,
    /// The entropy, and the sums of squared probabilities.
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
    /// \[T\] The log-probability of each target.
    pub logprobs: Tensor,
    /// \[R\] The log of each row's normalising sum, in f64.
    pub log_totals: Tensor,
    /// \[R\] Each row's entropy, if asked for.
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

impl<'a> Head<'a> {
    /// The indices and numbers that scoring holds for each target.
    pub const SCRATCH_PER_TARGET: u64 = 16 * size_of::<i64>() as u64;

    /// The most that scoring or its backward pass holds for each row: a few slices of logits, and its graph's work.
    pub fn scratch_per_row(network: &Network, vocabulary_slice: usize) -> u64 {
        let outline = &network.architecture.outline;
        let slice = (vocabulary_slice as u64).min(network.vocabulary as u64);
        let slice_copies = if outline.logit_cap.is_some() { 5 } else { 3 };
        let per_slice_totals = 16 * (network.vocabulary as u64).div_ceil(slice);
        let cost = network.cost(Shard::Head);
        let graph_bytes = cost.activation_bytes + cost.inference_bytes.max(cost.backward_bytes);
        // The gradient of the graph's output is summed over the slices.
        (slice_copies * slice + per_slice_totals + outline.hidden_size as u64) * F32_BYTES + graph_bytes
    }

    /// How many logits a row has on any one of the ranks that split the vocabulary, with those that only align it.
    pub fn logits_per_row(network: &Network) -> u64 {
        let rows = (network.architecture.outline.vocab_size as u64).div_ceil(network.process_group.size() as u64);
        rows.min(aligned(network, network.vocabulary) as u64)
    }

    /// Views the buffers of the [head shards](crate::Architecture::head_shards).
    pub fn view(network: &'a Network, weights: &Buffers) -> Self {
        let tokens = Vec::from_iter((0..network.process_group.size()).map(|rank| network.tokens_of(rank)));
        let own = &tokens[network.process_group.index()];
        let lm_head = output_weights(network, weights, aligned(network, own.end - own.start));
        Self {
            network,
            graph: network.bind(Shard::Head, weights),
            lm_head: lm_head.expect("the head shards have output weights"),
            tokens,
        }
    }

    /// All the logits [R, V] of `hidden` [R, H], in f32. There may be gaps between their rows.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let process_group = &self.network.process_group;
        let width = |rank: usize| self.tokens[rank].end - self.tokens[rank].start;
        let padded = self.project(&self.normed(hidden)?, &self.lm_head);
        process_group.join("join logits", padded.narrow(1, 0, width(process_group.index())), 1, width)
    }

    /// The output of the head's graph, in the type of the weights.
    fn normed(&self, hidden: &Tensor) -> Result<Tensor> {
        let output = self.graph.forward(Residual::new(hidden.shallow_clone()), LayerContext::default())?;
        Ok(output.into_sum().to_kind(self.network.kind))
    }

    /// The f32 logits that some rows of the output weights give `normed`, after any divisor and cap.
    fn project(&self, normed: &Tensor, weight: &Tensor) -> Tensor {
        let outline = &self.network.architecture.outline;
        let mut logits = self.network.kernels.wide_linear(normed, weight);
        let divisor = outline.logit_divisor * outline.logit_cap.unwrap_or(1.0);
        if divisor != 1.0 {
            logits /= divisor;
        }
        if let Some(cap) = outline.logit_cap {
            let _ = logits.tanh_();
            logits *= cap;
        }
        logits
    }

    /// The slope of the cap where it has given `logits`, if there is a cap.
    fn cap_slopes(&self, logits: &Tensor) -> Option<Tensor> {
        let cap = self.network.architecture.outline.logit_cap?;
        let mut slopes = logits.square();
        slopes *= -cap.powi(-2);
        slopes += 1.0;
        Some(slopes)
    }

    /// Scores `targets`, given `hidden` [R, H]. Each slice's logits are added to `kept`, if there is one.
    pub fn score(
        &self,
        hidden: &Tensor,
        targets: &Targets,
        detail: Detail,
        mut kept: Option<&mut Vec<Tensor>>,
    ) -> Result<Scores> {
        let Network { kernels, process_group, .. } = self.network;
        let normed = self.normed(hidden)?;
        let mut chosen = Tensor::zeros(targets.tokens.rows.size(), (Kind::Float, hidden.device()));
        let mut by_slice = Vec::new();
        for slice in self.slices(targets) {
            let logits = self.project(&normed, &slice.of(&self.lm_head));
            if let Some(kept) = &mut kept {
                let are_overwritten = !kernels.has(Kernel::HeadStatistics);
                kept.push(if are_overwritten { logits.copy() } else { logits.shallow_clone() });
            }
            let logits = slice.with_logits(logits, targets.temperature);
            by_slice.push(kernels.head_statistics(logits, &targets.tokens, detail.num_sums(), &mut chosen));
        }
        // To the whole, a rank's tokens are one more slice.
        let own = merge_sums(&Tensor::stack(&by_slice, 2)).unsqueeze(2);
        let sums = merge_sums(&process_group.join("normalise logits", own, 2, |_| 1)?).unbind(0);
        let chosen = process_group.sum("find the targets' logits", chosen)?;
        let entropies = sums.get(1).map(|by_log| -by_log);
        let squares = entropies
            .as_ref()
            .filter(|_| detail == Detail::Squares)
            .map(|entropies| [sums[2].to_kind(Kind::Float), (&sums[3] + &sums[2] * entropies).to_kind(Kind::Float)]);
        Ok(Scores {
            logprobs: (chosen - sums[0].index_select(0, &targets.tokens.rows)).to_kind(Kind::Float),
            log_totals: sums[0].copy(),
            entropies: entropies.map(|entropies| entropies.to_kind(Kind::Float)),
            squares,
        })
    }

    /// Adds to `gradients` and returns the gradient of `hidden`, given those of each target's log-probability and
    /// entropy.
    /// Logits that [`score`](Self::score) has not `kept` are computed again, with the same bits.
    pub fn backward(
        &self,
        gradients: &Buffers,
        hidden: &Tensor,
        targets: &Targets,
        scores: &Scores,
        kept: Vec<Tensor>,
        d_scores: HeadGradients<'_>,
    ) -> Result<Tensor> {
        let kernels = self.network.kernels;
        // The products are divided by the model's own divisor, and then by the temperature.
        let divisor = targets.temperature * self.network.architecture.outline.logit_divisor;
        // What rounding the log totals to f32 loses is made up for row by row, which costs no pass over the logits.
        let rounded_totals = scores.log_totals.to_kind(Kind::Float);
        let lost = (&scores.log_totals - &rounded_totals).to_kind(Kind::Float);
        let by_row = |d_targets: &Tensor| {
            (lost.zeros_like().index_add(0, &targets.tokens.rows, d_targets) * (-&lost).exp() / -divisor).unsqueeze(1)
        };
        let d_chosen = d_scores.logprobs / divisor;
        let mut constants = by_row(d_scores.logprobs);
        // The entropy's slope at a logit is -p (log p + entropy).
        let slopes = scores.entropies.as_ref().zip(d_scores.entropies.map(by_row)).map(|(entropies, slopes)| {
            constants += (entropies - &lost).unsqueeze(1) * &slopes;
            slopes
        });
        let (normed, activations) = self.graph.forward_keeping(hidden.shallow_clone(), LayerContext::default())?;
        let normed = normed.to_kind(self.network.kind);
        let mut d_normed = hidden.zeros_like();
        let d_weights = output_weights(self.network, gradients, self.lm_head.size()[0]);
        let log_totals = rounded_totals.unsqueeze(1);
        let terms = SoftmaxTerms { log_totals: &log_totals, constants: &constants, slopes: slopes.as_ref() };
        let mut kept = kept.into_iter();
        for slice in self.slices(targets) {
            let weight = slice.of(&self.lm_head);
            let logits = kept.next().unwrap_or_else(|| self.project(&normed, &weight));
            let cap_slopes = self.cap_slopes(&logits);
            let logits = slice.with_logits(logits, targets.temperature);
            let mut d_logits = kernels.logit_gradient(logits, terms, &targets.tokens, &d_chosen, normed.kind());
            if let Some(cap_slopes) = cap_slopes {
                d_logits *= cap_slopes;
            }
            if let Some(d_weights) = &d_weights {
                kernels.add_product(&mut slice.of(d_weights), &d_logits.tr(), &normed);
            }
            kernels.add_product(&mut d_normed, &d_logits, &weight);
        }
        drop(normed);
        self.graph.backward_from_shares(&self.network.view(Shard::Head, gradients), activations, d_normed)
    }

    /// This rank's slices. The last one has any rows that only align the product.
    fn slices(&self, targets: &Targets) -> impl Iterator<Item = Slice> {
        let Range { start, end } = self.tokens[self.network.process_group.index()];
        let length = targets.vocabulary_slice;
        let all_rows = self.lm_head.size()[0];
        (start..end).step_by(length as usize).map(move |first| {
            let is_last = first + length >= end;
            let last_row = if is_last { all_rows } else { first - start + length };
            Slice { tokens: first..end.min(first + length), rows: first - start..last_row }
        })
    }
}

struct Slice {
    tokens: Range<i64>,
    /// Its rows of this rank's weights.
    rows: Range<i64>,
}

impl Slice {
    /// Its part [S, H] of the weights, or of their gradient.
    fn of(&self, weights: &Tensor) -> Tensor {
        weights.narrow(0, self.rows.start, self.rows.end - self.rows.start)
    }

    fn with_logits(&self, logits: Tensor, temperature: f64) -> LogitSlice {
        LogitSlice { logits, first_token: self.tokens.start, width: self.tokens.end - self.tokens.start, temperature }
    }
}

/// From the [sums](tidepool_torch::softmax_sums) of some slices [sums, R, slices] to those of their union [sums, R].
fn merge_sums(by_slice: &Tensor) -> Tensor {
    let sums = by_slice.unbind(0);
    let total = |terms: Tensor| terms.sum_dim_intlist(1, false, None);
    let log_shares = sums[0].log_softmax(1, Kind::Double);
    let mut merged = vec![sums[0].logsumexp(1, false)];
    merged.extend(sums.get(1).map(|by_log| total(log_shares.exp() * (by_log + &log_shares))));
    if let [_, _, squares, by_log] = &sums[..] {
        let weights = (&log_shares * 2_f64).exp();
        merged.extend([total(squares * &weights), total((by_log + squares * log_shares) * weights)]);
    }
    Tensor::stack(&merged, 0)
}

/// How many rows of the output weights it is best to multiply for `tokens`.
fn aligned(network: &Network, tokens: i64) -> i64 {
    if network.is_on_gpu { (tokens as u64).next_multiple_of(GPU_ALIGNMENT) as i64 } else { tokens }
}

/// The first `rows` of the output weights, or all if there are fewer.
fn output_weights(network: &Network, buffers: &Buffers, rows: i64) -> Option<Tensor> {
    let (shard, index) = network.architecture.output_weights();
    let all = network.layout(shard).parameters[index].view(buffers.base_of(shard)?);
    Some(all.narrow(0, 0, rows.min(all.size()[0])))
}
