//! The layer graph, with families that are made up to have every shape of graph, and every mistake.

use anyhow::Result;
use serde_json::{Map, json};
use tch::{Device, Kind, Tensor};
use tidepool::family::{Call, ConfigFile, Family, Graph, Norm, Operation, Outline, Parameter, ParameterRole, Value};
use tidepool_model::{Architecture, Buffers, Families, LayerContext, Network, Output, Shard};

const WIDTH: i64 = 8;
const EPS: f64 = 1e-3;

/// A family of one layer, which `config.json` chooses by name.
struct MadeUp(String);

impl Family for MadeUp {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.required("layer").map(Self)
    }

    fn outline(&self) -> Outline {
        Outline::new(4, WIDTH, 1)
    }

    fn layer(&self, _index: usize, graph: &mut Graph, input: Value) -> Value {
        let normed = graph.rms_norm("norm", input, Norm::new(EPS).adding_one());
        match self.0.as_str() {
            // Values are read several times, and each addition gives one gradient to two values that are still open.
            "tangled" => {
                let first = graph.linear("first", normed, WIDTH, true);
                let middle = graph.add(input, first);
                let halved = graph.scale(middle, 0.5);
                let product = graph.apply(Product, &[normed, halved], &[]);
                let second = graph.linear("second", product, WIDTH, false);
                let doubled = graph.add(middle, middle);
                let later = graph.add(doubled, second);
                graph.add(later, first)
            }
            "too wide" => {
                let wide = graph.linear("wide", normed, 2 * WIDTH, false);
                graph.add(input, wide)
            }
            "unread value" => graph.add(input, input),
            "unused parameter" => {
                graph.parameter(Parameter::new("spare", [1], ParameterRole::Bias));
                graph.add(input, normed)
            }
            "repeated name" => {
                let again = graph.rms_norm("norm", normed, Norm::new(EPS));
                graph.add(input, again)
            }
            "no stream" => normed,
            _ => input,
        }
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        graph.rms_norm("model.norm", input, Norm::new(EPS))
    }
}

/// It leaves its backward pass to autograd.
#[derive(Debug)]
struct Product;

impl Operation for Product {
    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        Ok(&call.inputs[0] * call.inputs[1].sin())
    }

    fn is_recomputed(&self) -> bool {
        true
    }
}

fn describe(layer: &str) -> Result<Architecture> {
    let config = json!({"model_type": "made_up", "layer": layer});
    Families::default().register::<MadeUp>("made_up").parse(Output::Tokens, &config, &Map::new())
}

fn noise(shape: &[i64], seed: f64) -> Tensor {
    (Tensor::arange(shape.iter().product::<i64>(), (Kind::Float, Device::Cpu)).square() * 0.37 + seed).sin().view(shape)
}

#[test]
fn the_derived_backward_pass_of_a_tangled_graph_is_that_of_autograd() {
    tidepool_torch::install_cpu_allocator();
    let network = Network::new(describe("tangled").unwrap(), Kind::Float, 4, false, 1);
    let shard = Shard::Layer(0);
    let layout = network.layout(shard);
    let weights = noise(&[layout.elements], 1.0);
    let input = noise(&[5, WIDTH], 2.0);
    let d_output = noise(&[5, WIDTH], 3.0);

    let d_weights = weights.zeros_like();
    let as_buffers = |buffer: &Tensor| Buffers { base: vec![(shard, buffer.shallow_clone())], adapters: Vec::new() };
    let layer = network.bind(shard, &as_buffers(&weights));
    let (output, activations) = layer.forward_keeping(input.copy(), LayerContext::default()).unwrap();
    let kept_bytes: usize = activations.iter().map(|tensor| tensor.numel() * size_of::<f32>()).sum();
    assert_eq!(kept_bytes as u64, 5 * network.cost(shard).activation_bytes);
    let gradients = network.view(shard, &as_buffers(&d_weights));
    let d_input = layer.backward(&gradients, activations, LayerContext::default(), d_output.copy()).unwrap();

    let leaves = [input, weights].map(|tensor| tensor.copy().set_requires_grad(true));
    let [norm, first_weight, first_bias, second_weight] = [0, 1, 2, 3].map(|at| layout.parameters[at].view(&leaves[1]));
    let normed = leaves[0].rms_norm([WIDTH], Some(norm + 1.0), EPS);
    let first = normed.linear(&first_weight, Some(&first_bias));
    let middle = &leaves[0] + &first;
    let expected = &middle * 2.0 + (normed * (&middle * 0.5).sin()).matmul(&second_weight.tr()) + first;
    (&expected * d_output).sum(Kind::Float).backward();

    for (ours, theirs) in [(output, expected), (d_input, leaves[0].grad()), (d_weights, leaves[1].grad())] {
        assert!(ours.allclose(&theirs, 1e-4, 1e-4, false), "{ours} is not {theirs}");
    }
}

#[test]
fn a_mistake_in_a_family_is_an_error_that_names_it() {
    for (layer, message) in [
        ("too wide", "`add` cannot take"),
        ("unread value", "nothing reads the output of"),
        ("unused parameter", "no operation takes `model.layers.0.spare`"),
        ("repeated name", "two parameters are named `model.layers.0.norm.weight`"),
        ("no stream", "must end in `add`"),
        ("nothing", "the value that it made last"),
    ] {
        let error = format!("{:#}", describe(layer).unwrap_err());
        assert!(error.contains("\"made_up\" has a faulty layer 0") && error.contains(message), "{error}");
    }
}
