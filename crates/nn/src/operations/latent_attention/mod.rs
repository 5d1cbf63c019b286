//! Multi-head latent attention, as in DeepSeek-V3. Keys and values are projected from one short vector for each token.
//!
//! Training [expands](expanded) that *latent* into heads. Generation caches only the latent, and [absorbs](absorbed) the
//! projection into the queries and the output. Positions are in a few more dimensions, of which all heads share a key.
//!
//! Shapes: N tokens, Q heads on this rank, L latent width, and of a head's dimensions: P plain, R rotated, V of a value.

mod absorbed;
mod expanded;

use anyhow::{Result, bail};
use tch::Tensor;
use tidepool_torch::rotate;

use super::columns::Columns;
use super::linear::Projection;
use super::norm::Norm;
use crate::config::{ConfigFile, RopeOptions};
use crate::graph::{Graph, Value};
use crate::mixer::{AttentionShape, Mixer, Mixing};
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Keeps, Operation, Shape};
use crate::rope::{Rope, Rotary};

/// The norms of the latents take no setting.
const LATENT_EPS: f64 = 1e-6;

/// The settings of latent attention.
#[derive(Debug, Clone)]
pub struct LatentAttention {
    heads: i64,
    /// The width of the queries' own latent, if they are not projected directly.
    query_rank: Option<i64>,
    latent_width: i64,
    plain_dim: i64,
    value_dim: i64,
    rope: Rope,
    /// Whether rope pairs neighbouring dimensions.
    is_interleaved: bool,
    has_bias: bool,
}

impl ConfigFile {
    /// The latent attention with so many `heads` that the file describes, under DeepSeek's keys.
    pub fn latent_attention(&mut self, heads: i64, default_theta: f64) -> Result<LatentAttention> {
        const WIDEST: i64 = 1 << 14;
        let rotary_dim = self.size("qk_rope_head_dim", WIDEST)?;
        if rotary_dim % 2 != 0 {
            return Err(self.refusal("qk_rope_head_dim", "must be even"));
        }
        let has_query_latent = self.optional::<i64>("q_lora_rank")?.is_some();
        Ok(LatentAttention {
            heads,
            query_rank: has_query_latent.then(|| self.size("q_lora_rank", WIDEST)).transpose()?,
            latent_width: self.size("kv_lora_rank", WIDEST)?,
            plain_dim: self.size("qk_nope_head_dim", WIDEST)?,
            value_dim: self.size("v_head_dim", WIDEST)?,
            rope: self.rope(RopeOptions::new(rotary_dim, default_theta))?,
            is_interleaved: self.flag("rope_interleave")?,
            has_bias: self.flag("attention_bias")?,
        })
    }
}

impl LatentAttention {
    /// P + R
    fn query_dim(&self) -> i64 {
        self.plain_dim + self.rope.rotary_dim()
    }
}

impl Graph {
    /// Attends, from the projections of `input` to the output projection, with the modules within `module`.
    pub fn latent_attention(&mut self, module: &str, input: Value, attention: &LatentAttention) -> Value {
        let LatentAttention { heads, latent_width, plain_dim, value_dim, has_bias, .. } = *attention;
        self.split_evenly(heads, "head(s)");
        let name = |part: &str| format!("{module}.{part}");
        let norm = Norm::new(LATENT_EPS);

        let (query_module, query_input) = match attention.query_rank {
            Some(rank) => {
                let latent = self.linear(&name("q_a_proj"), input, rank, has_bias);
                ("q_b_proj", self.rms_norm(&name("q_a_layernorm"), latent, norm))
            }
            None => ("q_proj", input),
        };
        let query_projection = Projection::new(name(query_module), heads * attention.query_dim());
        let queries = self.split_linear(&[query_projection], query_input, false);

        let cached_width = latent_width + attention.rope.rotary_dim();
        let compressed = self.linear(&name("kv_a_proj_with_mqa"), input, cached_width, has_bias);
        let shared_key = self.columns(compressed, [Columns::all_of(latent_width..cached_width)]);
        let latent = self.columns(compressed, [Columns::all_of(0..latent_width)]);
        let latent = self.rms_norm(&name("kv_a_layernorm"), latent, norm);

        let expansion = self.weight(&name("kv_b_proj"), [heads * (plain_dim + value_dim), latent_width]);
        let expansion = self.parameter(expansion.split_along(0));
        // The kernels of attention take heads of one size, so the narrower kind is filled up with zeros.
        let head_dim = attention.query_dim().max(value_dim);
        let shape = AttentionShape { heads, kv_heads: heads, head_dim, window: None, cached_width: Some(cached_width) };
        let operation = Attend { mixer: Mixer { shape, rope: attention.rope.clone() }, settings: attention.clone() };
        let attended = self.apply(operation, &[queries, latent, shared_key], &[expansion]);
        self.linear(&name("o_proj"), attended, self.shape(input).width, has_bias)
    }
}

/// From queries [N, Q (P + R)], the latent [N, L] and the shared key [N, R], to [N, Q V].
///
/// Its parameter is the expansion [Q (P + V), L], which gives each head's plain key and then its value.
#[derive(Debug)]
struct Attend {
    mixer: Mixer,
    settings: LatentAttention,
}

/// The inputs that need no expansion, in the type of the weights.
struct Rotated {
    /// [N, Q, P]
    plain_queries: Tensor,
    /// [N, Q, R]
    queries: Tensor,
    /// [N, 1, R]
    key: Tensor,
}

impl Attend {
    fn rotated(&self, call: &Call<'_>, rotary: &Rotary) -> Rotated {
        let plain_dim = self.settings.plain_dim;
        let queries = call.inputs[0].unflatten(1, [-1, self.settings.query_dim()]);
        let turned = |heads: Tensor| {
            let by_halves = self.regroup(heads, [-1, 2]);
            rotate(&by_halves, &rotary.cos, &rotary.sin).to_kind(call.compute.kind)
        };
        Rotated {
            plain_queries: queries.narrow(2, 0, plain_dim),
            queries: turned(queries.slice(2, plain_dim, None, 1)),
            key: turned(call.inputs[2].unsqueeze(1)),
        }
    }

    /// The f32 gradient of what was rotated, given that of the result [N, any heads, R].
    fn rotated_backward(&self, d_rotated: &Tensor, rotary: &Rotary) -> Tensor {
        self.regroup(rotate(&d_rotated.contiguous(), &rotary.cos, &-&rotary.sin), [2, -1])
    }

    /// With `[-1, 2]`, it turns interleaved pairs into the halves that [`rotate`] pairs. `[2, -1]` undoes that.
    fn regroup(&self, heads: Tensor, grid: [i64; 2]) -> Tensor {
        if self.settings.is_interleaved { heads.unflatten(2, grid).mt().flatten(2, 3) } else { heads }.contiguous()
    }

    /// The factor on queries that gives the model's scale, in a kernel that divides by the root of `head_dim`.
    fn query_factor(&self, head_dim: i64) -> f64 {
        self.settings.rope.latent_score_factor * (head_dim as f64 / self.settings.query_dim() as f64).sqrt()
    }
}

impl Operation for Attend {
    fn output(&self, inputs: &[Shape]) -> Shape {
        Shape { width: self.settings.heads * self.settings.value_dim, ..inputs[0] }
    }

    fn mixer(&self) -> Option<&Mixer> {
        Some(&self.mixer)
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let attended = match call.context.mixing {
            Mixing::Tree(rotary, tree) => self.attend_expanded(call, rotary, tree)?,
            Mixing::Cache(rotary, cache) => self.attend_absorbed(call, rotary, cache),
            _ => bail!("attention was given nothing to attend to"),
        };
        Ok(attended.contiguous().flatten(1, 2))
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let Mixing::Tree(rotary, tree) = call.context.mixing else { bail!("attention runs backward only over a tree") };
        self.expanded_backward(call, gradients, rotary, tree)
    }

    fn keeps(&self) -> Keeps {
        Keeps { inputs: true, output: true, saved: 1 }
    }

    fn cost(&self, _inputs: &[Shape], compute: &Compute) -> Cost {
        let shape = self.mixer.shape.split_among(compute.process_group.size());
        let of_heads = |width: i64| (shape.heads * width) as u64 * F32_BYTES;
        // Queries, keys and values, each beside the parts that it is joined from, and the output beside its copy.
        let expanded_bytes = 8 * of_heads(shape.head_dim);
        let absorbed_bytes = 4 * of_heads(shape.as_cached().head_dim + compute.adapter_rank as i64);
        let mut cost = Cost::per_token(expanded_bytes.max(absorbed_bytes), 2 * expanded_bytes);
        cost.saved_bytes = of_heads(1);
        if compute.is_quantised {
            let LatentAttention { plain_dim, value_dim, latent_width, .. } = self.settings;
            cost.prepared_bytes = of_heads(plain_dim + value_dim) * latent_width as u64;
        }
        cost
    }
}
