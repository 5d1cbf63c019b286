//! RMS norms of all the queries of a token together, and of all its keys, as in OLMo.
//!
//! Ranks split the heads, so they sum their squares before any of them can normalise.
//!
//! Shapes: N tokens.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::norm::Norm;
use crate::operation::{Call, Compute, Cost, F32_BYTES, Gradients, Operation, Shape};

/// Its input has queries, keys and values side by side. Its parameters are the weights of the first two.
#[derive(Debug)]
pub(super) struct WholeWidthNorm(pub Norm);

/// This rank's queries and keys in f32, and its values as they are.
fn separate(qkv: &Tensor, weights: &[Tensor]) -> ([Tensor; 2], Tensor) {
    let key_width = weights[1].size()[0];
    let mut parts = qkv.split_with_sizes([weights[0].size()[0], key_width, key_width], 1);
    let values = parts.remove(2);
    ([0, 1].map(|part| parts[part].to_kind(Kind::Float)), values)
}

/// The mean of each token's elements over all ranks, as [N, 1], for each of `terms`.
fn means_over_ranks<const COUNT: usize>(terms: [Tensor; COUNT], compute: &Compute) -> Result<[Tensor; COUNT]> {
    let own_means = Tensor::stack(&terms.map(|term| term.mean_dim(1, true, Kind::Float)), 0);
    let means =
        compute.process_group.sum("normalise queries and keys", own_means)? / compute.process_group.size() as f64;
    Ok(std::array::from_fn(|index| means.get(index as i64)))
}

impl Operation for WholeWidthNorm {
    fn prepare(&self, parameters: &mut [Tensor]) {
        self.0.prepare(parameters);
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let (inputs, values) = separate(&call.inputs[0], call.parameters);
        let mean_squares = means_over_ranks(inputs.each_ref().map(Tensor::square), call.compute)?;
        let [queries, keys] = [0, 1].map(|part| {
            let normalised = &inputs[part] * (&mean_squares[part] + self.0.eps).rsqrt();
            (normalised * &call.parameters[part]).to_kind(values.kind())
        });
        Ok(Tensor::cat(&[queries, keys, values], 1))
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let (inputs, _) = separate(&call.inputs[0], call.parameters);
        let (d_outputs, d_values) = separate(&gradients.output, call.parameters);
        let d_normalised = [0, 1].map(|part| &d_outputs[part] * &call.parameters[part]);
        let terms =
            [inputs[0].square(), inputs[1].square(), &inputs[0] * &d_normalised[0], &inputs[1] * &d_normalised[1]];
        let means = means_over_ranks(terms, call.compute)?;

        let [d_queries, d_keys] = [0, 1].map(|part| {
            let inverse_rms = (&means[part] + self.0.eps).rsqrt();
            let normalised = &inputs[part] * &inverse_rms;
            if let Some(d_weight) = &mut gradients.parameters[part] {
                *d_weight += (&d_outputs[part] * &normalised).sum_dim_intlist(0, false, Kind::Float);
            }
            let along_input = &means[2 + part] * &inverse_rms;
            ((&d_normalised[part] - normalised * along_input) * inverse_rms).to_kind(d_values.kind())
        });
        Ok(vec![Tensor::cat(&[d_queries, d_keys, d_values], 1)])
    }

    fn is_recomputed(&self) -> bool {
        true
    }

    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        let width = inputs[0].own_width(compute);
        let mut cost = Cost::per_token(4 * width * F32_BYTES, 7 * width * F32_BYTES);
        cost.prepared_bytes = self.0.prepared_bytes(width, compute);
        cost
    }
}
