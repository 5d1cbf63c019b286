//! One model's graphs and parameters, as its family has described them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use tch::{Kind, Tensor};
use tidepool_config::input_error;
use tidepool_kernels::RecurrentShape;

use crate::config::TEXT_CONFIG;
use crate::encoder::{Encoder, EncoderUse, RopeAxes};
use crate::family::Family;
use crate::file_encoding::FileEncoding;
use crate::graph::{FinishedGraph, Graph};
use crate::layout::{ExpertProjection, Layout, Shard};
use crate::mixer::{AttentionShape, Mixer};
use crate::outline::Outline;
use crate::parameter::{Initial, Parameter, ParameterRole};
use crate::rope::Rope;
use crate::routing::ExpertCounts;

/// The name of the file that holds a model's settings.
pub const MODEL_CONFIG: &str = "config.json";
/// The key of a config that says how its weights are quantised.
pub(crate) const QUANTIZATION: &str = "quantization_config";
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
    /// The heads of each of its recurrent layers, on all ranks together.
    pub recurrent_shape: Option<RecurrentShape>,
    /// The indices of those layers.
    pub recurrent_layers: Vec<usize>,
    /// How many experts each of its layers has that has any.
    pub expert_counts: Option<ExpertCounts>,
    /// The indices of those layers.
    pub expert_layers: Vec<usize>,
    /// Its `config.json` as an export has it: with overrides applied, and the rope settings in both spellings.
    pub config: Map<String, Value>,
    /// The whole `config.json`, if `config` is that of the text model within it.
    pub(crate) outer_config: Option<Map<String, Value>>,
    /// How its files store some of its matrices, if that is in fewer bits than bf16 has.
    pub file_encoding: Option<FileEncoding>,
    /// Those of the layers, and then that of the head.
    graphs: Arc<[FinishedGraph]>,
    /// The text model's shards, in the order of a forward pass.
    shards: Arc<[Shard]>,
    /// By shard.
    layouts: Arc<[Layout]>,
    /// The index, in the head's layout, of the first parameter that is not of its graph.
    first_output_parameter: usize,
    /// None unless the run takes images.
    encoder: Option<Arc<Encoder>>,
    encoder_use: EncoderUse,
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
        let mut shards = vec![Shard::Embedding];
        let mut graphs = Vec::new();

        let layers_in_peft = outline.layers_module_in_peft.as_ref().unwrap_or(&outline.layers_module);
        for index in 0..outline.num_hidden_layers {
            let prefix = format!("{}.{index}.", outline.layers_module);
            let (mut graph, input) =
                Graph::new(outline.hidden_size, prefix, Some(format!("{layers_in_peft}.{index}.")));
            let result = family.layer(index, &mut graph, input);
            let (graph, own_layouts) = graph
                .finish_layer(result)
                .with_context(|| format!("the family {model_type:?} has a faulty layer {index}"))?;
            graphs.push(graph);
            shards.extend(shards_of_layer(index).take(own_layouts.len()));
            layouts.extend(own_layouts);
        }

        let (mut graph, input) = Graph::new(outline.hidden_size, String::new(), None);
        let result = family.head(&mut graph, input);
        let faulty_head = || format!("the family {model_type:?} has a faulty head");
        let (graph, mut head_layouts) = graph.finish(result).with_context(faulty_head)?;
        let mut layout = head_layouts.swap_remove(0);
        ensure!(graph.mixer().is_none() && graph.recurrence().is_none(), "{}: only layers may attend", faulty_head());
        ensure!(graph.expert_counts().is_none(), "{}: only layers may have experts", faulty_head());
        let first_output_parameter = layout.parameters.len();
        for parameter in output_parameters(&outline, output) {
            layout.push(parameter);
        }
        graphs.push(graph);
        shards.push(Shard::Head);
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
        let recurrent_shape =
            recurrent_shape(&graphs).with_context(|| format!("the family {model_type:?} is faulty"))?;
        Ok(Self {
            model_type: model_type.into(),
            max_positions: max_positions(&graphs).min(outline.max_positions.unwrap_or(usize::MAX)),
            outline,
            output,
            ropes,
            recurrent_shape,
            recurrent_layers: (0..graphs.len()).filter(|&index| graphs[index].recurrence().is_some()).collect(),
            expert_counts,
            expert_layers: (0..graphs.len()).filter(|&index| graphs[index].expert_counts().is_some()).collect(),
            config,
            outer_config: None,
            file_encoding: None,
            graphs: graphs.into(),
            shards: shards.into(),
            layouts: layouts.into(),
            first_output_parameter,
            encoder: None,
            encoder_use: EncoderUse::Unused,
        })
    }

    /// Gives it an image encoder, which must suit the text model.
    pub(crate) fn add_encoder(&mut self, encoder: Encoder, encoder_use: EncoderUse) -> Result<()> {
        ensure!(encoder.ends_in_merger(), "the family {:?} has an encoder that ends in no merger", self.model_type);
        let outline = &encoder.outline;
        let has_other_count = |counts: [usize; 3]| {
            self.ropes
                .iter()
                .any(|rope| counts.into_iter().fold(0, usize::saturating_add) != rope.inverse_frequencies.len())
        };
        if outline.output_size != self.outline.hidden_size {
            return Err(input_error!("config.json: the encoder's `out_hidden_size` must be the text's `hidden_size`"));
        } else if i64::from(outline.image_token_id) >= self.outline.vocab_size {
            return Err(input_error!("config.json: `image_token_id` must be below `vocab_size`"));
        } else if matches!(outline.rope_axes, Some(RopeAxes::Sections(counts)) if has_other_count(counts)) {
            return Err(input_error!("config.json: `mrope_section` must add up to half of `head_dim`"));
        }
        if encoder_use == EncoderUse::Trained {
            self.outline.encoder_prefixes.clear();
        }
        self.encoder = Some(Arc::new(encoder));
        self.encoder_use = encoder_use;
        Ok(())
    }

    /// Its image encoder, if the run takes images.
    pub fn encoder(&self) -> Option<&Encoder> {
        self.encoder.as_deref()
    }

    /// What the run does with its image encoder.
    pub fn encoder_use(&self) -> EncoderUse {
        self.encoder_use
    }

    /// How its rope divides its frequencies among the axes of an image, if it takes images and does.
    pub fn rope_axes(&self) -> Option<RopeAxes> {
        self.encoder()?.outline.rope_axes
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

    /// The text model's shards in the order of a forward pass, and then those of an encoder that is trained.
    pub fn shards(&self) -> impl Iterator<Item = Shard> + use<> {
        let shards = self.shards.clone();
        (0..shards.len()).map(move |index| shards[index]).chain(self.encoder_shards(EncoderUse::Trained))
    }

    /// The shards of a frozen encoder. They are only ever read, so they are not among its [`shards`](Self::shards).
    pub fn frozen_shards(&self) -> impl Iterator<Item = Shard> + use<> {
        self.encoder_shards(EncoderUse::Frozen)
    }

    /// The encoder's shards, if it has this use.
    fn encoder_shards(&self, encoder_use: EncoderUse) -> impl Iterator<Item = Shard> + use<> {
        self.encoder().filter(|_| self.encoder_use == encoder_use).map(Encoder::shards).into_iter().flatten()
    }

    /// The shards that the graph of a layer's own `shard` computes with: that one, and those of any experts.
    pub fn graph_shards(&self, shard: Shard) -> Vec<Shard> {
        match shard {
            Shard::Layer(index) if self.expert_layers.binary_search(&index).is_ok() => shards_of_layer(index).collect(),
            _ => vec![shard],
        }
    }

    /// The shards that the head computes with.
    pub fn head_shards(&self) -> impl Iterator<Item = Shard> + use<> {
        [Shard::Head].into_iter().chain(self.outline.tie_word_embeddings.then_some(Shard::Embedding))
    }

    /// The place of `shard` among all its shards, frozen ones included.
    pub(crate) fn index_of(&self, shard: Shard) -> usize {
        match shard {
            Shard::Encoder(index) => self.shards.len() + index,
            _ => self.shards.binary_search(&shard).expect("the model has this shard"),
        }
    }

    /// The parameters of `shard`.
    pub fn layout(&self, shard: Shard) -> &Layout {
        match (shard, self.encoder()) {
            (Shard::Encoder(index), Some(encoder)) => &encoder.part(index).layout,
            _ => &self.layouts[self.index_of(shard)],
        }
    }

    /// The parameters of each of its [`shards`](Self::shards), in order.
    pub fn parameters(&self) -> impl Iterator<Item = Parameter> {
        self.shards().flat_map(|shard| self.layout(shard).parameters.iter().cloned())
    }

    /// How many numbers the parameters of its [`shards`](Self::shards) hold.
    pub fn parameter_count(&self) -> u64 {
        self.shards().map(|shard| self.layout(shard).elements as u64).sum()
    }

    /// The graph of a layer, of the head or of a part of the encoder. Other shards have none.
    pub(crate) fn graph(&self, shard: Shard) -> &FinishedGraph {
        match (shard, self.encoder()) {
            (Shard::Layer(index), _) => &self.graphs[index],
            (Shard::Encoder(index), Some(encoder)) => &encoder.part(index).graph,
            _ => &self.graphs[self.num_layers()],
        }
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
        config_file(with_stored_type(self.config.clone(), kind))
    }

    /// The same for a folder that also holds what the model has beside its text model.
    pub fn whole_config_file(&self, kind: Kind) -> (String, Vec<u8>) {
        let Some(mut outer) = self.outer_config.clone() else { return self.config_file(kind) };
        let mut text_config = with_stored_type(self.config.clone(), kind);
        text_config.shift_remove("architectures");
        text_config.shift_remove("model_type");
        outer.insert("tie_word_embeddings".into(), self.outline.tie_word_embeddings.into());
        match outer.get_mut(TEXT_CONFIG).and_then(Value::as_object_mut) {
            Some(nested) => {
                text_config.extend(nested.shift_remove_entry("model_type"));
                *nested = text_config;
            }
            None => outer.extend(text_config),
        }
        config_file(with_stored_type(outer, kind))
    }

    /// Whether it is the text model within one that also takes images.
    pub fn is_nested(&self) -> bool {
        self.outer_config.is_some()
    }
}

/// `config` for a folder of ours, whose weights are stored as `kind`.
fn with_stored_type(mut config: Map<String, Value>, kind: Kind) -> Map<String, Value> {
    let dtype = match kind {
        Kind::Float => "float32",
        Kind::Half => "float16",
        _ => "bfloat16",
    };
    // It names Python files of the original folder, which an export does not have.
    config.shift_remove("auto_map");
    config.shift_remove(QUANTIZATION);
    config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), dtype.into())));
    config
}

fn config_file(config: Map<String, Value>) -> (String, Vec<u8>) {
    (MODEL_CONFIG.into(), format!("{:#}\n", Value::from(config)).into())
}

/// The shards that the layer `index` has if it has experts.
fn shards_of_layer(index: usize) -> impl Iterator<Item = Shard> {
    [Shard::Layer(index)].into_iter().chain(ExpertProjection::ALL.map(|projection| Shard::Experts(index, projection)))
}

/// The heads that all the recurrent layers among `graphs` have, if there are any.
fn recurrent_shape(graphs: &[FinishedGraph]) -> Result<Option<RecurrentShape>> {
    let mut shapes = graphs.iter().filter_map(FinishedGraph::recurrence);
    let Some(first) = shapes.next() else { return Ok(None) };
    ensure!(shapes.all(|shape| shape == first), "its recurrent layers differ in their heads");
    // A lost state is computed again from earlier tokens, whose keys a sliding window may have given up.
    let has_window = graphs.iter().filter_map(FinishedGraph::mixer).any(|mixer| mixer.shape.window.is_some());
    ensure!(!has_window, "it has both recurrent layers and sliding windows");
    Ok(Some(first))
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
