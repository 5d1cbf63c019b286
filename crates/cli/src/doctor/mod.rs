//! `tidepool doctor`: what was found, then a self-test of the device that needs no network.

mod benchmark;
mod collectives;
mod machine;
mod metrics;
mod self_test;
mod tiny_model;

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result};
use tidepool_launch::Library;

/// The variables that would make this process one rank of a job.
const LAUNCHER_VARIABLES: [&str; 2] = ["RANK", "SLURM_PROCID"];

/// Tests the machine, or measures it if `benchmark` is set.
pub fn doctor(benchmark: bool, library: &Library) -> Result<()> {
    isolate()?;
    let out = &mut io::stdout();
    if benchmark { benchmark::benchmark(out, library) } else { self_test::examine(out, library) }
}

/// Starts this command afresh, unless its environment already keeps the tests to this process and to loopback.
fn isolate() -> Result<()> {
    let is_launched = LAUNCHER_VARIABLES.iter().any(|name| env::var_os(name).is_some());
    if !is_launched && env::var_os("NCCL_SOCKET_IFNAME").is_some_and(|name| name == "lo") {
        return Ok(());
    }
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env("NCCL_SOCKET_IFNAME", "lo").env_remove("GLOO_SOCKET_IFNAME");
    let error = LAUNCHER_VARIABLES.iter().fold(&mut command, |command, name| command.env_remove(name)).exec();
    Err(error).context("cannot start the self-test")
}
