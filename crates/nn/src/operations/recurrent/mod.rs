//! Recurrent mixers: projections, a short convolution, a linear recurrence, a gated norm and an output projection.
//!
//! Under tensor parallelism each rank has some of the key heads, with the value heads that those serve.

mod convolution;
mod gated_norm;
mod recurrence;

use tidepool_kernels::{RecurrenceRule, RecurrentShape};

use self::convolution::Convolution;
use self::gated_norm::{GateThenNorm, NormThenGate};
use self::recurrence::Recurrence;
use super::columns::Columns;
use super::linear::Projection;
use super::norm::Norm;
use crate::graph::{Graph, Value};
use crate::parameter::{Initial, Parameter, ParameterRole};

/// The settings of Gated DeltaNet, as Qwen3.5 and Qwen3-Next have it.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct GatedDeltaNet {
    /// Its heads.
    pub shape: RecurrentShape,
    /// The norm of each head's output.
    pub norm: Norm,
    /// Whether the checkpoint has `in_proj_qkvz` and `in_proj_ba`, with their rows grouped by key head. Otherwise it has
    /// `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    pub is_fused: bool,
}

/// The settings of Mamba-2, whose one `in_proj` gives `z`, `x`, `B`, `C` and `dt`.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Mamba2 {
    /// Its heads. A key head is what Mamba-2 calls a group.
    pub shape: RecurrentShape,
    /// The norm of each group's output.
    pub norm: Norm,
    /// Whether its projections have biases.
    pub has_bias: bool,
    /// Whether its convolution has one.
    pub has_convolution_bias: bool,
}

impl GatedDeltaNet {
    /// One with separate projections.
    pub fn new(shape: RecurrentShape, norm: Norm) -> Self {
        Self { shape, norm, is_fused: false }
    }
}

impl Mamba2 {
    /// One with no biases.
    pub fn new(shape: RecurrentShape, norm: Norm) -> Self {
        Self { shape, norm, has_bias: false, has_convolution_bias: false }
    }
}

/// What a recurrent mixer projects its input to.
struct Projected {
    /// The queries, keys and values.
    channels: Value,
    /// What decides each head's decay, and the strength of its write.
    gates: Value,
    output_gate: Value,
}

impl Graph {
    /// Mixes `input` by Gated DeltaNet, with the modules within `module`.
    pub fn gated_delta_net(&mut self, module: &str, input: Value, settings: GatedDeltaNet) -> Value {
        let GatedDeltaNet { shape, norm, is_fused } = settings;
        if !self.check_heads(module, shape, RecurrenceRule::GatedDelta) {
            return input;
        }
        let projected = if is_fused {
            self.project_by_key_head(module, input, shape)
        } else {
            self.project_apart(module, input, shape)
        };
        let sections = [shape.key_width(), shape.key_width(), shape.value_width()];
        let channels = self.convolution(module, projected.channels, shape, sections, false);
        let scanned = self.recurrence(module, channels, projected.gates, shape);

        let weight = self.parameter(norm.weight(&format!("{module}.norm"), shape.value_dim));
        let gated = self.apply(NormThenGate(norm), &[scanned, projected.output_gate], &[weight]);
        self.linear(&format!("{module}.out_proj"), gated, self.shape(input).width, false)
    }

    /// Mixes `input` by Mamba-2, with the modules within `module`.
    pub fn mamba2(&mut self, module: &str, input: Value, settings: Mamba2) -> Value {
        let Mamba2 { shape, norm, has_bias, has_convolution_bias } = settings;
        if !self.check_heads(module, shape, RecurrenceRule::Mamba2) {
            return input;
        }
        let value_width = shape.value_width();
        let widths = [value_width, value_width, shape.key_width(), shape.key_width(), shape.value_heads];
        let all = self.split_linear(&[Projection::fused(format!("{module}.in_proj"), widths)], input, has_bias);
        let first_gate = value_width + shape.channels();
        let output_gate = self.columns(all, [Columns::all_of(0..value_width)]);
        let channels = self.columns(all, [Columns::all_of(value_width..first_gate)]);
        let gates = self.columns(all, [Columns::all_of(first_gate..first_gate + shape.value_heads)]);

        let sections = [value_width, shape.key_width(), shape.key_width()];
        let channels = self.convolution(module, channels, shape, sections, has_convolution_bias);
        let scanned = self.recurrence(module, channels, gates, shape);

        let weight = self.parameter(norm.weight(&format!("{module}.norm"), value_width).split_along(0));
        let gated_norm = GateThenNorm { norm, group_width: value_width / shape.key_heads };
        let gated = self.apply(gated_norm, &[scanned, output_gate], &[weight]);
        self.unadaptable_linear(&format!("{module}.out_proj"), gated, self.shape(input).width, has_bias)
    }

    /// Whether a mixer with `rule` can have `shape`. If not, that is noted as a mistake.
    fn check_heads(&mut self, module: &str, shape: RecurrentShape, rule: RecurrenceRule) -> bool {
        let RecurrentShape { key_heads, key_dim, value_heads, value_dim, convolution_width, .. } = shape;
        let heads_fit = key_heads > 0 && value_heads > 0 && value_heads % key_heads == 0;
        let sizes_fit = (1..=RecurrentShape::MOST_KEY_DIM).contains(&key_dim) && value_dim > 0 && convolution_width > 1;
        let is_valid = heads_fit && sizes_fit && shape.rule == rule;
        self.require(is_valid, || format!("`{module}` cannot have {shape:?}"));
        self.split_evenly(key_heads, "key head(s) of a recurrent layer");
        is_valid
    }

    fn project_apart(&mut self, module: &str, input: Value, shape: RecurrentShape) -> Projected {
        let projection = |name: &str, width| Projection::new(format!("{module}.in_proj_{name}"), width);
        let widths = [shape.key_width(), shape.key_width(), shape.value_width()];
        Projected {
            channels: self.split_linear(&[Projection::fused(format!("{module}.in_proj_qkv"), widths)], input, false),
            output_gate: self.split_linear(&[projection("z", shape.value_width())], input, false),
            gates: self.split_linear(&["b", "a"].map(|name| projection(name, shape.value_heads)), input, false),
        }
    }

    fn project_by_key_head(&mut self, module: &str, input: Value, shape: RecurrentShape) -> Projected {
        let RecurrentShape { key_heads, key_dim, value_heads, value_dim, .. } = shape;
        let heads_per_key = value_heads / key_heads;
        let values_end = 2 * key_dim + heads_per_key * value_dim;
        let group_width = values_end + heads_per_key * value_dim;
        let first_gate = key_heads * group_width;
        let projections = [
            Projection::new(format!("{module}.in_proj_qkvz"), first_gate),
            Projection::new(format!("{module}.in_proj_ba"), 2 * value_heads),
        ];
        let all = self.split_linear(&projections, input, false);

        let of_heads = |picked| Columns::of_each_group(0..first_gate, group_width, picked);
        let of_gates =
            |picked| Columns::of_each_group(first_gate..first_gate + 2 * value_heads, 2 * heads_per_key, picked);
        Projected {
            channels: self.columns(all, [0..key_dim, key_dim..2 * key_dim, 2 * key_dim..values_end].map(of_heads)),
            output_gate: self.columns(all, [of_heads(values_end..group_width)]),
            gates: self.columns(all, [0..heads_per_key, heads_per_key..2 * heads_per_key].map(of_gates)),
        }
    }

    /// Convolves `channels`, which are `sections` side by side, and applies SiLU.
    fn convolution(
        &mut self,
        module: &str,
        channels: Value,
        shape: RecurrentShape,
        sections: [i64; 3],
        has_bias: bool,
    ) -> Value {
        let taps_shape = [shape.channels(), 1, shape.convolution_width];
        let taps = Parameter::new(format!("{module}.conv1d.weight"), taps_shape, ParameterRole::Convolution);
        let bias = Parameter::new(format!("{module}.conv1d.bias"), [shape.channels()], ParameterRole::Bias);
        let parameters = [taps].into_iter().chain(has_bias.then_some(bias));
        let parameters =
            Vec::from_iter(parameters.map(|one| self.parameter(one.split_in_sections(0, sections.into()))));
        self.apply(Convolution { width: shape.convolution_width }, &[channels], &parameters)
    }

    fn recurrence(&mut self, module: &str, channels: Value, gates: Value, shape: RecurrentShape) -> Value {
        let mut for_each_head = |name: &str, initial: f64| {
            let parameter = Parameter::new(format!("{module}.{name}"), [shape.value_heads], ParameterRole::Bias);
            self.parameter(parameter.starting_as(Initial::Constant(initial)).split_along(0))
        };
        let mut parameters = vec![for_each_head("A_log", 0.0), for_each_head("dt_bias", 0.0)];
        if shape.rule == RecurrenceRule::Mamba2 {
            parameters.push(for_each_head("D", 1.0));
        }
        self.apply(Recurrence(shape), &[channels, gates], &parameters)
    }
}
