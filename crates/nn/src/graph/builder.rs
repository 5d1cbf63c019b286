//! What a family builds a layer with.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};

use super::finished::{FinishedGraph, Node, ParameterRange, Step, Value};
use crate::layout::Layout;
use crate::operation::{Operation, Precision, Shape};
use crate::parameter::Parameter;

/// A parameter of a [`Graph`], to give to an operation.
#[derive(Debug, Clone)]
pub struct ParameterId(ParameterRange);

/// One layer, the head or a part of an encoder, while it is described. Nothing is computed yet.
///
/// Each method adds operations and their parameters, and returns the value that they give. Names are those of the
/// checkpoint, less the layer's own prefix. The value that is made last is the graph's output.
#[derive(Debug)]
pub struct Graph {
    /// What comes before its parameters' names in a checkpoint.
    prefix: String,
    /// What comes before its modules' names in PEFT, if they can have adapters.
    adapter_prefix: Option<String>,
    nodes: Vec<Node>,
    shapes: Vec<Shape>,
    /// That of its own shard, and then that of each projection of any experts.
    layouts: Vec<Layout>,
    parameter_names: HashSet<String>,
    split_counts: Vec<(i64, &'static str)>,
    /// The first thing that the family has done wrong. It is reported at the end, so that no method returns an error.
    mistake: Option<String>,
}

impl Graph {
    /// An empty graph and its input, which is the residual stream.
    pub(crate) fn new(hidden_size: i64, prefix: String, adapter_prefix: Option<String>) -> (Self, Value) {
        let graph = Self {
            prefix,
            adapter_prefix,
            nodes: Vec::new(),
            shapes: vec![Shape::new(hidden_size, Precision::Float)],
            layouts: vec![Layout::default()],
            parameter_names: HashSet::new(),
            split_counts: Vec::new(),
            mistake: None,
        };
        (graph, Value::INPUT)
    }

    /// The shape of `value`.
    pub fn shape(&self, value: Value) -> Shape {
        self.shapes[value.0]
    }

    /// Adds a parameter, for an operation of your own.
    pub fn parameter(&mut self, parameter: Parameter) -> ParameterId {
        self.joined_parameters([parameter])
    }

    /// Adds parameters that an operation sees as one tensor, joined along the first axis.
    pub(crate) fn joined_parameters(&mut self, parts: impl IntoIterator<Item = Parameter>) -> ParameterId {
        self.join_in_shard(0, parts)
    }

    /// The same for parameters that make up a shard of their own.
    pub(crate) fn expert_shard(&mut self, parts: impl IntoIterator<Item = Parameter>) -> ParameterId {
        self.layouts.push(Layout::default());
        self.join_in_shard(self.layouts.len() - 1, parts)
    }

    fn join_in_shard(&mut self, shard: usize, parts: impl IntoIterator<Item = Parameter>) -> ParameterId {
        let first = self.layouts[shard].parameters.len();
        for mut part in parts {
            part.name.insert_str(0, &self.prefix);
            let is_new = self.parameter_names.insert(part.name.clone());
            self.require(is_new, || format!("two parameters are named `{}`", part.name));
            let has_axes = part.shape.len() > part.split.as_ref().map_or(0, |split| split.axis);
            let is_filled = part.shape.iter().all(|&size| size > 0);
            self.require(has_axes && is_filled, || format!("`{}` cannot have the shape {:?}", part.name, part.shape));
            self.layouts[shard].push(part);
        }
        ParameterId(ParameterRange { shard, indices: first..self.layouts[shard].parameters.len() })
    }

    /// The name under which PEFT knows `module`, if it can have an adapter.
    pub(crate) fn adapter_name(&self, module: &str) -> Option<String> {
        self.adapter_prefix.as_ref().map(|prefix| format!("{prefix}{module}"))
    }

    /// Applies `operation` to at least one input.
    pub fn apply(&mut self, operation: impl Operation, inputs: &[Value], parameters: &[ParameterId]) -> Value {
        if inputs.is_empty() {
            self.require(false, || format!("{operation:?} has no input"));
            return Value::INPUT;
        }
        let input_shapes = Vec::from_iter(inputs.iter().map(|&input| self.shape(input)));
        let shape = operation.output(&input_shapes);
        let parameters = parameters.iter().map(|id| id.0.clone()).collect();
        self.push(Node { step: Step::Apply(Box::new(operation)), inputs: inputs.into(), parameters }, shape)
    }

    /// Adds `update` to the residual `stream`.
    pub fn add(&mut self, stream: Value, update: Value) -> Value {
        let shape = self.shape(stream);
        let other = self.shape(update);
        self.require(shape.precision == Precision::Float, || "`add` takes the f32 stream first".into());
        let are_alike = shape.width == other.width && shape.is_split == other.is_split;
        self.require(are_alike, || format!("`add` cannot take {shape:?} and {other:?}"));
        self.push(Node { step: Step::Add, inputs: vec![stream, update], parameters: Vec::new() }, shape)
    }

    /// Allows only those numbers of ranks for tensor parallelism that divide `count`, which counts `what`.
    pub fn split_evenly(&mut self, count: i64, what: &'static str) {
        self.split_counts.push((count, what));
    }

    /// Notes a mistake in the family's code, unless `holds`.
    pub(crate) fn require(&mut self, holds: bool, mistake: impl FnOnce() -> String) {
        if !holds {
            self.mistake.get_or_insert_with(mistake);
        }
    }

    fn push(&mut self, node: Node, shape: Shape) -> Value {
        self.nodes.push(node);
        self.shapes.push(shape);
        Value::of_node(self.nodes.len() - 1)
    }

    /// Like [`finish`](Self::finish), for a graph whose output is the residual stream.
    pub(crate) fn finish_layer(self, output: Value) -> Result<(FinishedGraph, Vec<Layout>)> {
        let is_stream = self.shape(output).precision == Precision::Float;
        let finished = self.finish(output)?;
        ensure!(is_stream, "it must end in `add`, or in another operation that gives f32");
        Ok(finished)
    }

    /// The graph that ends in `output`, and the parameters of each of its shards.
    pub(crate) fn finish(self, output: Value) -> Result<(FinishedGraph, Vec<Layout>)> {
        let width = self.shape(Value::INPUT).width;
        self.finish_at_width(output, width)
    }

    /// Finishes a graph whose output has `width`, whatever its input has.
    pub(crate) fn finish_at_width(self, output: Value, width: i64) -> Result<(FinishedGraph, Vec<Layout>)> {
        if let Some(mistake) = self.mistake {
            bail!("{mistake}");
        }
        ensure!(output != Value::INPUT && output.0 == self.nodes.len(), "it must return the value that it made last");
        let shape = self.shape(output);
        ensure!(shape.width == width && !shape.is_split, "its output is {shape:?}, but must be whole and {width} wide");
        for (index, node) in self.nodes.iter().enumerate().take(self.nodes.len() - 1) {
            let is_read = self.nodes.iter().any(|later| later.inputs.contains(&Value::of_node(index)));
            ensure!(is_read, "nothing reads the output of {:?}", node.step);
        }
        for (index, parameter) in self.layouts[0].parameters.iter().enumerate() {
            let is_used = self
                .nodes
                .iter()
                .flat_map(|node| &node.parameters)
                .any(|used| used.shard == 0 && used.indices.contains(&index));
            ensure!(is_used, "no operation takes `{}`", parameter.name);
        }
        let operations = self.nodes.iter().filter_map(Node::operation);
        let mixers = operations.filter(|operation| operation.mixer().is_some() || operation.recurrence().is_some());
        ensure!(mixers.count() <= 1, "it may attend only once, and not beside a recurrence");
        let mixtures = self.nodes.iter().filter_map(|node| node.operation()?.expert_counts());
        ensure!(mixtures.count() <= 1, "it may have only one mixture of experts");
        Ok((FinishedGraph::new(self.nodes, self.shapes, self.split_counts), self.layouts))
    }
}
