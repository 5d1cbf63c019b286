//! Adds StarCoder2, a family that Tidepool does not ship. It needs two operations of its own: a layer norm and a GELU.
//!
//! Neither has a backward pass here, so autograd provides them. docs/adding-a-model.md is the guide.
//!
//! ```sh
//! ./x cargo run --release --example starcoder2 -- run --set policy.model=bigcode/starcoder2-3b
//! ```

use serde_json::json;
use tidepool::anyhow::Result;
use tidepool::family::{
    Activation, Attention, Call, ConfigFile, Dimensions, Family, Graph, Operation, Outline, Parameter, ParameterRole,
    Precision, Projection, RopeOptions, Shape, Value,
};
use tidepool::prelude::Library;
use tidepool::tch::{Kind, Tensor};

struct Starcoder2 {
    dimensions: Dimensions,
    attention: Attention,
    norm_epsilon: f64,
    has_bias: bool,
}

impl Family for Starcoder2 {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.set_defaults(json!({
            "hidden_act": "gelu_pytorch_tanh",
            "max_position_embeddings": 4096,
            "norm_epsilon": 1e-5,
            "num_key_value_heads": 2,
            "tie_word_embeddings": true,
            "use_bias": true,
        }));
        let dimensions = Dimensions::read(config)?;
        if config.activation("hidden_act")? != Activation::GeluTanh {
            return Err(config.refusal("hidden_act", "must be gelu_pytorch_tanh"));
        }
        let has_bias = config.flag("use_bias")?;

        let rope = config.rope(RopeOptions::new(dimensions.head_dim, 10_000.0))?;
        let mut attention = dimensions.attention(rope).with_window(config.sliding_window()?);
        attention.has_qkv_bias = has_bias;
        attention.has_output_bias = has_bias;
        Ok(Self { dimensions, attention, norm_epsilon: config.positive("norm_epsilon")?, has_bias })
    }

    fn outline(&self) -> Outline {
        self.dimensions.outline()
    }

    fn layer(&self, _index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = self.layer_norm(graph, "input_layernorm", input);
        let attended = graph.attention("self_attn", normed, &self.attention);
        let middle = graph.add(input, attended);

        let normed = self.layer_norm(graph, "post_attention_layernorm", middle);
        let widening = [Projection::new("mlp.c_fc", self.dimensions.intermediate_size)];
        let wide = graph.split_linear(&widening, normed, self.has_bias);
        let activated = graph.apply(Gelu, &[wide], &[]);
        let mixed = graph.linear("mlp.c_proj", activated, self.dimensions.hidden_size, self.has_bias);
        graph.add(middle, mixed)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        self.layer_norm(graph, "model.norm", input)
    }
}

impl Starcoder2 {
    fn layer_norm(&self, graph: &mut Graph, module: &str, input: Value) -> Value {
        let shape = [self.dimensions.hidden_size];
        let weight = graph.parameter(Parameter::new(format!("{module}.weight"), shape, ParameterRole::Norm));
        let bias = graph.parameter(Parameter::new(format!("{module}.bias"), shape, ParameterRole::Bias));
        graph.apply(LayerNorm { epsilon: self.norm_epsilon }, &[input], &[weight, bias])
    }
}

/// Its parameters are a weight and a bias.
#[derive(Debug)]
struct LayerNorm {
    epsilon: f64,
}

impl Operation for LayerNorm {
    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        // The residual stream is f32, whatever the weights are.
        let weight = call.parameters[0].to_kind(Kind::Float);
        let bias = call.parameters[1].to_kind(Kind::Float);
        Ok(call.inputs[0].layer_norm(weight.size(), Some(&weight), Some(&bias), self.epsilon, false))
    }

    fn output(&self, inputs: &[Shape]) -> Shape {
        Shape::new(inputs[0].width, Precision::Compute)
    }

    fn is_recomputed(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct Gelu;

impl Operation for Gelu {
    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        Ok(call.inputs[0].gelu("tanh"))
    }
}

/// Lets `policy.model` and the other models be of this family.
pub fn register(library: &mut Library) {
    library.families.register::<Starcoder2>("starcoder2");
}

fn main() -> std::process::ExitCode {
    let mut library = Library::default();
    register(&mut library);
    tidepool::main(&library)
}
