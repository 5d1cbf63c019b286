//! A decoder layer. The caller supplies attention itself, over a KV cache or over a tree of tokens.
//!
//! Shapes: N tokens, H hidden size, I intermediate size, Q query heads, K key-value heads, D head size.
//! Where ranks split the layer, I, Q and K are this rank's.

use anyhow::{Result, anyhow};
use tch::{Kind, Tensor};
use tidepool_collective::Team;
use tidepool_torch::{swiglu, swiglu_backward};

use crate::layout::{DOWN_PROJ, GATE_UP, INPUT_NORM, MLP_NORM, O_PROJ, QK_NORMS, QKV};
use crate::operations::{Linear, RmsNorm};
use crate::{Buffers, Network, Rotary};

/// Views of one layer's parameters.
#[derive(Debug)]
pub struct Layer {
    input_layernorm: RmsNorm,
    qkv_proj: Linear,
    qk_norms: Option<[RmsNorm; 2]>,
    o_proj: Linear,
    post_attention_layernorm: RmsNorm,
    gate_up_proj: Linear,
    down_proj: Linear,
    /// Q, K and K.
    head_counts: [i64; 3],
    head_dim: i64,
    team: Team,
}

/// The inputs of attention, or their gradients.
#[derive(Debug)]
pub struct Heads {
    /// [N, Q, D]
    pub queries: Tensor,
    /// [N, K, D]
    pub keys: Tensor,
    /// [N, K, D]
    pub values: Tensor,
}

/// What a layer's forward pass saves for its backward pass. Norms, rotations and the gate are cheaper to redo.
#[derive(Debug)]
pub struct LayerActivations {
    /// [N, H]
    input: Tensor,
    /// [N, Q + 2K, D]
    qkv: Tensor,
    /// [N, Q, D]
    attended: Tensor,
    /// [N, H]
    middle: Tensor,
    /// [N, 2I]
    gate_up: Tensor,
}

impl LayerActivations {
    /// Their size for each token.
    pub fn bytes_per_token(network: &Network) -> u64 {
        let shape = &network.architecture;
        let narrow = 2 * (network.heads() + network.kv_heads()) * shape.head_dim + 2 * network.mlp_width();
        2 * shape.hidden_size as u64 * size_of::<f32>() as u64 + narrow as u64 * network.element_bytes()
    }

    /// As a device stores them.
    pub fn into_tensors(self) -> Vec<Tensor> {
        vec![self.input, self.qkv, self.attended, self.middle, self.gate_up]
    }

    /// The inverse of [`into_tensors`](Self::into_tensors).
    pub fn from_tensors(tensors: Vec<Tensor>) -> Result<Self> {
        let [input, qkv, attended, middle, gate_up] =
            tensors.try_into().map_err(|_| anyhow!("not a layer's activations"))?;
        Ok(Self { input, qkv, attended, middle, gate_up })
    }
}

impl Layer {
    /// The most that [`forward`](Self::forward) holds for each token, beside its activations.
    pub fn forward_scratch_per_token(network: &Network) -> u64 {
        let (hidden, intermediate, qkv) = widths(network);
        // The MLP's gate and its output, or the heads as they are rotated and attended, then the new residual stream.
        ((intermediate + 2 * hidden).max(4 * qkv) + hidden + 2 * rank(network)) * size_of::<f32>() as u64
    }

    /// The same for [`backward`](Self::backward).
    pub fn backward_scratch_per_token(network: &Network) -> u64 {
        let (hidden, intermediate, qkv) = widths(network);
        // The gate's gradients take three rows, and a fourth for libtorch's operators, which the CPU's kernel does without.
        let gate_rows = if network.kind == Kind::Float && !network.is_on_gpu { 3 } else { 4 };
        ((gate_rows * intermediate + 2 * hidden).max(6 * qkv + 4 * hidden) + 4 * rank(network))
            * size_of::<f32>() as u64
    }

    /// Views one layer's weights and adapters.
    pub fn view(network: &Network, buffers: &Buffers<'_>) -> Self {
        let architecture = &network.architecture;
        let norm = |module| RmsNorm::view(architecture, buffers, module);
        let linear = |modules| Linear::view(network, buffers, modules);
        let (heads, kv_heads) = (network.heads(), network.kv_heads());
        Self {
            input_layernorm: norm(INPUT_NORM),
            qkv_proj: linear(&QKV),
            qk_norms: architecture.qk_norm.then(|| QK_NORMS.map(norm)),
            o_proj: linear(&O_PROJ).summed_over(&network.team),
            post_attention_layernorm: norm(MLP_NORM),
            gate_up_proj: linear(&GATE_UP),
            down_proj: linear(&DOWN_PROJ).summed_over(&network.team),
            head_counts: [heads, kv_heads, kv_heads],
            head_dim: architecture.head_dim,
            team: network.team.clone(),
        }
    }

    /// Advances the residual stream `input` [N, H]. `attend` gives [N, Q, D].
    pub fn forward(
        &self,
        input: Tensor,
        rotary: &Rotary,
        attend: impl FnOnce(&Heads) -> Result<Tensor>,
    ) -> Result<(Tensor, LayerActivations)> {
        let qkv = self.qkv_proj.forward(&self.input_layernorm.forward(&input)).unflatten(1, [-1, self.head_dim]);
        let attended = attend(&self.heads(&qkv, rotary))?.contiguous();
        let middle = &input + self.sum(self.o_proj.forward(&attended.flatten(1, 2)))?;
        let gate_up = self.gate_up_proj.forward(&self.post_attention_layernorm.forward(&middle));
        let output = &middle + self.sum(self.down_proj.forward(&swiglu(&gate_up)))?;
        Ok((output, LayerActivations { input, qkv, attended, middle, gate_up }))
    }

    /// Adds to `gradients`, and turns `d_hidden` from the gradient of the output into that of the input.
    ///
    /// `attend_backward` gets attention's inputs, its output, and the gradient of its output.
    pub fn backward(
        &self,
        gradients: &Buffers<'_>,
        saved: LayerActivations,
        rotary: &Rotary,
        d_hidden: &mut Tensor,
        attend_backward: impl FnOnce(&Heads, &Tensor, &Tensor) -> Result<Heads>,
    ) -> Result<()> {
        let LayerActivations { input, qkv, attended, middle, gate_up } = saved;
        let d_gated = self.down_proj.backward(gradients, &swiglu(&gate_up), d_hidden);
        let normed = self.post_attention_layernorm.forward(&middle);
        let d_normed = self.gate_up_proj.backward(gradients, &normed, &swiglu_backward(&gate_up, &d_gated));
        *d_hidden += self.sum(self.post_attention_layernorm.backward(gradients, &middle, &d_normed))?;

        drop((d_gated, normed, d_normed));

        let d_attended = self.o_proj.backward(gradients, &attended.flatten(1, 2), d_hidden);
        let d_heads = attend_backward(&self.heads(&qkv, rotary), &attended, &d_attended.view_as(&attended))?;
        let d_qkv = self.heads_backward(gradients, &qkv, rotary, d_heads);
        let normed = self.input_layernorm.forward(&input);
        let d_normed = self.qkv_proj.backward(gradients, &normed, &d_qkv.flatten(1, 2));
        *d_hidden += self.sum(self.input_layernorm.backward(gradients, &input, &d_normed))?;
        Ok(())
    }

    /// What all the heads or columns add to the residual stream or its gradient, given what this rank's add.
    fn sum(&self, own: Tensor) -> Result<Tensor> {
        self.team.sum("add up a layer", own)
    }

    fn heads(&self, qkv: &Tensor, rotary: &Rotary) -> Heads {
        let parts = qkv.split_with_sizes(self.head_counts, 1);
        let [queries, keys] = [0, 1].map(|part| {
            let normed = self.qk_norms.as_ref().map(|norms| norms[part].forward(&parts[part]));
            rotary.forward(normed.as_ref().unwrap_or(&parts[part])).to_kind(qkv.kind())
        });
        Heads { queries, keys, values: parts[2].shallow_clone() }
    }

    fn heads_backward(&self, gradients: &Buffers<'_>, qkv: &Tensor, rotary: &Rotary, d_heads: Heads) -> Tensor {
        let mut d_parts =
            [rotary.backward(&d_heads.queries), rotary.backward(&d_heads.keys), d_heads.values.to_kind(Kind::Float)];
        if let Some(norms) = &self.qk_norms {
            let parts = qkv.split_with_sizes(self.head_counts, 1);
            for part in 0..2 {
                d_parts[part] = norms[part].backward(gradients, &parts[part], &d_parts[part]);
            }
        }
        Tensor::cat(&d_parts, 1)
    }
}

/// H, I and (Q + 2K) D.
fn widths(network: &Network) -> (u64, u64, u64) {
    let qkv = (network.heads() + 2 * network.kv_heads()) * network.architecture.head_dim;
    (network.architecture.hidden_size as u64, network.mlp_width() as u64, qkv as u64)
}

fn rank(network: &Network) -> u64 {
    network.lora.as_ref().map_or(0, |lora| lora.rank as u64)
}
