//! What each fast path is compared with its twin on: the sizes of real models, and sizes that divide by nothing.

use anyhow::{Context, Result, ensure};
use tch::{Device, Kind, Tensor};
use tidepool_torch::{Activation, has_fast_bf16, indices, kind_name, to_vec};

use super::comparison::Comparison;
use super::verdict::Scope;
use super::{attention_cases, grouped_cases, recurrent_cases};
use crate::cuda::GraphPool;
use crate::grouped::RowGroups;
use crate::head::{LogitSlice, RowTargets, SoftmaxTerms};
use crate::kernel::{Kernel, Kernels};
use crate::rotate::{CachePages, Heads, Rotation};
use crate::sampling::{DrawRequest, Filter, SampledToken, choose_tokens};

/// Rows and columns: one that fills a block several times over, one that no pack divides, and the smallest.
const MATRICES: [(i64, i64); 3] = [(19, 4104), (5, 301), (1, 8)];
/// Tokens, query heads, key-value heads and head size.
const HEADS: [[i64; 4]; 3] = [[9, 12, 2, 128], [5, 3, 3, 10], [1, 2, 1, 256]];
const EPS: f64 = 1e-5;

/// The largest difference between `kernel` and its twin on `device`, or an error if that is more than rounding.
pub(super) fn compare(kernel: Kernel, scope: Scope, device: Device) -> Result<f64> {
    let narrow = scope.narrow_kind();
    let kinds: &[Kind] = match kernel {
        Kernel::FlashAttention | Kernel::WideProducts | Kernel::GroupedProducts => &[narrow],
        Kernel::SampleTokens => &[Kind::Float],
        Kernel::Graphs if narrow == Kind::Half || has_fast_bf16(device) => &[narrow],
        Kernel::Graphs => &[Kind::Float],
        _ => &[Kind::Float, narrow],
    };
    let case = match kernel {
        Kernel::AddRmsNorm => add_rms_norm,
        Kernel::RmsNormBackward => rms_norm_backward,
        Kernel::Rotate => rotate,
        Kernel::RotateBackward => rotate_backward,
        Kernel::Gate => gate,
        Kernel::GateBackward => gate_backward,
        Kernel::GroupedLinear => grouped_cases::grouped_linear,
        Kernel::SumRows => grouped_cases::sum_rows,
        Kernel::QuantisedProducts => grouped_cases::quantised_products,
        Kernel::RecurrentStep => recurrent_cases::recurrent_step,
        Kernel::HeadStatistics => head_statistics,
        Kernel::LogitGradient => logit_gradient,
        Kernel::AttendPages => attention_cases::attend_pages,
        Kernel::SampleTokens => sample_tokens,
        Kernel::FlashAttention => attention_cases::flash_attention,
        Kernel::WideProducts => wide_products,
        Kernel::GroupedProducts => grouped_cases::grouped_products,
        Kernel::Graphs => graphs,
    };
    let mut comparison =
        Comparison { device, kind: Kind::Float, scope, fast: [kernel].into_iter().collect(), largest_error: 0.0 };
    for &kind in kinds {
        tch::manual_seed(0);
        comparison.kind = kind;
        case(&mut comparison).with_context(|| format!("in {}", kind_name(kind)))?;
    }
    Ok(comparison.largest_error)
}

fn add_rms_norm(comparison: &mut Comparison) -> Result<()> {
    MATRICES.into_iter().try_for_each(|(rows, width)| {
        let stream = comparison.wide_noise(&[rows, width]);
        let update = comparison.noise(&[rows, width]);
        let weight = comparison.noise(&[width]);
        comparison.both_ways(|kernels| {
            let (sum, normed) = kernels.add_rms_norm(&stream, &update, &weight, EPS);
            vec![sum, normed, kernels.rms_norm(&stream, &weight, EPS)]
        })
    })
}

fn rms_norm_backward(comparison: &mut Comparison) -> Result<()> {
    MATRICES.into_iter().try_for_each(|(rows, width)| {
        let input = comparison.wide_noise(&[rows, width]);
        // A part along the input gives the norm's own term some weight.
        let weight = comparison.noise(&[width]);
        let d_output = (comparison.noise(&[rows, width]) + &input * &weight).to_kind(comparison.kind);
        let earlier = [comparison.wide_noise(&[rows, width]), comparison.wide_noise(&[width])];
        comparison.both_ways(|kernels| {
            let [mut d_input, d_weight] = earlier.each_ref().map(Tensor::copy);
            kernels.add_rms_norm_gradient(
                &input,
                &weight,
                EPS,
                &d_output,
                &mut d_input,
                Some(d_weight.shallow_clone()),
            );
            kernels.add_rms_norm_gradient(&input, &weight, EPS, &d_output, &mut d_input, None);
            vec![d_input, d_weight]
        })
    })
}

/// Calls `case` with a fused projection and its rotation, for each shape: without norms, with them, and with only
/// a part of each head rotated.
fn for_each_rotation(
    comparison: &mut Comparison,
    case: impl Fn(&mut Comparison, &Tensor, Rotation<'_>) -> Result<()>,
) -> Result<()> {
    for [tokens, query_heads, kv_heads, head_dim] in HEADS {
        let qkv = comparison.noise(&[tokens, query_heads + 2 * kv_heads, head_dim]);
        let norms = [comparison.noise(&[head_dim]), comparison.noise(&[head_dim])];
        let norms = Some(norms.each_ref());
        let all_pairs = head_dim / 2;
        for (norms, pairs) in [(None, all_pairs), (norms, all_pairs), (norms, (all_pairs + 2) / 3)] {
            let angles = comparison.wide_noise(&[tokens, 1, pairs]);
            let cos = Tensor::cat(&[angles.cos(), angles.cos()], 2);
            let sin = Tensor::cat(&[-angles.sin(), angles.sin()], 2);
            case(comparison, &qkv, Rotation { cos: &cos, sin: &sin, norms, eps: EPS, kv_heads })?;
        }
    }
    Ok(())
}

fn rotate(comparison: &mut Comparison) -> Result<()> {
    for_each_rotation(comparison, |comparison, qkv, rotation| {
        let (tokens, _, head_dim) = qkv.size3()?;
        let pages = indices((0..tokens).rev().map(|token| 2 * token + 1), comparison.device);
        let earlier = comparison.noise(&[2, 2 * tokens, rotation.kv_heads, head_dim]);
        comparison.both_ways(|kernels| {
            let Heads { queries, keys, values } = kernels.rotate(qkv, rotation);
            let cache = earlier.copy();
            let pages = CachePages { keys: &cache.get(0), values: &cache.get(1), pages: &pages };
            vec![queries, keys, values, kernels.rotate_into_cache(qkv, rotation, pages), cache]
        })
    })
}

fn rotate_backward(comparison: &mut Comparison) -> Result<()> {
    for_each_rotation(comparison, |comparison, qkv, rotation| {
        let (tokens, all_heads, head_dim) = qkv.size3()?;
        let d_heads = Heads {
            queries: comparison.noise(&[tokens, all_heads - 2 * rotation.kv_heads, head_dim]),
            keys: comparison.wide_noise(&[tokens, rotation.kv_heads, head_dim]),
            values: comparison.wide_noise(&[tokens, rotation.kv_heads, head_dim]),
        };
        let earlier = comparison.wide_noise(&[2, head_dim]);
        comparison.both_ways(|kernels| {
            let d_norms = earlier.copy();
            let wanted = [0, 1].map(|index| rotation.norms.map(|_| d_norms.get(index)));
            vec![kernels.rotate_backward(qkv, rotation, &d_heads, wanted), d_norms]
        })
    })
}

const ACTIVATIONS: [Activation; 2] = [Activation::Silu, Activation::GeluTanh];

/// Some gates are far enough out for a careless sigmoid to overflow.
fn gates_and_ups(comparison: &Comparison, rows: i64, width: i64) -> Tensor {
    let gate_up = comparison.noise(&[rows, 2 * width]);
    let _ = gate_up.select(1, 0).fill_(-200.0);
    gate_up
}

fn gate(comparison: &mut Comparison) -> Result<()> {
    MATRICES.into_iter().try_for_each(|(rows, width)| {
        let gate_up = gates_and_ups(comparison, rows, width);
        comparison.both_ways(|kernels| ACTIVATIONS.map(|activation| kernels.gate(&gate_up, activation)).into())
    })
}

fn gate_backward(comparison: &mut Comparison) -> Result<()> {
    MATRICES.into_iter().try_for_each(|(rows, width)| {
        let gate_up = gates_and_ups(comparison, rows, width);
        let d_gated = comparison.noise(&[rows, width]);
        comparison.both_ways(|kernels| {
            ACTIVATIONS.map(|activation| kernels.gate_backward(&gate_up, &d_gated, activation)).into()
        })
    })
}

/// Calls `case` with a maker of one padded slice of logits, and with targets inside it, outside it and repeated.
fn for_each_slice(
    comparison: &mut Comparison,
    case: impl Fn(&mut Comparison, &dyn Fn() -> LogitSlice, &RowTargets) -> Result<()>,
) -> Result<()> {
    const FIRST_TOKEN: u32 = 100;
    MATRICES.into_iter().try_for_each(|(rows, stride)| {
        let width = stride - 3;
        let logits = comparison.wide_noise(&[rows, stride]) * 2.0;
        let _ = logits.narrow(1, width, stride - width).fill_(50.0);
        let last_token = FIRST_TOKEN + width as u32 - 1;
        let tokens = [last_token, FIRST_TOKEN, 7, last_token + 1, last_token];
        let targets = (0..rows as usize).rev().step_by(2).flat_map(|row| tokens.map(|token| (row, token)));
        let targets = RowTargets::new(&Vec::from_iter(targets), rows as usize, comparison.device);
        let slice = || LogitSlice { logits: logits.copy(), first_token: FIRST_TOKEN.into(), width, temperature: 0.7 };
        case(comparison, &slice, &targets)
    })
}

fn head_statistics(comparison: &mut Comparison) -> Result<()> {
    for_each_slice(comparison, |comparison, slice, targets| {
        let earlier = comparison.wide_noise(&targets.rows.size());
        comparison.both_ways(|kernels| {
            let mut chosen = earlier.copy();
            let mut results = kernels.head_statistics(slice(), targets, 4, &mut chosen).unbind(0);
            results.push(chosen);
            results
        })
    })
}

fn logit_gradient(comparison: &mut Comparison) -> Result<()> {
    for_each_slice(comparison, |comparison, slice, targets| {
        let LogitSlice { logits, width, temperature, .. } = slice();
        let log_totals = (logits.narrow(1, 0, width) / temperature).logsumexp(1, true);
        let constants = comparison.wide_noise(&log_totals.size());
        let slopes = comparison.wide_noise(&log_totals.size());
        let d_chosen = comparison.wide_noise(&targets.rows.size());
        let kind = comparison.kind;
        comparison.both_ways(|kernels| {
            let gradient = |slopes| {
                let terms = SoftmaxTerms { log_totals: &log_totals, constants: &constants, slopes };
                kernels.logit_gradient(slice(), terms, targets, &d_chosen, kind)
            };
            vec![gradient(None), gradient(Some(&slopes))]
        })
    })
}

fn sample_tokens(comparison: &mut Comparison) -> Result<()> {
    const ROWS: usize = 2;
    const UNIFORMS: [f32; 4] = [0.0, 0.31, 0.62, 0.93];
    let filter = |top_k, top_p, min_p| Filter { top_k, top_p, min_p };
    let ways = [
        (0.0, filter(None, 1.0, 0.0)),
        (1.0, filter(Some(1 << 20), 1.0, 0.0)),
        (1.3, filter(Some(3), 1.0, 0.0)),
        (0.8, filter(None, 0.6, 0.0)),
        (1.0, filter(None, 1.0, 0.2)),
        (2.0, filter(Some(40), 0.9, 0.05)),
    ];
    let device = comparison.device;
    for vocabulary in [9001, 5] {
        // Whole numbers give ties, and the padding would win if it were read.
        let padded = (comparison.wide_noise(&[ROWS as i64, vocabulary + 7]) * 5.0).round() / 2.0;
        let _ = padded.narrow(1, vocabulary, 7).fill_(99.0);
        let logits = padded.narrow(1, 0, vocabulary);

        for (temperature, filter) in ways {
            let request = |row| UNIFORMS.map(|uniform| DrawRequest { row, uniform, temperature, filter }.words());
            let words = Vec::from_iter((0..ROWS).flat_map(request).chain([DrawRequest::SKIPPED]).flatten());
            let requests = Tensor::from_slice(&words).view([-1, DrawRequest::WORDS as i64]).to_device(device);
            let results = Tensor::zeros([requests.size()[0], SampledToken::WORDS as i64], (Kind::Double, device));
            comparison.fast.sample_tokens(&logits, &requests, &results);
            let draws = results.narrow(0, 0, requests.size()[0] - 1).view([ROWS as i64, UNIFORMS.len() as i64, -1]);

            let logprobs = (&logits / if temperature == 0.0 { 1.0 } else { temperature }).log_softmax(1, Kind::Float);
            let uniforms = Tensor::from_slice(&UNIFORMS).to_device(device).repeat([ROWS as i64, 1]);
            let tokens = if temperature == 0.0 {
                logits.argmax(1, true).expand_as(&uniforms)
            } else {
                choose_tokens(&logprobs.exp(), &uniforms, filter)
            };
            let entropies = -(logprobs.exp() * &logprobs).sum_dim_intlist(1, true, Kind::Float);
            ensure!(
                to_vec::<i64>(&draws.select(2, 0)) == to_vec::<i64>(&tokens),
                "it draws other tokens than its twin"
            );
            // The offset keeps a log-probability near 0 from being judged by its own size.
            comparison.expect(&(draws.select(2, 1) - 1.0), &(logprobs.gather(1, &tokens, false) - 1.0))?;
            comparison.expect(&(draws.select(2, 2) + 1.0), &(entropies.expand_as(&tokens) + 1.0))?;
        }
    }
    Ok(())
}

fn wide_products(comparison: &mut Comparison) -> Result<()> {
    [(64, 256, 128), (7, 33, 19)].into_iter().try_for_each(|(rows, inputs, outputs)| {
        let input = comparison.noise(&[rows, inputs]);
        let weight = comparison.noise(&[outputs, inputs]);
        let d_output = comparison.noise(&[rows, outputs]);
        let earlier = comparison.wide_noise(&[outputs, inputs]) * 4.0;
        comparison.both_ways(|kernels| {
            let mut total = earlier.copy();
            kernels.add_product(&mut total, &d_output.tr(), &input);
            vec![kernels.wide_linear(&input, &weight), total]
        })
    })
}

/// Two graphs that share a pool must each follow their inputs, whichever ran last.
fn graphs(comparison: &mut Comparison) -> Result<()> {
    let Device::Cuda(gpu) = comparison.device else { unreachable!("kernels are checked on a GPU") };
    let weight = comparison.noise(&[64, 64]);
    let bias = comparison.noise(&[64]);
    // A decode step has each of these: a product with a bias and one without, a kernel of ours, and a wide product.
    // With experts, it also chooses among them, sorts its rows, and has a grouped product.
    let kernels = Kernels::all_on(gpu, comparison.kind);
    let experts = comparison.noise(&[4, 64, 64]);
    let compute = |input: &Tensor| {
        let (_, chosen) = input.narrow(1, 0, 4).topk(1, 1, true, true);
        let (expert_of_row, order) = chosen.view(-1).sort_stable(true, 0, false);
        let ends = Tensor::arange(4, (Kind::Int64, input.device())).bucketize(&expert_of_row, true, true);
        let routed = kernels.grouped_linear(&input.index_select(0, &order), &experts, &RowGroups::new(ends, true));
        let hidden = bias.addmm(&routed, &weight).mm(&weight).to_kind(Kind::Float);
        kernels.wide_linear(&kernels.rms_norm(&hidden, &bias, EPS), &weight)
    };

    let pool = GraphPool::new(gpu, comparison.kind)?;
    let mut captured = Vec::new();
    for rows in [3, 16] {
        let input = comparison.noise(&[rows, 64]);
        let mut output = compute(&input);
        let graph = pool.capture(|| {
            output.copy_(&compute(&input));
            Ok(())
        })?;
        captured.push((graph, input, output));
    }
    for index in [0, 1, 0] {
        let (graph, input, output) = &mut captured[index];
        input.copy_(&comparison.noise(&input.size()));
        graph.replay()?;
        comparison.expect(output, &compute(input))?;
    }
    Ok(())
}
