//! The operations that layers are made of.
//!
//! A `backward` takes the gradient of the output, adds to the gradients of the parameters, if they are trained,
//! and returns the gradient of the input.
//!
//! Shapes: N tokens, H hidden size, D head size, V vocabulary.

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tidepool_collective::ProcessGroup;
use tidepool_kernels::Kernels;
use tidepool_torch::{linear, matmul, upload};

use crate::adapter::{Adapter, JoinedAdapters};
use crate::layout::EMBED_TOKENS;
use crate::{Buffers, Network, Rope};

/// The token embeddings, or this rank's rows of them.
#[derive(Debug)]
pub struct Embedding {
    weight: Tensor,
    first_row: i64,
    padding_row: Option<i64>,
    process_group: ProcessGroup,
}

impl Embedding {
    /// Views the embeddings, or their gradient.
    pub fn view(Network { architecture, process_group, .. }: &Network, buffers: &Buffers<'_>) -> Self {
        let weight = buffers.get(&[EMBED_TOKENS], "weight").expect("the shard has embeddings");
        let padding_row = architecture.pad_token_id.map(|id| if id < 0 { id + architecture.vocab_size } else { id });
        Self {
            weight,
            first_row: process_group.share(architecture.vocab_size).start,
            padding_row,
            process_group: process_group.clone(),
        }
    }

    /// From tokens \[N\] to the residual stream [N, H].
    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        if self.process_group.is_alone() {
            return Ok(self.weight.index_select(0, tokens).to_kind(Kind::Float));
        }
        let (rows, is_elsewhere) = self.locate(tokens);
        let own = self.weight.index_select(0, &rows).to_kind(Kind::Float).masked_fill_(&is_elsewhere.unsqueeze(1), 0);
        self.process_group.sum("embed tokens", own)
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
        let is_last = self.process_group.index() + 1 == self.process_group.size();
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
    /// What takes the place of `adapters` after [`join_adapters`](Self::join_adapters).
    joined: Option<JoinedAdapters>,
    kernels: Kernels,
}

impl Linear {
    pub fn view(network: &Network, buffers: &Buffers<'_>, modules: &'static [&'static str]) -> Self {
        let weight = buffers.get(modules, "weight").expect("the shard has this projection");
        let adapters = network.lora.iter().flat_map(|lora| Adapter::view_all(lora, buffers, modules)).collect();
        Self { modules, weight, bias: buffers.get(modules, "bias"), adapters, joined: None, kernels: network.kernels }
    }

    /// For a projection whose outputs `process_group` sums, so that only one member may add the bias.
    pub fn summed_over(self, process_group: &ProcessGroup) -> Self {
        Self { bias: self.bias.filter(|_| process_group.index() == 0), ..self }
    }

    /// Makes the adapters two products in all. It is for many forward passes, with no update or backward pass between.
    pub fn join_adapters(&mut self) {
        self.joined = JoinedAdapters::new(&std::mem::take(&mut self.adapters), &self.weight);
    }

    pub fn forward(&self, input: &Tensor) -> Tensor {
        let mut output = match &self.bias {
            // cuBLAS adds the bias as it writes the product.
            Some(bias) if input.device().is_cuda() => bias.addmm(input, &self.weight.tr()),
            Some(bias) => linear(input, &self.weight).g_add_(bias),
            None => linear(input, &self.weight),
        };
        self.adapters.iter().for_each(|adapter| adapter.forward(input, &output));
        if let Some(joined) = &self.joined {
            joined.forward(input, &mut output);
        }
        output
    }

    pub fn backward(&self, gradients: &Buffers<'_>, input: &Tensor, d_output: &Tensor) -> Tensor {
        let d_output = d_output.to_kind(self.weight.kind());
        if let Some(mut d_weight) = gradients.get(self.modules, "weight") {
            self.kernels.add_product(&mut d_weight, &d_output.tr(), input);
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
    pub weight: Tensor,
    pub eps: f64,
    kernels: Kernels,
}

impl RmsNorm {
    pub fn view(network: &Network, buffers: &Buffers<'_>, module: &'static str) -> Self {
        let weight = buffers.get(&[module], "weight").expect("the shard has this norm");
        Self { module, weight, eps: network.architecture.rms_norm_eps, kernels: network.kernels }
    }

    /// Normalises the f32 `input` [N, H]. The output has the weights' type.
    pub fn forward(&self, input: &Tensor) -> Tensor {
        self.kernels.rms_norm(input, &self.weight, self.eps)
    }

    /// The sum of `stream` and `update`, and the norm of that.
    pub fn add_and_forward(&self, stream: &Tensor, update: &Tensor) -> (Tensor, Tensor) {
        self.kernels.add_rms_norm(stream, update, &self.weight, self.eps)
    }

    pub fn backward(&self, gradients: &Buffers<'_>, input: &Tensor, d_output: &Tensor) -> Tensor {
        self.kernels.rms_norm_gradient(input, &self.weight, self.eps, d_output, self.gradient(gradients))
    }

    /// The same, where the gradient of the input is added to `d_input`.
    pub fn backward_into(&self, gradients: &Buffers<'_>, input: &Tensor, d_output: &Tensor, d_input: &mut Tensor) {
        self.kernels.add_rms_norm_gradient(input, &self.weight, self.eps, d_output, d_input, self.gradient(gradients));
    }

    /// The gradient of its weight, if that is trained.
    pub fn gradient(&self, gradients: &Buffers<'_>) -> Option<Tensor> {
        gradients.get(&[self.module], "weight")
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
    /// The inverse frequencies of `rope` on `device`, as [`new`](Self::new) takes them.
    pub fn frequencies(rope: &Rope, device: Device) -> Tensor {
        upload(&Tensor::from_slice(&rope.inverse_frequencies), device)
    }

    /// The rotations of `positions` \[N\].
    pub fn new(rope: &Rope, frequencies: &Tensor, positions: &Tensor) -> Self {
        let angles = positions.to_kind(Kind::Float).view([-1, 1, 1]) * frequencies;
        let (cos, sin) = (angles.cos() * rope.attention_factor, angles.sin() * rope.attention_factor);
        Self { cos: Tensor::cat(&[&cos, &cos], -1), sin: Tensor::cat(&[-&sin, sin], -1) }
    }
}
