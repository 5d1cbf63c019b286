//! A graph with views of its weights. Parameters are found by their index, once for any number of passes.

use tch::Tensor;

use super::finished::{FinishedGraph, Node};
use crate::adapter::{Adapter, Adapters};
use crate::layout::Layout;
use crate::mixer::Mixing;
use crate::operation::{Call, Compute};

/// One shard's buffers, of parameters or of their gradients, with what it takes to find a parameter in them.
#[derive(Debug)]
pub struct ShardView<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) buffer: Option<Tensor>,
    pub(crate) adapters: Option<AdapterView<'a>>,
}

#[derive(Debug)]
pub(crate) struct AdapterView<'a> {
    pub layout: &'a Layout,
    pub buffer: Tensor,
    /// For each of the base model's parameters that has an adapter, the index of the first of its two factors.
    pub first_factors: &'a [Option<usize>],
    pub scale: f64,
}

impl ShardView<'_> {
    /// Each of the parameters of `node`, or None for each if there is no buffer.
    pub(super) fn parameters_of(&self, node: &Node) -> impl Iterator<Item = Option<Tensor>> {
        node.parameters.iter().map(|indices| Some(self.layout.joined_view(indices.clone(), self.buffer.as_ref()?)))
    }

    /// The adapters of the first parameter of `node`, which for a projection is its weight.
    pub(super) fn adapters_of(&self, node: &Node) -> Adapters {
        let (Some(view), Some(parts)) = (&self.adapters, node.parameters.first()) else { return Adapters::default() };
        let mut adapters = Vec::new();
        let mut first_column = 0;
        for part in parts.clone() {
            if let Some(first) = view.first_factors[part] {
                let [down, up] = [first, first + 1].map(|index| view.layout.parameters[index].view(&view.buffer));
                adapters.push(Adapter { first_column, down, up, scale: view.scale });
            }
            first_column += self.layout.parameters[part].shape[0];
        }
        Adapters::new(adapters)
    }
}

/// A layer, or the graph of the head, that is ready to run.
#[derive(Debug)]
pub struct BoundGraph<'a> {
    pub(super) graph: &'a FinishedGraph,
    pub(super) compute: Compute,
    /// By node.
    weights: Vec<NodeWeights>,
}

#[derive(Debug)]
struct NodeWeights {
    parameters: Vec<Tensor>,
    adapters: Adapters,
}

impl<'a> BoundGraph<'a> {
    pub(crate) fn new(graph: &'a FinishedGraph, compute: Compute, view: &ShardView<'_>) -> Self {
        let bind = |node: &Node| {
            let parameters = view.parameters_of(node).map(|one| one.expect("the shard's weights are given"));
            let mut parameters = Vec::from_iter(parameters);
            if let Some(operation) = node.operation() {
                operation.prepare(&mut parameters);
            }
            NodeWeights { parameters, adapters: view.adapters_of(node) }
        };
        Self { graph, compute, weights: graph.nodes.iter().map(bind).collect() }
    }

    /// Copies its adapters into a form that takes fewer kernels. It can then only run forward.
    pub fn join_adapters(&mut self) {
        for weights in self.weights.iter_mut().filter(|weights| !weights.adapters.is_empty()) {
            weights.adapters.join(&weights.parameters[0]);
        }
    }

    /// A call of node `index` on `inputs`.
    pub(super) fn call<'b>(&'b self, index: usize, inputs: Vec<Tensor>, mixing: Mixing<'b>) -> Call<'b> {
        let NodeWeights { parameters, adapters } = &self.weights[index];
        Call { inputs, parameters, compute: &self.compute, output: None, saved: Vec::new(), adapters, mixing }
    }
}
