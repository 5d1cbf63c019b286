//! Turns signals into a request to save and stop.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{exit, signal_name};
use tidepool_world::Stop;

/// `EX_TEMPFAIL`: the run can be started again.
pub const RESUMABLE: u8 = 75;

/// Starts listening. Until the returned cell is given the run's [`Stop`] there is nothing to save, so a signal exits at once.
pub fn listen() -> Result<Arc<OnceLock<Stop>>> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGUSR1]).context("cannot listen for signals")?;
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
