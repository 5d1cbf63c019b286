//! The model's forward pass over its cache. The caller supplies attention.
//!
//! Shapes: N tokens of a pass, P pages, H hidden size, Q query heads, K key-value heads, D head size.

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tidepool_algorithm::RouteShape;
use tidepool_device::StageContext;
use tidepool_kernels::CachePages;
use tidepool_model::{
    BoundGraph, Embedding, ExpertLoader, Head, ImageRows, LayerCache, LayerContext, Mixing, Model, Network, Residual,
    Rotary, Routing,
};

use crate::cache::CachePool;
use crate::scheduler::{Chunk, Draw};
use crate::states::{CachedStates, StateCache, StateRows};
use crate::streaming::WeightStream;

/// The slot of a row that only pads a CUDA graph.
const NO_SLOT: i64 = -1;

/// Views of a model's weights and of its cache.
pub(crate) struct Decoder<'a> {
    pub network: &'a Network,
    pub device: Device,
    pub head: Head<'a>,
    pub pools: Vec<CachePool>,
    /// None unless the model has recurrent layers.
    pub states: Option<StateCache>,
    /// What is recorded of each token's route through the experts. None if nothing is.
    pub route_shape: Option<RouteShape>,
    pub stream: WeightStream,
    embedding: Embedding,
    /// Those of each of the model's ropes.
    frequencies: Vec<Tensor>,
    layers: Vec<(BoundGraph<'a>, LayerMemory)>,
}

/// What one layer remembers of earlier tokens.
enum LayerMemory {
    None,
    Pages(CachedLayer),
    States(CachedStates),
}

/// One layer's part of the KV cache.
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
    pages: Vec<Tensor>,
    /// None unless the model has recurrent layers. Until it is replaced, it has every row continue a slot of its own.
    pub states: Option<StateRows>,
    /// The bytes that their routes go in, one after another, if routes are recorded.
    pub routes: Option<Tensor>,
    /// The rows that are tokens of images, if any are.
    pub images: Option<ImageRows>,
    /// [N, 3] Where they lie in time, height and width. It replaces their positions if those three differ for any.
    pub places: Option<Tensor>,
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
    /// `cache` has a tensor [layers, 2, P, K, D] for each of `pools`, or [layers, 1, P, K, D] if its keys are its values.
    pub fn view(
        model: &'a Model,
        pools: &[CachePool],
        cache: &[Tensor],
        states: Option<StateCache>,
        route_shape: Option<RouteShape>,
        stream: WeightStream,
        context: &StageContext<'_>,
    ) -> Result<Self> {
        let network = &*model.network;
        let architecture = &network.architecture;
        let mut layers_in_pool = vec![0; pools.len()];
        let mut cached_layer = |index| {
            let shape = network.attention(index)?.as_cached();
            let pool = pools.iter().position(|pool| pool.shape == shape)?;
            let own = cache[pool].get(layers_in_pool[pool]);
            layers_in_pool[pool] += 1;
            Some(CachedLayer { pool, keys: own.get(0), values: own.get(-1), rope: architecture.rope_index(index)? })
        };
        let mut layers = Vec::new();
        for index in 0..architecture.num_layers() {
            // Binding may read weights, to prepare them.
            let mut layer =
                stream.with_layer(index, || model.layer_with(index, |shard| stream.buffer(shard), context))?;
            if network.is_on_gpu {
                layer.join_adapters();
            }
            let memory = match (&states, architecture.recurrent_layers.binary_search(&index)) {
                (Some(states), Ok(place)) => LayerMemory::States(states.of_layer(place)),
                _ => cached_layer(index).map_or(LayerMemory::None, LayerMemory::Pages),
            };
            layers.push((layer, memory));
        }
        Ok(Self {
            network,
            device: context.device(),
            head: model.head(context)?,
            pools: pools.into(),
            states,
            route_shape,
            stream,
            embedding: model.embedding(context)?,
            frequencies: architecture.ropes.iter().map(|rope| rope.frequencies_on(context.device())).collect(),
            layers,
        })
    }

    /// The last residual stream [N, H]. `attend` gets each layer's queries [N, Q, D], any sinks, and its cache.
    pub fn hidden(
        &self,
        rows: &Rows,
        attend: impl Fn(&Tensor, Option<&Tensor>, &CachedLayer) -> Tensor,
    ) -> Result<Tensor> {
        let ropes = self.network.architecture.ropes.iter().zip(&self.frequencies);
        let rotary = |(rope, frequencies)| match rows.places.as_ref().zip(self.network.architecture.rope_axes()) {
            Some((places, axes)) => Rotary::on_axes(rope, frequencies, places, axes),
            None => Rotary::new(rope, frequencies, &rows.positions),
        };
        let rotaries = Vec::from_iter(ropes.map(rotary));
        let mut embedded = self.embedding.forward(&rows.tokens)?;
        rows.images.iter().for_each(|images| images.embed(&mut embedded));
        let mut residual = Residual::new(embedded);
        let routes = rows.routes.as_ref().zip(self.route_shape);
        let routes = routes.map(|(bytes, shape)| {
            let kind = if shape.bytes_per_expert() == 1 { Kind::Uint8 } else { Kind::Int16 };
            bytes.view_dtype(kind).view([-1, shape.layers as i64, shape.chosen_experts as i64])
        });
        for (index, (layer, memory)) in self.layers.iter().enumerate() {
            let recorded = routes.as_ref().and_then(|all| self.network.architecture.routes_of_layer(all, index));
            let load_experts = |chosen: &Tensor| self.stream.load_experts(index, chosen);
            let routing = Routing {
                recorded: recorded.as_ref(),
                is_decoding: rows.is_decoding,
                loader: self.stream.has_experts_of(index).then_some(ExpertLoader(&load_experts)),
                ..Routing::default()
            };
            residual = self.stream.with_layer(index, || match (memory, &rows.states) {
                (LayerMemory::Pages(cached), _) => {
                    let pages =
                        CachePages { keys: &cached.keys, values: &cached.values, pages: &rows.pages[cached.pool] };
                    let cache = LayerCache { pages, attend: &|queries, sinks| attend(queries, sinks, cached) };
                    let mixing = Mixing::Cache(&rotaries[cached.rope], cache);
                    layer.forward(residual, LayerContext { mixing, routing })
                }
                (LayerMemory::States(cached), Some(rows)) => {
                    layer.forward(residual, LayerContext { mixing: Mixing::States(cached.for_pass(rows)), routing })
                }
                _ => layer.forward(residual, LayerContext { mixing: Mixing::None, routing }),
            })?;
            if let Some((images, encoder)) = rows.images.as_ref().zip(self.network.architecture.encoder())
                && encoder.adds_after(index)
            {
                let mut stream = residual.into_sum();
                images.add_after(index, &mut stream);
                residual = Residual::new(stream);
            }
        }
        Ok(residual.into_sum())
    }

    /// The bytes that are recorded of the routes of `num_rows`.
    pub fn route_bytes(&self, num_rows: usize) -> usize {
        self.route_shape.map_or(0, |shape| num_rows * shape.bytes_per_token())
    }

    /// How many numbers describe a row: its token, its position, the page that it writes in each pool, and any slot.
    pub fn words_per_row(&self) -> usize {
        2 + self.pools.len() + usize::from(self.states.is_some())
    }

    /// The numbers of the rows of `chunks`. Up to `count` rows, padding follows, which writes to spare pages.
    pub fn row_words(&self, chunks: &[&Chunk<'_>], count: usize) -> Vec<i64> {
        let mut words = Vec::from_iter(chunks.iter().flat_map(|chunk| chunk.tokens).map(|&token| i64::from(token)));
        words.resize(count, 0);
        words.extend(self.places(chunks).map(|[time, ..]| time as i64));
        words.resize(2 * count, 0);
        for pool in &self.pools {
            let end = words.len() + count;
            for chunk in chunks {
                words.extend(std::iter::repeat_n(i64::from(pool.spare_page()), chunk.filled_tokens));
                let pages = &chunk.pages_in(pool)[chunk.positions()][chunk.filled_tokens..];
                words.extend(pages.iter().map(|&page| i64::from(page)));
            }
            words.resize(end, pool.spare_page().into());
        }
        if self.states.is_some() {
            let end = words.len() + count;
            for chunk in chunks {
                words.extend(std::iter::repeat_n(chunk.state_slot.map_or(NO_SLOT, i64::from), chunk.tokens.len()));
            }
            words.resize(end, NO_SLOT);
        }
        words
    }

    /// Where the rope has each token of `chunks`, in time, height and width. For text those three are the same.
    pub fn places(&self, chunks: &[&Chunk<'_>]) -> impl Iterator<Item = [usize; 3]> {
        let has_axes = self.network.architecture.rope_axes().is_some();
        chunks.iter().flat_map(move |chunk| {
            chunk
                .positions()
                .map(move |position| if has_axes { chunk.images.rope_position(position) } else { [position; 3] })
        })
    }

    /// Views what [`row_words`](Self::row_words) gave.
    pub fn rows(&self, words: &Tensor, routes: Option<Tensor>, is_decoding: bool) -> Rows {
        let columns = words.view([self.words_per_row() as i64, -1]);
        let pages = (0..self.pools.len()).map(|pool| columns.get(2 + pool as i64));
        let states = self.states.as_ref().map(|_| StateRows { step_slots: columns.get(-1), runs: None });
        Rows {
            tokens: columns.get(0),
            positions: columns.get(1),
            pages: pages.collect(),
            states,
            routes,
            images: None,
            places: None,
            is_decoding,
        }
    }
}
