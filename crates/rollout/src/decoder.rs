//! The model's forward pass over a KV cache. The caller supplies attention.
//!
//! Shapes: N tokens of a pass, P pages, H hidden size, Q query heads, K key-value heads, D head size.

use anyhow::Result;
use tch::{Device, Tensor};
use tidepool_algorithm::RouteShape;
use tidepool_device::StageContext;
use tidepool_kernels::CachePages;
use tidepool_model::{
    BoundGraph, Embedding, Head, LayerCache, LayerContext, Mixing, Model, Network, Residual, Rotary, Routing,
};

use crate::cache::CachePool;
use crate::scheduler::{Chunk, Draw};

/// Views of a model's weights and of a KV cache.
pub(crate) struct Decoder<'a> {
    pub network: &'a Network,
    pub device: Device,
    pub head: Head<'a>,
    pub pools: Vec<CachePool>,
    /// What is recorded of each token's route through the experts. None if nothing is.
    pub route_shape: Option<RouteShape>,
    embedding: Embedding,
    /// Those of each of the model's ropes.
    frequencies: Vec<Tensor>,
    /// Each layer, with its part of the cache if it attends.
    layers: Vec<(BoundGraph<'a>, Option<CachedLayer>)>,
}

/// One layer's part of the cache.
pub(crate) struct CachedLayer {
    /// The index of its pool.
    pub pool: usize,
    /// [P, K, D]
    pub keys: Tensor,
    /// [P, K, D]
    pub values: Tensor,
    /// The index of its rope.
    rope: usize,
}

/// What is computed in a pass.
pub(crate) struct Rows {
    /// \[N\]
    tokens: Tensor,
    /// \[N\]
    positions: Tensor,
    /// \[N\] For each pool, where their keys and values go.
    pub pages: Vec<Tensor>,
    /// The bytes that their routes go in, one after another, if routes are recorded.
    pub routes: Option<Tensor>,
    /// Whether each is the only new token of its sequence.
    pub is_decoding: bool,
}

/// What the host reads of a pass.
pub(crate) struct PassOutput {
    /// One for each uniform number, in order.
    pub draws: Vec<Draw>,
    /// Each token's route in order, if routes are recorded.
    pub routes: Vec<u8>,
}

impl<'a> Decoder<'a> {
    /// `cache` has a tensor [layers, 2, P, K, D] for each of `pools`.
    pub fn view(
        model: &'a Model,
        pools: &[CachePool],
        cache: &[Tensor],
        route_shape: Option<RouteShape>,
        context: &StageContext<'_>,
    ) -> Result<Self> {
        let network = &*model.network;
        let architecture = &network.architecture;
        let mut layers_in_pool = vec![0; pools.len()];
        let mut cached_layer = |index| {
            let shape = network.attention(index)?;
            let pool = pools.iter().position(|pool| pool.shape == shape)?;
            let own = cache[pool].get(layers_in_pool[pool]);
            layers_in_pool[pool] += 1;
            Some(CachedLayer { pool, keys: own.get(0), values: own.get(1), rope: architecture.rope_index(index)? })
        };
        let mut layers = Vec::new();
        for index in 0..architecture.num_layers() {
            let mut layer = model.layer(index, context)?;
            if network.is_on_gpu {
                layer.join_adapters();
            }
            layers.push((layer, cached_layer(index)));
        }
        Ok(Self {
            network,
            device: context.device(),
            head: model.head(context)?,
            pools: pools.into(),
            route_shape,
            embedding: model.embedding(context)?,
            frequencies: architecture.ropes.iter().map(|rope| rope.frequencies_on(context.device())).collect(),
            layers,
        })
    }

    /// The last residual stream [N, H]. `attend` gets each layer's queries [N, Q, D], and its part of the cache.
    pub fn hidden(&self, rows: &Rows, attend: impl Fn(&Tensor, &CachedLayer) -> Tensor) -> Result<Tensor> {
        let ropes = self.network.architecture.ropes.iter().zip(&self.frequencies);
        let rotaries = Vec::from_iter(ropes.map(|(rope, frequencies)| Rotary::new(rope, frequencies, &rows.positions)));
        let mut residual = Residual::new(self.embedding.forward(&rows.tokens)?);
        let routes = rows.routes.as_ref().zip(self.route_shape);
        let routes = routes.map(|(bytes, shape)| bytes.view([-1, shape.layers as i64, shape.chosen_experts as i64]));
        for (index, (layer, cached)) in self.layers.iter().enumerate() {
            let recorded = routes.as_ref().and_then(|all| self.network.architecture.routes_of_layer(all, index));
            let routing = Routing { replayed: None, recorded: recorded.as_ref(), is_decoding: rows.is_decoding };
            residual = match cached {
                Some(cached) => {
                    let pages =
                        CachePages { keys: &cached.keys, values: &cached.values, pages: &rows.pages[cached.pool] };
                    let cache = LayerCache { pages, attend: &|queries| attend(queries, cached) };
                    let mixing = Mixing::Cache(&rotaries[cached.rope], cache);
                    layer.forward(residual, LayerContext { mixing, routing })?
                }
                None => layer.forward(residual, LayerContext { mixing: Mixing::None, routing })?,
            };
        }
        Ok(residual.into_sum())
    }

    /// The bytes that are recorded of the routes of `num_rows`.
    pub fn route_bytes(&self, num_rows: usize) -> usize {
        self.route_shape.map_or(0, |shape| num_rows * shape.bytes_per_token())
    }

    /// How many numbers describe a row: its token, its position, and its page in each pool.
    pub fn words_per_row(&self) -> usize {
        2 + self.pools.len()
    }

    /// The numbers of the rows of `chunks`. Up to `count` rows, padding follows, which writes to spare pages.
    pub fn row_words(&self, chunks: &[&Chunk<'_>], count: usize) -> Vec<i64> {
        let mut words = Vec::from_iter(chunks.iter().flat_map(|chunk| chunk.tokens).map(|&token| i64::from(token)));
        words.resize(count, 0);
        words.extend(chunks.iter().flat_map(|chunk| chunk.positions()).map(|position| position as i64));
        words.resize(2 * count, 0);
        for pool in &self.pools {
            let end = words.len() + count;
            let pages = chunks.iter().flat_map(|chunk| &chunk.pages_in(pool)[chunk.positions()]);
            words.extend(pages.map(|&page| i64::from(page)));
            words.resize(end, pool.spare_page().into());
        }
        words
    }

    /// Views what [`row_words`](Self::row_words) gave.
    pub fn rows(&self, words: &Tensor, routes: Option<Tensor>, is_decoding: bool) -> Rows {
        let columns = words.view([self.words_per_row() as i64, -1]);
        let pages = (0..self.pools.len()).map(|pool| columns.get(2 + pool as i64));
        Rows { tokens: columns.get(0), positions: columns.get(1), pages: pages.collect(), routes, is_decoding }
    }
}
