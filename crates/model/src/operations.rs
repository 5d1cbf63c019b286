//! The operations that layers are made of.
//!
//! A `backward` takes the gradient of the output, adds to the gradients of the parameters, if they are trained,
//! and returns the gradient of the input.
//!
//! Shapes: N tokens, H hidden size, D head size, V vocabulary.

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_collective::Team;
use tidepool_torch::{add_matmul, linear, matmul, rms_norm, rms_norm_backward, rotate};

use crate::layout::EMBED_TOKENS;
use crate::lora::Adapter;
use crate::{Architecture, Buffers, Network, Rope};

/// The token embeddings, or this rank's rows of them.
#[derive(Debug)]
pub struct Embedding {
    weight: Tensor,
    first_row: i64,
    padding_row: Option<i64>,
    team: Team,
}

impl Embedding {
    /// Views the embeddings, or their gradient.
    pub fn view(Network { architecture, team, .. }: &Network, buffers: &Buffers<'_>) -> Self {
        let weight = buffers.get(&[EMBED_TOKENS], "weight").expect("the shard has embeddings");
        let padding_row = architecture.pad_token_id.map(|id| if id < 0 { id + architecture.vocab_size } else { id });
        Self { weight, first_row: team.share(architecture.vocab_size).start, padding_row, team: team.clone() }
    }

    /// From tokens \[N\] to the residual stream [N, H].
    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let (rows, is_elsewhere) = self.locate(tokens);
        let own = self.weight.index_select(0, &rows).to_kind(Kind::Float).masked_fill_(&is_elsewhere.unsqueeze(1), 0);
        self.team.sum("embed tokens", own)
    }

    /// Adds to this view of the gradient buffer. It needs no weights.
    pub fn accumulate(&mut self, tokens: &Tensor, d_output: &Tensor) {
        let (rows, is_elsewhere) = self.locate(tokens);
        // As in transformers, looking up the padding token trains nothing, even where it is also a real token.
        let is_skipped =
            self.padding_row.iter().fold(is_elsewhere, |skipped, &row| skipped.logical_or(&tokens.eq(row)));
        let _ = self.weight.index_add_(0, &rows, &d_output.masked_fill(&is_skipped.unsqueeze(1), 0));
    }

    /// Each token's row here, and whether another rank has it instead. One that no rank has stays out of range.
    fn locate(&self, tokens: &Tensor) -> (Tensor, Tensor) {
        let is_last = self.team.index() + 1 == self.team.size();
        let (rows, end) = (tokens - self.first_row, if is_last { i64::MAX } else { self.weight.size()[0] });
        let is_elsewhere = rows.lt(0).logical_or(&rows.ge(end));
        (rows.masked_fill(&is_elsewhere, 0), is_elsewhere)
    }
}

/// Projections of one input, computed as one.
#[derive(Debug)]
pub(crate) struct Linear {
    modules: &'static [&'static str],
    weight: Tensor,
    bias: Option<Tensor>,
    adapters: Vec<Adapter>,
}

impl Linear {
    pub fn view(network: &Network, buffers: &Buffers<'_>, modules: &'static [&'static str]) -> Self {
        let weight = buffers.get(modules, "weight").expect("the shard has this projection");
        let adapters = network.lora.iter().flat_map(|lora| Adapter::view_all(lora, buffers, modules)).collect();
        Self { modules, weight, bias: buffers.get(modules, "bias"), adapters }
    }

    /// For a projection whose outputs `team` sums, so that only one member may add the bias.
    pub fn summed_over(self, team: &Team) -> Self {
        Self { bias: self.bias.filter(|_| team.index() == 0), ..self }
    }

    pub fn forward(&self, input: &Tensor) -> Tensor {
        let mut output = linear(input, &self.weight);
        if let Some(bias) = &self.bias {
            output += bias;
        }
        self.adapters.iter().for_each(|adapter| adapter.forward(input, &output));
        output
    }

    pub fn backward(&self, gradients: &Buffers<'_>, input: &Tensor, d_output: &Tensor) -> Tensor {
        let d_output = d_output.to_kind(self.weight.kind());
        if let Some(mut d_weight) = gradients.get(self.modules, "weight") {
            add_matmul(&mut d_weight, &d_output.tr(), input);
        }
        if let Some(mut d_bias) = self.bias.as_ref().and_then(|_| gradients.get(self.modules, "bias")) {
            d_bias += d_output.sum_dim_intlist(0, false, Kind::Float);
        }
        let mut d_input = matmul(&d_output, &self.weight);
        self.adapters.iter().for_each(|adapter| adapter.backward(gradients, input, &d_output, &mut d_input));
        d_input
    }
}

#[derive(Debug)]
pub(crate) struct RmsNorm {
    module: &'static str,
    weight: Tensor,
    eps: f64,
}

impl RmsNorm {
    pub fn view(architecture: &Architecture, buffers: &Buffers<'_>, module: &'static str) -> Self {
        let weight = buffers.get(&[module], "weight").expect("the shard has this norm");
        Self { module, weight, eps: architecture.rms_norm_eps }
    }

    /// Normalises the last axis in f32. The output has the weights' type.
    pub fn forward(&self, input: &Tensor) -> Tensor {
        rms_norm(input, &self.weight, self.eps)
    }

    pub fn backward(&self, gradients: &Buffers<'_>, input: &Tensor, d_output: &Tensor) -> Tensor {
        rms_norm_backward(input, &self.weight, self.eps, d_output, gradients.get(&[self.module], "weight"))
    }
}

/// The rotations of some tokens' positions.
#[derive(Debug)]
pub struct Rotary {
    /// [N, 1, D]
    pub cos: Tensor,
    /// [N, 1, D], negated in its first half.
    pub sin: Tensor,
}

impl Rotary {
    /// The rotations of `positions` \[N\].
    pub fn new(rope: &Rope, positions: &Tensor) -> Self {
        let frequencies = Tensor::from_slice(&rope.inverse_frequencies).to_device(positions.device());
        let angles = positions.to_kind(Kind::Float).view([-1, 1, 1]) * frequencies;
        let (cos, sin) = (angles.cos() * rope.attention_factor, angles.sin() * rope.attention_factor);
        Self { cos: Tensor::cat(&[&cos, &cos], -1), sin: Tensor::cat(&[-&sin, sin], -1) }
    }

    /// Rotates `heads` [N, heads, D], giving f32.
    pub(crate) fn forward(&self, heads: &Tensor) -> Tensor {
        rotate(heads, &self.cos, &self.sin)
    }

    pub(crate) fn backward(&self, d_output: &Tensor) -> Tensor {
        rotate(d_output, &self.cos, &-&self.sin)
    }
}
