//! Settles every choice that changes rounding, and writes it back into the config so that `config.ron` repeats the run.

use anyhow::Result;
use tch::{Device, Kind};
use tidepool_config::{DeviceKind, Precision, Run, setting_error};
use tidepool_model::Network;
use tidepool_rollout::EngineLimits;
use tidepool_train::PassSettings;

/// Where and in what the run computes.
#[derive(Debug, Clone, Copy)]
pub struct Hardware {
    pub device: Device,
    pub threads: usize,
    pub kind: Kind,
}

impl Hardware {
    pub fn settle(run: &mut Run) -> Result<Self> {
        let device = if run.devices.kind == DeviceKind::Cpu { Device::Cpu } else { Device::cuda_if_available() };
        if run.devices.kind == DeviceKind::Cuda && !device.is_cuda() {
            return Err(setting_error!(
                "devices.kind",
                "libtorch finds no CUDA device; check the driver and that libtorch is a CUDA build, or use `Cpu`"
            ));
        }
        run.devices.kind = if device.is_cuda() { DeviceKind::Cuda } else { DeviceKind::Cpu };
        if run.policy.precision == Precision::Auto {
            run.policy.precision = if tidepool_torch::has_fast_bf16(device) { Precision::Bf16 } else { Precision::F32 };
        }
        // libtorch counts physical cores, and the standard library knows of cgroup limits.
        let cores =
            || std::thread::available_parallelism().map_or(1, usize::from).min(tch::get_num_threads().max(1) as usize);
        let kind = if run.policy.precision == Precision::Bf16 { Kind::BFloat16 } else { Kind::Float };
        Ok(Self { device, threads: *run.devices.threads.get_or_insert_with(cores), kind })
    }
}

/// The sizes that the run works in.
#[derive(Debug, Clone, Copy)]
pub struct Shapes {
    pub micro_batch_tokens: usize,
    pub pass: PassSettings,
    pub engine: EngineLimits,
    /// The longest sequence that both the model and the KV cache take.
    context_tokens: usize,
}

impl Shapes {
    pub fn settle(run: &mut Run, network: &Network, device: Device) -> Self {
        let (micro_batch_tokens, vocabulary_slice, decode_slots, kv_cache_bytes) =
            if device.is_cuda() { (4096, 16384, 256, 8 << 30) } else { (1024, 2048, 64, 1 << 30) };
        let max_positions = network.architecture.max_positions;
        // A batch allocates only what it can use, so room for the model's whole context costs nothing.
        let kv_cache_tokens = max_positions.max((kv_cache_bytes / EngineLimits::kv_bytes_per_token(network)) as usize);

        let micro_batch_tokens = *run.train.micro_batch_tokens.get_or_insert(micro_batch_tokens);
        let vocabulary_slice = *run.train.vocabulary_slice.get_or_insert(vocabulary_slice);
        let engine = EngineLimits {
            decode_slots: *run.rollout.decode_slots.get_or_insert(decode_slots),
            kv_cache_tokens: *run.rollout.kv_cache_tokens.get_or_insert(kv_cache_tokens),
            prompt_tokens_per_pass: micro_batch_tokens,
        };
        let pass = PassSettings { temperature: run.rollout.temperature, vocabulary_slice };
        Self { micro_batch_tokens, pass, engine, context_tokens: max_positions.min(engine.kv_cache_tokens) }
    }

    /// The longest prompt that leaves room for `max_new_tokens`, which is the setting at `path`.
    pub fn max_prompt_tokens(&self, max_new_tokens: usize, path: &str) -> Result<usize> {
        let limit = if self.context_tokens == self.engine.kv_cache_tokens {
            "`rollout.kv_cache_tokens`"
        } else {
            "the model's context"
        };
        self.context_tokens.checked_sub(max_new_tokens).filter(|&room| room > 0).ok_or_else(|| {
            setting_error!(
                path,
                "{max_new_tokens} leaves no room for a prompt, as {limit} is {} tokens; lower it",
                self.context_tokens
            )
        })
    }
}
