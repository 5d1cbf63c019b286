//! A decoder layer. The caller supplies attention itself, over a KV cache or over a tree of tokens.
//!
//! Shapes: N tokens, H hidden size, I intermediate size, Q query heads, K key-value heads, D head size.
//! Where ranks split the layer, I, Q and K are this rank's.

use anyhow::{Result, anyhow};
use tch::{Kind, Tensor};
use tidepool_collective::ProcessGroup;
use tidepool_kernels::{CachePages, Heads, Kernels, Rotation};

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
    kv_heads: i64,
    head_dim: i64,
    process_group: ProcessGroup,
    kernels: Kernels,
}

/// The residual stream between layers, with the last update not yet added, so that the next norm's kernel can add it.
#[derive(Debug)]
pub struct Residual {
    /// [N, H] in f32.
    stream: Tensor,
    /// [N, H]
    update: Option<Tensor>,
}

impl Residual {
    /// One that starts as `stream`.
    pub fn new(stream: Tensor) -> Self {
        Self { stream, update: None }
    }

    /// The stream, with its update.
    pub fn into_sum(self) -> Tensor {
        match self.update {
            Some(update) => &self.stream + update,
            None => self.stream,
        }
    }

    /// The same, and its `norm`.
    fn normalise(self, norm: &RmsNorm) -> (Tensor, Tensor) {
        match self.update {
            Some(update) => norm.add_and_forward(&self.stream, &update),
            None => (self.stream.shallow_clone(), norm.forward(&self.stream)),
        }
    }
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
        let norm = |module| RmsNorm::view(network, buffers, module);
        let linear = |modules| Linear::view(network, buffers, modules);
        Self {
            input_layernorm: norm(INPUT_NORM),
            qkv_proj: linear(&QKV),
            qk_norms: architecture.qk_norm.then(|| QK_NORMS.map(norm)),
            o_proj: linear(&O_PROJ).summed_over(&network.process_group),
            post_attention_layernorm: norm(MLP_NORM),
            gate_up_proj: linear(&GATE_UP),
            down_proj: linear(&DOWN_PROJ).summed_over(&network.process_group),
            kv_heads: network.kv_heads(),
            head_dim: architecture.head_dim,
            process_group: network.process_group.clone(),
            kernels: network.kernels,
        }
    }

    /// The most that [`join_adapters`](Self::join_adapters) keeps for one layer. It takes twice that again as it works.
    pub fn joined_adapter_bytes(network: &Network) -> u64 {
        let (hidden, intermediate, qkv) = widths(network);
        let attended = (network.heads() * network.architecture.head_dim) as u64;
        let projections = [
            (QKV.len(), hidden + qkv),
            (O_PROJ.len(), attended + hidden),
            (GATE_UP.len(), hidden + 2 * intermediate),
            (DOWN_PROJ.len(), intermediate + hidden),
        ];
        let elements: u64 = projections.iter().map(|&(adapters, sides)| adapters as u64 * rank(network) * sides).sum();
        elements * network.element_bytes()
    }

    /// Copies its adapters into a form that takes fewer kernels. It can then only [`decode`](Self::decode).
    pub fn join_adapters(&mut self) {
        for projection in [&mut self.qkv_proj, &mut self.o_proj, &mut self.gate_up_proj, &mut self.down_proj] {
            projection.join_adapters();
        }
    }

    /// Advances the residual stream `input` [N, H]. `attend` gives [N, Q, D].
    pub fn forward(
        &self,
        input: Tensor,
        rotary: &Rotary,
        attend: impl FnOnce(&Heads) -> Result<Tensor>,
    ) -> Result<(Tensor, LayerActivations)> {
        let qkv = self.project_heads(self.input_layernorm.forward(&input));
        let attended = attend(&self.kernels.rotate(&qkv, self.rotation(rotary)))?.contiguous();
        let (middle, gate_up) = self.up_to_gate(&input, &attended)?;
        let output = &middle + self.mlp_update(&gate_up)?;
        Ok((output, LayerActivations { input, qkv, attended, middle, gate_up }))
    }

    /// The same for generation. Keys and values are written to `cache`, and then `attend` gets the queries.
    pub fn decode(
        &self,
        input: Residual,
        rotary: &Rotary,
        cache: CachePages<'_>,
        attend: impl FnOnce(&Tensor) -> Tensor,
    ) -> Result<Residual> {
        let (input, normed) = input.normalise(&self.input_layernorm);
        let queries = self.kernels.rotate_into_cache(&self.project_heads(normed), self.rotation(rotary), cache);
        let (middle, gate_up) = self.up_to_gate(&input, &attend(&queries).contiguous())?;
        Ok(Residual { stream: middle, update: Some(self.mlp_update(&gate_up)?) })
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
        let kernels = self.kernels;
        let d_gated = self.down_proj.backward(gradients, &kernels.swiglu(&gate_up), d_hidden);
        let normed = self.post_attention_layernorm.forward(&middle);
        let d_normed = self.gate_up_proj.backward(gradients, &normed, &kernels.swiglu_backward(&gate_up, &d_gated));
        self.norm_backward(&self.post_attention_layernorm, gradients, &middle, &d_normed, d_hidden)?;

        drop((d_gated, normed, d_normed));

        let rotation = self.rotation(rotary);
        let d_attended = self.o_proj.backward(gradients, &attended.flatten(1, 2), d_hidden);
        let d_heads = attend_backward(&kernels.rotate(&qkv, rotation), &attended, &d_attended.view_as(&attended))?;
        let d_norms = [0, 1].map(|part| self.qk_norms.as_ref()?[part].gradient(gradients));
        let d_qkv = kernels.rotate_backward(&qkv, rotation, &d_heads, d_norms);
        drop(d_heads);
        let normed = self.input_layernorm.forward(&input);
        let d_normed = self.qkv_proj.backward(gradients, &normed, &d_qkv.flatten(1, 2));
        self.norm_backward(&self.input_layernorm, gradients, &input, &d_normed, d_hidden)
    }

    /// [N, Q + 2K, D]
    fn project_heads(&self, normed: Tensor) -> Tensor {
        self.qkv_proj.forward(&normed).unflatten(1, [-1, self.head_dim])
    }

    /// From attention's output to the residual stream after it, and the inputs of the gate.
    fn up_to_gate(&self, input: &Tensor, attended: &Tensor) -> Result<(Tensor, Tensor)> {
        let update = self.sum(self.o_proj.forward(&attended.flatten(1, 2)))?;
        let (middle, normed) = self.post_attention_layernorm.add_and_forward(input, &update);
        drop(update);
        Ok((middle, self.gate_up_proj.forward(&normed)))
    }

    /// What the MLP adds to the residual stream.
    fn mlp_update(&self, gate_up: &Tensor) -> Result<Tensor> {
        self.sum(self.down_proj.forward(&self.kernels.swiglu(gate_up)))
    }

    /// Adds the gradient of the `input` of `norm` to `d_hidden`.
    fn norm_backward(
        &self,
        norm: &RmsNorm,
        gradients: &Buffers<'_>,
        input: &Tensor,
        d_normed: &Tensor,
        d_hidden: &mut Tensor,
    ) -> Result<()> {
        if self.process_group.is_alone() {
            norm.backward_into(gradients, input, d_normed, d_hidden);
        } else {
            *d_hidden += self.sum(norm.backward(gradients, input, d_normed))?;
        }
        Ok(())
    }

    /// What all the heads or columns add to the residual stream or its gradient, given what this rank's add.
    fn sum(&self, own: Tensor) -> Result<Tensor> {
        self.process_group.sum("add up a layer", own)
    }

    fn rotation<'a>(&'a self, rotary: &'a Rotary) -> Rotation<'a> {
        Rotation {
            cos: &rotary.cos,
            sin: &rotary.sin,
            norms: self.qk_norms.as_ref().map(|norms| norms.each_ref().map(|norm| &norm.weight)),
            eps: self.input_layernorm.eps,
            kv_heads: self.kv_heads,
        }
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
