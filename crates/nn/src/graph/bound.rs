//! A graph with views of its weights. Parameters are found by their index, once for any number of passes.

use std::ops::Range;

use tch::Tensor;

use super::finished::{FinishedGraph, Node};
use crate::adapter::{Adapter, Adapters};
use crate::layout::Layout;
use crate::operation::{Call, Compute};
use crate::routing::LayerContext;
use crate::stack_adapter::StackAdapter;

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

    /// The adapters of each of the parameters of `node`.
    pub(super) fn adapters_of(&self, node: &Node) -> Vec<Adapters> {
        node.parameters.iter().map(|parts| self.adapters_of_parts(parts.clone())).collect()
    }

    /// The adapters of the neighbouring parameters that an operation sees as one tensor.
    fn adapters_of_parts(&self, parts: Range<usize>) -> Adapters {
        let Some(view) = &self.adapters else { return Adapters::default() };
        let mut adapters = Vec::new();
        let mut first_column = 0;
        for part in parts {
            let parameter = &self.layout.parameters[part];
            if let Some(first) = view.first_factors[part] {
                let [down, up] = [first, first + 1].map(|index| view.layout.parameters[index].view(&view.buffer));
                if let Some(member) = &parameter.stack_member {
                    return Adapters::of_stack(StackAdapter::new(member.stack.num_experts, &down, &up, view.scale));
                }
                adapters.push(Adapter { first_column, down, up, scale: view.scale });
            }
            first_column += parameter.shape[0];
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
    /// By parameter.
    adapters: Vec<Adapters>,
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
        for NodeWeights { parameters, adapters } in &mut self.weights {
            adapters.iter_mut().zip(parameters).for_each(|(adapters, weight)| adapters.join(weight));
        }
    }

    /// A call of node `index` on `inputs`.
    pub(super) fn call<'b>(&'b self, index: usize, inputs: Vec<Tensor>, context: LayerContext<'b>) -> Call<'b> {
        let NodeWeights { parameters, adapters } = &self.weights[index];
        Call { inputs, parameters, compute: &self.compute, output: None, saved: Vec::new(), adapters, context }
    }
}
