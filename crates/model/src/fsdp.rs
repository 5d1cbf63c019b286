//! Whole buffers that exist only around the stages that use them, while each rank keeps a slice.
//!
//! Stages are laid out as if the buffers were always there. [`insert_collectives`] then adds the collectives, each of which overlaps
//! one neighbouring stage. They depend only on the list of stages, so every rank starts them in the same order.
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

#[derive(Clone)]
enum Exchange {
    Gathered,
    Reduced,
    Accumulated,
    Updated,
    /// The slices are parts of each tensor, and this is where this rank's lie.
    Joined(Arc<Layout>),
}

impl WholeBuffer {
    /// `whole` is gathered from every member's `slice` before its first use, and freed after its last.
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

    /// `whole` starts as zeros. After its last use it is summed over the process group, and this rank's part is added to `slice`.
    pub fn reduced(whole: Entity, slice: Entity, elements: i64, process_group: &ProcessGroup) -> Self {
        Self { exchange: Exchange::Reduced, ..Self::gathered(whole, slice, elements, process_group) }
    }

    /// `whole` exists already. After its last use it is summed over the process group, and this rank's part becomes `slice`.
    pub fn accumulated(whole: Entity, slice: Entity, elements: i64, process_group: &ProcessGroup) -> Self {
        Self { exchange: Exchange::Accumulated, ..Self::gathered(whole, slice, elements, process_group) }
    }

    /// Every member keeps `whole`, and changes only its own part. After the last use, each gets the others' parts.
    pub fn updated(whole: Entity, elements: i64, process_group: &ProcessGroup) -> Self {
        Self { exchange: Exchange::Updated, ..Self::gathered(whole, whole, elements, process_group) }
    }

    /// Like [`gathered`](Self::gathered), for a process group that splits each tensor. `slice` has `layout`.
    pub(crate) fn joined(whole: Entity, slice: Entity, layout: &Layout, process_group: &ProcessGroup) -> Self {
        Self {
            exchange: Exchange::Joined(layout.clone().into()),
            ..Self::gathered(whole, slice, layout.whole_elements(), process_group)
        }
    }

    fn hold(&self, pending: Pending) -> Result<()> {
        *self.pending.lock().ok().context("an earlier stage failed")? = Some(pending);
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        self.pending.lock().ok().and_then(|mut slot| slot.take()).context("no collective was started")?.wait()
    }
}

/// A stage that computes nothing. With needs, it keeps this rank in step with those that have work.
pub fn idle() -> Stage {
    Stage::new(Idle)
}

/// What comes between two stages, in this order. To send a buffer is to start the collective that follows its last use.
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

/// `stages`, with all that their `whole_buffers` need. The buffer of a loan that no stage uses is despawned.
pub fn insert_collectives(commands: &mut Commands, stages: Vec<Stage>, whole_buffers: Vec<WholeBuffer>) -> Vec<Stage> {
    if whole_buffers.is_empty() {
        return stages;
    }
    let (mut uses, end) = (HashMap::new(), stages.len());
    for (index, need) in
        stages.iter().enumerate().flat_map(|(index, stage)| stage.needs.iter().map(move |need| (index, need)))
    {
        uses.entry(need.resource).or_insert((index, index)).1 = index;
    }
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
    let (mut transitions, mut in_flight, mut merged) = (transitions.into_iter().peekable(), Vec::new(), Vec::new());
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
            (Self::Join, _) => unreachable!("only a joined loan has this errand"),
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
            buffer.hold(buffer.process_group.reduce_scatter("sum gradients", &context.tensor_mut(buffer.whole)?)?)
        })
        .register_kernel(finish_reduce)
        .register_kernel(keep_slice)
        .register_kernel(|StartShare(buffer), context| {
            buffer.hold(buffer.process_group.all_gather("share updated weights", &context.tensor_mut(buffer.whole)?)?)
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
    // A view would keep the whole buffer alive.
    let sum = buffer.process_group.part(&context.tensor(buffer.whole)?);
    let mut slice = sum.empty_like();
    buffer.wait()?;
    slice.copy_(&sum);
    context.create(buffer.slice, slice)
}

fn start_gather(StartGather(buffer): &StartGather, context: &mut StageContext<'_>) -> Result<()> {
    let slice = context.tensor(buffer.slice)?;
    let whole = Tensor::empty(buffer.elements, (slice.kind(), context.device()));
    buffer.process_group.part(&whole).copy_(&slice);
    buffer.hold(buffer.process_group.all_gather("gather weights", &whole)?)?;
    context.create(buffer.whole, whole)
}
