//! Runs the comparisons in a copy of this program, and outlives their crashes.
//!
//! Any program that links this crate can be that copy, whatever its `main` does: a constructor sees the request in the
//! environment, serves it, and exits before `main` starts. The child prints a line when its GPU works, and then a
//! verdict for each kernel.

#![allow(unsafe_code)]

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};
use tidepool_torch::{Gpu, OutOfMemory, catch, to_vec, use_device};

use super::cases;
use super::verdict::{Report, Scope, Verdict};
use crate::kernel::{Kernel, Kernels};

/// The path of the running program. It stays valid even after the program's file has been replaced.
pub(super) const OWN_PROGRAM: &str = "/proc/self/exe";
/// The environment variable that holds a child's [`Request`] as JSON.
const REQUEST_VARIABLE: &str = "TIDEPOOL_CHECK_KERNELS";
const READY: &str = "ready";
/// A kernel that takes longer than this, with its compiling, is taken to hang.
const TIMEOUT_SECONDS: u32 = 300;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = serve_if_asked;

#[derive(Serialize, Deserialize)]
struct Request {
    gpu: usize,
    scope: Scope,
    kernels: Vec<Kernel>,
}

/// The verdict on each fast path of `scope`. A new child takes over after each kernel that fails.
pub(super) fn examine(gpu: &Gpu, scope: Scope) -> Report {
    // This reference keeps the linker from leaving the constructor out.
    std::hint::black_box(&CONSTRUCTOR);

    let present = Kernels::all_on(gpu.index, scope.narrow_kind());
    let (wanted, absent): (Vec<_>, Vec<_>) = scope.kernels().iter().copied().partition(|&kernel| present.has(kernel));
    let mut verdicts = Vec::new();
    while verdicts.len() < wanted.len() {
        match run_child(gpu, scope, &wanted[verdicts.len()..]) {
            Ok(more) => verdicts.extend(more),
            Err(error) => verdicts.resize(wanted.len(), Verdict::Untested(format!("{error:#}"))),
        }
    }
    let absent = absent.into_iter().map(|kernel| (kernel, Verdict::Absent));
    Report(wanted.into_iter().zip(verdicts).chain(absent).collect())
}

/// The verdicts on the first of `kernels`, and on as many more as one child got through.
fn run_child(gpu: &Gpu, scope: Scope, kernels: &[Kernel]) -> Result<Vec<Verdict>> {
    let request = Request { gpu: gpu.index, scope, kernels: kernels.into() };
    let output = Command::new(OWN_PROGRAM)
        .env(REQUEST_VARIABLE, serde_json::to_string(&request)?)
        .stdin(Stdio::null())
        .output()
        .context("cannot start a process for the check")?;

    let printed = String::from_utf8_lossy(&output.stdout);
    ensure!(
        printed.lines().any(|line| line == READY),
        "a second process cannot use the GPU: {}",
        last_error_line(&output)
    );
    let mut verdicts: Vec<Verdict> = printed.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let has_explained = verdicts.last().is_some_and(Verdict::is_fault);
    if verdicts.len() < kernels.len() && !has_explained {
        verdicts.push(verdict_on_early_exit(&output));
    }
    Ok(verdicts)
}

fn verdict_on_early_exit(output: &Output) -> Verdict {
    match output.status.signal() {
        Some(libc::SIGALRM) => Verdict::Fails(format!("it did not end in {TIMEOUT_SECONDS} s")),
        Some(libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGKILL) => {
            Verdict::Untested("the check was interrupted".into())
        }
        _ => Verdict::Fails(format!("it crashed ({})", last_error_line(output))),
    }
}

fn last_error_line(output: &Output) -> String {
    let complaints = String::from_utf8_lossy(&output.stderr);
    complaints.lines().rfind(|line| !line.trim().is_empty()).map_or_else(|| output.status.to_string(), Into::into)
}

extern "C" fn serve_if_asked() {
    let Ok(request) = std::env::var(REQUEST_VARIABLE) else { return };
    let outcome = catch(|| serve(&request));
    if let Err(error) = &outcome {
        let _ = writeln!(std::io::stderr(), "{error:#}");
    }
    // SAFETY: ending the process is always sound. This way runs no destructor of a context that a kernel has spoiled.
    unsafe { libc::_exit(outcome.is_err().into()) }
}

fn serve(request: &str) -> Result<()> {
    let Request { gpu, scope, kernels } = serde_json::from_str(request)?;
    let device = Device::Cuda(gpu);
    let mut out = std::io::stdout();

    start_timer();
    use_device(device)?;
    let ones = Tensor::ones([8, 8], (Kind::Float, device));
    ensure!(to_vec::<f32>(&ones.mm(&ones)) == [8.0; 64], "the GPU multiplies wrongly");
    writeln!(out, "{READY}")?;

    for kernel in kernels {
        start_timer();
        let verdict = match catch(|| cases::compare(kernel, scope, device)) {
            Ok(error) => Verdict::Matches(error),
            Err(error) if error.is::<OutOfMemory>() => Verdict::Untested(format!("{error:#}")),
            Err(error) => Verdict::Fails(format!("{error:#}")),
        };
        writeln!(out, "{}", serde_json::to_string(&verdict)?)?;
        // The kernel may have written anywhere, so this process is not to be trusted with the next.
        if verdict.is_fault() {
            break;
        }
    }
    Ok(())
}

/// Ends the process after [`TIMEOUT_SECONDS`], unless this is called again.
fn start_timer() {
    // SAFETY: it only sets a timer.
    unsafe { libc::alarm(TIMEOUT_SECONDS) };
}
