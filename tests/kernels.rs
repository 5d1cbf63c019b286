//! Each CPU kernel against its device-generic twin, which is what other devices run.

use tch::{Device, Kind, Tensor};
use tidepool_model::Heads;
use tidepool_torch::{
    AdamW, EfficientAttention, EfficientOperators, MaskedAttention, PagedRows, add_matmul, catch,
    install_cpu_allocator, linear, take_peak_bytes,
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

#[test]
fn paged_attention_reads_only_its_own_pages() {
    let contexts: [Vec<u32>; 3] = [vec![7], (10..45).rev().collect(), vec![7, 3, 9, 12]];
    let rows = PagedRows::new(contexts.iter().map(Vec::as_slice).collect());
    for ((kind, tolerance), head_dim) in PRECISIONS.into_iter().zip([20, 64]) {
        let [keys, values] = [1.0, 2.0].map(|seed| noise(&[50, 2, head_dim], kind, seed));
        let _ = (keys.get(0).fill_(f64::NAN), values.get(0).fill_(f64::NAN));
        let queries = noise(&[3, 6, head_dim], kind, 3.0);
        assert_close(&rows.attend(&queries, &keys, &values), &rows.attend_generic(&queries, &keys, &values), tolerance);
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
            let (strides, alignment) = (tensor.stride(), 16 / tensor.kind().elt_size_in_bytes() as i64);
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
        let (([queries, keys, values], scores), [output, padded, d_output]) = (Self::scores(inputs, bias), results);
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
    let (attention, nodes) = (TreeAttention::new(&tree), tree.tokens.len() as i64);
    // The stand-in would refuse the last head size, which has to fall back.
    for (kv_heads, head_dim) in [(2, 16), (1, 8), (6, 8), (2, 6)] {
        for (kind, tolerance) in PRECISIONS {
            let fused = noise(&[nodes, 6 + 2 * kv_heads, head_dim], kind, 1.0);
            let [queries, keys, values] = fused.split_with_sizes([6, kv_heads, kv_heads], 1).try_into().unwrap();
            let (heads, masks) = (Heads { queries, keys, values }, attention.masks(kind, Device::Cpu));
            let d_output = noise(&[nodes, 6, head_dim], kind, 4.0);
            let run = |kernel| {
                let (output, log_totals) = attention.forward(kernel, &masks, &heads);
                let Heads { queries, keys, values } =
                    attention.backward(kernel, &masks, &heads, (&output, &log_totals), &d_output);
                [output, log_totals, queries, keys, values]
            };
            let generic = run(AttentionKernel::Generic);
            for kernel in [AttentionKernel::CpuFlash, AttentionKernel::Efficient(EfficientAttention(&StandIn))] {
                run(kernel).iter().zip(&generic).for_each(|(fused, generic)| assert_close(fused, generic, tolerance));
            }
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
            let (attention, queries) = (MaskedAttention::new(visible.copy()), noise(&shape, kind, 1.0));
            let [keys, values] = [2.0, 3.0].map(|seed| noise(&[shape[0], 13, 2, 16], kind, seed).transpose(1, 2));
            let efficient = attention.attend_with(EfficientAttention(&StandIn), &queries, &keys, &values);
            assert_close(&efficient, &attention.attend(&queries, &keys, &values), tolerance);
        }
    }
}

#[test]
fn adamw_takes_the_clipped_gradient() {
    let [weights, gradient] = [1.0, 2.0].map(|seed| noise(&[1003], Kind::Float, seed));
    let run = |gradient: Tensor, gradient_scale| {
        let (mut weights, mut moments) = (weights.copy(), [weights.zeros_like(), weights.ones_like()]);
        let update = AdamW { lr: 0.1, betas: (0.9, 0.99), eps: 1e-8, weight_decay: 0.1, number: 3.0, gradient_scale };
        update.apply(&mut weights, &gradient, &mut moments);
        Tensor::stack(&[&weights, &moments[0], &moments[1]], 0)
    };
    assert_close(&run(gradient.copy(), 0.3), &run(&gradient * 0.3, 1.0), 1e-6);
}

#[test]
fn matrix_products_equal_those_of_libtorch() {
    for rows in [1, 7, 300] {
        let (input, weight) = (noise(&[rows, 96], Kind::Float, 1.0), noise(&[130, 96], Kind::Float, 2.0));
        let output = linear(&input, &weight);
        assert_close(&output, &input.mm(&weight.tr()), 1e-5);
        let mut total = weight.copy();
        add_matmul(&mut total, &output.tr(), &input);
        assert_close(&total, &weight.addmm(&output.tr(), &input), 1e-5);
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
