//! Reports the libraries and devices that were found, and the kernels that work on them.

use std::io::Write;

use anyhow::Result;
use tidepool_config::ByteSize;
use tidepool_kernels::check::{self, Verdict};
use tidepool_torch::Gpu;

/// Lists the libraries and devices, and gives the GPUs or why they cannot be used.
pub fn describe_machine(out: &mut impl Write) -> Result<Result<Vec<Gpu>>> {
    writeln!(out, "{:<16}{}", "Tidepool", env!("CARGO_PKG_VERSION"))?;
    for (library, found) in tidepool_torch::libraries() {
        writeln!(out, "{library:<16}{found}")?;
    }
    writeln!(out, "{:<16}{} of memory free", "CPU", ByteSize(tidepool_torch::available_memory_bytes()?))?;
    let gpus = tidepool_torch::gpus(None);
    for gpu in gpus.iter().flatten() {
        let free = ByteSize(gpu.free_bytes);
        let total = ByteSize(gpu.total_bytes);
        writeln!(out, "{:<16}{}, {free} of {total} free", format!("GPU {}", gpu.index), gpu.name)?;
    }
    Ok(gpus)
}

/// Compares each kernel with its twin on `gpu`, prints the table, and counts those that fail.
pub fn check_kernels(out: &mut impl Write, gpu: &Gpu) -> Result<usize> {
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
