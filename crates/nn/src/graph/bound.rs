//! A graph with views of its weights. Parameters are found by their index, once for any number of passes.

use std::ops::Range;

use anyhow::{Context, Result};
use tch::Tensor;

use super::finished::{FinishedGraph, Node, ParameterRange};
use crate::adapter::{Adapter, Adapters};
use crate::layout::Layout;
use crate::operation::{Call, Compute, Gradients, Operation};
use crate::quantised_layout::QuantisedLayout;
use crate::routing::{LayerContext, Routing};
use crate::stack_adapter::StackAdapter;

/// The buffers of a layer or of the head, with what it takes to find a parameter in them. They hold either parameters
/// or their gradients.
#[derive(Debug)]
pub struct ShardView<'a>(pub(crate) Vec<BufferView<'a>>);

/// Those of one shard. A layer's own come before those of its experts.
#[derive(Debug)]
pub(crate) struct BufferView<'a> {
    pub layout: &'a Layout,
    /// Where the parameters lie instead, if some are quantised. Such weights have no gradient.
    pub quantised: Option<&'a QuantisedLayout>,
    pub buffer: Option<Tensor>,
    pub adapters: Option<AdapterView<'a>>,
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
        node.parameters.iter().map(|ParameterRange { shard, indices }| {
            let BufferView { layout, quantised, buffer, .. } = &self.0[*shard];
            let buffer = buffer.as_ref()?;
            // Under expert parallelism a buffer has only some of the experts, so it keeps no shape but that of its rows.
            let is_of_experts = *shard > 0;
            Some(match quantised {
                Some(quantised) if is_of_experts => quantised.as_rows(buffer),
                Some(quantised) => quantised.view(layout, indices.clone(), buffer),
                None if is_of_experts => buffer.shallow_clone(),
                None => layout.joined_view(indices.clone(), buffer),
            })
        })
    }

    /// The adapters of each of the parameters of `node`.
    pub(super) fn adapters_of(&self, node: &Node) -> Vec<Adapters> {
        node.parameters.iter().map(|range| self.0[range.shard].adapters_of_parts(range.indices.clone())).collect()
    }
}

impl BufferView<'_> {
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
                adapters.push(Adapter { first_column, down, up });
            }
            first_column += parameter.shape[0];
        }
        Adapters::new(adapters, view.scale)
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
            adapters.iter_mut().zip(parameters).for_each(|(adapters, weight)| adapters.join(weight, self.compute.kind));
        }
    }

    /// Takes part in what the ranks that share this layer's experts exchange going forward, with no token of its own.
    pub fn serve_experts(&self, routing: Routing<'_>) -> Result<()> {
        let (mixture, mut call) = self.empty_call_of_experts(routing)?;
        mixture.forward(&mut call).map(drop)
    }

    /// The same going backward. It adds to the `gradients` of the experts that this rank has.
    pub fn serve_experts_backward(&self, gradients: &ShardView<'_>, routing: Routing<'_>) -> Result<()> {
        let (mixture, mut call) = self.empty_call_of_experts(routing)?;
        let node = &self.graph.nodes[self.graph.mixture_index().context("the layer has no experts")?];
        let no_rows = call.inputs[0].shallow_clone();
        call.saved = (0..mixture.keeps().saved).map(|_| no_rows.shallow_clone()).collect();
        let mut gradients = Gradients {
            output: no_rows,
            parameters: gradients.parameters_of(node).collect(),
            adapters: gradients.adapters_of(node),
            running_total: None,
        };
        mixture.backward(&call, &mut gradients).map(drop)
    }

    fn empty_call_of_experts<'b>(&'b self, routing: Routing<'b>) -> Result<(&'b dyn Operation, Call<'b>)> {
        let index = self.graph.mixture_index().context("the layer has no experts")?;
        let node = &self.graph.nodes[index];
        let options = (self.compute.kind, self.weights[index].parameters[0].device());
        let no_rows = Tensor::empty([0, self.graph.input_shapes(node)[0].width], options);
        let call = self.call(index, vec![no_rows], LayerContext { routing, ..LayerContext::default() });
        Ok((node.operation().context("a mixture is an operation")?, call))
    }

    /// A call of node `index` on `inputs`.
    pub(super) fn call<'b>(&'b self, index: usize, inputs: Vec<Tensor>, context: LayerContext<'b>) -> Call<'b> {
        let NodeWeights { parameters, adapters } = &self.weights[index];
        Call { inputs, parameters, compute: &self.compute, output: None, saved: Vec::new(), adapters, context }
    }
}
