//! When a request that failed is sent again.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::header::RETRY_AFTER;

use super::error::HubError;

const RETRIES_AFTER_FAILURE: u32 = 3;
const RETRIES_AFTER_RATE_LIMIT: u32 = 7;

/// How long to wait for the hub.
#[derive(Debug, Clone, Copy)]
pub(super) struct Timeouts {
    /// The silence that is allowed before the hub first answers.
    pub answer: Duration,
    /// The silence that is allowed in the middle of a file.
    pub progress: Duration,
    /// The pause before the first retry, unless the hub names one. Each later pause is twice as long.
    pub first_pause: Duration,
    /// The limit on the sum of one request's pauses.
    pub all_pauses: Duration,
}

impl Timeouts {
    /// Shorter timeouts, for a request that the run can do without.
    pub fn brief(self) -> Self {
        Self { all_pauses: self.all_pauses.min(Duration::from_secs(5)), ..self }
    }
}

/// Sends `request` until it succeeds, fails for good, or has used up the `timeouts`.
pub(super) fn with_retries<T>(
    timeouts: Timeouts,
    mut request: impl FnMut() -> Result<T, HubError>,
) -> Result<T, HubError> {
    let mut retries = 0;
    let mut time_left = timeouts.all_pauses;
    loop {
        let error = match request() {
            Ok(answer) => return Ok(answer),
            Err(HubError::Locked(lock_file)) => {
                lock(&lock_file).map_err(|error| HubError::Cache(error.to_string()))?;
                continue;
            }
            Err(error) => with_retry_after(error, timeouts),
        };
        let most_retries = match error {
            _ if error.is_rate_limit() => RETRIES_AFTER_RATE_LIMIT,
            HubError::Busy { .. } | HubError::Unreachable(_) => RETRIES_AFTER_FAILURE,
            _ => 0,
        };
        let pause = error.retry_after().unwrap_or_default().max(timeouts.first_pause * 2_u32.pow(retries));
        if retries >= most_retries || pause > time_left {
            return Err(error);
        }
        if error.retry_after().is_some() {
            tracing::info!("the hub is busy: {error}; waiting");
        }
        std::thread::sleep(pause);
        time_left -= pause;
        retries += 1;
    }
}

/// Takes the lock `file`, for as long as the result lives. The system frees the lock of a process that has ended.
pub(super) fn lock(file: &Path) -> std::io::Result<File> {
    let lock = File::options().create(true).append(true).open(file)?;
    if let Err(std::fs::TryLockError::WouldBlock) = lock.try_lock() {
        tracing::info!("waiting for another process's download, which holds {}", file.display());
    }
    lock.lock()?;
    Ok(lock)
}

/// Fills in how long the hub wants to be left alone.
///
/// hf-hub passes `Retry-After` on only from a 429, and only in seconds. To see any other takes a request of our own.
fn with_retry_after(error: HubError, timeouts: Timeouts) -> HubError {
    let HubError::Busy { status: status @ (429 | 503), url, retry_after: None } = error else { return error };
    let ask = || {
        let client = reqwest::blocking::Client::builder().timeout(timeouts.answer).build().ok()?;
        let response = client.head(&url).send().ok()?;
        parse_retry_after(response.headers().get(RETRY_AFTER)?.to_str().ok()?, Timestamp::now())
    };
    // A blocking client cannot be used on a thread that runs async code, as the caller's may.
    let retry_after = std::thread::scope(|scope| scope.spawn(ask).join().ok().flatten());
    HubError::Busy { status, url, retry_after }
}

/// The header holds either a number of seconds or a date.
fn parse_retry_after(header: &str, now: Timestamp) -> Option<Duration> {
    if let Ok(seconds) = header.trim().parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = DateTimeParser::new().parse_timestamp(header).ok()?;
    Some(date.duration_since(now).try_into().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_retry_after_as_seconds_or_a_date() {
        let now = "2026-01-05T10:00:00Z".parse().unwrap();
        let seconds = |header| parse_retry_after(header, now).map(|pause| pause.as_secs());
        assert_eq!(seconds("12"), Some(12));
        assert_eq!(seconds("Mon, 05 Jan 2026 10:01:30 GMT"), Some(90));
        assert_eq!(seconds("Mon, 05 Jan 2026 09:00:00 GMT"), Some(0));
        assert_eq!(seconds("soon"), None);
    }

    #[test]
    fn a_download_that_another_process_has_locked_is_waited_for() {
        let folder = tempfile::TempDir::new().unwrap();
        let lock_file = folder.path().join("blob.lock");
        let blob = folder.path().join("blob");
        let held = lock(&lock_file).unwrap();
        let (timed_out, time_outs) = std::sync::mpsc::channel();
        let never = Duration::ZERO;
        let timeouts = Timeouts { answer: never, progress: never, first_pause: never, all_pauses: never };
        let request = || {
            let content = std::fs::read_to_string(&blob);
            timed_out.send(()).unwrap();
            content.map_err(|_| HubError::Locked(lock_file.clone()))
        };
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| with_retries(timeouts, request));
            time_outs.recv().unwrap();
            std::fs::write(&blob, "weights").unwrap();
            drop(held);
            assert_eq!(waiting.join().unwrap().unwrap(), "weights");
        });
        assert_eq!(time_outs.try_iter().count(), 1, "it asks again only once the lock is free");
    }
}
