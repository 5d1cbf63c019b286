//! A graph once it has been built: its nodes in order, and how long each value is needed.

use std::ops::Range;

use tidepool_kernels::RecurrentShape;

use crate::mixer::Mixer;
use crate::operation::{Keeps, Operation, Shape};
use crate::routing::ExpertCounts;

/// A value in a [`Graph`](crate::Graph): the graph's input, or the output of a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Value(pub(super) usize);

impl Value {
    pub(super) const INPUT: Self = Self(0);

    pub(super) fn of_node(node: usize) -> Self {
        Self(node + 1)
    }
}

#[derive(Debug)]
pub(super) enum Step {
    /// A residual addition. The graph runs it itself, so that it can put it off until a norm's kernel takes it in.
    Add,
    Apply(Box<dyn Operation>),
}

#[derive(Debug)]
pub(super) struct Node {
    pub step: Step,
    pub inputs: Vec<Value>,
    pub parameters: Vec<ParameterRange>,
}

/// Some neighbouring parameters, which an operation sees as one tensor.
#[derive(Debug, Clone)]
pub(super) struct ParameterRange {
    /// Which of the graph's shards has them. The first is its own, and any others hold experts.
    pub shard: usize,
    pub indices: Range<usize>,
}

impl Node {
    pub fn operation(&self) -> Option<&dyn Operation> {
        match &self.step {
            Step::Add => None,
            Step::Apply(operation) => Some(&**operation),
        }
    }

    pub fn keeps(&self) -> Keeps {
        self.operation().map_or(Keeps::NOTHING, Operation::keeps)
    }
}

/// The graph of one layer or of the head. Its last node gives its output.
#[derive(Debug)]
pub(crate) struct FinishedGraph {
    pub(super) nodes: Vec<Node>,
    /// By value.
    pub(super) shapes: Vec<Shape>,
    /// By value, the last node that reads it going forward.
    pub(super) last_readers: Vec<usize>,
    /// By value, whether the forward pass keeps it for the backward pass.
    pub(super) is_kept: Vec<bool>,
    /// Counts that the number of ranks must divide, each with the name of what it counts.
    pub split_counts: Vec<(i64, &'static str)>,
}

impl FinishedGraph {
    pub(super) fn new(nodes: Vec<Node>, shapes: Vec<Shape>, split_counts: Vec<(i64, &'static str)>) -> Self {
        let mut last_readers = vec![0; shapes.len()];
        for (index, node) in nodes.iter().enumerate() {
            for input in &node.inputs {
                last_readers[input.0] = index;
            }
        }
        last_readers[nodes.len()] = nodes.len();

        let mut graph = Self { is_kept: vec![false; shapes.len()], nodes, shapes, last_readers, split_counts };
        for index in 0..graph.nodes.len() {
            for value in graph.needed_by(index) {
                graph.keep(value);
            }
        }
        graph
    }

    pub(super) fn output(&self) -> Value {
        Value(self.nodes.len())
    }

    /// The values that the backward pass of node `index` reads.
    pub(super) fn needed_by(&self, index: usize) -> Vec<Value> {
        let node = &self.nodes[index];
        let inputs = node.inputs.iter().copied().filter(|_| node.keeps().inputs);
        inputs.chain(node.keeps().output.then_some(Value::of_node(index))).collect()
    }

    /// Keeps `value`, or else what it takes to compute it again.
    fn keep(&mut self, value: Value) {
        let producer = value.0.checked_sub(1).map(|index| &self.nodes[index]);
        match producer.filter(|node| node.operation().is_some_and(Operation::is_recomputed)) {
            Some(node) => node.inputs.clone().into_iter().for_each(|input| self.keep(input)),
            None => self.is_kept[value.0] = true,
        }
    }

    pub(super) fn input_shapes(&self, node: &Node) -> Vec<Shape> {
        node.inputs.iter().map(|input| self.shapes[input.0]).collect()
    }

    /// The runs of parameters of its own shard that operations take, in order. Every parameter is in one.
    pub fn own_parameter_runs(&self) -> Vec<Range<usize>> {
        let all = self.nodes.iter().flat_map(|node| &node.parameters);
        let mut runs = Vec::from_iter(all.filter(|range| range.shard == 0).map(|range| range.indices.clone()));
        runs.sort_by_key(|run| run.start);
        runs.dedup();
        runs
    }

    /// Its attention, if it has any.
    pub fn mixer(&self) -> Option<&Mixer> {
        self.nodes.iter().find_map(|node| node.operation()?.mixer())
    }

    /// The heads of its recurrence, if it has one.
    pub fn recurrence(&self) -> Option<RecurrentShape> {
        self.nodes.iter().find_map(|node| node.operation()?.recurrence())
    }

    /// The node that is a mixture of experts, if it has one.
    pub(super) fn mixture_index(&self) -> Option<usize> {
        self.nodes.iter().position(|node| node.operation().and_then(Operation::expert_counts).is_some())
    }

    /// Those of its mixture of experts, if it has one.
    pub fn expert_counts(&self) -> Option<ExpertCounts> {
        self.nodes.iter().find_map(|node| node.operation()?.expert_counts())
    }
}
