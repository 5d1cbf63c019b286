//! Runs a graph forward. Each value is freed after its last reader, unless the backward pass needs it.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use super::bound::BoundGraph;
use super::finished::Value;
use crate::operation::Call;
use crate::routing::LayerContext;

/// The residual stream, whose last update may not have been added yet, so that the next norm's kernel can add it.
#[derive(Debug)]
pub struct Residual {
    stream: Tensor,
    update: Option<Tensor>,
}

impl Residual {
    /// One that starts as the f32 `stream` [tokens, hidden size].
    pub fn new(stream: Tensor) -> Self {
        Self { stream, update: None }
    }

    /// The stream, with its update.
    pub fn into_sum(mut self) -> Tensor {
        self.sum()
    }

    fn sum(&mut self) -> Tensor {
        if let Some(update) = self.update.take() {
            self.stream = &self.stream + update;
        }
        self.stream.shallow_clone()
    }
}

/// The values of one pass, by their numbers. Any of them may be an addition that is still to be done.
struct Values(Vec<Option<Residual>>);

impl Values {
    fn slot(&mut self, value: Value) -> &mut Residual {
        self.0[value.0].as_mut().expect("a value lives until its last reader")
    }

    fn read(&mut self, value: Value) -> Tensor {
        self.slot(value).sum()
    }
}

impl BoundGraph<'_> {
    /// The output for `input`, where no backward pass follows.
    pub fn forward(&self, input: Residual, context: LayerContext<'_>) -> Result<Residual> {
        self.run(input, context, None)
    }

    /// The output for `input`, and the activations that [`backward`](Self::backward) takes.
    pub fn forward_keeping(&self, input: Tensor, context: LayerContext<'_>) -> Result<(Tensor, Vec<Tensor>)> {
        let mut activations = Vec::new();
        let output = self.run(Residual::new(input), context, Some(&mut activations))?;
        Ok((output.into_sum(), activations))
    }

    /// Any `activations` get what the operations saved, node by node, and then the values that are kept, in order.
    fn run(
        &self,
        input: Residual,
        context: LayerContext<'_>,
        mut activations: Option<&mut Vec<Tensor>>,
    ) -> Result<Residual> {
        let graph = self.graph;
        let mut values = Values(vec![Some(input)]);
        for (index, node) in graph.nodes.iter().enumerate() {
            let (output, saved) = self.run_node(index, &mut values, context)?;
            values.0.push(Some(output));
            if let Some(activations) = &mut activations {
                ensure!(saved.len() == node.keeps().saved, "{:?} saved {} tensors", node.step, saved.len());
                activations.extend(saved);
            }
            for input in &node.inputs {
                let is_kept = activations.is_some() && graph.is_kept[input.0];
                if graph.last_readers[input.0] == index && !is_kept {
                    values.0[input.0] = None;
                }
            }
        }
        if let Some(activations) = activations {
            let kept = (0..graph.is_kept.len()).filter(|&number| graph.is_kept[number]);
            activations.extend(kept.map(|number| values.read(Value(number))));
        }
        Ok(values.0.pop().flatten().expect("the last node gives the output"))
    }

    /// The output of node `index`, and what it has saved.
    fn run_node(
        &self,
        index: usize,
        values: &mut Values,
        context: LayerContext<'_>,
    ) -> Result<(Residual, Vec<Tensor>)> {
        let node = &self.graph.nodes[index];
        let Some(operation) = node.operation() else {
            let stream = values.read(node.inputs[0]);
            let update = Some(values.read(node.inputs[1]));
            return Ok((Residual { stream, update }, Vec::new()));
        };

        let mut call = self.call(index, Vec::new(), context);
        if let [input] = node.inputs[..]
            && let Residual { stream, update: Some(update) } = values.slot(input)
            && let Some((sum, output)) = operation.forward_with_add(&call, stream, update)
        {
            *values.slot(input) = Residual::new(sum);
            return Ok((Residual::new(output), Vec::new()));
        }
        call.inputs = node.inputs.iter().map(|&input| values.read(input)).collect();
        let output = self.apply(index, &mut call)?;
        Ok((Residual::new(output), call.saved))
    }

    /// Runs the operation of node `index`, and holds its output to the shape that the plan has counted on.
    pub(super) fn apply(&self, index: usize, call: &mut Call<'_>) -> Result<Tensor> {
        let operation = self.graph.nodes[index].operation().expect("an addition is not applied");
        let shape = self.graph.shapes[Value::of_node(index).0];
        let expected = [call.inputs[0].size()[0], shape.own_width(&self.compute) as i64];
        let output = operation.forward(call)?;
        ensure!(output.size() == expected, "{operation:?} gave the shape {:?}, and not {expected:?}", output.size());
        Ok(dense(output, shape.kind(&self.compute)))
    }
}

/// `tensor` as contiguous elements of `kind`, which is what kernels take. It is not copied if it is that already.
pub(super) fn dense(tensor: Tensor, kind: Kind) -> Tensor {
    if tensor.kind() == kind && tensor.is_contiguous() { tensor } else { tensor.to_kind(kind).contiguous() }
}
