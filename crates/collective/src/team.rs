//! Some ranks, and their collectives. Every member must start the same ones in the same order.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::{Device, Kind, Tensor};

use crate::{Backend, Operation, Work};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Part `index` of `0..length` cut into `count` parts, whose lengths differ by at most 1.
pub fn even_share(length: i64, index: usize, count: usize) -> Range<i64> {
    let bound = |index: usize| (length as u64 * index as u64).div_ceil(count as u64) as i64;
    bound(index)..bound(index + 1)
}

pub(crate) struct Link {
    backend: Mutex<Box<dyn Backend>>,
    timeout: Duration,
    is_abandoned: Arc<AtomicBool>,
}

impl Link {
    pub fn new(backend: Box<dyn Backend>, timeout: Duration, is_abandoned: Arc<AtomicBool>) -> Arc<Self> {
        Arc::new(Self { backend: Mutex::new(backend), timeout, is_abandoned })
    }
}

/// The ranks that do something together. Until it is [connected](crate::Cluster::connect) it only says who they are,
/// which is all that a plan needs. A team of one needs no connection.
///
/// Collectives work in place on contiguous tensors. Each takes a `purpose`, which an error names.
#[derive(Clone)]
pub struct Team {
    name: &'static str,
    ranks: Arc<[usize]>,
    index: usize,
    link: Arc<OnceLock<Arc<Link>>>,
}

impl Default for Team {
    fn default() -> Self {
        Self::new("alone", [0], 0)
    }
}

impl Team {
    /// The team of `ranks`, as seen by `own`, which is among them.
    pub fn new(name: &'static str, ranks: impl IntoIterator<Item = usize>, own: usize) -> Self {
        let ranks: Arc<[usize]> = ranks.into_iter().collect();
        let index = ranks.iter().position(|&rank| rank == own).expect("a rank is in its own team");
        Self { name, ranks, index, link: Arc::default() }
    }

    /// This rank's number in it.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many members it has.
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// Whether it has no other member.
    pub fn is_alone(&self) -> bool {
        self.size() == 1
    }

    /// This member's [even share](even_share) of `0..length`.
    pub fn share(&self, length: i64) -> Range<i64> {
        even_share(length, self.index, self.size())
    }

    /// Each member's share of the first axis of `tensor`.
    pub fn parts(&self, tensor: &Tensor) -> Vec<Tensor> {
        let shares = (0..self.size()).map(|index| even_share(tensor.size()[0], index, self.size()));
        shares.map(|share| tensor.narrow(0, share.start, share.end - share.start)).collect()
    }

    /// This member's.
    pub fn part(&self, tensor: &Tensor) -> Tensor {
        self.parts(tensor).swap_remove(self.index)
    }

    /// Gives every member the sum.
    pub fn all_reduce(&self, purpose: &'static str, tensor: &Tensor) -> Result<()> {
        self.start("all-reduce", purpose, [(Operation::AllReduce, tensor.shallow_clone())])?.wait()
    }

    /// Gives every member the tensor of the member `root`.
    pub fn broadcast(&self, purpose: &'static str, root: usize, tensor: &Tensor) -> Result<()> {
        self.start("broadcast", purpose, [(Operation::Broadcast(root), tensor.shallow_clone())])?.wait()
    }

    /// Starts summing each of `parts` on the member of its index. The others are left undefined.
    pub fn reduce_scatter(&self, purpose: &'static str, parts: Vec<Tensor>) -> Result<Pending> {
        self.start("reduce-scatter", purpose, (0..).map(Operation::Reduce).zip(parts))
    }

    /// Starts filling each of `parts` from the member of its index.
    pub fn all_gather(&self, purpose: &'static str, parts: Vec<Tensor>) -> Result<Pending> {
        self.start("all-gather", purpose, (0..).map(Operation::Broadcast).zip(parts))
    }

    /// The sum of the members' `own`, in f32. Alone, it is `own` as it is.
    pub fn sum(&self, purpose: &'static str, own: Tensor) -> Result<Tensor> {
        if self.is_alone() {
            return Ok(own);
        }
        let total = own.to_kind(Kind::Float).contiguous();
        self.all_reduce(purpose, &total).map(|()| total)
    }

    /// The members' `own`, joined along `axis`. There, the part of each member's index has the `length` that it gives.
    pub fn join(
        &self,
        purpose: &'static str,
        own: Tensor,
        axis: usize,
        length: impl Fn(usize) -> i64,
    ) -> Result<Tensor> {
        if self.is_alone() {
            return Ok(own);
        }
        let part = |index| {
            let mut shape = own.size();
            shape[axis] = length(index);
            if index == self.index { own.contiguous() } else { Tensor::empty(shape, (own.kind(), own.device())) }
        };
        let parts = Vec::from_iter((0..self.size()).map(part));
        self.all_gather(purpose, parts.iter().map(Tensor::shallow_clone).collect())?.wait()?;
        Ok(Tensor::cat(&parts, axis as i64))
    }

    /// Sends each member its part of `parts` [members, ...], and returns what each has sent this one.
    pub fn all_to_all(&self, purpose: &'static str, parts: &Tensor) -> Result<Tensor> {
        let halves = Tensor::stack(&[parts, parts], 0).contiguous();
        self.start("all-to-all", purpose, [(Operation::AllToAll, halves.shallow_clone())])?.wait()?;
        // A view would keep both halves alive.
        Ok(halves.get(1).copy())
    }

    /// Every member's `own`, in order. The team must have been connected for the CPU.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, purpose: &'static str, own: &T) -> Result<Vec<T>> {
        let bytes = rmp_serde::to_vec_named(&(purpose, own))?;
        let lengths = Tensor::zeros(self.size() as i64, (Kind::Int64, Device::Cpu));
        let _ = lengths.get(self.index as i64).fill_(bytes.len() as i64);
        self.start("exchange", purpose, [(Operation::AllReduce, lengths.shallow_clone())])?.wait()?;
        let lengths = Vec::<i64>::try_from(&lengths)?;
        let mut parts = Vec::from_iter(lengths.iter().map(|&length| Tensor::empty(length, (Kind::Uint8, Device::Cpu))));
        parts[self.index] = Tensor::from_slice(&bytes);
        self.start("exchange", purpose, (0..).map(Operation::Broadcast).zip(parts.iter().map(Tensor::shallow_clone)))?
            .wait()?;
        let read = |(part, rank): (&Tensor, &usize)| {
            let message = rmp_serde::from_slice::<(String, T)>(&Vec::<u8>::try_from(part)?).ok();
            message.filter(|(theirs, _)| theirs == purpose).map(|(_, value)| value).with_context(|| {
                format!("rank {rank} is not at the exchange to {purpose}; ranks must run one program, and plugins must decide alike on each")
            })
        };
        parts.iter().zip(&*self.ranks).map(read).collect()
    }

    fn start(
        &self,
        kind: &str,
        purpose: &str,
        operations: impl IntoIterator<Item = (Operation, Tensor)>,
    ) -> Result<Pending> {
        if self.is_alone() && self.link.get().is_none() {
            return Ok(Pending(None));
        }
        let failure = format!("the {kind} to {purpose} failed among {self}");
        let operations = Vec::from_iter(operations.into_iter().filter(|(_, tensor)| tensor.numel() > 0));
        ensure!(operations.iter().all(|(_, tensor)| tensor.is_contiguous()), "{failure}: a tensor is not contiguous");
        let link = self.link.get().with_context(|| format!("{failure}: they are not connected"))?.clone();
        let work = link.backend.lock().unwrap_or_else(PoisonError::into_inner).start(&operations);
        Ok(Pending(Some((work.context(failure.clone())?, link, failure))))
    }

    pub(crate) fn key(&self) -> String {
        format!("{}/{}", self.name, self.ranks[0])
    }

    pub(crate) fn attach(&self, link: Arc<Link>) {
        let _ = self.link.set(link);
    }

    pub(crate) fn over(&self, link: Arc<Link>) -> Self {
        Self { link: Arc::new(link.into()), ..self.clone() }
    }
}

impl fmt::Display for Team {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ranks {}", Vec::from_iter(self.ranks.iter().map(usize::to_string)).join(", "))
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "member {} of {self}", self.index)
    }
}

/// A collective that is under way. Its tensors must be left alone until it has been awaited.
#[must_use]
pub struct Pending(Option<(Box<dyn Work>, Arc<Link>, String)>);

impl Pending {
    /// Waits for it, for at most the cluster's timeout.
    pub fn wait(self) -> Result<()> {
        let Some((mut work, link, failure)) = self.0 else { return Ok(()) };
        let (started, seconds) = (Instant::now(), link.timeout.as_secs_f64());
        while !work.wait(POLL_INTERVAL).with_context(|| failure.clone())? {
            ensure!(!link.is_abandoned.load(Ordering::Relaxed), "{failure}: the run is ending");
            ensure!(started.elapsed() < link.timeout, "{failure}: no answer in {seconds} s (`devices.timeout_s`)");
        }
        Ok(())
    }
}
