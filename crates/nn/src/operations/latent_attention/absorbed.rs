//! Latent attention in generation, which caches one vector for each token: its latent, and then its shared key.
//!
//! A query's product with an expanded key equals that of the latent with the query taken back through the expansion.
//! Likewise, a weighted sum of values is the expansion of that sum of latents. So nothing in the cache is expanded.
//!
//! Shapes are those of the [parent module](super).

use tch::Tensor;
use tidepool_torch::WeightFormat;

use super::{Attend, Rotated};
use crate::mixer::LayerCache;
use crate::operation::Call;
use crate::rope::Rotary;

impl Attend {
    /// The output [N, Q, V].
    pub(super) fn attend_absorbed(&self, call: &Call<'_>, rotary: &Rotary, cache: LayerCache<'_>) -> Tensor {
        let Rotated { plain_queries, queries: rotated_queries, key } = self.rotated(call, rotary);
        let cached = Tensor::cat(&[call.inputs[1].unsqueeze(1), key], 2);
        let _ = cache.pages.keys.shallow_clone().index_copy_(0, cache.pages.pages, &cached);

        let [to_keys, to_values] = self.by_head(&self.plain_expansion(call));
        let adapter = call.adapters[0].factors(call.compute.kind).map(|[down, up]| (down, self.by_head(&up)));
        // The products below have the heads on their first axis.
        let plain_queries = plain_queries.transpose(0, 1);
        let mut absorbed = plain_queries.bmm(&to_keys);
        if let Some((down, [up_to_keys, _])) = &adapter {
            absorbed += plain_queries.bmm(up_to_keys).matmul(down);
        }
        let mut queries = Tensor::cat(&[absorbed.transpose(0, 1), rotated_queries], 2).contiguous();
        queries *= self.query_factor(cached.size()[2]);

        let latents = (cache.attend)(&queries, None).narrow(2, 0, self.settings.latent_width).transpose(0, 1);
        let mut attended = latents.bmm(&to_values.mt());
        if let Some((down, [_, up_to_values])) = &adapter {
            attended += latents.matmul(&down.tr()).bmm(&up_to_values.mt());
        }
        attended.transpose(0, 1)
    }

    /// The expansion [Q (P + V), L] as plain numbers, since no product by head takes a quantised one.
    fn plain_expansion(&self, call: &Call<'_>) -> Tensor {
        let expansion = &call.parameters[0];
        match WeightFormat::of(expansion) {
            Some(_) => call.compute.kernels.dequantise(expansion, 0..self.settings.latent_width, call.compute.kind),
            None => expansion.shallow_clone(),
        }
    }

    /// Views `rows` [Q (P + V), any width] as those that give keys [Q, P, width], and those that give values.
    fn by_head(&self, rows: &Tensor) -> [Tensor; 2] {
        let plain_dim = self.settings.plain_dim;
        let heads = rows.unflatten(0, [-1, plain_dim + self.settings.value_dim]);
        [heads.narrow(1, 0, plain_dim), heads.slice(1, plain_dim, None, 1)]
    }
}
