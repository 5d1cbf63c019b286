//! `tidepool doctor`: what was found, then a self-test of the device that needs no network.

mod benchmark;
mod collectives;
mod tiny_model;

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use bevy_app::App;
use serde_json::Value;
use tch::Device;
use tempfile::TempDir;
use tidepool_config::ByteSize;
use tidepool_config::Config;
use tidepool_device::SpillFolder;
use tidepool_kernels::check::{self, Verdict};
use tidepool_launch::{Plan, Setup};
use tidepool_torch::Gpu;

pub use benchmark::benchmark;

/// Two steps with a reference model. Its prompts are long enough for each way of attending.
const CONFIG: &str = r#"Run(
    steps: 2,
    policy: (model: "./model", precision: F32, optimizer: (lr: 1e-4)),
    algorithm: (kl_loss: (name: "k3", args: (kl_coef: 0.1))),
    data: (train: ["prompts.jsonl"]),
    rewards: [(name: "regex", args: (pattern: "^[ -O]")), (name: "regex", args: (pattern: "[ -O]$"))],
    rollout: (prompts_per_step: 3, completions_per_prompt: 8, max_new_tokens: 12, decode_slots: 16, kv_cache_tokens: 400),
    train: (micro_batch_tokens: 256, vocabulary_slice: 40, recompute: false),
    devices: (kind: Cpu, threads: 1),
    log: (rollouts: All),
)"#;
/// What a run that went wrong anywhere would get differently.
const COMPARED: [&str; 3] = ["train/entropy", "train/grad_norm", "train/kl"];

/// What would make this process one rank of a job.
const LAUNCHER_VARIABLES: [&str; 2] = ["RANK", "SLURM_PROCID"];

/// Starts this command afresh, unless its environment already keeps the tests to this process and to loopback.
pub fn isolate() -> Result<()> {
    let is_launched = LAUNCHER_VARIABLES.iter().any(|name| env::var_os(name).is_some());
    if !is_launched && env::var_os("NCCL_SOCKET_IFNAME").is_some_and(|name| name == "lo") {
        return Ok(());
    }
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env("NCCL_SOCKET_IFNAME", "lo").env_remove("GLOO_SOCKET_IFNAME");
    let error = LAUNCHER_VARIABLES.iter().fold(&mut command, |command, name| command.env_remove(name)).exec();
    Err(error).context("cannot start the self-test")
}

/// Lists the libraries and devices, and gives the GPUs or why they cannot be used.
fn describe_machine(out: &mut impl Write) -> Result<Result<Vec<Gpu>>> {
    writeln!(out, "{:<16}{}", "Tidepool", env!("CARGO_PKG_VERSION"))?;
    for (library, found) in tidepool_torch::libraries() {
        writeln!(out, "{library:<16}{found}")?;
    }
    writeln!(out, "{:<16}{} of memory free", "CPU", ByteSize(tidepool_torch::available_memory_bytes()?))?;
    let gpus = tidepool_torch::gpus(None);
    for gpu in gpus.iter().flatten() {
        let (free, total) = (ByteSize(gpu.free_bytes), ByteSize(gpu.total_bytes));
        writeln!(out, "{:<16}{}, {free} of {total} free", format!("GPU {}", gpu.index), gpu.name)?;
    }
    Ok(gpus)
}

/// Compares each kernel with its twin on `gpu`, prints the table, and counts those that fail.
fn check_kernels(out: &mut impl Write, gpu: &Gpu) -> Result<usize> {
    writeln!(out, "\nKernels on GPU {}, {}", gpu.index, gpu.name)?;
    let report = check::examine(gpu);
    for (kernel, verdict) in &report.0 {
        match verdict {
            Verdict::Matches(_) => writeln!(out, "  ok      {kernel:<19}{verdict}")?,
            Verdict::Absent => writeln!(out, "  absent  {kernel:<19}{verdict}")?,
            _ => writeln!(out, "  FAILED  {kernel:<19}{verdict}; runs use its twin")?,
        }
    }
    Ok(report.0.values().filter(|verdict| verdict.is_fault()).count())
}

/// Reports to `out`, and fails if any check does.
pub fn examine(out: &mut impl Write) -> Result<()> {
    let gpus = describe_machine(out)?;
    let folder = TempDir::new().context("cannot make a temporary folder; check TMPDIR")?;
    if SpillFolder(folder.path().into()).is_in_memory() {
        writeln!(out, "{:<16}the temporary folder is in memory, so no disk is tested; TMPDIR names another", "disk")?;
    }
    tiny_model::write(&folder.path().join("model"))?;
    let line = |index| format!("{{\"prompt\": \"{}{index}: {}\"}}\n", "Be brief. ".repeat(14), "count. ".repeat(index));
    fs::write(folder.path().join("prompts.jsonl"), (0..6).map(line).collect::<String>())?;

    let mut examination = Examination { folder: folder.path(), out, runs: 0, failures: 0 };
    let on_cpu = examination.device("CPU", "devices.kind=Cpu", None)?;
    examination.check("runs each collective on Gloo, between two ranks", collectives::examine(&[Device::Cpu; 2]))?;
    let gpus = gpus?;
    for gpu in &gpus {
        examination.failures += check_kernels(examination.out, gpu)?;
    }
    if let Some(gpu) = gpus.first() {
        examination.device(&gpu.name, "devices.kind=Cuda", on_cpu.as_deref())?;
        let outcome = collectives::examine(&Vec::from_iter(gpus.iter().map(|gpu| Device::Cuda(gpu.index))));
        examination.check(&format!("runs each collective on NCCL, among {} GPU(s)", gpus.len()), outcome)?;
    }
    if gpus.len() > 1 {
        writeln!(examination.out, "\nTraining was tested on GPU 0. To test another, name it in CUDA_VISIBLE_DEVICES.")?;
    }
    ensure!(examination.failures == 0, "{} of the checks failed", examination.failures);
    Ok(writeln!(out, "\nAll checks passed.")?)
}

struct Examination<'a, W> {
    folder: &'a Path,
    out: &'a mut W,
    runs: usize,
    failures: usize,
}

impl<W: Write> Examination<'_, W> {
    /// Returns the metrics of the plain run.
    fn device(&mut self, name: &str, kind: &str, on_cpu: Option<&[Value]>) -> Result<Option<Vec<Value>>> {
        writeln!(self.out, "\n{name}")?;
        let plain = self.train(&[kind], 1.001);
        let Some(plain) = self.check("generates and trains in f32", plain)? else { return Ok(None) };
        if let Some(on_cpu) = on_cpu {
            self.check("agrees with the CPU", agree(&plain, on_cpu, 1e-3))?;
        }
        // A GPU adds in no fixed order.
        let tolerance = if on_cpu.is_some() { 1e-4 } else { 0.0 };
        let least = Plan::new(&self.config(&[kind])?, None)?.least_budget_bytes();
        for (tier, host_memory) in [("host", "1GiB"), ("disk", "0B")] {
            let settings = [kind, &format!("devices.memory={least}B"), &format!("devices.host_memory={host_memory}")];
            let outcome = self.train(&settings, 1.001).and_then(|offloaded| {
                ensure!(number(&offloaded[2], &format!("memory/moved_{tier}_bytes"))? > 0.0, "nothing moved");
                agree(&offloaded, &plain, tolerance)
            });
            self.check(&format!("offloads to {tier}, with the same result"), outcome)?;
        }
        let rounded = self.train(&[kind, "policy.precision=Bf16"], 1.05);
        self.check("generates and trains in bf16", rounded)?;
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
        let setup = Setup::new(&self.config(settings)?, Some(&self.folder.join(self.runs.to_string())))?;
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
        let (actual, expected) = (number(&actual[step], key)?, number(&expected[step], key)?);
        ensure!(
            (actual - expected).abs() <= tolerance * expected.abs(),
            "{key} is {actual} at step {step}, not {expected}"
        );
    }
    Ok(())
}

/// A line for each step, from step 0.
fn read_metrics(setup: &Setup) -> Result<Vec<Value>> {
    let text = fs::read_to_string(setup.folder().join("metrics.jsonl"))?;
    Ok(text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

fn number(line: &Value, key: &str) -> Result<f64> {
    line[key].as_f64().with_context(|| format!("{key} is missing or not finite"))
}
