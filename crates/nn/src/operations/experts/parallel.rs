//! Expert parallelism: each rank has some of the experts, and takes every rank's tokens through them.
//!
//! The ranks all-gather their tokens and routes, and reduce-scatter the outputs. Those sizes do not depend on the routes,
//! so a plan can count on them. With no more ranks than experts for each token, it also sends no more than an
//! all-to-all of the rows would.
//!
//! The rows of one rank's experts can be any number, so they are taken in *rounds* that bound the memory. The first
//! round has as many rows as the rank's own tokens would have, and only its first projection is kept.
//!
//! Shapes: N own tokens, T tokens of all ranks with their padding, K experts for each token, H hidden size.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_kernels::RowGroups;
use tidepool_torch::to_vec;

use super::mlps::{Mlps, StackGradient};
use crate::routing::ExpertPeers;

/// The tokens of all the ranks, as the experts of one of them see them.
pub(super) struct Gathered<'a> {
    peers: ExpertPeers<'a>,
    num_own_tokens: i64,
    per_token: i64,
    /// [T, H]
    inputs: Tensor,
    /// [T K, 1] The weight of each pair of a token and one of its experts.
    weights: Tensor,
    /// \[T K\] Those pairs sorted by expert. The ones of this rank's experts come first.
    pair_of_row: Tensor,
    /// The row at which each of this rank's experts ends, in i32.
    ends: Tensor,
    num_rows: i64,
}

/// Some neighbouring rows.
struct Round {
    is_first: bool,
    pairs: Tensor,
    tokens: Tensor,
    groups: RowGroups,
}

impl<'a> Gathered<'a> {
    /// Gathers `input` [N, H] with its `chosen` experts and their `weights` [N, K]. This rank has `own_experts`.
    pub fn new(
        peers: ExpertPeers<'a>,
        own_experts: &Range<i64>,
        input: &Tensor,
        chosen: &Tensor,
        weights: &Tensor,
    ) -> Result<Self> {
        let (num_own_tokens, per_token) = chosen.size2()?;
        // Experts are numbered from 1 here, so that the zeros of padding go to none.
        let routes = all_gather(peers, &Tensor::cat(&[weights, &(chosen + 1).to_kind(Kind::Float)], 1))?;
        let experts = routes.narrow(1, per_token, per_token).to_kind(Kind::Int64).reshape(-1) - (1 + own_experts.start);
        let num_experts = own_experts.end - own_experts.start;
        let (expert_of_row, pair_of_row) = experts.masked_fill(&experts.lt(0), num_experts).sort_stable(true, 0, false);
        let ends = Tensor::arange(num_experts, (Kind::Int64, input.device())).bucketize(&expert_of_row, true, true);
        Ok(Self {
            peers,
            num_own_tokens,
            per_token,
            inputs: all_gather(peers, input)?,
            weights: routes.narrow(1, 0, per_token).reshape([-1, 1]),
            pair_of_row,
            num_rows: to_vec::<i32>(&ends).last().map_or(0, |&end| end.into()),
            ends,
        })
    }

    /// The f32 outputs [N, H] of this rank's tokens, and the first projection of the first round.
    pub fn forward(&self, mlps: &Mlps<'_>) -> Result<(Tensor, Tensor)> {
        let mut outputs = Tensor::zeros(self.inputs.size(), (Kind::Float, self.inputs.device()));
        let mut kept = Tensor::empty([0], (self.inputs.kind(), self.inputs.device()));
        for Round { is_first, pairs, tokens, groups } in self.rounds() {
            let projected = mlps.project_up(self.inputs.index_select(0, &tokens), &groups);
            let rows = mlps.finish(&projected, &self.weights.index_select(0, &pairs), &groups);
            let _ = outputs.index_add_(0, &tokens, &rows.to_kind(Kind::Float));
            if is_first {
                kept = projected;
            }
        }
        Ok((self.sum_own_part(&outputs)?, kept))
    }

    /// Adds to the `gradients` of the two stacks. It returns the f32 gradients of this rank's inputs and weights.
    pub fn backward(
        &self,
        mlps: &Mlps<'_>,
        [d_up, d_down]: &mut [StackGradient; 2],
        kept: &Tensor,
        d_output: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        let d_outputs = all_gather(self.peers, d_output)?;
        let mut d_inputs = Tensor::zeros(self.inputs.size(), (Kind::Float, self.inputs.device()));
        let d_weights = self.weights.zeros_like();
        for Round { is_first, pairs, tokens, groups } in self.rounds() {
            let rows = || self.inputs.index_select(0, &tokens);
            let projected = if is_first { kept.shallow_clone() } else { mlps.project_up(rows(), &groups) };
            let row_weights = self.weights.index_select(0, &pairs);
            let d_rows = d_outputs.index_select(0, &tokens);
            let (d_projected, d_row_weights) = mlps.finish_backward(d_down, &projected, &row_weights, d_rows, &groups);
            drop(projected);
            let _ = d_weights.view(-1).index_copy_(0, &pairs, &d_row_weights);
            let d_rows = mlps.project_up_backward(d_up, rows(), d_projected, &groups);
            let _ = d_inputs.index_add_(0, &tokens, &d_rows.to_kind(Kind::Float));
        }
        Ok((self.sum_own_part(&d_inputs)?, self.sum_own_part(&d_weights.view([-1, self.per_token]))?))
    }

    fn rounds(&self) -> impl Iterator<Item = Round> {
        let first_end = self.num_rows.min(self.num_own_tokens * self.per_token);
        let most_rows = self.peers.most_tokens * self.per_token;
        let later_starts = (first_end..self.num_rows).step_by(most_rows as usize);
        let later = later_starts.map(move |start| (false, start..self.num_rows.min(start + most_rows)));
        [(true, 0..first_end)].into_iter().chain(later).filter(|(_, rows)| !rows.is_empty()).map(|(is_first, rows)| {
            let pairs = self.pair_of_row.slice(0, rows.start, rows.end, 1);
            let groups = RowGroups::new((&self.ends - rows.start).clamp(0, rows.end - rows.start), false);
            Round { is_first, tokens: pairs.divide_scalar_mode(self.per_token, "floor"), pairs, groups }
        })
    }

    /// The sum over all ranks of the rows of `all` [T, any width] that belong to this rank's tokens.
    fn sum_own_part(&self, all: &Tensor) -> Result<Tensor> {
        let process_group = self.peers.process_group;
        process_group.reduce_scatter("return tokens from their experts", all)?.wait()?;
        // A view would keep every rank's rows alive.
        Ok(process_group.part(all).narrow(0, 0, self.num_own_tokens).copy())
    }
}

/// [T, any width] Every rank's `own` rows, each filled up with zeros.
fn all_gather(peers: ExpertPeers<'_>, own: &Tensor) -> Result<Tensor> {
    let (num_rows, width) = own.size2()?;
    let all = Tensor::zeros([peers.most_tokens * peers.process_group.size() as i64, width], (own.kind(), own.device()));
    peers.process_group.part(&all).narrow(0, 0, num_rows).copy_(own);
    peers.process_group.all_gather("send tokens to their experts", &all)?.wait()?;
    Ok(all)
}
