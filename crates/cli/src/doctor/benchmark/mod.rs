//! `tidepool doctor --benchmark`: what the device can do, and how much of that a real run gets.

mod workload;

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use bevy_app::{App, PluginGroup};
use serde_json::Value;
use tch::{Device, Kind};
use tempfile::TempDir;
use tidepool_config::ByteSize;
use tidepool_device::Speed;
use tidepool_launch::{Library, SpeedTest, set_up_self_test};
use tidepool_systems::ExportPlugin;
use tidepool_torch::{fastest_kind, kind_name, use_device};

use tidepool_config::Config;

use self::workload::{CONFIG, GROUP_SIZE, Workload};
use super::machine::{check_kernels, describe_machine};
use super::metrics::{number, read_metrics};

/// Measures the first GPU, or else the CPU, and reports to `out`.
pub fn benchmark(out: &mut impl Write, library: &Library) -> Result<()> {
    let gpus = describe_machine(out)??;
    let gpu = gpus.first();
    if let Some(gpu) = gpu {
        check_kernels(out, gpu)?;
    }
    let device = gpu.map_or(Device::Cpu, |gpu| Device::Cuda(gpu.index));
    let kind = fastest_kind(device);
    let precision = kind_name(kind);

    use_device(device)?;
    let speed =
        tidepool_torch::catch(|| SpeedTest::THOROUGH.speed(device, kind)).context("cannot measure the device")?;
    tidepool_torch::release_cached_memory(device);
    writeln!(out, "\nLimits of the {}", gpu.map_or("CPU", |gpu| &gpu.name))?;
    writeln!(out, "  {:<14}{:.0} GB/s", "memory", speed.bandwidth / 1e9)?;
    writeln!(out, "  {:<14}{:.2} TFLOP/s in {precision}", "products", speed.product_rate / 1e12)?;
    writeln!(out, "  {:<14}{:.1} GB/s", "host copies", speed.host_bandwidth / 1e9)?;

    let workload = Workload::for_device(gpu);
    let folder = TempDir::new().context("cannot make a temporary folder; check TMPDIR")?;
    workload.write(folder.path())?;
    writeln!(out, "\n{workload}")?;
    let step = second_step(folder.path(), "plain", &workload.settings(), library)?;
    report_generation(out, &workload, kind, &step, speed)?;
    report_training(out, &step, speed)?;
    let step = second_step(folder.path(), "offloaded", &workload.offloading_settings(), library)?;
    report_offload(out, &step, speed)
}

/// The metrics of a run's second step. Its first pays for compiling kernels and for first allocations.
fn second_step(folder: &Path, name: &str, settings: &[String], library: &Library) -> Result<Value> {
    let config = Config::from_text("the benchmark", CONFIG, folder, settings)?;
    let setup = set_up_self_test(&config, &folder.join(name), library)?;
    tidepool_world::run(App::new().add_plugins(setup.plugins().build().disable::<ExportPlugin>()))?;
    read_metrics(&setup)?.pop().context("the run logged nothing")
}

fn report_generation(out: &mut impl Write, workload: &Workload, kind: Kind, step: &Value, speed: Speed) -> Result<()> {
    let seconds = number(step, "timing/generate_s")?;
    let tokens_per_second = (workload.prompts * GROUP_SIZE * workload.new_tokens) as f64 / seconds;
    let share = workload.least_decode_bytes(kind) / seconds / speed.bandwidth;
    Ok(writeln!(out, "  {:<14}{tokens_per_second:.0} tokens/s, {:.0}% of memory's rate", "generation", 100.0 * share)?)
}

fn report_training(out: &mut impl Write, step: &Value, speed: Speed) -> Result<()> {
    let rate = number(step, "timing/train_flops")? / number(step, "timing/train_s")?;
    let share = rate / speed.product_rate;
    Ok(writeln!(out, "  {:<14}{:.2} TFLOP/s, {:.0}% of the products' rate", "training", rate / 1e12, 100.0 * share)?)
}

fn report_offload(out: &mut impl Write, step: &Value, speed: Speed) -> Result<()> {
    let rate = number(step, "memory/moved_bytes")? / number(step, "timing/step_s")?;
    let share = rate / speed.host_bandwidth;
    write!(out, "  {:<14}{:.1} GB/s, {:.0}% of the host copies' rate", "offloading", rate / 1e9, 100.0 * share)?;
    if let Some(bytes) = step["memory/moved_disk_bytes"].as_f64() {
        write!(out, "; {} went by the disk, for lack of main memory", ByteSize(bytes as u64))?;
    }
    Ok(writeln!(out)?)
}
