//! The memory that a graph takes, from each operation's own cost and from which values are alive at each node.

use super::finished::{FinishedGraph, ParameterRange, Step, Value};
use crate::layout::Layout;
use crate::operation::{Compute, Cost, F32_BYTES};

/// The most bytes that one graph takes on one rank, beside its weights, their gradients and the residual stream.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct GraphCost {
    /// The activations that a forward pass keeps for a backward pass, for each token.
    pub activation_bytes: u64,
    /// What such a forward pass holds beside them, for each token.
    pub forward_bytes: u64,
    /// What a forward pass holds if it keeps nothing, for each token.
    pub inference_bytes: u64,
    /// What a backward pass holds beside the activations, for each token.
    pub backward_bytes: u64,
    /// What binding it to its weights makes, in all.
    pub prepared_bytes: u64,
    /// What a backward pass holds however few its tokens are.
    pub fixed_backward_bytes: u64,
    /// What [joining its adapters](crate::BoundGraph::join_adapters) keeps, in all. That takes four times as much while
    /// it works.
    pub joined_adapter_bytes: u64,
    /// The elements of the largest tensor whose gradient is one product.
    pub largest_parameter: u64,
}

/// A graph with the sizes of its values and the costs of its nodes.
struct Measured<'a> {
    graph: &'a FinishedGraph,
    compute: &'a Compute,
    /// By node.
    costs: Vec<Cost>,
}

impl FinishedGraph {
    /// Its cost on a rank whose shards have `layouts`.
    pub fn cost(&self, layouts: &[&Layout], compute: &Compute) -> GraphCost {
        let costs = self.nodes.iter().map(|node| match node.operation() {
            Some(operation) => operation.cost(&self.input_shapes(node), compute),
            None => Cost::default(),
        });
        let measured = Measured { graph: self, compute, costs: costs.collect() };
        let kept_bytes: u64 =
            measured.values().filter(|value| self.is_kept[value.0]).map(|one| measured.bytes(one)).sum();

        let mut cost = GraphCost {
            activation_bytes: kept_bytes + measured.costs.iter().map(|cost| cost.saved_bytes).sum::<u64>(),
            forward_bytes: measured.forward_peak(|value| !self.is_kept[value.0]),
            inference_bytes: measured.forward_peak(|_| true),
            backward_bytes: measured.backward_peak(),
            prepared_bytes: measured.costs.iter().map(|cost| cost.prepared_bytes).sum(),
            fixed_backward_bytes: measured.costs.iter().map(|cost| cost.fixed_backward_bytes).max().unwrap_or(0),
            ..GraphCost::default()
        };
        for ParameterRange { shard, indices: parts } in self.nodes.iter().flat_map(|node| &node.parameters) {
            let layout = layouts[*shard];
            let shape = layout.joined_shape(parts.clone());
            let first = &layout.parameters[parts.start];
            let num_matrices = first.stack_member.as_ref().map_or(1, |member| member.stack.num_experts);
            cost.largest_parameter = cost.largest_parameter.max((shape.iter().product::<i64>() / num_matrices) as u64);
            if first.adaptable_module.is_some() && first.stack_member.is_none() {
                let joined_rank = (parts.len() * compute.adapter_rank) as u64;
                cost.joined_adapter_bytes += joined_rank * shape.iter().sum::<i64>() as u64 * compute.element_bytes();
            }
        }
        cost
    }
}

impl Measured<'_> {
    fn values(&self) -> impl Iterator<Item = Value> + use<> {
        (0..self.graph.shapes.len()).map(Value)
    }

    fn bytes(&self, value: Value) -> u64 {
        self.graph.shapes[value.0].bytes_per_token(self.compute)
    }

    /// Gradients are counted in f32, which any of them may be.
    fn gradient_bytes(&self, value: Value) -> u64 {
        self.graph.shapes[value.0].own_width(self.compute) * F32_BYTES
    }

    /// The most that is alive at any node going forward, of the values that `counts` and of temporaries.
    fn forward_peak(&self, counts: impl Fn(Value) -> bool) -> u64 {
        let graph = self.graph;
        // An addition is put off until the next node that reads it, and its inputs live until then.
        let mut last_alive = graph.last_readers.clone();
        for (index, node) in graph.nodes.iter().enumerate().filter(|(_, node)| matches!(node.step, Step::Add)) {
            let first_reader = graph.nodes.iter().position(|later| later.inputs.contains(&Value::of_node(index)));
            for input in &node.inputs {
                last_alive[input.0] = last_alive[input.0].max(first_reader.unwrap_or(index));
            }
        }
        let at_node = |(index, cost): (usize, &Cost)| {
            let made = (0..=index).map(Value::of_node);
            let alive = made.filter(|&value| last_alive[value.0] >= index && counts(value));
            alive.map(|value| self.bytes(value)).sum::<u64>() + cost.forward_bytes + cost.saved_bytes
        };
        self.costs.iter().enumerate().map(at_node).max().unwrap_or(0)
    }

    /// The most that is alive at any node going backward: gradients, values that are computed again, and temporaries.
    fn backward_peak(&self) -> u64 {
        let graph = self.graph;
        // By value, the bytes of its gradient once it has one. The output's is the caller's, and so are its aliases.
        let mut totals: Vec<Option<u64>> = vec![None; graph.shapes.len()];
        totals[graph.output().0] = Some(0);
        let mut peak = 0;
        for (index, node) in graph.nodes.iter().enumerate().rev() {
            let alive: u64 = totals.iter().flatten().sum();
            let own = totals[Value::of_node(index).0].take().unwrap_or(0);
            let mut returned = 0;
            for &input in &node.inputs {
                let bytes = if node.operation().is_some() { self.gradient_bytes(input) } else { own };
                returned += bytes;
                totals[input.0].get_or_insert(bytes);
            }
            let recomputed = graph.needed_by(index).into_iter().filter(|value| !graph.is_kept[value.0]);
            let recomputed = Vec::from_iter(recomputed);
            let recomputed_bytes: u64 = recomputed.iter().map(|&value| self.bytes(value)).sum();
            let while_recomputing = recomputed.iter().map(|&value| self.recomputing_bytes(value)).max().unwrap_or(0);
            let while_running = returned + self.costs[index].backward_bytes;
            peak = peak.max(alive + recomputed_bytes + while_recomputing.max(while_running));
        }
        // Summing a gradient over ranks makes one more, and so does adding two that cannot be added in place.
        peak + self.gradient_bytes(Value::INPUT)
    }

    /// What it takes to compute `value` again, beside the value itself.
    fn recomputing_bytes(&self, value: Value) -> u64 {
        let producer = value.0 - 1;
        let missing = self.graph.nodes[producer].inputs.iter().filter(|input| !self.graph.is_kept[input.0]);
        let of_inputs: u64 = missing.map(|&input| self.bytes(input) + self.recomputing_bytes(input)).sum();
        of_inputs + self.costs[producer].forward_bytes
    }
}
