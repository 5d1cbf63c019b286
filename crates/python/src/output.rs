//! What a worker prints. It goes to the log as plain text, and never reaches the terminal itself.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, PipeReader, Read};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use tidepool_config::redact;

/// A function that prints for every sample would bury the run's progress.
const MOST_SHOWN_LINES: usize = 20;
const KEPT_LINES: usize = 8;
const MAX_LINE_BYTES: u64 = 1000;

#[derive(Debug)]
pub(crate) struct Output {
    last_lines: Receiver<VecDeque<String>>,
}

impl Output {
    pub fn follow(pipe: PipeReader) -> std::io::Result<Self> {
        let (sender, last_lines) = mpsc::channel();
        let follow = move || {
            let mut reader = BufReader::new(pipe);
            let mut bytes = Vec::new();
            let mut kept = VecDeque::new();
            for count in 0_usize.. {
                bytes.clear();
                if !matches!(reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes), Ok(1..)) {
                    break;
                }
                let line = redact(&String::from_utf8_lossy(&bytes)).trim_end().replace(char::is_control, " ");
                match count {
                    ..MOST_SHOWN_LINES => tracing::info!("python: {line}"),
                    MOST_SHOWN_LINES => tracing::info!("python: ...; RUST_LOG=tidepool=debug shows the rest"),
                    _ => tracing::debug!("python: {line}"),
                }
                kept.push_back(line);
                kept.drain(..kept.len().saturating_sub(KEPT_LINES));
            }
            let _ = sender.send(kept);
        };
        std::thread::Builder::new().name("python-output".into()).spawn(follow)?;
        Ok(Self { last_lines })
    }

    /// The last lines of a worker that has ended, each after a line break.
    pub fn last_lines(&self) -> String {
        let lines = self.last_lines.recv_timeout(Duration::from_secs(1)).unwrap_or_default();
        lines.iter().map(|line| format!("\n  {line}")).collect()
    }
}
