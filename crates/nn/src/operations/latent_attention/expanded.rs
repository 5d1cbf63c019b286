//! Latent attention in training, where each head gets a key and a value of its own. The backward pass makes them again.
//!
//! Shapes are those of the [parent module](super), and D is the size to which all heads are filled up.

use anyhow::{Context, Result};
use tch::{Kind, Tensor};
use tidepool_kernels::Heads;

use super::Attend;
use crate::mixer::TreeMixer;
use crate::operation::{Call, Gradients, Operation, Precision, Shape};
use crate::operations::linear::Linear;
use crate::rope::Rotary;

impl Attend {
    /// The output [N, Q, V].
    pub(super) fn attend_expanded(&self, call: &mut Call<'_>, rotary: &Rotary, tree: &dyn TreeMixer) -> Result<Tensor> {
        let (attended, log_totals) = tree.forward(&self.heads(call, rotary)?)?;
        call.saved.push(log_totals);
        Ok(attended.narrow(2, 0, self.settings.value_dim))
    }

    /// The gradients of the three inputs.
    pub(super) fn expanded_backward(
        &self,
        call: &Call<'_>,
        gradients: &mut Gradients,
        rotary: &Rotary,
        tree: &dyn TreeMixer,
    ) -> Result<Vec<Tensor>> {
        let plain_dim = self.settings.plain_dim;
        let value_dim = self.settings.value_dim;
        let by_head = |tokens: &Tensor| self.filled(tokens.to_kind(call.compute.kind).unflatten(1, [-1, value_dim]));
        let attended = by_head(call.output.as_ref().context("attention's output was not kept")?);
        let d_heads =
            tree.backward(&self.heads(call, rotary)?, &attended, &call.saved[0], &by_head(&gradients.output))?;

        let plain_part = |heads: &Tensor| heads.narrow(2, 0, plain_dim).to_kind(Kind::Float);
        let rotated_part = |heads: &Tensor| heads.slice(2, plain_dim, self.settings.query_dim(), 1);
        let d_rotated_queries = self.rotated_backward(&rotated_part(&d_heads.queries), rotary);
        let mut d_queries = Tensor::cat(&[plain_part(&d_heads.queries), d_rotated_queries], 2);
        d_queries *= self.query_factor(self.mixer.shape.head_dim);
        let d_shared_key = rotated_part(&d_heads.keys).sum_dim_intlist(1, true, Kind::Float);
        let d_shared_key = self.rotated_backward(&d_shared_key, rotary);

        let d_values = d_heads.values.narrow(2, 0, value_dim).to_kind(Kind::Float);
        let mut of_expansion = Gradients {
            output: Tensor::cat(&[plain_part(&d_heads.keys), d_values], 2).flatten(1, 2),
            parameters: std::mem::take(&mut gradients.parameters),
            adapters: std::mem::take(&mut gradients.adapters),
            running_total: None,
        };
        let d_latent = self.expansion().backward(&on_latent(call), &mut of_expansion)?.remove(0);
        Ok(vec![d_queries.flatten(1, 2), d_latent, d_shared_key.flatten(1, 2)])
    }

    /// Queries, keys and values, each [N, Q, D].
    fn heads(&self, call: &Call<'_>, rotary: &Rotary) -> Result<Heads> {
        let plain_dim = self.settings.plain_dim;
        let rotated = self.rotated(call, rotary);
        let expanded = self.expansion().forward(&mut on_latent(call))?;
        let expanded = expanded.unflatten(1, [-1, plain_dim + self.settings.value_dim]);

        let keys = Tensor::cat(&[expanded.narrow(2, 0, plain_dim), rotated.key.expand_as(&rotated.queries)], 2);
        let mut queries = Tensor::cat(&[rotated.plain_queries, rotated.queries], 2);
        queries *= self.query_factor(self.mixer.shape.head_dim);
        let values = expanded.slice(2, plain_dim, None, 1);
        Ok(Heads { queries: self.filled(queries), keys: self.filled(keys), values: self.filled(values) })
    }

    /// `heads`, contiguous and with zeros up to D.
    fn filled(&self, heads: Tensor) -> Tensor {
        match self.mixer.shape.head_dim - heads.size()[2] {
            0 => heads.contiguous(),
            missing => heads.constant_pad_nd([0, missing]),
        }
    }

    fn expansion(&self) -> Linear {
        let width = self.settings.heads * (self.settings.plain_dim + self.settings.value_dim);
        Linear { output: Shape { width, precision: Precision::Compute, is_split: true } }
    }
}

/// The same call, with the latent as its only input.
fn on_latent<'a>(call: &Call<'a>) -> Call<'a> {
    Call { inputs: vec![call.inputs[1].shallow_clone()], output: None, saved: Vec::new(), ..*call }
}
