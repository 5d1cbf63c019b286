//! The HTTP server under the dashboard and `tidepool serve`. No client can hold on to it by saying nothing.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::Semaphore;

/// Further clients wait until one of these has left.
const MOST_CONNECTIONS: usize = 8192;
/// Open files that connections leave for the rest of the process.
const SPARE_FILES: u64 = 128;
const MOST_HEADER_BYTES: usize = 64 << 10;

/// Answers on `listener` until the process ends. A connection is closed if a request's headers take over `patience`.
pub async fn serve_http(listener: std::net::TcpListener, router: Router, patience: Duration) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let mut listener = tokio::net::TcpListener::from_std(listener)?;
    let vacancies = Arc::new(Semaphore::new(make_room_for_connections()));
    let mut protocol = http1::Builder::new();
    protocol.timer(TokioTimer::new()).header_read_timeout(patience).max_buf_size(MOST_HEADER_BYTES);
    loop {
        let vacancy = vacancies.clone().acquire_owned().await.map_err(io::Error::other)?;
        // Unlike the listener's own method, this one outlasts errors.
        let (stream, _) = Listener::accept(&mut listener).await;
        let connection = protocol.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            // An error here is one client's, which has left or stalled.
            let _ = connection.await;
            drop(vacancy);
        });
    }
}

/// Raises the limit on open files, which is often 1,024, as far as is needed and allowed.
/// Returns how many connections fit.
fn make_room_for_connections() -> usize {
    let limit = getrlimit(Resource::Nofile);
    let wanted = (MOST_CONNECTIONS as u64 + SPARE_FILES).min(limit.maximum.unwrap_or(u64::MAX));
    let mut files = limit.current.unwrap_or(u64::MAX);
    if files < wanted && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit }).is_ok() {
        files = wanted;
    }
    files.saturating_sub(SPARE_FILES).clamp(1, MOST_CONNECTIONS as u64) as usize
}

/// Whether a `Host` header names this machine. A web page can make its own name resolve to it.
pub fn names_loopback(host: &str) -> bool {
    let name = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
