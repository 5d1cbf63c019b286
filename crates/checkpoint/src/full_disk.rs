//! Writes that outlast a disk which is full for a while, as a shared one often is.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::IntoRawFd;
use std::path::Path;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(60);
/// Longer, because what fills the disk may be a checkpoint that has to give up first.
const LOG_PATIENCE: Duration = Duration::from_secs(600);
const PAUSE: Duration = Duration::from_millis(200);

/// Repeats `write` for up to a minute while the disk or the quota is full. A failed try must be safe to repeat.
pub fn wait_for_room<T>(write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    retry_while_full(PATIENCE, write)
}

/// Adds all of `bytes` to the file `path`, or none of them. It waits up to ten minutes for a full disk.
pub fn append_to_log(path: &Path, bytes: &[u8]) -> io::Result<()> {
    retry_while_full(LOG_PATIENCE, || {
        let mut file = File::options().create(true).append(true).open(path)?;
        let length = file.metadata()?.len();
        let written = file.write_all(bytes).and_then(|()| flush_as_on_close(&file));
        if written.is_err() && file.metadata()?.len() > length {
            // Not of the kind that is retried, since the next try would follow half a record.
            file.set_len(length).map_err(io::Error::other)?;
        }
        written
    })
}

/// NFS sends a file's bytes when a descriptor of it is closed, and only then finds that the disk is full. Dropping a
/// `File` discards that error. Syncing would report it too, but would also wait for a local disk.
fn flush_as_on_close(file: &File) -> io::Result<()> {
    let duplicate = file.try_clone()?.into_raw_fd();
    #[expect(unsafe_code, reason = "the standard library has no close that returns its error")]
    // SAFETY: nothing else owns the descriptor, and it is not used again.
    let status = unsafe { libc::close(duplicate) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn retry_while_full<T>(patience: Duration, mut write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut full_since = None;
    loop {
        let error = match write() {
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => error,
            outcome => return outcome,
        };
        let since = full_since.get_or_insert_with(|| {
            tracing::warn!("{error}; waiting up to {} s for room on the disk", patience.as_secs());
            Instant::now()
        });
        if since.elapsed() >= patience {
            return Err(error);
        }
        std::thread::sleep(PAUSE);
    }
}
