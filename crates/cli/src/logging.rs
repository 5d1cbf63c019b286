//! Sends logs to standard error, above any progress bar.

use std::io::{self, IsTerminal, Write};

use indicatif::ProgressBar;
use tidepool_config::redact;
use tracing_subscriber::EnvFilter;

/// Starts logging with the filter in `RUST_LOG`, or else with `usual_filter`.
pub fn start_logging(bar: &ProgressBar, usual_filter: &str) {
    let bar = bar.clone();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| usual_filter.into()))
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_writer(move || AboveBar(bar.clone()))
        .with_target(false)
        .without_time()
        .init();
}

/// Standard error, with the progress bar lifted out of the way, and with secrets masked.
struct AboveBar(ProgressBar);

impl Write for AboveBar {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = redact(&String::from_utf8_lossy(bytes));
        // The subscriber would report a closed pipe by printing to it, which panics.
        let _ = self.0.suspend(|| io::stderr().write_all(line.as_bytes()));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
