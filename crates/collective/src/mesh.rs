//! Which ranks do what.
//!
//! The first ranks train, and any others only generate. Among either, neighbours split tensors, since that has the most
//! traffic. Next come the ranks that split sequences, and then the replicas. The ranks that divide the
//! experts are neighbours among all those that hold the same part of each tensor.

use anyhow::Result;
use tch::Device;

use crate::{Cluster, ProcessGroup};

/// How a run's ranks are divided. Each count divides what is left by those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    /// The ranks that train.
    pub trainers: usize,
    /// The ranks that only generate. With none, the trainers generate too.
    pub generators: usize,
    /// How many trainers split each tensor.
    pub tensor_parallel: usize,
    /// How many tensor-parallel groups split each sequence.
    pub context_parallel: usize,
    /// Among how many of the trainers that hold the same part of each tensor the experts are divided.
    pub expert_parallel: usize,
    /// How many generators split each tensor.
    pub generation_tensor_parallel: usize,
    /// Whether a trainer keeps only its slice of the weights.
    pub shards_weights: bool,
}

impl Default for Grid {
    fn default() -> Self {
        Self {
            trainers: 1,
            generators: 0,
            tensor_parallel: 1,
            context_parallel: 1,
            expert_parallel: 1,
            generation_tensor_parallel: 1,
            shards_weights: false,
        }
    }
}

impl Grid {
    /// How many ranks the run has.
    pub fn ranks(&self) -> usize {
        self.trainers + self.generators
    }

    /// How many ranks split each copy of the generating model.
    pub fn ranks_per_generator(&self) -> usize {
        if self.generators == 0 { self.tensor_parallel } else { self.generation_tensor_parallel }
    }

    /// How many copies of the generating model there are.
    pub fn generator_count(&self) -> usize {
        let ranks = if self.generators == 0 { self.trainers } else { self.generators };
        ranks / self.ranks_per_generator()
    }

    /// How many trainers hold the same part of each tensor. They sum their gradients, and each keeps a slice of the
    /// sum.
    pub fn gradient_slices(&self) -> usize {
        self.trainers / self.tensor_parallel
    }

    /// The most process groups that any one rank connects on its device. On a GPU each is a communicator of NCCL.
    pub fn most_communicators(&self) -> usize {
        (0..self.ranks()).map(|rank| Mesh::new(*self, rank).device_groups().count()).max().unwrap_or(0)
    }
}

/// The process groups that one rank of a [`Grid`] belongs to.
#[derive(Debug, Clone)]
pub struct Mesh {
    /// How all the run's ranks are divided.
    pub grid: Grid,
    /// Which rank this is.
    pub rank: usize,
    /// The ranks that hold the other parts of each tensor.
    pub tensor: ProcessGroup,
    /// The ranks that hold the other slices of each sequence.
    pub context: ProcessGroup,
    /// The ranks that do the same work as this one, on other samples.
    pub replicas: ProcessGroup,
    /// The ranks that hold the same part of each tensor. They sum their gradients, and each keeps a slice of the state.
    ///
    /// They are ordered so that the slices of those in one `expert_shards` lie together, and make up their experts.
    pub shards: ProcessGroup,
    /// The ranks that have the other experts.
    pub experts: ProcessGroup,
    /// Under expert parallelism, the ranks that have the same experts and the same part of each tensor.
    pub expert_shards: ProcessGroup,
    /// The trainers, for plain data about checkpoints.
    pub writers: ProcessGroup,
    /// Rank 0 and the generators, which it sends weights to.
    pub push: ProcessGroup,
}

impl Default for Mesh {
    fn default() -> Self {
        Self::new(Grid::default(), 0)
    }
}

impl Mesh {
    /// The process groups of `rank` in `grid`.
    pub fn new(grid: Grid, rank: usize) -> Self {
        let Grid { trainers, tensor_parallel, context_parallel, expert_parallel, .. } = grid;
        // The `count` ranks, `stride` apart, that include this one.
        let process_group = |name, stride: usize, count: usize| {
            let number = if rank < trainers { rank } else { rank - trainers };
            let first = rank - number / stride % count * stride;
            ProcessGroup::new(name, (0..count).map(|index| first + index * stride), rank)
        };
        let alone = process_group("alone", 1, 1);
        let per_replica = tensor_parallel * context_parallel;
        let of_trainers =
            |name, stride, count| if rank < trainers { process_group(name, stride, count) } else { alone.clone() };
        let copies_of_experts = grid.gradient_slices() / expert_parallel;
        let holder_of_slice = |slice: usize| {
            let place = slice % copies_of_experts * expert_parallel + slice / copies_of_experts;
            rank % tensor_parallel + place * tensor_parallel
        };
        let shards = || ProcessGroup::new("shards", (0..grid.gradient_slices()).map(holder_of_slice), rank);
        let is_in_push = rank == 0 || rank >= trainers;
        Self {
            grid,
            rank,
            tensor: process_group(
                "tensor",
                1,
                if rank < trainers { tensor_parallel } else { grid.generation_tensor_parallel },
            ),
            context: of_trainers("context", tensor_parallel, context_parallel),
            replicas: of_trainers("replicas", per_replica, trainers / per_replica),
            shards: if rank < trainers { shards() } else { alone.clone() },
            experts: of_trainers("experts", tensor_parallel, expert_parallel),
            expert_shards: if expert_parallel > 1 {
                of_trainers("expert shards", tensor_parallel * expert_parallel, copies_of_experts)
            } else {
                alone.clone()
            },
            writers: of_trainers("writers", 1, trainers),
            push: if is_in_push {
                ProcessGroup::new("push", [0].into_iter().chain(trainers..grid.ranks()), rank)
            } else {
                alone
            },
        }
    }

    /// Whether this rank trains.
    pub fn trains(&self) -> bool {
        self.rank < self.grid.trainers
    }

    /// The number of this rank's copy of the generating model, and how many there are. None if it does not generate.
    pub fn generator(&self) -> Option<(usize, usize)> {
        let Grid { trainers, generators, .. } = self.grid;
        let number = if generators == 0 { self.rank } else { self.rank.checked_sub(trainers)? };
        Some((number / self.tensor.size(), self.grid.generator_count()))
    }

    /// Whether this rank reports for the ranks that have the same samples.
    pub fn leads_replica(&self) -> bool {
        self.tensor.index() == 0 && self.context.index() == 0
    }

    /// The mesh of a model that works only with the ranks that split its tensors.
    #[must_use]
    pub fn unreplicated(&self) -> Self {
        Self {
            context: ProcessGroup::default(),
            replicas: ProcessGroup::default(),
            shards: ProcessGroup::default(),
            experts: ProcessGroup::default(),
            expert_shards: ProcessGroup::default(),
            ..self.clone()
        }
    }

    /// Connects its process groups. Every rank must call this.
    pub fn connect(&self, cluster: &Cluster, device: Device) -> Result<()> {
        let on_device = self.device_groups().map(|process_group| (process_group, device));
        let on_host = (!self.writers.is_alone()).then_some((&self.writers, Device::Cpu));
        on_device.chain(on_host).try_for_each(|(process_group, device)| cluster.connect(process_group, device))
    }

    /// The process groups that exchange tensors on the device with another rank.
    fn device_groups(&self) -> impl Iterator<Item = &ProcessGroup> {
        [&self.tensor, &self.context, &self.replicas, &self.shards, &self.experts, &self.expert_shards, &self.push]
            .into_iter()
            .filter(|process_group| !process_group.is_alone())
    }
}
