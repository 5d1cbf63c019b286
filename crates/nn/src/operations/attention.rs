//! Grouped-query attention with rotary positions, over all earlier tokens or over a sliding window of them.
//!
//! This operation normalises, rotates and scales the heads. Its caller [does the attending](Mixing).
//!
//! Shapes: N tokens, Q query heads, K key-value heads, D head size. Where ranks split them, Q and K are this rank's.

use anyhow::{Context, Result, bail};
use tch::{Kind, Tensor};
use tidepool_kernels::{Heads, Rotation};
use tidepool_torch::share_beside_sink;

use super::columns::Columns;
use super::linear::Projection;
use super::norm::Norm;
use super::query_key_norm::WholeWidthNorm;
use crate::graph::{Graph, Value};
use crate::mixer::{AttentionShape, Mixer, Mixing};
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Keeps, Operation, Shape};
use crate::parameter::{Parameter, ParameterRole};
use crate::rope::{Rope, Rotary};

/// How queries and keys are normalised before they are rotated, by the modules `q_norm` and `k_norm`.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum QueryKeyNorm {
    /// Each head on its own, as in Qwen3 and Gemma.
    PerHead(Norm),
    /// All the heads of a token together, as in OLMo.
    WholeWidth(Norm),
}

/// The settings of attention, whose modules are `q_proj`, `k_proj`, `v_proj` and `o_proj`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Attention {
    /// The number of query heads.
    pub heads: i64,
    /// The number of key-value heads.
    pub kv_heads: i64,
    /// The size of a head.
    pub head_dim: i64,
    /// How positions rotate queries and keys.
    pub rope: Rope,
    /// With a sliding window, how many tokens a token sees, itself included.
    pub window: Option<usize>,
    /// The factor on the scores, if it is not one over the square root of the head size.
    pub scale: Option<f64>,
    /// The norms of queries and keys, if they have any.
    pub query_key_norm: Option<QueryKeyNorm>,
    /// Whether the projections to queries, keys and values have biases.
    pub has_qkv_bias: bool,
    /// Whether the output projection has one.
    pub has_output_bias: bool,
    /// Whether the checkpoint has one `qkv_proj` in place of the first three modules.
    pub is_fused: bool,
    /// Whether `q_proj` gives a gate after each head's query, whose sigmoid scales that head's output.
    pub is_gated: bool,
    /// Whether each head has a learned score in `sinks`, which takes a share of its softmax and has no value.
    pub has_sinks: bool,
}

impl Attention {
    /// Attention over all earlier tokens, with no norms and no biases.
    pub fn new(heads: i64, kv_heads: i64, head_dim: i64, rope: Rope) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            rope,
            window: None,
            scale: None,
            query_key_norm: None,
            has_qkv_bias: false,
            has_output_bias: false,
            is_fused: false,
            is_gated: false,
            has_sinks: false,
        }
    }

    /// The same attention with another window, or none.
    #[must_use]
    pub fn with_window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }

    /// The same attention with another rope.
    #[must_use]
    pub fn with_rope(self, rope: Rope) -> Self {
        Self { rope, ..self }
    }
}

impl Graph {
    /// Attends, from the projections of `input` to the output projection, with the modules within `module`.
    pub fn attention(&mut self, module: &str, input: Value, attention: &Attention) -> Value {
        let Attention { heads, kv_heads, head_dim, ref rope, .. } = *attention;
        let heads_fit = kv_heads > 0 && heads % kv_heads == 0 && head_dim % 2 == 0 && rope.rotary_dim() <= head_dim;
        self.require(heads_fit && attention.window != Some(0), || format!("`{module}` cannot have these heads"));
        self.split_evenly(kv_heads, "key-value head(s)");

        let name = |part: &str| format!("{module}.{part}");
        let widths = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim];
        let projected_widths = [widths[0] * (1 + i64::from(attention.is_gated)), widths[1], widths[2]];
        let projections = if attention.is_fused {
            vec![Projection::fused(name("qkv_proj"), projected_widths)]
        } else {
            let parts = ["q_proj", "k_proj", "v_proj"].into_iter().zip(projected_widths);
            parts.map(|(part, width)| Projection::new(name(part), width)).collect()
        };
        let mut qkv = self.split_linear(&projections, input, attention.has_qkv_bias);
        let mut gate = None;
        if attention.is_gated {
            let of_each_head = |picked| Columns::of_each_group(0..projected_widths[0], 2 * head_dim, picked);
            let keys_and_values = Columns::all_of(projected_widths[0]..self.shape(qkv).width);
            gate = Some(self.columns(qkv, [of_each_head(head_dim..2 * head_dim)]));
            qkv = self.columns(qkv, [of_each_head(0..head_dim), keys_and_values]);
        }

        let mut head_norm = None;
        let mut parameters = Vec::new();
        match attention.query_key_norm {
            None => {}
            Some(QueryKeyNorm::PerHead(norm)) => {
                head_norm = Some(norm);
                parameters.extend(["q_norm", "k_norm"].map(|part| self.parameter(norm.weight(&name(part), head_dim))));
            }
            Some(QueryKeyNorm::WholeWidth(norm)) => {
                let weights = [("q_norm", widths[0]), ("k_norm", widths[1])]
                    .map(|(part, width)| self.parameter(norm.weight(&name(part), width).split_along(0)));
                qkv = self.apply(WholeWidthNorm(norm), &[qkv], &weights);
            }
        }

        if attention.has_sinks {
            parameters.push(self.parameter(Parameter::new(name("sinks"), [heads], ParameterRole::Bias).split_along(0)));
        }

        // A window that no sequence can outgrow would only cost time.
        let window = attention.window.filter(|&window| window < rope.max_positions);
        let shape = AttentionShape { heads, kv_heads, head_dim, window, cached_width: None };
        let operation = RotaryAttention {
            mixer: Mixer { shape, rope: rope.clone() },
            head_norm,
            has_sinks: attention.has_sinks,
            query_factor: attention.scale.map_or(1.0, |scale| scale * (head_dim as f64).sqrt()),
        };
        let mut attended = self.apply(operation, &[qkv], &parameters);
        if let Some(gate) = gate {
            attended = self.sigmoid_gate(attended, gate);
        }
        self.linear(&name("o_proj"), attended, self.shape(input).width, attention.has_output_bias)
    }
}

/// From [N, (Q + 2K) D] to [N, Q D]. Its parameters are the weights of any norms of the heads, and then any sinks.
#[derive(Debug)]
struct RotaryAttention {
    mixer: Mixer,
    head_norm: Option<Norm>,
    has_sinks: bool,
    /// Every kernel of attention divides its scores by the square root of D. This factor makes that the model's scale.
    query_factor: f64,
}

impl RotaryAttention {
    /// Views [N, heads D] as [N, heads, D].
    fn by_head(&self, tokens: &Tensor) -> Tensor {
        tokens.unflatten(1, [-1, self.mixer.shape.head_dim])
    }

    fn rotation<'a>(&self, call: &Call<'a>, rotary: &'a Rotary) -> Rotation<'a> {
        Rotation {
            cos: &rotary.cos,
            sin: &rotary.sin,
            norms: self.head_norm.map(|_| [&call.parameters[0], &call.parameters[1]]),
            eps: self.head_norm.map_or(0.0, |norm| norm.eps),
            kv_heads: self.mixer.shape.split_among(call.compute.process_group.size()).kv_heads,
        }
    }

    fn sinks(&self, call: &Call<'_>) -> Option<Tensor> {
        call.parameters.last().filter(|_| self.has_sinks).map(|sinks| sinks.to_kind(Kind::Float))
    }

    /// Applies the factor to queries, or to their gradient.
    fn scale(&self, queries: &mut Tensor) {
        if self.query_factor as f32 != 1.0 {
            *queries *= self.query_factor;
        }
    }

    fn heads(&self, call: &Call<'_>, rotary: &Rotary) -> Heads {
        let mut heads = call.compute.kernels.rotate(&self.by_head(&call.inputs[0]), self.rotation(call, rotary));
        self.scale(&mut heads.queries);
        heads
    }
}

impl Operation for RotaryAttention {
    fn output(&self, inputs: &[Shape]) -> Shape {
        Shape { width: self.mixer.shape.heads * self.mixer.shape.head_dim, ..inputs[0] }
    }

    fn mixer(&self) -> Option<&Mixer> {
        Some(&self.mixer)
    }

    fn prepare(&self, parameters: &mut [Tensor]) {
        if let Some(norm) = self.head_norm {
            norm.prepare(&mut parameters[..2]);
        }
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let attended = match call.context.mixing {
            Mixing::Tree(rotary, tree) => {
                let (mut attended, log_totals) = tree.forward(&self.heads(call, rotary))?;
                call.saved.push(log_totals);
                if let Some(sinks) = self.sinks(call) {
                    let kept_share = share_beside_sink(&tree.by_query(&call.saved[0])?, &sinks).unsqueeze(2);
                    attended *= &kept_share;
                    call.saved.push(kept_share);
                }
                attended
            }
            Mixing::Cache(rotary, cache) => {
                let qkv = self.by_head(&call.inputs[0]);
                let mut queries =
                    call.compute.kernels.rotate_into_cache(&qkv, self.rotation(call, rotary), cache.pages);
                self.scale(&mut queries);
                (cache.attend)(&queries, self.sinks(call).as_ref())
            }
            _ => bail!("attention was given nothing to attend to"),
        };
        Ok(attended.contiguous().flatten(1, 2))
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let Mixing::Tree(rotary, tree) = call.context.mixing else { bail!("attention runs backward only over a tree") };
        let attended = self.by_head(call.output.as_ref().context("attention's output was not kept")?);
        let mut d_attended = self.by_head(&gradients.output.to_kind(attended.kind()));
        if let Some(kept_share) = call.saved.get(1) {
            if let Some(mut d_sinks) = gradients.parameters.pop().flatten() {
                let d_log_share = (attended.to_kind(Kind::Float) * &d_attended).sum_dim_intlist(2, true, Kind::Float);
                d_sinks += (d_log_share * (kept_share - 1.0)).sum_dim_intlist(&[0, 2][..], false, Kind::Float);
            }
            // Given this and the output beside the sinks, the backward pass of plain attention is exact.
            d_attended = d_attended.copy().g_mul_(kept_share);
        }
        let mut d_heads = tree.backward(&self.heads(call, rotary), &attended, &call.saved[0], &d_attended)?;
        self.scale(&mut d_heads.queries);

        let d_norms = [0, 1].map(|index| gradients.parameters.get_mut(index)?.take());
        let qkv = self.by_head(&call.inputs[0]);
        let d_qkv = call.compute.kernels.rotate_backward(&qkv, self.rotation(call, rotary), &d_heads, d_norms);
        Ok(vec![d_qkv.flatten(1, 2)])
    }

    fn keeps(&self) -> Keeps {
        Keeps { inputs: true, output: true, saved: 1 + usize::from(self.has_sinks) }
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        let shape = self.mixer.shape.split_among(compute.process_group.size());
        // The heads are held in f32 as they are normalised, rotated and attended, and so are their gradients.
        let heads_bytes = inputs[0].own_width(compute) * F32_BYTES;
        let mut cost = Cost::per_token(4 * heads_bytes, 5 * heads_bytes);
        cost.saved_bytes = (self.keeps().saved as i64 * shape.heads) as u64 * F32_BYTES;
        cost.backward_bytes += u64::from(self.has_sinks) * heads_bytes;
        cost.prepared_bytes = self.head_norm.map_or(0, |norm| norm.prepared_bytes(2 * shape.head_dim as u64, compute));
        cost
    }
}
