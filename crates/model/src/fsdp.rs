//! Fully sharded data parallelism (FSDP): each rank keeps a slice of a buffer, and the whole buffer exists only around
//! the stages that use it.
//!
//! Stages are laid out as if the whole buffers were always there. [`insert_collectives`] then adds the all-gathers and
//! reduce-scatters, each of which overlaps one neighbouring stage. The collectives depend only on the list of stages,
//! so every rank starts them in the same order.
//!
//! Each stage here allocates before it starts or awaits its collective. So a rank whose allocation fails can evict
//! something and run the stage again, and the others only wait a little longer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use bevy_app::App;
use bevy_ecs::prelude::{Commands, Entity};
use tch::{Kind, Tensor};
use tidepool_collective::{Pending, ProcessGroup};
use tidepool_device::{RegisterKernel, StageContext};
use tidepool_nn::Layout;
use tidepool_world::{Access, Retry, Stage};

/// A whole buffer, and the slice that this rank keeps of it.
#[derive(Clone)]
pub struct WholeBuffer {
    whole: Entity,
    slice: Entity,
    elements: i64,
    process_group: ProcessGroup,
    exchange: Exchange,
    pending: Arc<Mutex<Option<Pending>>>,
}

/// Which collective connects a whole buffer with its slices. Each has a constructor of [`WholeBuffer`].
#[derive(Clone)]
enum Exchange {
    Gathered,
    Reduced,
    Accumulated,
    Updated,
    /// Under tensor parallelism, a slice holds a part of each tensor. The layout is that of this rank's slice.
    Joined(Arc<Layout>),
}

impl WholeBuffer {
    /// `whole` is all-gathered from every rank's `slice` before its first use, and freed after its last.
    pub fn gathered(whole: Entity, slice: Entity, elements: i64, process_group: &ProcessGroup) -> Self {
        Self {
            whole,
            slice,
            elements,
            process_group: process_group.clone(),
            exchange: Exchange::Gathered,
            pending: Arc::default(),
        }
    }

    /// `whole` starts as zeros. After its last use it is reduce-scattered, and this rank's part is added to `slice`.
    pub fn reduced(whole: Entity, slice: Entity, elements: i64, process_group: &ProcessGroup) -> Self {
        Self { exchange: Exchange::Reduced, ..Self::gathered(whole, slice, elements, process_group) }
    }

    /// `whole` exists already. After its last use it is reduce-scattered, and this rank's part becomes `slice`.
    pub fn accumulated(whole: Entity, slice: Entity, elements: i64, process_group: &ProcessGroup) -> Self {
        Self { exchange: Exchange::Accumulated, ..Self::gathered(whole, slice, elements, process_group) }
    }

    /// Every rank keeps `whole`, and changes only its own part. After the last use, each gets the others' parts.
    pub fn updated(whole: Entity, elements: i64, process_group: &ProcessGroup) -> Self {
        Self { exchange: Exchange::Updated, ..Self::gathered(whole, whole, elements, process_group) }
    }

    /// Like [`gathered`](Self::gathered), for ranks that split each tensor (tensor parallelism). `slice` has `layout`.
    pub(crate) fn joined(whole: Entity, slice: Entity, layout: &Layout, process_group: &ProcessGroup) -> Self {
        Self {
            exchange: Exchange::Joined(layout.clone().into()),
            ..Self::gathered(whole, slice, layout.whole_elements(), process_group)
        }
    }

    /// Keeps a collective that has been started, for the later stage that waits for it.
    fn set_pending(&self, pending: Pending) -> Result<()> {
        *self.pending.lock().ok().context("an earlier stage failed")? = Some(pending);
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        self.pending.lock().ok().and_then(|mut slot| slot.take()).context("no collective was started")?.wait()
    }
}

/// A stage that computes nothing. Given needs, it keeps this rank in step with the ranks that have work.
pub fn idle() -> Stage {
    Stage::new(Idle)
}

/// What is done to a whole buffer between two stages. Transitions at the same place happen in this order.
///
/// To send a buffer is to start the collective that follows its last use.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Transition {
    Release,
    FinishSend,
    StartSend,
    StartFirstGather,
    FinishGather,
    StartGather,
    Join,
    CreateGradient,
    FinishLastSend,
}

/// Surrounds `stages` with the stages that gather, reduce and free their `whole_buffers`.
///
/// A whole buffer that no stage uses is despawned.
pub fn insert_collectives(commands: &mut Commands, stages: Vec<Stage>, whole_buffers: Vec<WholeBuffer>) -> Vec<Stage> {
    if whole_buffers.is_empty() {
        return stages;
    }
    // The indices of the first and the last stage that need each resource.
    let mut uses = HashMap::new();
    for (index, stage) in stages.iter().enumerate() {
        for need in &stage.needs {
            let (_, last) = uses.entry(need.resource).or_insert((index, index));
            *last = index;
        }
    }

    // Each transition is paired with the index of the stage that it comes before.
    let end = stages.len();
    let mut transitions = Vec::new();
    for buffer in &whole_buffers {
        let Some(&(first, last)) = uses.get(&buffer.whole) else {
            commands.entity(buffer.whole).despawn();
            continue;
        };
        let start_send = (last + 1, Transition::StartSend);
        let finish_send =
            if last + 1 == end { (end, Transition::FinishLastSend) } else { (last + 2, Transition::FinishSend) };
        let own = match buffer.exchange {
            Exchange::Reduced => vec![(first, Transition::CreateGradient), start_send, finish_send],
            Exchange::Accumulated | Exchange::Updated => vec![start_send, finish_send],
            Exchange::Gathered => {
                let start =
                    if first == 0 { (0, Transition::StartFirstGather) } else { (first - 1, Transition::StartGather) };
                vec![start, (first, Transition::FinishGather), (last + 1, Transition::Release)]
            }
            Exchange::Joined(_) => vec![(first, Transition::Join), (last + 1, Transition::Release)],
        };
        transitions.extend(own.into_iter().map(|when| (when, buffer)));
    }
    transitions.sort_by_key(|&(when, _)| when);

    // Every stage claims the buffers that a collective is working on, so that placement leaves them where they are.
    let mut transitions = transitions.into_iter().peekable();
    let mut in_flight = Vec::new();
    let mut merged = Vec::new();
    for (index, stage) in stages.into_iter().map(Some).chain([None]).enumerate() {
        while let Some(((_, transition), buffer)) = transitions.next_if(|&((at, _), _)| at == index) {
            in_flight.retain(|&other| other != buffer.whole);
            merged.push(transition.stage(buffer).needs(Access::Write, in_flight.iter().copied()));
            if matches!(transition, Transition::StartSend | Transition::StartGather | Transition::StartFirstGather) {
                in_flight.push(buffer.whole);
            }
        }
        merged.extend(stage.map(|stage| stage.needs(Access::Write, in_flight.iter().copied())));
    }
    merged
}

impl Transition {
    fn stage(self, buffer: &WholeBuffer) -> Stage {
        let whole = [buffer.whole];
        let slice = [buffer.slice];
        let payload = buffer.clone();
        let stage = match (self, &buffer.exchange) {
            (Self::Release, _) => idle().needs(Access::Consume, whole),
            (Self::CreateGradient, _) => Stage::new(CreateGradient(payload)).needs(Access::Create, whole),
            (Self::StartSend, Exchange::Updated) => Stage::new(StartShare(payload)).needs(Access::Write, whole),
            (Self::StartSend, _) => Stage::new(StartReduce(payload)).needs(Access::Write, whole),
            (Self::FinishGather, _) | (Self::FinishSend | Self::FinishLastSend, Exchange::Updated) => {
                Stage::new(FinishGather(payload)).needs(Access::Write, whole)
            }
            (Self::FinishSend | Self::FinishLastSend, Exchange::Accumulated) => {
                Stage::new(KeepSlice(payload)).needs(Access::Create, slice).needs(Access::Consume, whole)
            }
            (Self::FinishSend | Self::FinishLastSend, _) => {
                Stage::new(FinishReduce(payload)).needs(Access::Write, slice).needs(Access::Consume, whole)
            }
            (Self::StartGather | Self::StartFirstGather, _) => {
                Stage::new(StartGather(payload)).needs(Access::Read, slice).needs(Access::Create, whole)
            }
            (Self::Join, Exchange::Joined(layout)) => {
                let scratch_bytes = layout.gathered_elements(&buffer.process_group) as u64 * size_of::<f32>() as u64;
                let join = Stage::new(Join(payload, layout.clone()));
                join.needs(Access::Read, slice).needs(Access::Create, whole).costs(0, scratch_bytes)
            }
            (Self::Join, _) => unreachable!("only a buffer that is split by tensor parallelism is joined"),
        };
        stage.retry(Retry::BeforeWriting)
    }
}

struct Idle;
struct CreateGradient(WholeBuffer);
struct StartReduce(WholeBuffer);
struct FinishReduce(WholeBuffer);
struct KeepSlice(WholeBuffer);
struct StartShare(WholeBuffer);
struct StartGather(WholeBuffer);
struct FinishGather(WholeBuffer);
struct Join(WholeBuffer, Arc<Layout>);

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(|Idle, _| Ok(()))
        .register_kernel(|CreateGradient(buffer), context| {
            context.create(buffer.whole, Tensor::zeros(buffer.elements, (Kind::Float, context.device())))
        })
        .register_kernel(|StartReduce(buffer), context| {
            let whole = context.tensor_mut(buffer.whole)?;
            buffer.set_pending(buffer.process_group.reduce_scatter("sum gradients", &whole)?)
        })
        .register_kernel(finish_reduce)
        .register_kernel(keep_slice)
        .register_kernel(|StartShare(buffer), context| {
            let whole = context.tensor_mut(buffer.whole)?;
            buffer.set_pending(buffer.process_group.all_gather("share updated weights", &whole)?)
        })
        .register_kernel(start_gather)
        .register_kernel(|Join(buffer, layout), context| {
            context.create(buffer.whole, layout.join(&context.tensor(buffer.slice)?, &buffer.process_group)?)
        })
        .register_kernel(|FinishGather(buffer), _| buffer.wait());
}

fn finish_reduce(FinishReduce(buffer): &FinishReduce, context: &mut StageContext<'_>) -> Result<()> {
    buffer.wait()?;
    let mut total = context.tensor_mut(buffer.slice)?;
    total += buffer.process_group.part(&context.tensor(buffer.whole)?);
    Ok(())
}

fn keep_slice(KeepSlice(buffer): &KeepSlice, context: &mut StageContext<'_>) -> Result<()> {
    let sum = buffer.process_group.part(&context.tensor(buffer.whole)?);
    // The slice is a copy, because a view would keep the whole buffer alive.
    let mut slice = sum.empty_like();
    buffer.wait()?;
    slice.copy_(&sum);
    context.create(buffer.slice, slice)
}

fn start_gather(StartGather(buffer): &StartGather, context: &mut StageContext<'_>) -> Result<()> {
    let slice = context.tensor(buffer.slice)?;
    let whole = Tensor::empty(buffer.elements, (slice.kind(), context.device()));
    buffer.process_group.part(&whole).copy_(&slice);
    buffer.set_pending(buffer.process_group.all_gather("gather weights", &whole)?)?;
    context.create(buffer.whole, whole)
}
