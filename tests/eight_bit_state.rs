//! AdamW with its moments in 8 bits.

use tch::{Device, Kind, Tensor};
use tidepool_torch::{CpuKernels, EightBits};

use crate::ranks::on_ranks;
use crate::support::*;

const EIGHT_BITS: &str = "policy.optimizer.kind=AdamW8bit";
const LENGTH: i64 = 8 * EightBits::BLOCK;

/// Numbers whose sizes span many powers of ten, with one block of zeros.
fn numbers(way: EightBits) -> Tensor {
    tidepool_torch::install_cpu_allocator();
    let count = Tensor::arange(LENGTH, (Kind::Double, Device::Cpu));
    let values = (count.square().sin() * (count.cos() * 8.0 - 12.0).exp()).to_kind(Kind::Float);
    let _ = values.narrow(0, EightBits::BLOCK, EightBits::BLOCK).zero_();
    if way == EightBits::Positive { values.square() } else { values }
}

fn encoded(way: EightBits, values: &Tensor, dither: f32) -> Tensor {
    let blocks = way.zeros(LENGTH, Device::Cpu);
    way.encode(&blocks, values, dither);
    blocks
}

#[test]
fn decoded_state_encodes_to_the_same_bytes_and_no_second_moment_becomes_zero() {
    for way in [EightBits::Signed, EightBits::Positive] {
        let values = numbers(way);
        let blocks = encoded(way, &values, 0.1);
        let decoded = way.decode(&blocks);
        assert!((&decoded - &values).norm().double_value(&[]) < 0.02 * values.norm().double_value(&[]));
        assert!(way == EightBits::Signed || decoded.gt(0).equal(&values.gt(0)));
        assert!(encoded(way, &decoded, EightBits::NEAREST).equal(&blocks));
        CpuKernels::using(None, || {
            assert!(encoded(way, &values, 0.1).equal(&blocks));
            assert!(way.decode(&blocks).allclose(&decoded, 1e-6, 0.0, false));
        });
    }
}

#[test]
fn a_second_moment_decays_although_each_step_is_far_less_than_a_code() {
    let way = EightBits::Positive;
    let mut values = Tensor::full(LENGTH, 0.5, (Kind::Float, Device::Cpu));
    for update in 1..=1000 {
        values *= 0.999;
        // The largest number of each block stays, so that the scale cannot do the decaying.
        let _ = values.view([-1, EightBits::BLOCK]).select(1, 0).fill_(1.0);
        values = way.decode(&encoded(way, &values, (f64::from(update) * 1.618_033_988_75).fract() as f32));
    }
    let ratio = values.double_value(&[1]) / (0.5 * 0.999_f64.powi(1000));
    assert!((ratio - 1.0).abs() < 0.1, "{ratio}");
}

#[test]
fn it_follows_adamw_in_a_quarter_of_the_memory() {
    let rollouts = Trial::mid_sized().set("steps=1").run().rollouts_of(1);
    let change = |kind: &str| {
        let trial = Trial::mid_sized().set_all(&["steps=8", "policy.optimizer.lr=1e-4", kind]);
        let bytes = plan(&trial).to_json()["model_state_bytes"]["optimizer_state"].as_f64().unwrap();
        let start = read_weights(&trial.path("model"));
        (difference(&trial.replay(&rollouts).1.weights(), &start), bytes)
    };
    let (in_f32, f32_bytes) = change("policy.optimizer.kind=AdamW");
    let (in_eight_bits, eight_bit_bytes) = change(EIGHT_BITS);
    let error = relative_error(&in_eight_bits, &in_f32);
    assert!(error > 0.0 && error < 0.05 && eight_bit_bytes < 0.26 * f32_bytes, "{error}, {eight_bit_bytes}");
}

#[test]
fn it_resumes_to_the_bit_when_offloaded_sharded_or_on_the_mock_gpu() {
    // The norms keep f32, so that one resource has tensors of both kinds.
    let trial = || {
        let groups = r#"policy.optimizer.groups=[(roles: ["norm"], kind: AdamW)]"#;
        Trial::new("qwen2").set_all(&[EIGHT_BITS, groups, "steps=3"])
    };
    let unbroken = trial().run();
    let offloaded = trial().set(r#"devices.offload=["optimizer_state"]"#);
    offloaded.run_until(2);
    offloaded.run().assert_same_run(&unbroken);

    let on_gpu = |trial: &Trial| drop(trial.launch_on(&FakeGpu::mock().with("MOCK_GPU_COUNT", 2)).succeeded());
    let sharded = on_ranks(trial(), 2);
    on_gpu(&sharded);
    let sharded = sharded.outcome();
    let resumed = on_ranks(trial(), 2).set("steps=2");
    on_gpu(&resumed);
    let resumed = resumed.set("steps=3");
    on_gpu(&resumed);
    assert_eq!(relative_error(&resumed.outcome().weights(), &sharded.weights()), 0.0);
    let start = read_weights(&model_folder("qwen2"));
    assert!(relative_error(&difference(&sharded.weights(), &start), &difference(&unbroken.weights(), &start)) < 0.05);
}
