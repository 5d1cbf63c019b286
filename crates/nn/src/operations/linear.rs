//! The one linear operation. LoRA, quantised weights and tensor parallelism all live here.
//!
//! A projection into heads or MLP columns is split among ranks by its rows, so its output is split. A projection of
//! such a value is split by its columns, and the ranks sum their outputs.

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_torch::{WeightFormat, linear, matmul};

use crate::graph::{Graph, Value};
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Operation, Precision, Shape};
use crate::parameter::{Parameter, ParameterRole};

/// A linear module of a checkpoint, whose outputs ranks split.
#[derive(Debug, Clone)]
pub struct Projection {
    module: String,
    /// The widths of the things that it gives. Each rank has a share of each.
    sections: Vec<i64>,
}

impl Projection {
    /// The module that gives `width` numbers.
    pub fn new(module: impl Into<String>, width: i64) -> Self {
        Self::fused(module, [width])
    }

    /// A module that gives several things side by side, such as queries, keys and values.
    pub fn fused(module: impl Into<String>, widths: impl Into<Vec<i64>>) -> Self {
        Self { module: module.into(), sections: widths.into() }
    }

    fn width(&self) -> i64 {
        self.sections.iter().sum()
    }
}

impl Graph {
    /// Projects `input` to `width` numbers, which every rank gets.
    pub fn linear(&mut self, module: &str, input: Value, width: i64, has_bias: bool) -> Value {
        let weight = self.weight(module, [width, self.shape(input).width]);
        self.linear_with(module, weight, input, has_bias)
    }

    /// Like [`linear`](Self::linear), for a module that PEFT refuses to adapt.
    pub(super) fn unadaptable_linear(&mut self, module: &str, input: Value, width: i64, has_bias: bool) -> Value {
        let weight = Parameter { adaptable_module: None, ..self.weight(module, [width, self.shape(input).width]) };
        self.linear_with(module, weight, input, has_bias)
    }

    fn linear_with(&mut self, module: &str, mut weight: Parameter, input: Value, has_bias: bool) -> Value {
        let input_shape = self.shape(input);
        let width = weight.shape[0];
        if input_shape.is_split {
            weight = weight.split_along(1);
        }
        let mut parameters = vec![self.parameter(weight)];
        if has_bias {
            parameters.push(self.parameter(bias(module, width)));
        }
        let precision = if input_shape.is_split { Precision::Summed } else { Precision::Compute };
        self.apply(Linear { output: Shape::new(width, precision) }, &[input], &parameters)
    }

    /// Applies `projections` to `input` as one product.
    /// Their outputs lie side by side, and each rank has a share of each.
    pub fn split_linear(&mut self, projections: &[Projection], input: Value, has_bias: bool) -> Value {
        let input_shape = self.shape(input);
        self.require(!projections.is_empty(), || "`split_linear` has no projection".into());
        self.require(!input_shape.is_split, || "`split_linear` cannot take a value that is split already".into());

        let split = |parameter: Parameter, of: &Projection| parameter.split_in_sections(0, of.sections.clone());
        let weight = |one: &Projection| split(self.weight(&one.module, [one.width(), input_shape.width]), one);
        let weights = Vec::from_iter(projections.iter().map(weight));
        let mut parameters = vec![self.joined_parameters(weights)];
        if has_bias {
            let biases = projections.iter().map(|one| split(bias(&one.module, one.width()), one));
            parameters.push(self.joined_parameters(biases));
        }
        let width = projections.iter().map(Projection::width).sum();
        let output = Shape { width, precision: Precision::Compute, is_split: true };
        self.apply(Linear { output }, &[input], &parameters)
    }

    /// The weight of `module`, which can have an adapter.
    pub(super) fn weight(&self, module: &str, shape: [i64; 2]) -> Parameter {
        let mut weight = Parameter::new(format!("{module}.weight"), shape, ParameterRole::Matrix);
        weight.adaptable_module = self.adapter_name(module);
        weight.is_quantisable = true;
        weight
    }
}

fn bias(module: &str, width: i64) -> Parameter {
    Parameter::new(format!("{module}.bias"), [width], ParameterRole::Bias)
}

/// Its parameters are the weight, and then any bias.
#[derive(Debug)]
pub(super) struct Linear {
    pub output: Shape,
}

impl Linear {
    fn is_summed(&self) -> bool {
        self.output.precision == Precision::Summed
    }

    /// Where ranks sum their outputs, only the first adds the bias.
    fn bias<'a>(&self, call: &Call<'a>) -> Option<&'a Tensor> {
        call.parameters.get(1).filter(|_| !self.is_summed() || call.compute.process_group.index() == 0)
    }
}

/// The most parts of a fused projection. Their adapters' first products are held together.
const MOST_FUSED_PARTS: u64 = 4;

/// Whether a product with `weight` can add to a tensor in about the time that it takes to write a new one.
///
/// cuBLAS reads what it adds to while its matrix units are busy. So the adapters go first, and only write their output.
fn adds_for_free(weight: &Tensor) -> bool {
    weight.device().is_cuda() && WeightFormat::of(weight).is_none()
}

/// `input x weightᵀ`, with any `bias` and the call's adapters.
fn project(call: &Call<'_>, input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    let adapters = &call.adapters[0];
    if adds_for_free(weight)
        && bias.is_none()
        && let Some(mut output) = adapters.output(input, weight.size()[0])
    {
        return output.addmm_(input, &weight.tr());
    }
    let product = || match WeightFormat::of(weight) {
        Some(_) => call.compute.kernels.quantised_linear(input, weight),
        None => linear(input, weight),
    };
    let mut output = match bias {
        Some(bias) if adds_for_free(weight) => bias.addmm(input, &weight.tr()),
        Some(bias) => product().g_add_(bias),
        None => product(),
    };
    adapters.add_output(input, &mut output);
    output
}

impl Operation for Linear {
    fn output(&self, _inputs: &[Shape]) -> Shape {
        self.output
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let weight = &call.parameters[0];
        let input = &call.inputs[0].to_kind(call.compute.kind);
        let output = project(call, input, weight, self.bias(call));
        if self.is_summed() { call.compute.process_group.sum("add up a layer", output) } else { Ok(output) }
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let weight = &call.parameters[0];
        let Compute { kind, kernels, .. } = *call.compute;
        let input = &call.inputs[0].to_kind(kind);
        let d_output = gradients.output.to_kind(kind);
        if let Some(d_weight) = &mut gradients.parameters[0] {
            kernels.add_product(d_weight, &d_output.tr(), input);
        }
        if self.bias(call).is_some()
            && let Some(d_bias) = &mut gradients.parameters[1]
        {
            *d_bias += d_output.sum_dim_intlist(0, false, Kind::Float);
        }
        let of_adapters = call.adapters[0].backward(kernels, &mut gradients.adapters[0], input, &d_output);
        if let Some([d_inner, down]) = of_adapters.as_ref().filter(|_| adds_for_free(weight)) {
            return Ok(vec![d_inner.mm(down).addmm_(&d_output, weight)]);
        }
        let mut d_input = match WeightFormat::of(weight) {
            Some(_) => kernels.quantised_matmul(&d_output, weight),
            None => matmul(&d_output, weight),
        };
        if let Some([d_inner, down]) = &of_adapters {
            let _ = d_input.addmm_(d_inner, down);
        }
        Ok(vec![d_input])
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        let rounded_bytes = |shape: Shape| match compute.kind {
            Kind::Float => 0,
            _ => shape.own_width(compute) * compute.element_bytes(),
        };
        let rounded_input = if inputs[0].precision == Precision::Compute { 0 } else { rounded_bytes(inputs[0]) };
        let rounded_output = rounded_bytes(self.output);
        let before_sum = if self.is_summed() { rounded_output } else { 0 };
        let inner_bytes = MOST_FUSED_PARTS * compute.adapter_rank as u64 * F32_BYTES;
        // A product with a quantised matrix is made in pieces, each of which is then copied to its place.
        let piece_bytes =
            |shape: Shape| if compute.is_quantised { shape.own_width(compute) * compute.element_bytes() } else { 0 };
        Cost::per_token(
            rounded_input + before_sum + inner_bytes + piece_bytes(self.output),
            rounded_input + rounded_output + 2 * inner_bytes + piece_bytes(inputs[0]),
        )
    }
}
