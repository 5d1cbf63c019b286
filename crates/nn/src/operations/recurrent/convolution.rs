//! The causal convolution of a recurrent mixer, with its SiLU.

use anyhow::{Result, bail};
use tch::{Kind, Tensor};
use tidepool_kernels::activate_convolution;

use crate::mixer::Mixing;
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Operation, Shape};

/// Its parameters are the taps [channels, 1, width], and then any bias.
#[derive(Debug)]
pub(super) struct Convolution {
    pub width: i64,
}

impl Operation for Convolution {
    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let input = &call.inputs[0];
        let taps = &call.parameters[0].squeeze_dim(1);
        let bias = call.parameters.get(1);
        match call.context.mixing {
            Mixing::RecurrentTree(tree) => Ok(activate_convolution(tree.convolve(input, taps)?, bias)),
            Mixing::States(cache) => Ok(cache.map_rows(
                [input],
                |[input]| call.compute.kernels.convolution_step(&input, taps, bias, cache.histories, cache.step_slots),
                |[input], runs| {
                    activate_convolution(runs.convolve(cache.histories, &input, taps), bias).to_kind(input.kind())
                },
            )),
            _ => bail!("a convolution was given no earlier tokens"),
        }
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let Mixing::RecurrentTree(tree) = call.context.mixing else { bail!("it runs backward only over a tree") };
        let input = &call.inputs[0];
        let taps = &call.parameters[0].squeeze_dim(1);
        let mut convolved = tree.convolve(input, taps)?;
        if let Some(bias) = call.parameters.get(1) {
            convolved += bias;
        }
        let d_convolved = convolved.silu_backward(&gradients.output.to_kind(Kind::Float));
        drop(convolved);

        let (d_input, d_taps) = tree.convolve_backward(input, taps, &d_convolved)?;
        if let Some(total) = &mut gradients.parameters[0] {
            *total += d_taps.unsqueeze(1);
        }
        if let Some(Some(total)) = gradients.parameters.get_mut(1) {
            *total += d_convolved.sum_dim_intlist(0, false, Kind::Float);
        }
        Ok(vec![d_input])
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        let row_bytes = inputs[0].own_width(compute) * F32_BYTES;
        // In generation each token may be of another sequence, whose history is gathered and multiplied.
        Cost::per_token((2 * self.width as u64 + 2) * row_bytes, 5 * row_bytes)
    }
}
