//! What a model computes on one rank, apart from where its weights are.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use tch::Kind;
use tidepool_collective::{ProcessGroup, even_share};
use tidepool_image::ImageProcessor;
use tidepool_kernels::{Kernel, Kernels, RecurrentShape, dequantised_weights};
use tidepool_torch::WeightFormat;

use crate::architecture::{Architecture, Output};
use crate::encoder::Encoder;
use crate::graph::{AdapterView, BoundGraph, BufferView, GraphCost, ShardView};
use crate::layout::{Buffers, Layout, Shard};
use crate::lora::Lora;
use crate::mixer::AttentionShape;
use crate::operation::{Compute, F32_BYTES};
use crate::parameter::{Parameter, ParameterRole};
use crate::quantised_layout::QuantisedLayout;

/// The name of the file that holds a whole model's weights.
pub const MODEL_WEIGHTS: &str = "model.safetensors";
/// The name of the file that holds an adapter's weights.
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// An architecture, with all else that decides what it computes.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Network {
    /// The graphs and parameters of the whole model.
    pub architecture: Architecture,
    /// The type of its weights and matrix products.
    pub kind: Kind,
    /// How many output rows are tokens. The rest are padding, which no probability includes. 1 for a scalar head.
    pub vocabulary: i64,
    /// Whether it runs on a GPU, which changes the scratch that some kernels need.
    pub is_on_gpu: bool,
    /// The fast paths that it takes there.
    pub kernels: Kernels,
    /// Its adapters. With them, its own weights are frozen.
    pub lora: Option<Lora>,
    /// How the matrices of its layers are held, if that is not as `kind`. They are then frozen.
    pub weight_format: Option<WeightFormat>,
    /// What prepares the pixels for its image encoder, if it has one.
    pub image_processor: Option<Arc<ImageProcessor>>,
    /// The ranks that split its tensors. Its layouts, sizes and arithmetic are those of this rank.
    pub process_group: ProcessGroup,
    /// The network before that split, if there are other ranks.
    whole: Option<Arc<Self>>,
    threads: usize,
    /// In the order of its architecture's, with any frozen ones last.
    shards: Vec<OwnShard>,
    /// The longest side of any of its layers' matrices.
    widest: u64,
    /// The elements of the largest factor of any adapter of experts.
    largest_expert_factor: u64,
    /// The most weights that are dequantised at once.
    largest_dequantised: u64,
}

/// The type and the length of the flat buffer that holds a shard's weights.
#[derive(Debug, Clone, Copy)]
pub struct BufferShape {
    /// The network's own type, or bytes if some of the weights are quantised.
    pub kind: Kind,
    /// Its length.
    pub elements: i64,
}

impl BufferShape {
    /// Its size.
    pub fn bytes(self) -> u64 {
        self.elements as u64 * self.kind.elt_size_in_bytes() as u64
    }
}

/// What one rank has of one shard.
#[derive(Debug, Clone)]
struct OwnShard {
    layout: Layout,
    quantised: Option<QuantisedLayout>,
    trained_layout: Layout,
    /// For each parameter that has an adapter, the index of its first factor in `trained_layout`.
    first_factors: Vec<Option<usize>>,
    /// That of its graph, if it has one.
    cost: GraphCost,
}

impl Network {
    /// A network that computes in `kind`, for a tokenizer with `tokenizer_size` ids.
    pub fn new(architecture: Architecture, kind: Kind, tokenizer_size: usize, is_on_gpu: bool, threads: usize) -> Self {
        let gives_tokens = architecture.output == Output::Tokens;
        let vocabulary = if gives_tokens { architecture.outline.vocab_size.min(tokenizer_size as i64) } else { 1 };
        let network = Self {
            architecture,
            kind,
            vocabulary,
            is_on_gpu,
            kernels: Kernels::GENERIC,
            lora: None,
            weight_format: None,
            image_processor: None,
            process_group: ProcessGroup::default(),
            whole: None,
            threads,
            shards: Vec::new(),
            widest: 0,
            largest_expert_factor: 0,
            largest_dequantised: 0,
        };
        network.laid_out()
    }

    /// The same whole network with other fast paths.
    #[must_use]
    pub fn with_kernels(self, kernels: Kernels) -> Self {
        Self { kernels, ..self }.laid_out()
    }

    /// The same whole network with other adapters, or none.
    #[must_use]
    pub fn with_lora(self, lora: Option<Lora>) -> Self {
        Self { lora, ..self }.laid_out()
    }

    /// The same whole network with its matrices in another format, which its architecture must
    /// [allow](Architecture::require_quantisable). No ranks may split a quantised network.
    #[must_use]
    pub fn with_weight_format(self, weight_format: Option<WeightFormat>) -> Self {
        Self { weight_format, ..self }.laid_out()
    }

    /// The same whole network, whose encoder gets its pixels from `image_processor`.
    #[must_use]
    pub fn with_image_processor(self, image_processor: Option<Arc<ImageProcessor>>) -> Self {
        Self { image_processor, ..self }
    }

    /// Its image encoder, or the error for an image that has reached a model without one.
    pub fn require_encoder(&self) -> Result<&Encoder> {
        self.architecture.encoder().context("a sequence has an image, but the model has no image encoder")
    }

    /// The part of this whole network that one rank of `process_group` computes.
    pub fn split(self: &Arc<Self>, process_group: &ProcessGroup) -> Arc<Self> {
        if process_group.is_alone() {
            return self.clone();
        }
        Arc::new(
            Self { process_group: process_group.clone(), whole: Some(self.clone()), ..Self::clone(self) }.laid_out(),
        )
    }

    /// Works out this rank's layouts and costs, once for all the stages that ask for them.
    fn laid_out(mut self) -> Self {
        let own_part = |layout: &Layout| layout.of_rank(self.process_group.index(), self.process_group.size());
        let lay_out = |shard| {
            let whole = self.architecture.layout(shard);
            let layout = own_part(whole);
            let (trained_layout, first_factors) = match &self.lora {
                _ if self.architecture.frozen_shards().any(|frozen| frozen == shard) => Default::default(),
                Some(lora) => lora.layout(whole),
                None => (whole.clone(), Vec::new()),
            };
            let trained_layout = own_part(&trained_layout);
            let quantised = self
                .weight_format
                .and_then(|format| QuantisedLayout::new(&self.architecture, shard, format, self.kind));
            OwnShard { layout, quantised, trained_layout, first_factors, cost: GraphCost::default() }
        };
        self.shards = self.all_shards().map(lay_out).collect();
        for shard in
            self.all_shards().filter(|shard| matches!(shard, Shard::Layer(_) | Shard::Head | Shard::Encoder(_)))
        {
            self.shards[self.architecture.index_of(shard)].cost = self.graph_cost(shard);
        }
        let parameters = self.shards.iter().flat_map(|shard| &shard.layout.parameters);
        let matrices = parameters.filter(|one| matches!(one.role, ParameterRole::Matrix | ParameterRole::Expert));
        let sides = matrices.flat_map(|matrix| &matrix.shape);
        self.widest = sides.copied().fold(self.architecture.outline.hidden_size, i64::max) as u64;
        let expert_factors = self.shards.iter().flat_map(|shard| self.expert_factors(&shard.trained_layout));
        self.largest_expert_factor = expert_factors.max().unwrap_or(0);
        self.largest_dequantised = self.shards.iter().map(|shard| self.dequantised_at_once(shard)).max().unwrap_or(0);
        self
    }

    /// Every shard that it computes with, frozen or not.
    pub fn all_shards(&self) -> impl Iterator<Item = Shard> + use<> {
        self.architecture.shards().chain(self.architecture.frozen_shards())
    }

    /// The most weights of `shard` that are dequantised at once.
    fn dequantised_at_once(&self, shard: &OwnShard) -> u64 {
        if shard.quantised.is_none() {
            return 0;
        }
        // A piece has a block of rows or columns at least, and a fused projection joins up to three matrices.
        let least = 3 * self.widest * WeightFormat::BLOCK as u64;
        let is_one_stack = shard.cost.largest_parameter == 0;
        let largest = if is_one_stack { shard.layout.elements as u64 } else { shard.cost.largest_parameter };
        largest.min(least.max(dequantised_weights(self.is_on_gpu) as u64))
    }

    fn graph_cost(&self, shard: Shard) -> GraphCost {
        let shards = self.architecture.graph_shards(shard);
        let layouts = Vec::from_iter(shards.iter().map(|&shard| self.layout(shard)));
        let mut cost = self.architecture.graph(shard).cost(&layouts, &self.compute(shard));
        // A bound graph keeps a rounded copy of each factor of its experts' adapters.
        let factors = shards.iter().flat_map(|&shard| self.expert_factors(self.trained_layout(shard)));
        cost.prepared_bytes += factors.sum::<u64>() * self.element_bytes();
        cost
    }

    /// The elements of each factor of an adapter of experts in `trained_layout`.
    fn expert_factors(&self, trained_layout: &Layout) -> impl Iterator<Item = u64> {
        let factors = trained_layout.parameters.iter().filter(|_| self.lora.is_some());
        factors.filter(|factor| factor.role == ParameterRole::Expert).map(|factor| factor.elements() as u64)
    }

    /// The network before any split.
    pub fn whole(self: &Arc<Self>) -> &Arc<Self> {
        self.whole.as_ref().unwrap_or(self)
    }

    /// Whether `ranks` can split it. They need equal shares of every layer, and some of the vocabulary each.
    pub fn divides_among(&self, ranks: usize) -> bool {
        let architecture = &self.architecture;
        let vocab_size = architecture.outline.vocab_size;
        let tokens = if architecture.output == Output::Tokens { self.vocabulary } else { vocab_size };
        let counts_divide = architecture.split_counts().iter().all(|(count, _)| count % ranks as i64 == 0);
        let each_has_tokens = even_share(vocab_size, ranks - 1, ranks).start < tokens;
        counts_divide && each_has_tokens && self.indivisible_parameter(ranks).is_none()
    }

    /// The first parameter of a layer that `ranks` cannot have equal shares of.
    pub fn indivisible_parameter(&self, ranks: usize) -> Option<&Parameter> {
        let layers = self.architecture.shards().filter(|shard| matches!(shard, Shard::Layer(_) | Shard::Experts(..)));
        layers.flat_map(|shard| &self.architecture.layout(shard).parameters).find(|parameter| {
            let mut sections = parameter.split.iter().flat_map(|split| &split.sections);
            sections.any(|section| section % ranks as i64 != 0)
        })
    }

    /// The tokens whose logits `rank` computes.
    pub(crate) fn tokens_of(&self, rank: usize) -> Range<i64> {
        let rows = even_share(self.architecture.outline.vocab_size, rank, self.process_group.size());
        rows.start.min(self.vocabulary)..rows.end.min(self.vocabulary)
    }

    /// This rank's part of the attention of `layer`, if it has any.
    pub fn attention(&self, layer: usize) -> Option<AttentionShape> {
        self.architecture.attention(layer).map(|shape| shape.split_among(self.process_group.size()))
    }

    /// Each distinct shape of attention on this rank, with the number of layers that have it.
    pub fn attention_shapes(&self) -> Vec<(AttentionShape, usize)> {
        let mut shapes: Vec<(AttentionShape, usize)> = Vec::new();
        for shape in (0..self.architecture.num_layers()).filter_map(|layer| self.attention(layer)) {
            match shapes.iter_mut().find(|(other, _)| *other == shape) {
                Some((_, count)) => *count += 1,
                None => shapes.push((shape, 1)),
            }
        }
        shapes
    }

    /// The same shapes as generation caches them.
    pub fn cached_shapes(&self) -> Vec<(AttentionShape, usize)> {
        self.attention_shapes().into_iter().map(|(shape, layers)| (shape.as_cached(), layers)).collect()
    }

    /// This rank's heads in each recurrent layer, if it has any.
    pub fn recurrent_shape(&self) -> Option<RecurrentShape> {
        self.architecture.recurrent_shape.map(|shape| shape.split_among(self.process_group.size()))
    }

    /// The same, if `layer` is recurrent.
    pub fn recurrence(&self, layer: usize) -> Option<RecurrentShape> {
        self.recurrent_shape().filter(|_| self.architecture.recurrent_layers.contains(&layer))
    }

    fn own(&self, shard: Shard) -> &OwnShard {
        &self.shards[self.architecture.index_of(shard)]
    }

    /// The base model's parameters in `shard`.
    pub fn layout(&self, shard: Shard) -> &Layout {
        &self.own(shard).layout
    }

    /// Where those parameters lie in their buffer, if some of them are quantised.
    pub fn quantised_layout(&self, shard: Shard) -> Option<&QuantisedLayout> {
        self.own(shard).quantised.as_ref()
    }

    /// The buffer that holds the base model's parameters in `shard`.
    pub fn buffer_shape(&self, shard: Shard) -> BufferShape {
        match self.quantised_layout(shard) {
            Some(quantised) => BufferShape { kind: Kind::Uint8, elements: quantised.bytes() },
            None => BufferShape { kind: self.kind, elements: self.layout(shard).elements },
        }
    }

    /// The base model's parameters that are quantised.
    pub fn quantised_parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.shards.iter().flat_map(|OwnShard { layout, quantised, .. }| {
            let is_quantised = move |index: usize| quantised.as_ref().is_some_and(|places| places.is_quantised(index));
            layout.parameters.iter().enumerate().filter_map(move |(index, one)| is_quantised(index).then_some(one))
        })
    }

    /// The parameters that training changes in `shard`: the base model's, or its adapters, or none.
    pub fn trained_layout(&self, shard: Shard) -> &Layout {
        &self.own(shard).trained_layout
    }

    /// How many parameters training changes on this rank.
    pub fn trained_count(&self) -> u64 {
        self.shards.iter().map(|shard| shard.trained_layout.elements as u64).sum()
    }

    /// The name of the file that its trained parameters go in.
    pub fn trained_file(&self) -> &'static str {
        if self.lora.is_some() { ADAPTER_WEIGHTS } else { MODEL_WEIGHTS }
    }
}

/// Running its graphs.
impl Network {
    fn compute(&self, shard: Shard) -> Compute {
        // An encoder is neither split nor quantised.
        let is_of_text = !shard.is_of_encoder();
        Compute {
            kind: self.kind,
            is_on_gpu: self.is_on_gpu,
            kernels: self.kernels,
            process_group: if is_of_text { self.process_group.clone() } else { ProcessGroup::default() },
            adapter_rank: self.lora.as_ref().map_or(0, |lora| lora.rank),
            is_quantised: is_of_text && self.weight_format.is_some(),
        }
    }

    /// What `buffers` have of `shard`, and of any experts of that layer.
    pub fn view(&self, shard: Shard, buffers: &Buffers) -> ShardView<'_> {
        ShardView(self.architecture.graph_shards(shard).into_iter().map(|one| self.buffer_view(one, buffers)).collect())
    }

    fn buffer_view(&self, shard: Shard, buffers: &Buffers) -> BufferView<'_> {
        let own = self.own(shard);
        let adapters = self.lora.as_ref().zip(buffers.adapters_of(shard)).map(|(lora, buffer)| AdapterView {
            layout: &own.trained_layout,
            buffer: buffer.shallow_clone(),
            first_factors: &own.first_factors,
            scale: lora.scale(),
        });
        BufferView {
            layout: &own.layout,
            quantised: own.quantised.as_ref(),
            buffer: buffers.base_of(shard).map(|buffer| buffer.shallow_clone()),
            adapters,
        }
    }

    /// The graph of a layer, of the head or of a part of the encoder, on the `weights` of that `shard`.
    pub fn bind(&self, shard: Shard, weights: &Buffers) -> BoundGraph<'_> {
        BoundGraph::new(self.architecture.graph(shard), self.compute(shard), &self.view(shard, weights))
    }
}

/// Its memory and its arithmetic.
impl Network {
    /// The bytes of one number of its own type.
    pub fn element_bytes(&self) -> u64 {
        self.kind.elt_size_in_bytes() as u64
    }

    /// The size of its weights and adapters.
    pub fn bytes(&self) -> u64 {
        let adapter_bytes = if self.lora.is_some() { self.trained_count() * F32_BYTES } else { 0 };
        self.all_shards().map(|shard| self.buffer_shape(shard).bytes()).sum::<u64>() + adapter_bytes
    }

    /// The memory that the graph of `shard` takes.
    pub fn cost(&self, shard: Shard) -> GraphCost {
        self.own(shard).cost
    }

    /// That of each layer's graph.
    pub fn layer_costs(&self) -> impl Iterator<Item = GraphCost> + Clone {
        (0..self.architecture.num_layers()).map(|index| self.cost(Shard::Layer(index)))
    }

    /// The size of the cosines and sines of one token, for all its ropes.
    pub fn rotary_bytes_per_token(&self) -> u64 {
        self.architecture.ropes.iter().map(|rope| 2 * rope.rotary_dim() as u64 * F32_BYTES).sum()
    }

    /// What kernels allocate for themselves: on a CPU, each thread's blocks of attention scores, and of repacked
    /// weights or decoded rows. A GPU's libraries keep theirs outside the budget. An adapter adds a rounded copy and a
    /// gradient, a recurrence adds one chunk of its scan, and quantised weights add the piece that is dequantised.
    pub fn workspace_bytes(&self) -> u64 {
        let largest_factor = self.lora.as_ref().map_or(0, |lora| lora.rank as u64 * self.widest);
        let adapter_bytes = 2 * largest_factor.max(self.largest_expert_factor) * F32_BYTES;
        let per_thread = tidepool_torch::product_workspace_bytes(self.widest).max(1 << 20);
        let scan_bytes = self.recurrent_shape().map_or(0, |shape| shape.fixed_scan_bytes());
        let thread_bytes = if self.is_on_gpu { 0 } else { self.threads as u64 * per_thread };
        adapter_bytes + scan_bytes + thread_bytes + self.largest_dequantised * self.bytes_per_dequantised_weight()
    }

    fn bytes_per_dequantised_weight(&self) -> u64 {
        let beside_result = match self.is_on_gpu {
            true if self.kernels.has(Kernel::QuantisedProducts) => 0,
            true => WeightFormat::DEQUANTISING_BYTES,
            false if self.kind == Kind::Float => 0,
            false => F32_BYTES,
        };
        self.element_bytes() + beside_result
    }

    /// What a weight gradient of `elements` takes before it is added to the f32 buffer, if its product cannot add it.
    pub fn product_bytes(&self, elements: u64) -> u64 {
        if self.kind == Kind::Float || self.kernels.widens(self.kind) || self.lora.is_some() {
            0
        } else {
            elements * (self.element_bytes() + F32_BYTES)
        }
    }

    /// The arithmetic of a forward pass of `tokens` through `shard`, less attention. A layer's includes its experts'.
    pub fn forward_flops(&self, shard: Shard, tokens: usize) -> u64 {
        let multiplied = match shard {
            Shard::Embedding | Shard::Experts(..) | Shard::Encoder(_) => 0,
            Shard::Layer(index) => {
                self.weights_used(shard, 1.0) + self.recurrence(index).map_or(0, |shape| shape.flops() as i64 / 2)
            }
            Shard::Head => {
                self.tokens_of(self.process_group.index()).count() as i64 * self.architecture.outline.hidden_size
            }
        };
        (2 * multiplied as u64).saturating_mul(tokens as u64)
    }

    /// How many of the weights of a layer's `shard` and of its experts a pass of so many `tokens` is likely to read.
    fn weights_used(&self, shard: Shard, tokens: f64) -> i64 {
        let used = |shard| (self.layout(shard).elements as f64 * self.share_used(shard, tokens)).round() as i64;
        self.architecture.graph_shards(shard).into_iter().map(used).sum()
    }

    /// The bytes of the weights of `shard` alone that a pass of so many `tokens` is likely to read.
    pub fn bytes_used(&self, shard: Shard, tokens: f64) -> f64 {
        self.buffer_shape(shard).bytes() as f64 * self.share_used(shard, tokens)
    }

    fn share_used(&self, shard: Shard, tokens: f64) -> f64 {
        let counts = self.architecture.expert_counts.filter(|_| shard.is_of_experts());
        counts.map_or(1.0, |counts| counts.share_used_by(tokens))
    }

    /// The arithmetic of all the layers' projections for `tokens`.
    pub fn projection_flops(&self, tokens: usize) -> u64 {
        (0..self.architecture.num_layers()).map(|index| self.forward_flops(Shard::Layer(index), tokens)).sum()
    }

    /// The arithmetic of all the layers' attention going forward, for tokens at these `positions`.
    pub fn attention_flops(&self, positions: impl Iterator<Item = usize> + Clone) -> u64 {
        let of_layers = |(shape, layers): (AttentionShape, usize)| {
            layers as u64 * shape.flops(positions.clone().map(|position| shape.keys_seen_at(position)).sum())
        };
        self.attention_shapes().into_iter().map(of_layers).sum()
    }
}
