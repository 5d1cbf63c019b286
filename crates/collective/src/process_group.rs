//! Some ranks, and their collectives. Every member must start the same ones in the same order.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::{Device, Kind, Tensor};

use crate::backend::{Backend, Collective, Work, even_share, shares};

/// A process group's connection. The lock keeps two threads from starting collectives on it at once.
pub(crate) struct Link(Mutex<Box<dyn Backend>>);

impl Link {
    pub fn new(backend: impl Backend + 'static) -> Self {
        Self(Mutex::new(Box::new(backend)))
    }
}

/// The ranks that do something together. Until it is [connected](crate::Cluster::connect) it only says who they are,
/// which is all that a plan needs. A process group of one needs no connection.
///
/// Collectives work in place on contiguous tensors. Each takes a `purpose`, which an error names.
///
/// On a CPU, waiting for a collective blocks the thread. On a GPU only the current stream waits, as it does for any
/// other operation, and a failure shows later, in [`Cluster::check`](crate::Cluster::check).
#[derive(Clone)]
pub struct ProcessGroup {
    name: &'static str,
    ranks: Arc<[usize]>,
    index: usize,
    link: Arc<OnceLock<Link>>,
}

impl Default for ProcessGroup {
    fn default() -> Self {
        Self::new("alone", [0], 0)
    }
}

impl ProcessGroup {
    /// The process group of `ranks`, as seen by `own`, which is among them.
    pub fn new(name: &'static str, ranks: impl IntoIterator<Item = usize>, own: usize) -> Self {
        let ranks: Arc<[usize]> = ranks.into_iter().collect();
        let index = ranks.iter().position(|&rank| rank == own).expect("a rank is in its own team");
        Self { name, ranks, index, link: Arc::default() }
    }

    /// This rank's number in the group.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many members the group has.
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// Whether this rank is the only member.
    pub fn is_alone(&self) -> bool {
        self.size() == 1
    }

    /// This member's [even share](even_share) of `0..length`.
    pub fn share(&self, length: i64) -> Range<i64> {
        even_share(length, self.index, self.size())
    }

    /// Each member's share of the first axis of `tensor`.
    pub fn parts(&self, tensor: &Tensor) -> Vec<Tensor> {
        shares(tensor, self.size())
    }

    /// This member's share of the first axis of `tensor`.
    pub fn part(&self, tensor: &Tensor) -> Tensor {
        let share = self.share(tensor.size()[0]);
        tensor.narrow(0, share.start, share.end - share.start)
    }

    /// Gives every member the sum.
    pub fn all_reduce(&self, purpose: &'static str, tensor: &Tensor) -> Result<()> {
        self.start("all-reduce", purpose, Collective::AllReduce(tensor.shallow_clone()))?.wait()
    }

    /// Gives every member the tensor of the member `root`.
    pub fn broadcast(&self, purpose: &'static str, root: usize, tensor: &Tensor) -> Result<()> {
        self.start("broadcast", purpose, Collective::Broadcast { tensor: tensor.shallow_clone(), root })?.wait()
    }

    /// Starts summing `whole`, so that each member has the sum of its own [part](Self::part). The rest is left
    /// undefined.
    pub fn reduce_scatter(&self, purpose: &'static str, whole: &Tensor) -> Result<Pending> {
        self.start("reduce-scatter", purpose, Collective::ReduceScatter(whole.shallow_clone()))
    }

    /// Starts filling each [part](Self::parts) of `whole` from the member that it belongs to.
    pub fn all_gather(&self, purpose: &'static str, whole: &Tensor) -> Result<Pending> {
        self.start("all-gather", purpose, Collective::AllGather(whole.shallow_clone()))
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
        // Each part is padded to the longest, since one all-gather takes only equal parts.
        let mut padded_shape = own.size();
        padded_shape[axis] = (0..self.size()).map(&length).max().unwrap_or(0);
        padded_shape.insert(0, self.size() as i64);
        let padded = Tensor::empty(padded_shape, (own.kind(), own.device()));
        let part = |index: usize| padded.get(index as i64).narrow(axis as i64, 0, length(index));
        part(self.index).copy_(&own);
        drop(own);
        self.all_gather(purpose, &padded)?.wait()?;
        Ok(Tensor::cat(&Vec::from_iter((0..self.size()).map(part)), axis as i64))
    }

    /// Sends each member its part of `parts` [members, ...], and returns what each has sent this one.
    pub fn all_to_all(&self, purpose: &'static str, parts: &Tensor) -> Result<Tensor> {
        let sent = parts.contiguous();
        if self.is_unconnected_and_alone() {
            return Ok(sent);
        }
        let received = Tensor::empty(sent.size(), (sent.kind(), sent.device()));
        self.start("all-to-all", purpose, Collective::AllToAll { sent, received: received.shallow_clone() })?.wait()?;
        Ok(received)
    }

    /// Every member's `own`, in order. The process group must have been connected for the CPU.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, purpose: &'static str, own: &T) -> Result<Vec<T>> {
        let bytes = rmp_serde::to_vec_named(&(purpose, own))?;
        let lengths = Tensor::zeros(self.size() as i64, (Kind::Int64, Device::Cpu));
        let _ = lengths.get(self.index as i64).fill_(bytes.len() as i64);
        self.start("exchange", purpose, Collective::AllReduce(lengths.shallow_clone()))?.wait()?;
        let lengths = Vec::<i64>::try_from(&lengths)?;
        let mut parts = Vec::from_iter(lengths.iter().map(|&length| Tensor::empty(length, (Kind::Uint8, Device::Cpu))));
        parts[self.index] = Tensor::from_slice(&bytes);
        let send = |(root, part): (usize, &Tensor)| {
            self.start("exchange", purpose, Collective::Broadcast { tensor: part.shallow_clone(), root })
        };
        let sending: Vec<Pending> = parts.iter().enumerate().map(send).collect::<Result<_>>()?;
        sending.into_iter().try_for_each(Pending::wait)?;
        let read = |(part, rank): (&Tensor, &usize)| {
            let message = rmp_serde::from_slice::<(String, T)>(&Vec::<u8>::try_from(part)?).ok();
            message.filter(|(theirs, _)| theirs == purpose).map(|(_, value)| value).with_context(|| {
                format!(
                    "rank {rank} is not at the exchange to {purpose}; ranks must run one program, \
                     and plugins must decide alike on each"
                )
            })
        };
        parts.iter().zip(&*self.ranks).map(read).collect()
    }

    fn start(&self, kind: &str, purpose: &str, collective: Collective) -> Result<Pending> {
        if self.is_unconnected_and_alone() || collective.output().numel() == 0 {
            return Ok(Pending(None));
        }
        let label = format!("the {kind} to {purpose} failed among {self}");
        ensure!(collective.output().is_contiguous(), "{label}: a tensor is not contiguous");
        let Link(backend) = self.link.get().with_context(|| format!("{label}: they are not connected"))?;
        let work = backend.lock().unwrap_or_else(PoisonError::into_inner).start(collective, &label)?;
        Ok(Pending(Some(work)))
    }

    /// A process group of one that has been connected all the same uses its back end, so that one GPU is enough to test
    /// NCCL.
    fn is_unconnected_and_alone(&self) -> bool {
        self.is_alone() && self.link.get().is_none()
    }

    pub(crate) fn key(&self) -> String {
        format!("{}/{}", self.name, self.ranks[0])
    }

    pub(crate) fn attach(&self, link: Link) {
        let _ = self.link.set(link);
    }

    pub(crate) fn over(&self, link: Link) -> Self {
        Self { link: Arc::new(link.into()), ..self.clone() }
    }
}

impl fmt::Display for ProcessGroup {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ranks {}", Vec::from_iter(self.ranks.iter().map(usize::to_string)).join(", "))
    }
}

impl fmt::Debug for ProcessGroup {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "member {} of {self}", self.index)
    }
}

/// A collective that is under way. Its tensors must be left alone until it has been awaited.
#[must_use]
pub struct Pending(Option<Box<dyn Work>>);

impl Pending {
    /// Has all that follows come after it: on a CPU by blocking, and on a GPU by holding back the current stream.
    pub fn wait(self) -> Result<()> {
        self.0.map_or(Ok(()), Work::wait)
    }
}
