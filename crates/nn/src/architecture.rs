//! One model's graphs and parameters, as its family has described them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use tch::{Kind, Tensor};

use crate::family::Family;
use crate::graph::{FinishedGraph, Graph};
use crate::layout::{Layout, Shard};
use crate::mixer::{AttentionShape, Mixer};
use crate::outline::Outline;
use crate::parameter::{Initial, Parameter, ParameterRole};
use crate::rope::Rope;
use crate::routing::ExpertCounts;

/// The name of the file that holds a model's settings.
pub const MODEL_CONFIG: &str = "config.json";
/// No model takes longer sequences than this.
const MOST_POSITIONS: usize = 1 << 30;

/// What a model's head gives for each position.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// A logit for each token.
    Tokens,
    /// One number, from a new head that is trained.
    Value,
    /// One number, from a sequence classifier's own head.
    Score,
}

/// What one model computes, whatever its precision and wherever it runs.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Architecture {
    /// The name of its family, as `config.json` has it.
    pub model_type: String,
    /// What lies around its layers.
    pub outline: Outline,
    /// What its head gives.
    pub output: Output,
    /// The longest sequence that it takes, rope scaling included.
    pub max_positions: usize,
    /// The ways in which its layers rotate, each once.
    pub ropes: Vec<Rope>,
    /// How many experts each of its layers has that has any.
    pub expert_counts: Option<ExpertCounts>,
    /// The indices of those layers.
    pub expert_layers: Vec<usize>,
    /// Its `config.json` as an export has it: with overrides applied, and the rope settings in both spellings.
    pub config: Map<String, Value>,
    /// Those of the layers, and then that of the head.
    graphs: Arc<[FinishedGraph]>,
    /// By shard, in the order of a forward pass.
    layouts: Arc<[Layout]>,
    /// The index, in the head's layout, of the first parameter that is not of its graph.
    first_output_parameter: usize,
}

impl Architecture {
    /// Has `family` describe each layer and the head.
    pub(crate) fn describe(
        family: &impl Family,
        model_type: &str,
        output: Output,
        config: Map<String, Value>,
    ) -> Result<Self> {
        let mut outline = family.outline();
        outline.tie_word_embeddings &= output == Output::Tokens;
        let embeddings = vocabulary_matrix(&outline, &outline.embedding_module, ParameterRole::Embedding);
        let mut layouts = vec![Layout::from_iter([embeddings])];
        let mut graphs = Vec::new();

        let layers_in_peft = outline.layers_module_in_peft.as_ref().unwrap_or(&outline.layers_module);
        for index in 0..outline.num_hidden_layers {
            let prefix = format!("{}.{index}.", outline.layers_module);
            let (mut graph, input) =
                Graph::new(outline.hidden_size, prefix, Some(format!("{layers_in_peft}.{index}.")));
            let result = family.layer(index, &mut graph, input);
            let (graph, layout) = graph
                .finish_layer(result)
                .with_context(|| format!("the family {model_type:?} has a faulty layer {index}"))?;
            graphs.push(graph);
            layouts.push(layout);
        }

        let (mut graph, input) = Graph::new(outline.hidden_size, String::new(), None);
        let result = family.head(&mut graph, input);
        let faulty_head = || format!("the family {model_type:?} has a faulty head");
        let (graph, mut layout) = graph.finish(result).with_context(faulty_head)?;
        ensure!(graph.mixer().is_none(), "{}: only layers may attend", faulty_head());
        ensure!(graph.expert_counts().is_none(), "{}: only layers may have experts", faulty_head());
        let first_output_parameter = layout.parameters.len();
        for parameter in output_parameters(&outline, output) {
            layout.push(parameter);
        }
        graphs.push(graph);
        layouts.push(layout);

        let mut ropes = Vec::new();
        for mixer in graphs.iter().filter_map(FinishedGraph::mixer) {
            if !ropes.contains(&mixer.rope) {
                ropes.push(mixer.rope.clone());
            }
        }
        let expert_counts = graphs.iter().find_map(FinishedGraph::expert_counts);
        ensure!(
            graphs.iter().filter_map(FinishedGraph::expert_counts).all(|counts| Some(counts) == expert_counts),
            "the family {model_type:?} has layers with different numbers of experts"
        );
        Ok(Self {
            model_type: model_type.into(),
            outline,
            output,
            max_positions: max_positions(&graphs),
            ropes,
            expert_counts,
            expert_layers: (0..graphs.len()).filter(|&index| graphs[index].expert_counts().is_some()).collect(),
            config,
            graphs: graphs.into(),
            layouts: layouts.into(),
            first_output_parameter,
        })
    }

    /// The number of its layers.
    pub fn num_layers(&self) -> usize {
        self.outline.num_hidden_layers
    }

    /// What an error calls [`max_positions`](Self::max_positions). It names any override that would raise it.
    pub fn context_name(&self) -> &'static str {
        if self.ropes.iter().any(|rope| rope.ends_at_original_context) {
            "the model's context without `use_long_factor` in its `config_overrides`"
        } else {
            "the model's context"
        }
    }

    /// Every shard, in the order of a forward pass.
    pub fn shards(&self) -> impl Iterator<Item = Shard> + use<> {
        [Shard::Embedding].into_iter().chain((0..self.num_layers()).map(Shard::Layer)).chain([Shard::Head])
    }

    /// The shards that the head computes with.
    pub fn head_shards(&self) -> impl Iterator<Item = Shard> + use<> {
        [Shard::Head].into_iter().chain(self.outline.tie_word_embeddings.then_some(Shard::Embedding))
    }

    /// The place of `shard` in the order of a forward pass.
    pub(crate) fn index_of(&self, shard: Shard) -> usize {
        match shard {
            Shard::Embedding => 0,
            Shard::Layer(index) => index + 1,
            Shard::Head => self.num_layers() + 1,
        }
    }

    /// The parameters of `shard`.
    pub fn layout(&self, shard: Shard) -> &Layout {
        &self.layouts[self.index_of(shard)]
    }

    /// The parameters of every shard, in order.
    pub fn parameters(&self) -> impl Iterator<Item = Parameter> {
        self.layouts.iter().flat_map(|layout| layout.parameters.iter().cloned())
    }

    /// How many parameters the model has.
    pub fn parameter_count(&self) -> u64 {
        self.layouts.iter().map(|layout| layout.elements as u64).sum()
    }

    /// The graph of a layer or of the head. The embeddings have none.
    pub(crate) fn graph(&self, shard: Shard) -> &FinishedGraph {
        &self.graphs[self.index_of(shard) - 1]
    }

    /// The shard that has the output weights, and their index in it. Any bias follows them.
    pub(crate) fn output_weights(&self) -> (Shard, usize) {
        if self.outline.tie_word_embeddings {
            (Shard::Embedding, 0)
        } else {
            (Shard::Head, self.first_output_parameter)
        }
    }

    /// The attention of `layer` on all ranks together, if it has any.
    pub fn attention(&self, layer: usize) -> Option<AttentionShape> {
        self.graphs[layer].mixer().map(|mixer| mixer.shape)
    }

    /// Which of its [`ropes`](Self::ropes) the attention of `layer` uses, if it has any.
    pub fn rope_index(&self, layer: usize) -> Option<usize> {
        let mixer = self.graphs[layer].mixer()?;
        self.ropes.iter().position(|rope| *rope == mixer.rope)
    }

    /// The part of `routes` [tokens, layers with experts, experts for each token] that belongs to `layer`, if any does.
    pub fn routes_of_layer(&self, routes: &Tensor, layer: usize) -> Option<Tensor> {
        let index = self.expert_layers.binary_search(&layer).ok()?;
        Some(routes.select(1, index as i64))
    }

    /// The counts that the number of ranks which split it must divide, each once, with the name of what it counts.
    pub fn split_counts(&self) -> Vec<(i64, &'static str)> {
        let mut counts = Vec::new();
        for &count in self.graphs.iter().flat_map(|graph| &graph.split_counts) {
            if !counts.contains(&count) {
                counts.push(count);
            }
        }
        counts
    }

    /// The name and contents of its `config.json`, for weights stored as `kind`.
    pub fn config_file(&self, kind: Kind) -> (String, Vec<u8>) {
        let dtype = if kind == Kind::Float { "float32" } else { "bfloat16" };
        let mut config = self.config.clone();
        // It names Python files of the original folder, which an export does not have.
        config.shift_remove("auto_map");
        config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), dtype.into())));
        (MODEL_CONFIG.into(), format!("{:#}\n", Value::from(config)).into())
    }
}

/// The longest sequence that layers with these `graphs` take.
fn max_positions(graphs: &[FinishedGraph]) -> usize {
    let mixers = || graphs.iter().filter_map(FinishedGraph::mixer);
    let limit_of = |mixer: &Mixer| Some(mixer.rope.max_positions).filter(|&limit| limit < usize::MAX);
    // A layer with a window sees only short distances, so rope scaling leaves it out. The others then set the limit.
    let of_full_attention = mixers().filter(|mixer| mixer.shape.window.is_none()).filter_map(limit_of).min();
    let limit = of_full_attention.or_else(|| mixers().filter_map(limit_of).min());
    limit.unwrap_or(MOST_POSITIONS).min(MOST_POSITIONS)
}

/// A matrix with a row for each token, which ranks split.
fn vocabulary_matrix(outline: &Outline, module: &str, role: ParameterRole) -> Parameter {
    Parameter::new(format!("{module}.weight"), [outline.vocab_size, outline.hidden_size], role).split_along(0)
}

/// What the head has after its graph.
fn output_parameters(outline: &Outline, output: Output) -> Vec<Parameter> {
    let one_row = [1, outline.hidden_size];
    match output {
        Output::Tokens if outline.tie_word_embeddings => Vec::new(),
        Output::Tokens => vec![vocabulary_matrix(outline, &outline.output_module, ParameterRole::Output)],
        Output::Score => vec![Parameter::new("score.weight", one_row, ParameterRole::Output)],
        Output::Value => {
            let weight = Parameter::new("value_head.weight", one_row, ParameterRole::Output);
            let bias = Parameter::new("value_head.bias", [1], ParameterRole::Bias);
            // A new value head predicts 0.
            let as_new = |parameter| Parameter { initial: Initial::Constant(0.0), is_of_value_head: true, ..parameter };
            vec![as_new(weight), as_new(bias)]
        }
    }
}
