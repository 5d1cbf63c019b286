//! Trains a tiny random model on each device, in several ways that must agree.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bevy_app::App;
use serde_json::Value;
use tch::{Device, Kind};
use tempfile::TempDir;
use tidepool_config::Config;
use tidepool_device::SpillFolder;
use tidepool_launch::{Library, plan_self_test, set_up_self_test};
use tidepool_torch::fastest_kind;

use super::machine::{check_kernels, describe_machine};
use super::metrics::{number, read_metrics};
use super::{collectives, tiny_model};

/// Two steps with a reference model. Its prompts are long enough for each way of attending.
const CONFIG: &str = r#"Run(
    steps: 2,
    policy: (model: "./model", precision: F32, optimizer: (lr: 1e-4)),
    algorithm: (kl_loss: (name: "k3", args: (kl_coef: 0.1))),
    data: (train: ["prompts.jsonl"]),
    rewards: [(name: "regex", args: (pattern: "^[ -O]")), (name: "regex", args: (pattern: "[ -O]$"))],
    rollout: (prompts_per_step: 3, completions_per_prompt: 8, max_new_tokens: 12,
              decode_slots: 16, kv_cache_tokens: 400),
    train: (micro_batch_tokens: 256, vocabulary_slice: 40, recompute: false),
    devices: (kind: Cpu, threads: 1),
    log: (rollouts: All),
)"#;
/// The metrics that a run which went wrong anywhere would get differently.
const COMPARED: [&str; 3] = ["train/entropy", "train/grad_norm", "train/kl"];

/// Reports to `out`, and fails if any check does.
pub fn examine(out: &mut impl Write, library: &Library) -> Result<()> {
    let gpus = describe_machine(out)?;
    let folder = TempDir::new().context("cannot make a temporary folder; check TMPDIR")?;
    if SpillFolder(folder.path().into()).is_in_memory() {
        writeln!(out, "{:<16}the temporary folder is in memory, so no disk is tested; TMPDIR names another", "disk")?;
    }
    tiny_model::write(&folder.path().join("model"), library)?;
    let line = |index| format!("{{\"prompt\": \"{}{index}: {}\"}}\n", "Be brief. ".repeat(14), "count. ".repeat(index));
    fs::write(folder.path().join("prompts.jsonl"), (0..6).map(line).collect::<String>())?;

    let mut test = SelfTest { folder: folder.path(), library, out, runs: 0, failures: 0 };
    let on_cpu = test.device("CPU", "devices.kind=Cpu", None)?;
    test.check("runs each collective on Gloo, between two ranks", collectives::examine(&[Device::Cpu; 2]))?;
    let gpus = gpus?;
    for gpu in &gpus {
        test.failures += check_kernels(test.out, gpu)?;
    }
    if let Some(gpu) = gpus.first() {
        test.device(&gpu.name, "devices.kind=Cuda", on_cpu.as_deref())?;
        let outcome = collectives::examine(&Vec::from_iter(gpus.iter().map(|gpu| Device::Cuda(gpu.index))));
        test.check(&format!("runs each collective on NCCL, among {} GPU(s)", gpus.len()), outcome)?;
    }
    if gpus.len() > 1 {
        writeln!(test.out, "\nTraining was tested on GPU 0. To test another, name it in CUDA_VISIBLE_DEVICES.")?;
    }
    ensure!(test.failures == 0, "{} of the checks failed", test.failures);
    Ok(writeln!(out, "\nAll checks passed.")?)
}

struct SelfTest<'a, W> {
    folder: &'a Path,
    library: &'a Library,
    out: &'a mut W,
    runs: usize,
    failures: usize,
}

impl<W: Write> SelfTest<'_, W> {
    /// Runs every check on the device that the setting `kind` chooses. Returns the metrics of the plain run.
    fn device(&mut self, name: &str, kind: &str, on_cpu: Option<&[Value]>) -> Result<Option<Vec<Value>>> {
        writeln!(self.out, "\n{name}")?;
        let plain = self.train(&[kind], 1.001);
        let Some(plain) = self.check("generates and trains in f32", plain)? else { return Ok(None) };
        if let Some(on_cpu) = on_cpu {
            self.check("agrees with the CPU", agree(&plain, on_cpu, 1e-3))?;
        }
        // A GPU adds in no fixed order.
        let tolerance = if on_cpu.is_some() { 1e-4 } else { 0.0 };
        let least = plan_self_test(&self.config(&[kind])?, self.library)?.least_budget_bytes();
        for (tier, host_memory) in [("host", "1GiB"), ("disk", "0B")] {
            let settings = [kind, &format!("devices.memory={least}B"), &format!("devices.host_memory={host_memory}")];
            let outcome = self.train(&settings, 1.001).and_then(|offloaded| {
                ensure!(number(&offloaded[2], &format!("memory/moved_{tier}_bytes"))? > 0.0, "nothing moved");
                agree(&offloaded, &plain, tolerance)
            });
            self.check(&format!("offloads to {tier}, with the same result"), outcome)?;
        }
        let takes_f16 = on_cpu.is_some() && fastest_kind(Device::Cuda(0)) == Kind::Half;
        let precision = if takes_f16 { "f16" } else { "bf16" };
        let rounded = self.train(&[kind, &format!("policy.precision={precision}")], 1.05);
        self.check(&format!("generates and trains in {precision}"), rounded)?;
        Ok(Some(plain))
    }

    fn check<T>(&mut self, what: &str, outcome: Result<T>) -> Result<Option<T>> {
        match &outcome {
            Ok(_) => writeln!(self.out, "  ok      {what}")?,
            Err(error) => writeln!(self.out, "  FAILED  {what}: {error:#}")?,
        }
        self.failures += usize::from(outcome.is_err());
        Ok(outcome.ok())
    }

    fn config(&self, settings: &[&str]) -> Result<Config> {
        Config::from_text(
            "the self-test",
            CONFIG,
            self.folder,
            &Vec::from_iter(settings.iter().map(|&setting| setting.into())),
        )
    }

    /// The metrics of a run in which the weights moved, and sampler and trainer agreed.
    fn train(&mut self, settings: &[&str], most_mismatch: f64) -> Result<Vec<Value>> {
        self.runs += 1;
        let setup = set_up_self_test(&self.config(settings)?, &self.folder.join(self.runs.to_string()), self.library)?;
        tidepool_world::run(App::new().add_plugins(setup.plugins()))?;
        let metrics = read_metrics(&setup)?;
        let mismatch = number(&metrics[2], "train/token_mult_prob_error")?;
        ensure!(mismatch < most_mismatch, "sampler and trainer differ by a factor of {mismatch}");
        ensure!(number(&metrics[2], "train/kl")? > 0.0, "the weights did not change");
        Ok(metrics)
    }
}

fn agree(actual: &[Value], expected: &[Value], tolerance: f64) -> Result<()> {
    for (step, key) in (1..expected.len()).flat_map(|step| COMPARED.map(|key| (step, key))) {
        let actual = number(&actual[step], key)?;
        let expected = number(&expected[step], key)?;
        ensure!(
            (actual - expected).abs() <= tolerance * expected.abs(),
            "{key} is {actual} at step {step}, not {expected}"
        );
    }
    Ok(())
}
