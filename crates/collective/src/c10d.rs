//! libtorch's TCP store and its Gloo back end.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::TcpListener;
use std::os::fd::IntoRawFd;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tch::Tensor;
use torch_sys::C_tensor;

use crate::backend::{Backend, Collective, Work, filled_shares};
use crate::health::Health;

/// How long a wait goes without asking whether the run still wants it.
const POLL_INTERVAL_MS: i64 = 200;

/// Held while any group queues work, which does not block.
///
/// libtorch enters each collective in a flight recorder that the whole process shares, and it changes a map there
/// before it takes the recorder's lock. Two threads that start collectives at once, even in different groups, can crash
/// in it.
static QUEUEING: Mutex<()> = Mutex::new(());

type Handle = *mut c_void;
type Status = *const c_char;

unsafe extern "C" {
    fn tidepool_store_open(host: *const c_char, port: u16, listener: c_int, ms: i64, store: *mut Handle) -> Status;
    fn tidepool_store_close(store: Handle);
    fn tidepool_gloo_open(
        store: Handle,
        name: *const c_char,
        index: c_int,
        size: c_int,
        place: *const c_char,
        is_interface: bool,
        ms: i64,
        group: *mut Handle,
    ) -> Status;
    fn tidepool_gloo_start(group: Handle, kind: c_int, root: c_int, on: *const C_tensor, work: *mut Handle) -> Status;
    fn tidepool_gloo_all_to_all(
        group: Handle,
        sent: *const C_tensor,
        received: *const C_tensor,
        work: *mut Handle,
    ) -> Status;
    fn tidepool_gloo_wait(work: Handle, ms: i64, has_ended: *mut bool) -> Status;
    fn tidepool_gloo_forget(work: Handle);
}

pub fn check(status: Status) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: a status is a C string that stays alive on this thread.
    let message = unsafe { CStr::from_ptr(status) }.to_string_lossy();
    // Gloo starts with a place in its source, and ends with general advice. Later lines are a stack trace.
    let line = message.lines().next().unwrap_or_default();
    let cause = line.strip_prefix('[').and_then(|rest| rest.split_once("] ")).map_or(line, |(_, cause)| cause);
    bail!("{}", cause.split(". This is typically").next().unwrap_or(cause))
}

pub struct Store(Handle);

// SAFETY: the store locks around each request.
unsafe impl Send for Store {}
// SAFETY: the store locks around each request.
unsafe impl Sync for Store {}

impl Store {
    /// Connects to the store, which this process also serves if it has a `listener`.
    pub fn open(host: &str, port: u16, listener: Option<TcpListener>, timeout: Duration) -> Result<Self> {
        let host = CString::new(host)?;
        let mut store = null_mut();
        let listener = listener.map_or(-1, IntoRawFd::into_raw_fd);
        // SAFETY: the pointers outlive the call, and the socket is the store's from here on.
        check(unsafe {
            tidepool_store_open(host.as_ptr(), port, listener, timeout.as_millis() as i64, &raw mut store)
        })?;
        Ok(Self(store))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again, and groups hold references of their own.
        unsafe { tidepool_store_close(self.0) }
    }
}

/// Where a rank listens for the others.
pub enum Network {
    Interface(String),
    Address(String),
}

pub struct Gloo {
    group: Handle,
    num_members: usize,
    health: Arc<Health>,
}

// SAFETY: the group locks its queue, and a process group keeps two threads from starting work at once.
unsafe impl Send for Gloo {}
// SAFETY: the group locks its queue, and a process group keeps two threads from starting work at once.
unsafe impl Sync for Gloo {}

impl Gloo {
    /// Returns once all `size` members have called it with the same `name`.
    pub fn open(
        store: &Store,
        name: &str,
        index: usize,
        size: usize,
        network: &Network,
        health: Arc<Health>,
    ) -> Result<Self> {
        let (Network::Interface(place) | Network::Address(place)) = network;
        let name = CString::new(name)?;
        let place = CString::new(place.as_str())?;
        let mut group = null_mut();
        let is_interface = matches!(network, Network::Interface(_));
        let timeout_ms = health.timeout.as_millis() as i64;
        // SAFETY: the pointers outlive the call.
        check(unsafe {
            tidepool_gloo_open(
                store.0,
                name.as_ptr(),
                index as c_int,
                size as c_int,
                place.as_ptr(),
                is_interface,
                timeout_ms,
                &raw mut group,
            )
        })?;
        Ok(Self { group, num_members: size, health })
    }

    /// Starts `collective`, and adds the handles of its work to `started`.
    ///
    /// Gloo's own reduce-scatter and all-gather copy the whole tensor, so each share is reduced or broadcast in place.
    fn queue(&self, collective: &Collective, started: &mut Vec<Handle>) -> Result<()> {
        let _queueing = QUEUEING.lock().unwrap_or_else(PoisonError::into_inner);
        let in_place = |kind: InPlace, root: usize, tensor: &Tensor| {
            let mut work = null_mut();
            // SAFETY: the tensor is alive, and the work takes a reference of its own to it.
            check(unsafe {
                tidepool_gloo_start(self.group, kind as c_int, root as c_int, tensor.as_ptr(), &raw mut work)
            })?;
            anyhow::Ok(work)
        };
        match collective {
            Collective::AllReduce(tensor) => started.push(in_place(InPlace::AllReduce, 0, tensor)?),
            Collective::Reduce { tensor, root } => started.push(in_place(InPlace::Reduce, *root, tensor)?),
            Collective::Broadcast { tensor, root } => started.push(in_place(InPlace::Broadcast, *root, tensor)?),
            Collective::ReduceScatter(whole) => {
                for (root, share) in filled_shares(whole, self.num_members) {
                    started.push(in_place(InPlace::Reduce, root, &share)?);
                }
            }
            Collective::AllGather(whole) => {
                for (root, share) in filled_shares(whole, self.num_members) {
                    started.push(in_place(InPlace::Broadcast, root, &share)?);
                }
            }
            Collective::AllToAll { sent, received } => {
                let mut work = null_mut();
                // SAFETY: the tensors are alive, and the work takes references of its own to them.
                check(unsafe {
                    tidepool_gloo_all_to_all(self.group, sent.as_ptr(), received.as_ptr(), &raw mut work)
                })?;
                started.push(work);
            }
        }
        Ok(())
    }
}

/// The kinds of work that `tidepool_gloo_start` knows.
#[derive(Clone, Copy)]
enum InPlace {
    AllReduce = 0,
    Reduce = 1,
    Broadcast = 2,
}

impl Backend for Gloo {
    fn start(&self, collective: Collective, label: &str) -> Result<Box<dyn Work>> {
        let mut work = GlooWork { handles: Vec::new(), health: self.health.clone(), label: label.into() };
        self.queue(&collective, &mut work.handles).with_context(|| label.to_owned())?;
        Ok(Box::new(work))
    }
}

struct GlooWork {
    handles: Vec<Handle>,
    health: Arc<Health>,
    label: String,
}

// SAFETY: work is made to be awaited from any thread.
unsafe impl Send for GlooWork {}

impl GlooWork {
    fn block_on(&self, work: Handle, since: Instant) -> Result<()> {
        loop {
            let mut has_ended = false;
            // SAFETY: the handle is alive until `drop`.
            check(unsafe { tidepool_gloo_wait(work, POLL_INTERVAL_MS, &raw mut has_ended) })?;
            if has_ended {
                return Ok(());
            }
            self.health.check_patience(since)?;
        }
    }
}

impl Work for GlooWork {
    fn wait(self: Box<Self>) -> Result<()> {
        let since = Instant::now();
        self.handles.iter().try_for_each(|&work| self.block_on(work, since)).with_context(|| self.label.clone())
    }
}

impl Drop for GlooWork {
    fn drop(&mut self) {
        // SAFETY: the handles are not used again, and the group keeps what has not ended.
        self.handles.iter().for_each(|&work| unsafe { tidepool_gloo_forget(work) });
    }
}
