//! The norm and the SiLU gate that follow a recurrence, in either order.
//!
//! The inputs of both operations are the recurrence's f32 output and the gate. Their parameter is the norm's weight.

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Operation, Precision, Shape};
use crate::operations::Norm;

/// Normalises each head, with one weight for them all, and then gates it.
#[derive(Debug)]
pub(super) struct NormThenGate(pub Norm);

/// Gates, and then normalises each group of columns. Every column has its own weight.
#[derive(Debug)]
pub(super) struct GateThenNorm {
    pub norm: Norm,
    pub group_width: i64,
}

impl NormThenGate {
    /// The recurrence's output with a row for each head.
    fn heads(call: &Call<'_>) -> Tensor {
        call.inputs[0].view([-1, call.parameters[0].size()[0]])
    }

    fn normed(&self, call: &Call<'_>) -> Tensor {
        call.compute.kernels.rms_norm(&Self::heads(call), &call.parameters[0], self.0.eps).view_as(&call.inputs[0])
    }
}

impl Operation for NormThenGate {
    fn output(&self, inputs: &[Shape]) -> Shape {
        Shape { precision: Precision::Compute, ..inputs[0] }
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        Ok(self.normed(call).g_mul_(&call.inputs[1].silu()))
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let gate = &call.inputs[1];
        let d_output = gradients.output.to_kind(gate.kind());
        let d_gate = gate.silu_backward(&self.normed(call).g_mul_(&d_output));

        let heads = Self::heads(call);
        let d_normed = gate.silu().g_mul_(&d_output).view_as(&heads);
        let d_weight = gradients.parameters[0].take();
        let d_heads =
            call.compute.kernels.rms_norm_gradient(&heads, &call.parameters[0], self.0.eps, &d_normed, d_weight);
        Ok(vec![d_heads.view_as(gate), d_gate])
    }

    fn is_recomputed(&self) -> bool {
        true
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        cost_in_rows(inputs, compute)
    }
}

impl GateThenNorm {
    /// The gated input with a row for each group, and the weights with which the norm's kernels scale it by 1.
    fn groups(&self, call: &Call<'_>) -> (Tensor, Tensor) {
        let gated = &call.inputs[0] * call.inputs[1].silu();
        (gated.view([-1, self.group_width]), Tensor::ones([self.group_width], (Kind::Float, gated.device())))
    }
}

impl Operation for GateThenNorm {
    fn output(&self, inputs: &[Shape]) -> Shape {
        Shape { precision: Precision::Compute, ..inputs[0] }
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let (groups, ones) = self.groups(call);
        let normed = call.compute.kernels.rms_norm(&groups, &ones, self.norm.eps);
        Ok(normed.view_as(&call.inputs[0]).g_mul_(&call.parameters[0]))
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let kernels = call.compute.kernels;
        let [input, gate] = [&call.inputs[0], &call.inputs[1]];
        let (groups, ones) = self.groups(call);
        let d_output = gradients.output.to_kind(Kind::Float);
        if let Some(d_weight) = &mut gradients.parameters[0] {
            let terms = kernels.rms_norm(&groups, &ones, self.norm.eps).view_as(input).g_mul_(&d_output);
            *d_weight += terms.sum_dim_intlist(0, false, Kind::Float);
        }
        let d_normed = (d_output * &call.parameters[0]).view_as(&groups);
        let d_gated = kernels.rms_norm_gradient(&groups, &ones, self.norm.eps, &d_normed, None).view_as(input);
        drop((groups, d_normed));

        let d_gate = gate.to_kind(Kind::Float).silu_backward(&(&d_gated * input));
        Ok(vec![d_gated * gate.silu(), d_gate])
    }

    fn is_recomputed(&self) -> bool {
        true
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        cost_in_rows(inputs, compute)
    }
}

/// The generic form of the norm has the most temporaries.
fn cost_in_rows(inputs: &[Shape], compute: &Compute) -> Cost {
    let row_bytes = inputs[0].own_width(compute) * F32_BYTES;
    Cost::per_token(3 * row_bytes, 6 * row_bytes)
}
