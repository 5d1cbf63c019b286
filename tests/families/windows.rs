//! Sliding windows: in each kernel of tree attention, and in the KV cache.

use tch::{Device, Kind, Tensor};
use tidepool_model::{Heads, Network};
use tidepool_rollout::EngineLimits;
use tidepool_train::{AttentionKernel, TokenTree, TreeAttention};

use super::{assert_sampler_agrees, sampled, trial};
use crate::support::*;

/// Long and short branches at several depths, in more than one block of any kernel.
fn branching_tree() -> TokenTree {
    let sequences = [(0, 40, 0, 150), (0, 40, 1, 3), (0, 40, 2, 9), (0, 70, 3, 140), (1, 2, 0, 1), (2, 30, 0, 5)]
        .map(|(root, trunk, leaf, length)| [vec![root; trunk], vec![10 + leaf; length]].concat());
    TokenTree::new(sequences.iter().map(Vec::as_slice))
}

/// The output and the gradients of attention under one dense mask, by autograd. `inputs` has 4, 2, 2 and 4 heads.
fn by_autograd(tree: &TokenTree, window: usize, inputs: &Tensor) -> [Tensor; 4] {
    let nodes = tree.tokens.len();
    let sees = |query: usize, key: usize| {
        key <= query && query < tree.subtree_ends[key] && tree.positions[query] < tree.positions[key] + window
    };
    let mask = Vec::from_iter((0..nodes * nodes).map(|at| sees(at / nodes, at % nodes)));
    let mask = Tensor::from_slice(&mask).view([nodes as i64, -1]);
    let parts = inputs.to_kind(Kind::Float).split_with_sizes([4, 2, 2, 4], 1);
    let leaves = [0, 1, 2].map(|index| parts[index].copy().set_requires_grad(true));
    let [queries, keys, values] =
        leaves.each_ref().map(|heads| heads.repeat_interleave_self_int(4 / heads.size()[1], 1, None).transpose(0, 1));
    let scores = (queries.matmul(&keys.mt()) / 4.0).masked_fill(&mask.logical_not(), f64::NEG_INFINITY);
    let output = scores.softmax(2, Kind::Float).matmul(&values).transpose(0, 1);
    (&output * &parts[3]).sum(Kind::Float).backward();
    [output.detach(), leaves[0].grad(), leaves[1].grad(), leaves[2].grad()]
}

#[track_caller]
fn assert_windows_hold(kernel: AttentionKernel, kind: Kind, device: Device) {
    let tree = branching_tree();
    let attention = TreeAttention::new(&tree);
    let nodes = tree.tokens.len() as i64;
    let angles = Tensor::arange(nodes * 12 * 16, (Kind::Float, Device::Cpu)).square().remainder(997);
    let inputs = angles.sin().view([nodes, 12, 16]).to_kind(kind);
    let tolerance = if kind == Kind::Float { 1e-5 } else { 0.02 };
    // The last is exactly as long as the longest sequence.
    for window in [2, 7, 50, 209, 210] {
        let parts = inputs.to(device).split_with_sizes([4, 2, 2, 4], 1);
        let [queries, keys, values, d_output] = parts.try_into().unwrap();
        let heads = Heads { queries, keys, values };
        let layer = attention.of_layer(kernel, Some(window), attention.masks(kind, device));
        let (output, log_totals) = layer.forward(&heads);
        let gradient = layer.backward(&heads, &output, &log_totals, &d_output);
        let results = [output, gradient.queries, gradient.keys, gradient.values];
        for (ours, theirs) in results.iter().zip(by_autograd(&tree, window, &inputs)) {
            let gap = (ours.to(Device::Cpu).to_kind(Kind::Float) - &theirs).norm().double_value(&[]);
            let size = theirs.norm().double_value(&[]);
            assert!(gap <= tolerance * size, "{kernel:?} in {kind:?} with a window of {window}: {gap} of {size}");
        }
    }
}

#[test]
fn each_kernel_of_a_cpu_keeps_to_the_window() {
    tidepool_torch::install_cpu_allocator();
    for kernel in [AttentionKernel::CpuTree, AttentionKernel::CpuFlash, AttentionKernel::Generic] {
        for kind in [Kind::Float, Kind::BFloat16] {
            assert_windows_hold(kernel, kind, Device::Cpu);
        }
    }
}

#[test]
fn each_kernel_of_a_gpu_keeps_to_the_window() {
    FakeGpu::mock().run_test(|| {
        assert_windows_hold(AttentionKernel::Flash, Kind::BFloat16, Device::Cuda(0));
        let efficient = AttentionKernel::Efficient(tidepool_torch::EfficientAttention::CUDA);
        assert_windows_hold(efficient, Kind::Float, Device::Cuda(0));
    });
}

#[test]
fn long_prompts_and_completions_do_not_depend_on_how_little_the_windows_hold() {
    let long = || {
        let system_prompt = "Read the question twice, and then answer it. ".repeat(3);
        trial("gemma3_text")
            .set_all(&["steps=1", "rollout.max_new_tokens=60"])
            .set(format!("data.system_prompt={system_prompt}"))
    };
    let roomy =
        long().set_all(&["rollout.decode_slots=8", "rollout.kv_cache_tokens=100000", "train.micro_batch_tokens=512"]);
    let roomy = roomy.run();
    assert_sampler_agrees(&roomy, 1.0001);

    let cramped =
        || long().set_all(&["rollout.decode_slots=8", "rollout.kv_cache_tokens=300", "train.micro_batch_tokens=40"]);
    assert_eq!(sampled(&cramped().run()), sampled(&roomy));
    let on_gpu = cramped();
    on_gpu.launch_on(&FakeGpu::mock()).succeeded();
    assert_eq!(sampled(&on_gpu.outcome()), sampled(&roomy));
}

#[test]
fn layers_with_a_window_hold_only_a_share_of_the_cache() {
    let config = serde_json::json!({
        "model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024,
    });
    let network = Network::new(architecture(&config, &Default::default()).unwrap(), Kind::BFloat16, 262_144, false, 1);
    let limits = EngineLimits {
        memory_bytes: None,
        decode_slots: 256,
        kv_cache_tokens: 1 << 20,
        prompt_tokens_per_pass: 4096,
        usual_longest: 16384,
    };

    // Five layers hold every token. The other 29 hold two windows for each 16,384 tokens.
    let layer_bytes = 2 * 4 * 256 * 2;
    let expected = (5 * (1 << 20) + 29 * (1 << 17)) * layer_bytes;
    assert_eq!(limits.cache_bytes(&network), expected);
    assert_eq!(limits.cache_tokens_in(&network, expected), 1 << 20);
}
