//! What a model computes, apart from where its weights are.

use std::sync::Arc;

use tch::Kind;
use tidepool_collective::ProcessGroup;
use tidepool_kernels::Kernels;

use crate::{Architecture, Layout, Lora, Output, Shard};

/// An architecture, with all else that decides what it computes.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Network {
    /// The shape of the whole model.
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
    /// The ranks that split its tensors. Its layouts, sizes and arithmetic are those of this one.
    pub process_group: ProcessGroup,
    /// What it is a part of, if that process group has others.
    whole: Option<Arc<Self>>,
    threads: usize,
    /// By shard.
    layouts: Vec<Layout>,
    trained_layouts: Vec<Layout>,
}

impl Network {
    /// A network that computes in `kind`, for a tokenizer with `tokenizer_size` ids.
    pub fn new(architecture: Architecture, kind: Kind, tokenizer_size: usize, is_on_gpu: bool, threads: usize) -> Self {
        let vocabulary =
            if architecture.output == Output::Tokens { architecture.vocab_size.min(tokenizer_size as i64) } else { 1 };
        let layouts: Vec<_> = architecture.shards().map(|shard| architecture.layout(shard)).collect();
        Self {
            architecture,
            kind,
            vocabulary,
            is_on_gpu,
            kernels: Kernels::GENERIC,
            lora: None,
            process_group: ProcessGroup::default(),
            whole: None,
            threads,
            trained_layouts: layouts.clone(),
            layouts,
        }
    }

    /// The same whole network with other fast paths.
    #[must_use]
    pub fn with_kernels(self, kernels: Kernels) -> Self {
        Self { kernels, ..self }
    }

    /// The same whole network with other adapters, or none.
    #[must_use]
    pub fn with_lora(self, lora: Option<Lora>) -> Self {
        let trained_layouts = match &lora {
            Some(lora) => self.architecture.shards().map(|shard| lora.layout(&self.architecture, shard)).collect(),
            None => self.layouts.clone(),
        };
        Self { lora, trained_layouts, ..self }
    }

    /// The part of this whole network that one member of `process_group` computes.
    pub fn split(self: &Arc<Self>, process_group: &ProcessGroup) -> Arc<Self> {
        if process_group.is_alone() {
            return self.clone();
        }
        let [layouts, trained_layouts] = [&self.layouts, &self.trained_layouts]
            .map(|all| all.iter().map(|layout| layout.split(process_group)).collect());
        Arc::new(Self {
            process_group: process_group.clone(),
            whole: Some(self.clone()),
            layouts,
            trained_layouts,
            ..Self::clone(self)
        })
    }

    /// The network before any split.
    pub fn whole(self: &Arc<Self>) -> &Arc<Self> {
        self.whole.as_ref().unwrap_or(self)
    }

    /// The base model's parameters in `shard`.
    pub fn layout(&self, shard: Shard) -> &Layout {
        &self.layouts[self.index(shard)]
    }

    /// The parameters that training changes there: the same, or the adapters, or none.
    pub fn trained_layout(&self, shard: Shard) -> &Layout {
        &self.trained_layouts[self.index(shard)]
    }

    /// How many of those there are in all.
    pub fn trained_count(&self) -> u64 {
        self.trained_layouts.iter().map(|layout| layout.elements as u64).sum()
    }

    /// The size of its weights and adapters.
    pub fn bytes(&self) -> u64 {
        let adapters = if self.lora.is_some() { self.trained_count() * size_of::<f32>() as u64 } else { 0 };
        self.layouts.iter().map(|layout| layout.elements as u64).sum::<u64>() * self.element_bytes() + adapters
    }

    fn index(&self, shard: Shard) -> usize {
        match shard {
            Shard::Embedding => 0,
            Shard::Layer(index) => index + 1,
            Shard::Head => self.layouts.len() - 1,
        }
    }

    /// The bytes of one weight.
    pub fn element_bytes(&self) -> u64 {
        self.kind.elt_size_in_bytes() as u64
    }

    /// What kernels allocate for themselves: on a CPU, each thread's blocks of attention scores, and of repacked weights
    /// or decoded rows. A GPU's libraries keep theirs outside the budget. An adapter adds a rounded copy and a gradient.
    pub fn workspace_bytes(&self) -> u64 {
        let widest = self.mlp_width().max(self.architecture.hidden_size) as u64;
        let adapter = self.lora.as_ref().map_or(0, |lora| 2 * lora.rank as u64 * widest * size_of::<f32>() as u64);
        let per_thread = tidepool_torch::product_workspace_bytes(widest).max(1 << 20);
        adapter + if self.is_on_gpu { 0 } else { self.threads as u64 * per_thread }
    }

    /// What a weight gradient of `elements` takes before it is added to the f32 buffer, if its product cannot add it.
    pub fn product_bytes(&self, elements: u64) -> u64 {
        if self.kind == Kind::Float || self.kernels.widens(self.kind) || self.lora.is_some() {
            0
        } else {
            elements * (self.element_bytes() + size_of::<f32>() as u64)
        }
    }

    /// The arithmetic of a forward pass of `tokens` through `shard`, less attention.
    pub fn forward_flops(&self, shard: Shard, tokens: usize) -> u64 {
        let multiplied = match shard {
            Shard::Embedding => 0,
            Shard::Layer(_) => self.layout(shard).elements,
            Shard::Head => self.tokens_of(self.process_group.index()).count() as i64 * self.architecture.hidden_size,
        };
        (2 * multiplied as u64).saturating_mul(tokens as u64)
    }

    /// The arithmetic of all the layers' projections for `tokens`.
    pub fn projection_flops(&self, tokens: usize) -> u64 {
        (0..self.architecture.num_hidden_layers).map(|index| self.forward_flops(Shard::Layer(index), tokens)).sum()
    }

    /// That of all the layers' attention going forward, for `pairs` of a query and a key that it sees.
    pub fn attention_flops(&self, pairs: usize) -> u64 {
        let shape = &self.architecture;
        4 * (self.heads() * shape.head_dim) as u64 * shape.num_hidden_layers as u64 * pairs as u64
    }
}
