//! Each CPU kernel against its device-generic twin, which is what other devices run.

use tch::{Device, Kind, Tensor};
use tidepool_model::Heads;
use tidepool_torch::{PagedRows, add_matmul, catch, install_cpu_allocator, linear, take_peak_bytes};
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

#[test]
fn tree_attention_kernels_agree() {
    let sequences = [(0, 0, 200), (0, 1, 3), (0, 2, 9), (0, 3, 140), (1, 0, 5)]
        .map(|(root, leaf, length)| [vec![root; 20], vec![leaf; length]].concat());
    let tree = TokenTree::new(sequences.iter().map(Vec::as_slice));
    let (attention, nodes) = (TreeAttention::new(&tree), tree.tokens.len() as i64);
    for (kind, tolerance) in PRECISIONS {
        let [queries, keys, values, d_output] =
            [(6, 1.0), (2, 2.0), (2, 3.0), (6, 4.0)].map(|(heads, seed)| noise(&[nodes, heads, 16], kind, seed));
        let (heads, masks) = (Heads { queries, keys, values }, attention.masks(kind, Device::Cpu));
        let [flash, generic] = [AttentionKernel::CpuFlash, AttentionKernel::Generic].map(|kernel| {
            let (output, log_totals) = attention.forward(kernel, &masks, &heads);
            let Heads { queries, keys, values } =
                attention.backward(kernel, &masks, &heads, (&output, &log_totals), &d_output);
            [output, log_totals, queries, keys, values]
        });
        flash.iter().zip(&generic).for_each(|(flash, generic)| assert_close(flash, generic, tolerance));
    }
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
