//! Our CUDA kernels: they compile, they match their twins, and one that does not is replaced.

use tch::{Device, Kind, Tensor};
use tempfile::TempDir;
use tidepool_kernels::{Heads, Kernel, Program};
use tidepool_train::{AttentionKernel, TokenTree, TreeAttention};

use crate::support::*;

/// A mock on which no kernel has been checked yet.
fn unchecked_mock(cache: &TempDir) -> FakeGpu {
    FakeGpu::mock().with("XDG_CACHE_HOME", cache.path().display())
}

#[test]
fn every_kernel_compiles_for_every_card() {
    let cards = [(Kind::Float, &[75, 90][..]), (Kind::Half, &[75, 90]), (Kind::BFloat16, &[75, 80, 89, 90, 120])];
    for (kind, capabilities) in cards {
        for (program, &capability) in
            Program::typical(kind).iter().flat_map(|one| std::iter::repeat(one).zip(capabilities))
        {
            let image = program.compile(capability).unwrap_or_else(|error| panic!("sm_{capability}: {error:#}"));
            assert!(image.starts_with(b"\x7fELF"), "{} is not machine code for sm_{capability}", program.name());
        }
    }
}

#[test]
fn doctor_finds_that_every_kernel_matches_its_twin_on_every_gpu() {
    let cache = TempDir::new().unwrap();
    let mut doctor = unchecked_mock(&cache).with("MOCK_GPU_COUNT", 2).tidepool(&["doctor"]);
    let Ended { stdout, stderr, .. } = Ended::from(doctor.output().unwrap()).said(0, &["All checks passed"]);
    assert!(!stderr.contains(RACE), "{stderr}");
    for kernel in Kernel::ALL {
        assert_eq!(stdout.matches(&format!("ok      {kernel:<19}matches")).count(), 2, "{kernel}: {stdout}");
    }
}

#[test]
fn a_kernel_that_differs_or_crashes_is_replaced_by_its_twin() {
    let expected = Trial::new("qwen3").run();
    let cache = TempDir::new().unwrap();
    let faulty = unchecked_mock(&cache).with("MOCK_GPU_CORRUPT", "gate").with("MOCK_GPU_CRASH", "attend_pages");
    let warnings = ["the kernel gate fails its check", "the kernel attend_pages fails its check", "twin replaces it"];

    for is_first_run in [true, false] {
        let trial = Trial::new("qwen3");
        let ended = trial.launch_on(&faulty).said(0, &warnings);
        assert_eq!(ended.stderr.matches("twin replaces it").count(), 2, "{}", ended.stderr);
        assert_eq!(ended.stderr.contains("comparing the GPU kernels"), is_first_run, "{}", ended.stderr);
        let outcome = trial.outcome();
        let ratio = outcome.metric(2, "train/grad_norm") / expected.metric(2, "train/grad_norm");
        assert!((ratio - 1.0).abs() < 1e-3, "{ratio}");
    }
}

#[test]
fn attention_is_checked_again_for_each_models_heads() {
    let cache = TempDir::new().unwrap();
    let launch = |gpu: &FakeGpu, model| Trial::new(model).set("steps=1").launch_on(gpu).succeeded().stderr;
    assert!(launch(&unchecked_mock(&cache), "qwen3").contains("once for this model's heads"));

    // The card's verdicts and those for the first model's heads are remembered, so only new heads meet this fault.
    let faulty = unchecked_mock(&cache).with("MOCK_GPU_CORRUPT", "attend_pages");
    assert!(!launch(&faulty, "qwen3").contains("comparing"));
    let stderr = launch(&faulty, "llama");
    assert!(stderr.contains("the kernel attend_pages fails its check"), "{stderr}");
    assert!(!stderr.contains("comparing the GPU kernels"), "{stderr}");
}

/// Sequences that all start with `prompt` tokens, and then go their own ways for `length`.
fn fan(prompt: usize, branches: u32, length: usize) -> Vec<Vec<u32>> {
    (1..=branches).map(|branch| [vec![0; prompt], vec![branch; length]].concat()).collect()
}

/// Trees of each shape that flash attention divides differently, with the most calls that each may take.
fn trees() -> Vec<(Vec<Vec<u32>>, usize)> {
    let two_prompts = [1, 2].map(|root| fan(90, 12, 2).into_iter().map(move |one| [vec![0, root], one].concat()));
    let branches_at_every_depth = (1..60).rev().map(|depth| [vec![0; depth], vec![1]].concat()).collect();
    vec![
        (vec![vec![7]], 1),
        (fan(0, 5, 9), 1),
        (fan(20, 8, 33), 1),
        (fan(150, 200, 1), 2),
        (two_prompts.into_iter().flatten().chain([vec![9; 30]]).collect(), 2),
        (branches_at_every_depth, 4),
        (fan(3, 300, 2), 2),
    ]
}

#[test]
fn flash_attention_takes_any_tree_in_a_few_calls() {
    FakeGpu::mock().run_test(|| {
        for (sequences, most_calls) in trees() {
            let tree = TokenTree::new(sequences.iter().map(Vec::as_slice));
            let attention = TreeAttention::new(&tree);
            assert!(attention.flash_calls() <= most_calls, "{} calls for {sequences:?}", attention.flash_calls());

            let nodes = tree.tokens.len() as i64;
            let angles = Tensor::arange(nodes * 12 * 16, (Kind::Float, Device::Cpu)).square().remainder(997);
            let noise = angles.sin().view([nodes, 12, 16]).to_kind(Kind::BFloat16);
            let run = |kernel, noise: Tensor| {
                let [queries, keys, values, d_output] = noise.split_with_sizes([4, 2, 2, 4], 1).try_into().unwrap();
                let heads = Heads { queries, keys, values };
                let layer = attention.of_layer(kernel, None, attention.masks(noise.kind(), noise.device()));
                let (output, log_totals) = layer.forward(&heads);
                let gradient = layer.backward(&heads, &output, &log_totals, &d_output);
                [output, gradient.queries, gradient.keys, gradient.values]
            };
            let flash = run(AttentionKernel::Flash, noise.to(Device::Cuda(0)));
            for (flash, generic) in flash.iter().zip(run(AttentionKernel::Generic, noise.to_kind(Kind::Float))) {
                let gap = (flash.to(Device::Cpu).to_kind(Kind::Float) - &generic).norm().double_value(&[]);
                assert!(gap <= 0.02 * generic.norm().double_value(&[]) + 1e-5, "{gap} for {sequences:?}");
            }
        }
    });
}
