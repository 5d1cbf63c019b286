//! Runs a graph backward, by walking its nodes in reverse.
//!
//! Under tensor parallelism, a value that every rank has whole may feed columns that are split. Each rank then finds
//! only a share of that value's gradient, which is called partial here. The ranks sum their shares when an operation
//! needs the whole.

use anyhow::{Context, Result, ensure};
use tch::{Kind, Tensor};

use super::bound::{BoundGraph, ShardView};
use super::finished::Value;
use super::forward::dense;
use crate::adapter::Adapters;
use crate::operation::{Gradients, Operation};
use crate::routing::LayerContext;

struct Gradient {
    tensor: Tensor,
    is_partial: bool,
}

/// One backward pass.
struct Walk<'a> {
    bound: &'a BoundGraph<'a>,
    context: LayerContext<'a>,
    /// By value, what the forward pass kept.
    kept: Vec<Option<Tensor>>,
    /// By value, the sum of the gradients that its readers have given it so far.
    totals: Vec<Option<Gradient>>,
}

impl BoundGraph<'_> {
    /// Adds to the parameters' `gradients`, and returns the f32 gradient of the input.
    ///
    /// `activations` are from [`forward_keeping`](Self::forward_keeping). `d_output` is overwritten.
    pub fn backward(
        &self,
        gradients: &ShardView<'_>,
        activations: Vec<Tensor>,
        context: LayerContext<'_>,
        d_output: Tensor,
    ) -> Result<Tensor> {
        self.walk_back(gradients, activations, context, Gradient { tensor: d_output, is_partial: false })
    }

    /// Like [`backward`](Self::backward) for the head's graph, of whose output each rank has a share of the gradient.
    pub(crate) fn backward_from_shares(
        &self,
        gradients: &ShardView<'_>,
        activations: Vec<Tensor>,
        d_output: Tensor,
    ) -> Result<Tensor> {
        let is_partial = !self.compute.process_group.is_alone();
        self.walk_back(gradients, activations, LayerContext::default(), Gradient { tensor: d_output, is_partial })
    }

    fn walk_back(
        &self,
        gradients: &ShardView<'_>,
        mut activations: Vec<Tensor>,
        context: LayerContext<'_>,
        d_output: Gradient,
    ) -> Result<Tensor> {
        let graph = self.graph;
        let num_saved: usize = graph.nodes.iter().map(|node| node.keeps().saved).sum();
        let num_kept = graph.is_kept.iter().filter(|&&is_kept| is_kept).count();
        ensure!(activations.len() == num_saved + num_kept, "these are not this layer's activations");
        let mut kept = activations.split_off(num_saved).into_iter();
        let mut walk = Walk {
            bound: self,
            context,
            kept: graph.is_kept.iter().map(|&is_kept| if is_kept { kept.next() } else { None }).collect(),
            totals: graph.shapes.iter().map(|_| None).collect(),
        };
        walk.totals[graph.output().0] = Some(d_output);

        for (index, node) in graph.nodes.iter().enumerate().rev() {
            let saved = activations.split_off(activations.len() - node.keeps().saved);
            let d_output = walk.totals[Value::of_node(index).0].take().expect("every value has a reader");
            match node.operation() {
                Some(operation) => walk.through_operation(index, operation, saved, d_output, gradients)?,
                None => walk.through_addition(&node.inputs, d_output)?,
            }
        }
        let d_input = walk.totals[Value::INPUT.0].take().context("the layer does not read its input")?;
        Ok(dense(walk.whole(d_input)?, Kind::Float))
    }
}

impl Walk<'_> {
    fn through_addition(&mut self, inputs: &[Value], d_output: Gradient) -> Result<()> {
        let d_output = self.whole(d_output)?;
        for &input in inputs {
            self.accumulate(input, Gradient { tensor: d_output.shallow_clone(), is_partial: false })?;
        }
        Ok(())
    }

    fn through_operation(
        &mut self,
        index: usize,
        operation: &dyn Operation,
        saved: Vec<Tensor>,
        d_output: Gradient,
        parameter_gradients: &ShardView<'_>,
    ) -> Result<()> {
        let graph = self.bound.graph;
        let node = &graph.nodes[index];
        let process_group = &self.bound.compute.process_group;
        let is_split = |value: Value| graph.shapes[value.0].is_split && !process_group.is_alone();

        let passes_share = d_output.is_partial && operation.takes_partial_gradient();
        let d_output = if passes_share { d_output.tensor } else { self.whole(d_output)? };
        let is_split_within = operation.splits_within() && !process_group.is_alone();
        let gives_shares = passes_share || is_split_within || is_split(Value::of_node(index));
        let gives_partial = |input: Value| gives_shares && !is_split(input);

        let mut gradients = Gradients {
            output: d_output,
            parameters: parameter_gradients.parameters_of(node).collect(),
            adapters: parameter_gradients.adapters_of(node),
            running_total: None,
        };
        // The optimizer sums the ranks' gradients. Where every rank would find the whole gradient, only one may add it.
        let is_repeated = !gives_shares && !node.inputs.iter().any(|&input| is_split(input));
        if is_repeated && process_group.index() > 0 {
            gradients.parameters.fill_with(|| None);
            gradients.adapters.fill_with(Adapters::default);
        }
        let first_input = node.inputs[0];
        let offers_total = !gives_partial(first_input) && self.can_add_in_place(first_input, &gradients.output);
        if offers_total {
            gradients.running_total = self.totals[first_input.0].as_ref().map(|total| total.tensor.shallow_clone());
        }

        let mut needed =
            graph.needed_by(index).into_iter().map(|value| self.value(value)).collect::<Result<Vec<_>>>()?;
        let output = if node.keeps().output { needed.pop() } else { None };
        let mut call = self.bound.call(index, needed, self.context);
        call.output = output;
        call.saved = saved;
        let d_inputs = operation.backward(&call, &mut gradients)?;
        ensure!(d_inputs.len() == node.inputs.len(), "{operation:?} gave {} gradients", d_inputs.len());
        if offers_total && gradients.running_total.is_none() {
            // The operation has added to the total, and returned it as its first gradient.
            self.totals[first_input.0] = None;
        }
        let num_tokens = gradients.output.size()[0];
        drop((call, gradients));

        for (&input, d_input) in node.inputs.iter().zip(d_inputs) {
            let expected = [num_tokens, graph.shapes[input.0].own_width(&self.bound.compute) as i64];
            ensure!(d_input.size() == expected, "{operation:?} gave a gradient of the shape {:?}", d_input.size());
            let kind = d_input.kind();
            self.accumulate(input, Gradient { tensor: dense(d_input, kind), is_partial: gives_partial(input) })?;
        }
        Ok(())
    }

    /// `value` as the forward pass had it, whether it was kept or has to be computed again.
    fn value(&self, value: Value) -> Result<Tensor> {
        if let Some(kept) = &self.kept[value.0] {
            return Ok(kept.shallow_clone());
        }
        let producer = value.0 - 1;
        let inputs = self.bound.graph.nodes[producer].inputs.iter().map(|&input| self.value(input));
        self.bound.apply(producer, &mut self.bound.call(producer, inputs.collect::<Result<_>>()?, self.context))
    }

    /// Adds `gradient` to the total of `value`.
    fn accumulate(&mut self, value: Value, gradient: Gradient) -> Result<()> {
        let is_in_place = self.can_add_in_place(value, &gradient.tensor);
        let total = match self.totals[value.0].take() {
            None => gradient,
            Some(total) if total.is_partial && gradient.is_partial => {
                Gradient { tensor: total.tensor.to_kind(Kind::Float) + gradient.tensor, is_partial: true }
            }
            Some(mut total) if is_in_place => {
                total.tensor += self.whole(gradient)?;
                total
            }
            Some(total) => {
                Gradient { tensor: self.whole(total)?.to_kind(Kind::Float) + self.whole(gradient)?, is_partial: false }
            }
        };
        self.totals[value.0] = Some(total);
        Ok(())
    }

    /// Whether `value` has a whole f32 total that shares no memory with another total, or with `in_use`.
    ///
    /// An addition gives one tensor to both its inputs, so totals may share.
    fn can_add_in_place(&self, value: Value, in_use: &Tensor) -> bool {
        let Some(Gradient { tensor, is_partial: false }) = &self.totals[value.0] else { return false };
        let all = self.totals.iter().flatten().map(|total| &total.tensor).chain([in_use]);
        tensor.kind() == Kind::Float && all.filter(|other| other.data_ptr() == tensor.data_ptr()).count() == 1
    }

    /// `gradient`, summed over the ranks if it is partial.
    fn whole(&self, gradient: Gradient) -> Result<Tensor> {
        if gradient.is_partial {
            self.bound.compute.process_group.sum("add up a gradient", gradient.tensor)
        } else {
            Ok(gradient.tensor)
        }
    }
}
