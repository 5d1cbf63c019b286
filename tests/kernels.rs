//! Each CPU kernel against its device-generic twin, which is what other devices run.

use std::process::Command;

use tch::{Device, Kind, Tensor};
use tidepool_model::Heads;
use tidepool_rollout::{Sampling, sample};
use tidepool_torch::{
    Activation, AdamW, CpuKernels, EfficientAttention, EfficientOperators, MaskedAttention, PagedRows, add_matmul,
    catch, gate, gate_backward, install_cpu_allocator, linear, matmul, rms_norm, rms_norm_backward, rotate,
    softmax_slopes, softmax_sums, take_peak_bytes, untouched_zeros,
};
use tidepool_train::{AttentionKernel, TokenTree, TreeAttention};

const PRECISIONS: [(Kind, f64); 2] = [(Kind::Float, 1e-5), (Kind::BFloat16, 2e-2)];

/// Values with no pattern that are the same in every run. libtorch's own generator is shared between tests.
fn noise(shape: &[i64], kind: Kind, seed: f64) -> Tensor {
    install_cpu_allocator();
    let count = Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Device::Cpu));
    ((count + seed).square() * 0.7).sin().view(shape).to_kind(kind)
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f64) {
    let [actual, expected] = [actual, expected].map(|tensor| tensor.to_kind(Kind::Double));
    let error = ((&actual - &expected).norm() / expected.norm()).double_value(&[]);
    assert!(actual.size() == expected.size() && error < tolerance, "{error}");
}

/// Runs `kernel` in each build that this processor has, and compares every result with that of the twin.
#[track_caller]
fn assert_like_twin(tolerance: f64, kernel: impl Fn() -> Vec<Tensor>) {
    let expected = CpuKernels::using(None, &kernel);
    for &build in CpuKernels::available() {
        let actual = CpuKernels::using(Some(build), &kernel);
        assert_eq!(actual.len(), expected.len());
        for (actual, expected) in actual.iter().zip(&expected) {
            assert_close(actual, expected, tolerance);
        }
    }
}

#[test]
fn paged_attention_reads_only_its_own_pages() {
    let contexts: [Vec<u32>; 5] = [vec![7], (10..45).rev().collect(), vec![7, 3, 9, 12], (1..17).collect(), vec![2, 1]];
    let rows = PagedRows::new(contexts.iter().map(Vec::as_slice).collect());
    for (kind, tolerance) in PRECISIONS {
        for (group, head_dim) in [(3, 3), (1, 20), (3, 64), (2, 82), (4, 128), (5, 64), (7, 82)] {
            let [keys, values] = [1.0, 2.0].map(|seed| noise(&[50, 2, head_dim], kind, seed));
            let _ = (keys.get(0).fill_(f64::NAN), values.get(0).fill_(f64::NAN));
            let queries = noise(&[5, 2 * group, head_dim], kind, 3.0);
            let sinks = noise(&[2 * group], Kind::Float, 4.0);
            assert_like_twin(tolerance, || {
                [None, Some(&sinks)].map(|sinks| rows.attend(&queries, &keys, &values, sinks)).into()
            });
        }
    }
}

#[test]
fn rows_that_share_a_prefix_attend_as_they_would_alone() {
    // The prefixes end within a block of pages, at its end, and in the third. The last rows are one sequence's.
    let group = |first_page: u32, shared: u32, rows: u32| {
        (0..rows).map(move |row| Vec::from_iter((first_page..first_page + shared).chain(150 + row..151 + 2 * row)))
    };
    let prefilled = (20..25).map(|length| Vec::from_iter(3..length));
    let contexts = Vec::from_iter(group(1, 17, 3).chain(group(2, 48, 8)).chain(group(9, 101, 19)).chain(prefilled));
    let rows = PagedRows::new(contexts.iter().map(Vec::as_slice).collect());
    for (kind, tolerance) in PRECISIONS {
        for (heads_per_key, head_dim) in [(1, 20), (3, 64), (4, 128), (7, 82)] {
            let [keys, values] = [1.0, 2.0].map(|seed| noise(&[200, 2, head_dim], kind, seed));
            let _ = (keys.get(0).fill_(f64::NAN), values.get(0).fill_(f64::NAN));
            let queries = noise(&[contexts.len() as i64, 2 * heads_per_key, head_dim], kind, 3.0) * 4.0;
            let sinks = noise(&[2 * heads_per_key], Kind::Float, 4.0) * 8.0;
            assert_like_twin(tolerance, || {
                [None, Some(&sinks)].map(|sinks| rows.attend(&queries, &keys, &values, sinks)).into()
            });
        }
    }
}

/// Stands in for the CUDA operators. It insists on what they check or assume, and has no notion of groups.
#[derive(Debug)]
struct StandIn;

impl StandIn {
    /// The inputs as f32 [B, H, tokens, D], and their scores.
    fn scores(inputs: &[Tensor; 3], bias: Option<&Tensor>) -> ([Tensor; 3], Tensor) {
        let [(batch, _, heads, head_dim), (_, num_keys, ..)] = [0, 1].map(|at| inputs[at].size4().unwrap());
        assert!(inputs[1..].iter().all(|input| input.size() == [batch, num_keys, heads, head_dim]));
        for tensor in inputs.iter().chain(bias) {
            let strides = tensor.stride();
            let alignment = 16 / tensor.kind().elt_size_in_bytes() as i64;
            assert!(strides[3] == 1 && strides[..3].iter().all(|stride| stride % alignment == 0), "{strides:?}");
            assert!(tensor.data_ptr().addr() % 16 == 0 && tensor.kind() == inputs[0].kind());
        }
        let inputs = inputs.each_ref().map(|input| input.transpose(1, 2).to_kind(Kind::Float));
        let scores = inputs[0].matmul(&inputs[1].mt()) / (head_dim as f64).sqrt();
        assert!(bias.is_none_or(|bias| bias.size() == scores.size()));
        let causal = scores.full_like(f64::NEG_INFINITY).triu(1);
        (inputs, scores + bias.unwrap_or(&causal))
    }

    fn pad(log_totals: &Tensor) -> Tensor {
        log_totals.pad([0, (-log_totals.size()[2]).rem_euclid(32)], "constant", f64::INFINITY)
    }
}

impl EfficientOperators for StandIn {
    fn forward(&self, inputs: &[Tensor; 3], bias: Option<&Tensor>) -> (Tensor, Tensor) {
        let ([_, _, values], scores) = Self::scores(inputs, bias);
        let output = scores.softmax(-1, Kind::Float).matmul(&values).transpose(1, 2).contiguous();
        (output.to_kind(inputs[0].kind()), Self::pad(&scores.logsumexp(-1, false)))
    }

    fn backward(&self, inputs: &[Tensor; 3], bias: Option<&Tensor>, results: [&Tensor; 3]) -> [Tensor; 3] {
        let ([queries, keys, values], scores) = Self::scores(inputs, bias);
        let [output, padded, d_output] = results;
        let log_totals = padded.narrow(2, 0, queries.size()[2]);
        assert!(padded.kind() == Kind::Float && padded.is_contiguous() && padded.equal(&Self::pad(&log_totals)));
        assert!(output.is_contiguous());
        let [output, d_output] = [output, d_output].map(|tensor| {
            assert!(tensor.size() == inputs[0].size() && tensor.kind() == inputs[0].kind());
            tensor.transpose(1, 2).to_kind(Kind::Float)
        });
        let weights = (scores - log_totals.unsqueeze(-1)).exp();
        let d_weights = d_output.matmul(&values.mt()) - (&d_output * output).sum_dim_intlist(-1, true, Kind::Float);
        let d_scores = &weights * d_weights / (queries.size()[3] as f64).sqrt();
        [d_scores.matmul(&keys), d_scores.mt().matmul(&queries), weights.mt().matmul(&d_output)]
            .map(|gradient| gradient.transpose(1, 2).contiguous().to_kind(inputs[0].kind()))
    }
}

#[test]
fn tree_attention_kernels_agree() {
    let sequences = [(0, 0, 200), (0, 1, 3), (0, 2, 9), (0, 3, 140), (0, 4, 1), (1, 0, 5)]
        .map(|(root, leaf, length)| [vec![root; 20], vec![leaf; length]].concat());
    let tree = TokenTree::new(sequences.iter().map(Vec::as_slice));
    let attention = TreeAttention::new(&tree);
    let nodes = tree.tokens.len() as i64;
    // The stand-in would refuse the last head size, which has to fall back.
    for (kv_heads, head_dim) in [(2, 16), (1, 8), (6, 8), (3, 72), (2, 6)] {
        for (kind, tolerance) in PRECISIONS {
            let fused = noise(&[nodes, 6 + 2 * kv_heads, head_dim], kind, 1.0);
            let [queries, keys, values] = fused.split_with_sizes([6, kv_heads, kv_heads], 1).try_into().unwrap();
            let heads = Heads { queries, keys, values };
            let d_output = noise(&[nodes, 6, head_dim], kind, 4.0);
            let run = |kernel| {
                let layer = attention.of_layer(kernel, None, attention.masks(kind, Device::Cpu));
                let (output, log_totals) = layer.forward(&heads);
                let Heads { queries, keys, values } = layer.backward(&heads, &output, &log_totals, &d_output);
                [output, log_totals, queries, keys, values]
            };
            let generic = run(AttentionKernel::Generic);
            for kernel in [AttentionKernel::CpuFlash, AttentionKernel::Efficient(EfficientAttention(&StandIn))] {
                run(kernel).iter().zip(&generic).for_each(|(fused, generic)| assert_close(fused, generic, tolerance));
            }
            assert_like_twin(tolerance, || run(AttentionKernel::CpuTree).into());
        }
    }
}

#[test]
fn masked_attention_prepares_blocks_and_rows_for_cuda() {
    let positions = Tensor::arange(13, (Kind::Int64, Device::Cpu));
    let block = (positions.le_tensor(&positions.narrow(0, 8, 5).unsqueeze(1)), [1, 6, 5, 16]);
    let rows = (positions.lt_tensor(&Tensor::from_slice(&[1, 13, 4]).view([3, 1, 1, 1])), [3, 2, 3, 16]);
    for (visible, shape) in [block, rows] {
        for (kind, tolerance) in PRECISIONS {
            let attention = MaskedAttention::new(visible.copy());
            let queries = noise(&shape, kind, 1.0);
            let [keys, values] = [2.0, 3.0].map(|seed| noise(&[shape[0], 13, 2, 16], kind, seed).transpose(1, 2));
            for sinks in [None, Some(&noise(&[shape[1], 1], Kind::Float, 4.0))] {
                let efficient = attention.attend_with(EfficientAttention(&StandIn), [&queries, &keys, &values], sinks);
                assert_close(&efficient, &attention.attend(&queries, &keys, &values, sinks), tolerance);
            }
        }
    }
}

#[test]
fn adamw_takes_the_clipped_gradient() {
    let [weights, gradient] = [1.0, 2.0].map(|seed| noise(&[1003], Kind::Float, seed));
    let run = |gradient: Tensor, gradient_scale| {
        let mut moments = [weights.zeros_like(), weights.ones_like()];
        let mut weights = weights.copy();
        let update = AdamW { lr: 0.1, betas: (0.9, 0.99), eps: 1e-8, weight_decay: 0.1, number: 3.0, gradient_scale };
        update.apply(&mut weights, &gradient, &mut moments);
        Tensor::stack(&[&weights, &moments[0], &moments[1]], 0)
    };
    assert_close(&run(gradient.copy(), 0.3), &run(&gradient * 0.3, 1.0), 1e-6);
}

#[test]
fn matrix_products_equal_those_of_libtorch() {
    // Between them, these end in every height of tile, in part of a vector, and in a second block of each axis.
    let thin = (1..=19).chain([49, 64, 100]).map(|rows| [rows, 37, 11]);
    let awkward = [[1, 1, 1], [5, 1, 3], [3, 9, 1], [32, 96, 130], [192, 1201, 19], [421, 403, 601]];
    // The first gives a thin product's task several strips. The next fill a wide product's block exactly, and
    // the last are on each side of the most that is thin.
    let large = [[33, 40, 4001], [450, 384, 288], [900, 192, 576], [272, 576, 9], [273, 576, 9]];
    for [rows, inputs, outputs] in thin.chain(awkward).chain(large) {
        let input = noise(&[rows, inputs], Kind::Float, 1.0);
        let weight = noise(&[outputs, inputs], Kind::Float, 2.0);
        let d_output = noise(&[rows, outputs + 5], Kind::Float, 3.0).narrow(1, 2, outputs);
        assert_like_twin(1e-5, || {
            let mut d_weight = weight.copy();
            let mut d_input = input.copy();
            add_matmul(&mut d_weight, &d_output.tr(), &input);
            add_matmul(&mut d_input, &d_output, &weight);
            let transposed = matmul(&input.tr().contiguous().tr(), &weight.tr());
            vec![linear(&input, &weight), matmul(&d_output, &weight), d_weight, d_input, transposed]
        });
    }
}

#[test]
fn an_operand_may_repeat_its_rows_or_its_columns() {
    let repeats = |rows, columns| {
        [[1, columns], [rows, 1]].map(|shape| noise(&shape, Kind::Float, 1.0).expand([rows, columns], false))
    };
    for rows in [5, 700] {
        let lefts = repeats(rows, 300);
        let rights = repeats(300, 70);
        assert_like_twin(1e-4, || {
            lefts.iter().flat_map(|left| rights.iter().map(|right| matmul(left, right))).collect()
        });
    }
}

#[test]
fn a_decoded_row_has_the_same_bits_in_any_batch_that_takes_the_same_kernel() {
    let input = noise(&[61, 100], Kind::Float, 1.0);
    let weight = noise(&[51, 100], Kind::Float, 2.0);
    // Up to three rows take dot products on every processor, and over eighteen never do.
    for (fewest, most) in [(1, 3), (19, 61)] {
        let together = linear(&input.narrow(0, 0, most), &weight);
        let is_same = |row| linear(&input.narrow(0, row, fewest), &weight).equal(&together.narrow(0, row, fewest));
        assert!((0..=most - fewest).all(is_same));
    }
}

#[test]
fn a_product_in_bf16_is_the_exact_one_rounded_once() {
    // Those with an odd length are not whole pairs, so libtorch takes them.
    let shapes = (1..=19).chain([49, 64]).map(|rows| [rows, 102, 22]).chain([[2, 64, 4002], [33, 40, 4002]]);
    for [rows, inputs, outputs] in shapes.chain([[1, 2, 2], [3, 37, 10], [7, 38, 11]]) {
        let input = noise(&[rows, inputs + 4], Kind::BFloat16, 1.0).narrow(1, 2, inputs);
        let weight = noise(&[outputs, inputs], Kind::BFloat16, 2.0);
        let exact = input.to_kind(Kind::Double).mm(&weight.to_kind(Kind::Double).tr());
        let product = linear(&input, &weight);
        // Rounding to the nearest of 8 bits is off by at most one part in 256.
        assert!(product.kind() == Kind::BFloat16 && product.to_kind(Kind::Double).allclose(&exact, 0.004, 1e-4, false));
    }
}

#[test]
fn products_and_paged_attention_have_the_same_bits_on_any_number_of_threads() {
    // libtorch's thread count reaches other tests, so this one runs again in a process of its own.
    const ALONE: &str = "TIDEPOOL_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        let output = again.arg("same_bits_on_any_number_of_threads").env(ALONE, "1").output().unwrap();
        assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
        return;
    }
    let [few, many, weight, d_output] =
        [[33, 41], [450, 41], [4001, 41], [450, 4001]].map(|shape| noise(&shape, Kind::Float, shape[0] as f64));
    let [queries, keys, values] = [[13, 6, 64], [50, 2, 64], [51, 2, 64]].map(|shape| noise(&shape, Kind::Float, 1.0));
    let contexts = Vec::from_iter((0..13).map(|row| Vec::from_iter(row / 7..4 * row + 1)));
    let rows = PagedRows::new(contexts.iter().map(Vec::as_slice).collect());
    let on_threads = |threads| {
        tch::set_num_threads(threads);
        assert_eq!(tch::get_num_threads(), threads);
        // A task that ran twice would show in this sum.
        let mut d_weight = weight.copy();
        add_matmul(&mut d_weight, &d_output.tr(), &many);
        let attended = rows.attend(&queries, &keys, &values.narrow(0, 1, 50), None);
        [linear(&few, &weight), linear(&few.narrow(0, 0, 2), &weight), matmul(&d_output, &weight), d_weight, attended]
    };
    // One thread takes every strip of a transposed operand in turn. These end a strip in each way, and some have fewer
    // steps of depth than tiles to share the next one's copy.
    tch::set_num_threads(1);
    for outputs in [15, 16, 17, 23, 24, 25, 47, 48, 49, 100] {
        let depth = outputs % 7 * 9 + 2;
        assert_like_twin(1e-5, || {
            vec![matmul(
                &d_output.narrow(0, 0, depth).narrow(1, 0, outputs).tr(),
                &d_output.narrow(0, 1, depth).narrow(1, 3, 200),
            )]
        });
    }
    for &build in CpuKernels::available() {
        CpuKernels::using(Some(build), || {
            let expected = on_threads(1);
            for threads in [2, 3, 5, 11] {
                let is_same = on_threads(threads).iter().zip(&expected).all(|(actual, alone)| actual.equal(alone));
                assert!(is_same, "{build:?} on {threads} threads");
            }
        });
    }
}

#[test]
fn norms_rotations_and_gates_equal_their_twins() {
    for (rows, width) in [(1, 2), (3, 22), (131, 64), (70, 150)] {
        // Heads are a part of the fused projection, so their rows are not neighbours.
        let heads = noise(&[rows, 5, width], Kind::Float, 1.0).narrow(1, 1, 3);
        let d_heads = noise(&[rows, 3, width], Kind::Float, 2.0);
        let weight = noise(&[width], Kind::Float, 3.0);
        let [cos, sin] = [4.0, 5.0].map(|seed| noise(&[rows, 1, width], Kind::Float, seed));
        let gate_up = noise(&[rows, 2 * width], Kind::Float, 6.0);
        let d_gated = d_heads.select(1, 0);
        assert_like_twin(1e-5, || {
            let d_weight = weight.copy();
            let d_input = rms_norm_backward(&heads, &weight, 0.01, &d_heads, Some(d_weight.shallow_clone()));
            let mut results = vec![rms_norm(&heads, &weight, 0.01), d_input, d_weight, rotate(&heads, &cos, &sin)];
            results.push(rotate(&heads, &cos.narrow(2, 0, 2), &sin.narrow(2, 0, 2)));
            for gate_up in [&gate_up * 3.0, &gate_up * 200.0] {
                for activation in [Activation::Silu, Activation::GeluTanh] {
                    results.extend([gate(&gate_up, activation), gate_backward(&gate_up, &d_gated, activation)]);
                }
            }
            results
        });
    }
}

#[test]
fn the_sums_and_slopes_of_a_softmax_equal_their_twins() {
    for (width, spread) in [(2, 1.0), (37, 4.0), (2051, 4.0), (2051, 150.0)] {
        let logits = noise(&[9, width], Kind::Float, 1.0) * spread;
        let [constants, slopes] = [2.0, 3.0].map(|seed| noise(&[9, 1], Kind::Float, seed));
        let log_totals = logits.logsumexp(1, true);
        assert_like_twin(1e-5, || {
            let mut results = softmax_sums(logits.copy(), 4);
            assert!([1, 2].into_iter().all(|count| softmax_sums(logits.copy(), count)[0].equal(&results[0])));
            for slopes in [None, Some(&slopes)] {
                let mut d_logits = logits.copy();
                softmax_slopes(&mut d_logits, &log_totals, &constants, slopes);
                results.push(d_logits);
            }
            results
        });
    }
}

const UNFILTERED: Sampling = Sampling {
    temperature: 1.0,
    top_k: None,
    top_p: 1.0,
    min_p: 0.0,
    max_new_tokens: 1,
    stop_ids: Vec::new(),
    stop_strings: None,
    alternatives: 2,
};

#[test]
fn sampling_draws_the_tokens_of_its_twin() {
    let uniforms: [&[f32]; 3] = [&[0.0, 0.3, 0.999], &[0.5], &[0.11, 0.77]];
    for vocabulary in [3, 256, 1003] {
        let logits = noise(&[3, vocabulary], Kind::Float, 1.0) * 3.0;
        assert_like_twin(1e-6, || {
            let draws = sample(&logits, &uniforms, &UNFILTERED).unwrap();
            let columns: [fn(&tidepool_rollout::Draw) -> f32; 5] = [
                |draw| draw.token as f32,
                |draw| draw.logprob,
                |draw| draw.entropy,
                |draw| draw.alternatives[1].0 as f32,
                |draw| draw.alternatives[1].1,
            ];
            columns.map(|column| Tensor::from_slice(&Vec::from_iter(draws.iter().map(column)))).into()
        });
    }
}

#[test]
fn sampling_takes_no_impossible_token_and_refuses_logits_that_are_not_finite() {
    let logits = Tensor::full([1, 700], -1000.0, (Kind::Float, Device::Cpu));
    let _ = logits.get(0).narrow(0, 300, 2).fill_(0.0);
    for &build in CpuKernels::available() {
        let draw = |logits: &Tensor| {
            CpuKernels::using(Some(build), || sample(logits, &[&[0.0, 1.0_f32.next_down()]], &UNFILTERED))
        };
        assert_eq!(Vec::from_iter(draw(&logits).unwrap().iter().map(|draw| draw.token)), [300, 301]);
        for bad in [f64::NAN, f64::INFINITY] {
            let broken = logits.index_fill(1, &Tensor::from_slice(&[699_i64]), bad);
            assert!(draw(&broken).unwrap_err().to_string().contains("not finite"));
        }
    }
}

#[test]
fn reused_pages_keep_live_tensors_apart_and_can_be_zeros_again() {
    install_cpu_allocator();
    let mut live = Vec::new();
    for round in 1..200_i64 {
        let len = 30_000 + round * round * 7919 % 400_000;
        let mut tensor = untouched_zeros(len, Device::Cpu);
        assert_eq!(tensor.count_nonzero(None).int64_value(&[]), 0);
        live.push((tensor.fill_(round), round));
        if live.len() > 8 {
            let (tensor, value) = live.swap_remove(round as usize * 5 % 8);
            assert!(tensor.equal(&tensor.full_like(value)));
        }
    }
}

#[test]
fn running_out_of_memory_is_a_one_line_error() {
    install_cpu_allocator();
    let error = catch(|| Ok(Tensor::empty(1_i64 << 55, (Kind::Float, Device::Cpu)))).unwrap_err().to_string();
    assert_eq!(error, format!("libtorch: out of memory: could not allocate {} bytes", 1_i64 << 57));
}

#[test]
fn the_peak_counts_live_tensors() {
    install_cpu_allocator();
    let _held = Tensor::empty(1 << 26, (Kind::Float, Device::Cpu));
    assert!(take_peak_bytes(Device::Cpu).unwrap() >= 1 << 28);
}

#[test]
fn an_assertion_on_any_thread_of_a_parallel_kernel_is_an_error() {
    tch::set_num_threads(2);
    for failing in 0..2 {
        let outcome = tidepool_torch::catch(|| {
            tidepool_torch::parallel_for(2, 1, |range| assert!(!range.contains(&failing), "task {failing} is wrong"));
            Ok(())
        });
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(&format!("task {failing} is wrong")) && message.contains("kernels.rs"), "{message}");
    }
}

#[test]
fn a_host_buffer_refuses_a_tensor_that_it_cannot_copy_safely() {
    tidepool_torch::install_cpu_allocator();
    let mut buffer = tidepool_torch::HostBuffer::new(4096, Device::Cpu).unwrap();
    let bytes = |count: i64| Tensor::ones(count, (Kind::Uint8, Device::Cpu));
    for (mut tensor, words) in [
        (bytes(4097), "do not fit"),
        (bytes(0), "vector of bytes"),
        (bytes(1).expand([64], false), "contiguous"),
        (bytes(8).to_kind(Kind::Float), "vector of bytes"),
    ] {
        assert!(buffer.copy_from(&tensor).unwrap_err().to_string().contains(words));
        assert!(buffer.copy_to(&mut tensor).unwrap_err().to_string().contains(words));
    }
    let mut target = bytes(8).zeros_like();
    buffer.copy_from(&bytes(8)).and_then(|()| buffer.copy_to(&mut target)).unwrap();
    assert_eq!(target, bytes(8));
}
