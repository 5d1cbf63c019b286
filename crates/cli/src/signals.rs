//! Turns signals into a request to save and stop.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{exit, signal_name};
use tidepool_world::Stop;

/// `EX_TEMPFAIL`: the run can be started again.
pub const RESUMABLE: u8 = 75;

/// Catches the signals that stop a run. SIGHUP is left alone if the process started with it ignored, as under `nohup`.
pub fn stop_signals() -> Result<Signals> {
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    Signals::new([SIGINT, SIGTERM, SIGUSR1].into_iter().chain(hangup)).context("cannot listen for signals")
}

fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    // The lowest bit is signal 1.
    mask.is_some_and(|mask| mask & (1 << (signal - 1)) != 0)
}

/// Starts listening. Until the returned cell is given the run's [`Stop`] there is nothing to save, so a signal exits at
/// once.
pub fn listen() -> Result<Arc<OnceLock<Stop>>> {
    let mut signals = stop_signals()?;
    let cell = Arc::new(OnceLock::<Stop>::new());
    let shared = cell.clone();
    let serve = move || {
        let mut has_had_ctrl_c = false;
        for signal in &mut signals {
            let Some(stop) = shared.get() else { exit(RESUMABLE.into()) };
            if signal == SIGINT && std::mem::replace(&mut has_had_ctrl_c, true) {
                exit(128 + SIGINT);
            }
            let name = signal_name(signal).unwrap_or("a signal");
            stop.request(format!("the process got {name}"));
            let hint = if signal == SIGINT { "; a second Ctrl-C exits at once" } else { "" };
            tracing::info!("{name}: saving the last whole step{hint}");
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(serve).context("cannot start a thread")?;
    Ok(cell)
}
