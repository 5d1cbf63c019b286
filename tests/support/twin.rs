//! The model written the ordinary way: separate padded sequences, a full causal mask, whole logits and autograd.

use std::cell::RefCell;
use std::path::Path;

use serde_json::Map;
use tch::{Device, Kind, Tensor};
use tidepool_model::{Architecture, AttentionShape, Output};
use tidepool_torch::{indices, to_vec};

use super::{Rollout, Tensors, read_json, read_weights};

pub struct Twin {
    architecture: Architecture,
    norm_eps: f64,
    /// Whether the weights of a token's experts sum to 1.
    renormalises: bool,
    /// Whether it is Qwen3.5, whose norms scale by one plus their weight and whose attention has a gate.
    is_hybrid: bool,
    vocabulary: i64,
    weights: Tensors,
    /// PEFT's tensors, and their scale.
    adapter: Option<(Tensors, f64)>,
    /// For each router that has run, its probabilities [rollouts, positions, experts] and the experts that were used.
    pub routed: RefCell<Vec<(Tensor, Tensor)>>,
}

/// The log-probabilities and entropies of one completion.
pub struct TwinScores {
    pub logprobs: Tensor,
    pub entropies: Tensor,
}

impl Twin {
    pub fn load(folder: &Path) -> Self {
        let config: serde_json::Value = read_json(folder.join("config.json"));
        let architecture = tidepool::Library::default().families.parse(Output::Value, &config, &Map::new()).unwrap();
        let norm_eps = config["rms_norm_eps"].as_f64().unwrap_or(1e-6);
        let tokenizer: serde_json::Value = read_json(folder.join("tokenizer.json"));
        let last_id = tokenizer["added_tokens"].as_array().unwrap().iter().map(|token| &token["id"]);
        let ids = last_id.chain(tokenizer["model"]["vocab"].as_object().unwrap().values());
        let vocabulary = ids.map(|id| id.as_i64().unwrap()).max().unwrap() + 1;
        let weights =
            read_weights(folder).into_iter().map(|(name, weight)| (name, weight.set_requires_grad(true))).collect();
        let renormalises = config["norm_topk_prob"] == true;
        let is_hybrid = architecture.recurrent_shape.is_some();
        Self {
            architecture,
            norm_eps,
            renormalises,
            is_hybrid,
            vocabulary,
            weights,
            adapter: None,
            routed: RefCell::default(),
        }
    }

    pub fn with_adapter(self, folder: &Path, scale: f64) -> Self {
        let tensors = read_weights(folder).into_iter().map(|(name, weight)| (name, weight.set_requires_grad(true)));
        Self { adapter: Some((tensors.collect(), scale)), ..self }
    }

    pub fn score(&self, rollouts: &[Rollout], temperature: f64) -> Vec<TwinScores> {
        let width = rollouts.iter().map(|rollout| rollout.tokens().len()).max().unwrap();
        let padded =
            rollouts.iter().flat_map(|rollout| rollout.tokens().into_iter().chain(std::iter::repeat(0)).take(width));
        let tokens = indices(padded, Device::Cpu).view([-1, width as i64]);
        let all =
            (self.logits(&tokens, rollouts).narrow(2, 0, self.vocabulary) / temperature).log_softmax(2, Kind::Float);
        let score = |(row, rollout): (i64, &Rollout)| {
            let rows = all.get(row).narrow(0, rollout.prompt_ids.len() as i64 - 1, rollout.completion_ids.len() as i64);
            let targets = indices(rollout.completion_ids.iter().copied(), Device::Cpu).unsqueeze(1);
            let entropies = -(rows.exp() * &rows).sum_dim_intlist(1, false, Kind::Float);
            TwinScores { logprobs: rows.gather(1, &targets, false).squeeze_dim(1), entropies }
        };
        (0..).zip(rollouts).map(score).collect()
    }

    /// The largest error in the log-probabilities that `rollouts` record.
    pub fn largest_gap(&self, rollouts: &[Rollout], temperature: f64) -> f32 {
        let expected: Vec<f32> =
            self.score(rollouts, temperature).iter().flat_map(|scores| to_vec(&scores.logprobs)).collect();
        super::largest_gap(&rollouts.iter().flat_map(|rollout| rollout.logprobs.clone()).collect::<Vec<_>>(), &expected)
    }

    pub fn gradients(&self, loss: &Tensor) -> Tensors {
        let trained = self.adapter.as_ref().map_or(&self.weights, |(tensors, _)| tensors);
        let gradients = Tensor::run_backward(&[loss], &trained.values().collect::<Vec<_>>(), false, false);
        trained.keys().cloned().zip(gradients).collect()
    }

    /// What the scalar head `module` gives at each of `tokens`.
    pub fn scalars(&self, module: &str, tokens: &[u32]) -> Tensor {
        self.linear(&self.last_hidden(&indices(tokens.iter().copied(), Device::Cpu).unsqueeze(0), &[]), module).view(-1)
    }

    /// The log-probability of every token after each of `tokens`.
    pub fn distributions(&self, tokens: &[u32]) -> Tensor {
        self.logits(&indices(tokens.iter().copied(), Device::Cpu).unsqueeze(0), &[])
            .get(0)
            .narrow(1, 0, self.vocabulary)
            .log_softmax(1, Kind::Double)
    }

    /// Each row of `tokens` follows any routes that its one of `rollouts` has.
    fn logits(&self, tokens: &Tensor, rollouts: &[Rollout]) -> Tensor {
        self.last_hidden(tokens, rollouts)
            .matmul(&self.weights.get("lm_head.weight").unwrap_or(&self.weights["model.embed_tokens.weight"]).tr())
    }

    fn last_hidden(&self, tokens: &Tensor, rollouts: &[Rollout]) -> Tensor {
        let embeddings = &self.weights["model.embed_tokens.weight"];
        let mut hidden =
            Tensor::embedding(embeddings, tokens, self.architecture.outline.pad_token_id.unwrap_or(-1), false, false);
        for index in 0..self.architecture.num_layers() {
            let layer = format!("model.layers.{index}");
            let normed = self.norm(&hidden, &format!("{layer}.input_layernorm"));
            hidden = &hidden
                + match self.architecture.attention(index) {
                    Some(shape) => self.attention(&normed, &format!("{layer}.self_attn"), shape),
                    None => self.delta_net(&normed, &format!("{layer}.linear_attn")),
                };
            let normed = self.norm(&hidden, &format!("{layer}.post_attention_layernorm"));
            hidden = &hidden
                + match self.architecture.expert_layers.binary_search(&index) {
                    Ok(expert_layer) => self.experts(&normed, &format!("{layer}.mlp"), expert_layer, rollouts),
                    Err(_) => self.mlp(&normed, &format!("{layer}.mlp")),
                };
        }
        self.norm(&hidden, "model.norm")
    }

    fn mlp(&self, input: &Tensor, module: &str) -> Tensor {
        let [gate, up] = ["gate", "up"].map(|name| self.linear(input, &format!("{module}.{name}_proj")));
        self.linear(&(gate.silu() * up), &format!("{module}.down_proj"))
    }

    /// Every expert takes every token, and those that were not chosen have a weight of 0.
    fn experts(&self, input: &Tensor, module: &str, expert_layer: usize, rollouts: &[Rollout]) -> Tensor {
        let counts = self.architecture.expert_counts.unwrap();
        let probabilities = self.linear(input, &format!("{module}.gate")).softmax(2, Kind::Float);
        let (_, chosen) = probabilities.detach().topk(counts.per_token, 2, true, true);
        for (of_row, rollout) in chosen.unbind(0).iter().zip(rollouts) {
            for (position, mut of_token) in of_row.unbind(0).into_iter().enumerate() {
                if let Some(route) = rollout.routes.of_token(position) {
                    of_token.copy_(&Tensor::from_slice(route).view([-1, counts.per_token]).get(expert_layer as i64));
                }
            }
        }
        self.routed.borrow_mut().push((probabilities.shallow_clone(), chosen.shallow_clone()));
        let mut weights = &probabilities * probabilities.detach().zeros_like().scatter_value(2, &chosen, 1.0);
        if self.renormalises {
            weights = &weights / weights.sum_dim_intlist(2, true, Kind::Float);
        }
        let weighted = |expert| self.mlp(input, &format!("{module}.experts.{expert}")) * weights.narrow(2, expert, 1);
        (0..counts.total).map(weighted).sum()
    }

    fn attention(&self, input: &Tensor, module: &str, shape: AttentionShape) -> Tensor {
        let rope = &self.architecture.ropes[0];
        let length = input.size()[1];
        let angles =
            Tensor::arange(length, (Kind::Float, Device::Cpu)).outer(&Tensor::from_slice(&rope.inverse_frequencies));
        let cos = angles.cos() * rope.attention_factor;
        let sin = angles.sin() * rope.attention_factor;
        let mut gate = None;
        let [queries, keys, values] = ["q", "k", "v"].map(|name| {
            let mut heads = self.linear(input, &format!("{module}.{name}_proj")).unflatten(2, [-1, shape.head_dim]);
            if name == "q" && self.is_hybrid {
                gate = Some(heads.slice(2, 1, None, 2).flatten(2, 3).sigmoid());
                heads = heads.slice(2, 0, None, 2);
            }
            heads = heads.transpose(1, 2);
            if name != "v" {
                if self.weights.contains_key(&format!("{module}.q_norm.weight")) {
                    heads = self.norm(&heads, &format!("{module}.{name}_norm"));
                }
                let half = rope.rotary_dim() / 2;
                let parts = heads.split_with_sizes([half, half, shape.head_dim - 2 * half], 3);
                let turned = [&parts[0] * &cos - &parts[1] * &sin, &parts[1] * &cos + &parts[0] * &sin];
                heads = Tensor::cat(&[&turned[0], &turned[1], &parts[2]], 3);
            }
            heads.repeat_interleave_self_int(shape.heads / heads.size()[1], 1, None)
        });
        let future = Tensor::ones([length, length], (Kind::Bool, Device::Cpu)).triu(1);
        let scores =
            (queries.matmul(&keys.mt()) / (shape.head_dim as f64).sqrt()).masked_fill(&future, f64::NEG_INFINITY);
        let attended = scores.softmax(3, Kind::Float).matmul(&values).transpose(1, 2).flatten(2, 3);
        self.linear(&gate.into_iter().fold(attended, |attended, gate| attended * gate), &format!("{module}.o_proj"))
    }

    /// Gated DeltaNet, one token at a time.
    fn delta_net(&self, input: &Tensor, module: &str) -> Tensor {
        let shape = self.architecture.recurrent_shape.unwrap();
        let weight = |name: &str| &self.weights[&format!("{module}.{name}")];
        let project = |name: &str| self.linear(input, &format!("{module}.in_proj_{name}"));
        let padded = project("qkv").mt().constant_pad_nd([shape.convolution_width - 1, 0]);
        let channels = padded.conv1d(weight("conv1d.weight"), None::<Tensor>, 1, 0, 1, shape.channels()).silu().mt();
        let parts = channels.split_with_sizes([shape.key_width(), shape.key_width(), shape.value_width()], 2);
        let [queries, keys] = [0, 1].map(|part| {
            let heads = parts[part].unflatten(2, [-1, shape.key_dim]);
            let unit = &heads * (heads.square().sum_dim_intlist(3, true, Kind::Float) + 1e-6).rsqrt();
            unit.repeat_interleave_self_int(shape.value_heads / shape.key_heads, 2, None).unsqueeze(3).unbind(1)
        });
        let values = parts[2].unflatten(2, [-1, 1, shape.value_dim]).unbind(1);
        let by_token = |numbers: Tensor| numbers.unsqueeze(3).unsqueeze(4).unbind(1);
        let decays = by_token((-weight("A_log").exp() * (project("a") + weight("dt_bias")).softplus()).exp());
        let strengths = by_token(project("b").sigmoid());

        let mut state = Tensor::zeros(shape.states(input.size()[0]), (Kind::Float, Device::Cpu));
        let mut outputs = Vec::new();
        for at in 0..values.len() {
            let decayed = state * &decays[at];
            state = &decayed + keys[at].mt() * (&strengths[at] * (&values[at] - keys[at].matmul(&decayed)));
            outputs.push(queries[at].matmul(&state).squeeze_dim(2) / (shape.key_dim as f64).sqrt());
        }
        let normed = Tensor::stack(&outputs, 1).rms_norm([shape.value_dim], Some(weight("norm.weight")), self.norm_eps);
        self.linear(&(normed.flatten(2, 3) * project("z").silu()), &format!("{module}.out_proj"))
    }

    fn linear(&self, input: &Tensor, module: &str) -> Tensor {
        let output =
            input.linear(&self.weights[&format!("{module}.weight")], self.weights.get(&format!("{module}.bias")));
        let change = self.adapter.as_ref().and_then(|(tensors, scale)| {
            let [down, up] = factors(tensors, module).or_else(|| self.factors_of_expert(tensors, module))?;
            Some(input.matmul(&down.tr()).matmul(&up.tr()) * *scale)
        });
        change.into_iter().fold(output, |output, change| output + change)
    }

    /// One expert's part of the factors that PEFT keeps for all of a layer's, where both their stacks are adapted.
    fn factors_of_expert(&self, tensors: &Tensors, module: &str) -> Option<[Tensor; 2]> {
        let [projection, expert, experts] = module.rsplitn(3, '.').collect::<Vec<_>>()[..] else { return None };
        let expert: i64 = expert.parse().ok()?;
        let total = self.architecture.expert_counts?.total;
        let wrapped = if projection == "down_proj" { "" } else { ".base_layer" };
        let [down, up] = factors(tensors, &format!("{experts}{wrapped}"))?;
        let up = up.unflatten(1, [-1, total]).select(2, expert);
        let up = match projection {
            "gate_proj" => up.chunk(2, 0).remove(0),
            "up_proj" => up.chunk(2, 0).remove(1),
            _ => up,
        };
        Some([down.unflatten(0, [total, -1]).get(expert), up])
    }

    fn norm(&self, input: &Tensor, module: &str) -> Tensor {
        let weight = &self.weights[&format!("{module}.weight")] + f64::from(self.is_hybrid);
        input.rms_norm(weight.size(), Some(weight), self.norm_eps)
    }
}

fn factors(tensors: &Tensors, module: &str) -> Option<[Tensor; 2]> {
    let [down, up] = ["A", "B"].map(|name| tensors.get(&format!("base_model.model.{module}.lora_{name}.weight")));
    Some([down?.shallow_clone(), up?.shallow_clone()])
}
