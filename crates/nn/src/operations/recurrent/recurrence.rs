//! The linear recurrence of a recurrent mixer.

use anyhow::{Result, bail};
use tch::{Kind, Tensor};
use tidepool_kernels::{RecurrenceInputs, RecurrentShape};

use crate::mixer::Mixing;
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Operation, Precision, Shape};

/// Its inputs are the channels and the gates. Its parameters are `A_log`, `dt_bias` and any `D`.
#[derive(Debug)]
pub(super) struct Recurrence(pub RecurrentShape);

impl Recurrence {
    fn inputs<'a>(&self, call: &'a Call<'_>) -> RecurrenceInputs<'a> {
        RecurrenceInputs {
            shape: self.0.split_among(call.compute.process_group.size()),
            channels: &call.inputs[0],
            gates: &call.inputs[1],
            log_rates: &call.parameters[0],
            step_biases: &call.parameters[1],
            skips: call.parameters.get(2),
        }
    }
}

impl Operation for Recurrence {
    fn output(&self, _inputs: &[Shape]) -> Shape {
        Shape { width: self.0.value_width(), precision: Precision::Float, is_split: true }
    }

    fn recurrence(&self) -> Option<RecurrentShape> {
        Some(self.0)
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let all = self.inputs(call);
        let rule = self.0.rule;
        match call.context.mixing {
            Mixing::RecurrentTree(tree) => Ok(all.finish(tree.scan(rule, &all.for_scan())?)),
            Mixing::States(cache) => Ok(cache.map_rows(
                [all.channels, all.gates],
                |[channels, gates]| {
                    call.compute.kernels.recurrent_step(
                        all.of_tokens(&channels, &gates),
                        cache.states,
                        cache.step_slots,
                    )
                },
                |[channels, gates], runs| {
                    let inputs = all.of_tokens(&channels, &gates);
                    inputs.finish(runs.scan.continue_from(rule, &inputs.for_scan(), cache.states))
                },
            )),
            _ => bail!("a recurrence was given no earlier tokens"),
        }
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let Mixing::RecurrentTree(tree) = call.context.mixing else { bail!("it runs backward only over a tree") };
        let inputs = self.inputs(call);
        let d_output = gradients.output.to_kind(Kind::Float).unflatten(1, [-1, self.0.value_dim]);
        let scan = inputs.for_scan();
        let found = inputs.backward(&scan, tree.scan_backward(self.0.rule, &scan, &d_output)?, &d_output);
        for (total, gradient) in gradients.parameters.iter_mut().zip(found.parameters) {
            if let Some(total) = total {
                *total += gradient;
            }
        }
        Ok(vec![found.channels, found.gates])
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        let shape = self.0.split_among(compute.process_group.size());
        let input_bytes = (inputs[0].own_width(compute) + 4 * inputs[1].own_width(compute)) * F32_BYTES;
        Cost::per_token(3 * input_bytes + shape.forward_scan_bytes(), 4 * input_bytes + shape.backward_scan_bytes())
    }
}
