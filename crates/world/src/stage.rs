//! A stage: what it needs, what it costs, and the payload that names its kernel.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use bevy_ecs::prelude::*;

/// The unit of placement, such as one layer's forward pass or one shard's update.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Stage {
    /// The only resources that its kernel can reach.
    pub needs: Vec<ResourceUse>,
    /// The arithmetic and the scratch memory that the stage is expected to take.
    pub cost: Cost,
    /// Plain data for the kernel that is registered for its type.
    pub payload: Payload,
    /// Whether it may be run again after an allocation in it has failed.
    pub retry: Retry,
    /// How many like stages it stands for. Only in a plan is that more than 1.
    pub repeats: u64,
    /// What stands for its kernel's output in a plan, where no kernel runs.
    pub simulated_output: Option<SimulatedOutput>,
}

impl Stage {
    /// A stage with no needs yet.
    pub fn new<P: Any + Send + Sync>(payload: P) -> Self {
        let payload = Payload { type_name: std::any::type_name::<P>(), value: Arc::new(payload) };
        Self {
            needs: Vec::new(),
            cost: Cost::default(),
            payload,
            retry: Retry::Never,
            repeats: 1,
            simulated_output: None,
        }
    }

    /// Declares how the stage uses `resources`.
    #[must_use]
    pub fn needs(mut self, access: Access, resources: impl IntoIterator<Item = Entity>) -> Self {
        self.needs.extend(resources.into_iter().map(|resource| ResourceUse { resource, access }));
        self
    }

    /// Sets the estimate of its arithmetic, and of the memory that it holds only while it runs.
    #[must_use]
    pub fn costs(mut self, flops: u64, scratch_bytes: u64) -> Self {
        self.cost = Cost { flops, scratch_bytes, ..self.cost };
        self
    }

    /// Sets the estimate of the bytes that it reads, if it goes over its needs more than once.
    #[must_use]
    pub fn rereads(mut self, bytes: u64) -> Self {
        self.cost.reread_bytes = bytes;
        self
    }

    /// Declares the `resources` that it [fetches](Access::Fetch), and about how many of their `bytes` it copies in all.
    #[must_use]
    pub fn fetches(mut self, resources: impl IntoIterator<Item = Entity>, bytes: u64) -> Self {
        self.cost.fetched_bytes = bytes;
        self.needs(Access::Fetch, resources)
    }

    /// Has the stage stand for `count` times as many stages of a real run.
    #[must_use]
    pub fn repeated(mut self, count: u64) -> Self {
        self.repeats = self.repeats.saturating_mul(count);
        self
    }

    /// Says when it may be run again after an allocation in it has failed.
    #[must_use]
    pub fn retry(mut self, retry: Retry) -> Self {
        self.retry = retry;
        self
    }

    /// Has a plan insert what `make` returns on the job's subject, in place of the kernel's output. A real run never
    /// calls `make`.
    #[must_use]
    pub fn simulated_output<B: Bundle>(mut self, make: impl Fn() -> B + Send + Sync + 'static) -> Self {
        self.simulated_output = Some(SimulatedOutput(Arc::new(move |subject| {
            subject.insert(make());
        })));
        self
    }
}

/// What a stage yields in a plan. See [`Stage::simulated_output`].
#[derive(Clone)]
pub struct SimulatedOutput(Arc<dyn Fn(&mut EntityWorldMut<'_>) + Send + Sync>);

impl SimulatedOutput {
    /// Inserts the output on the job's `subject`.
    pub fn deliver(&self, subject: &mut EntityWorldMut<'_>) {
        self.0(subject);
    }
}

impl fmt::Debug for SimulatedOutput {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("SimulatedOutput")
    }
}

/// When a stage that ran out of memory may be run again, once other resources have been evicted.
///
/// Other ranks know nothing of a retry. So a stage that may be retried allocates nothing after it starts a collective.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retry {
    /// The kernel may have had an effect that must not happen twice.
    Never,
    /// Only if the kernel had not yet asked to change a resource. This suits one that creates resources, and one that
    /// allocates all it needs before it updates them in place.
    BeforeWriting,
    /// At any point, because running the kernel twice has the same effect as running it once.
    Always,
}

/// A stage's use of one resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ResourceUse {
    /// An entity with a [`Footprint`](crate::Footprint).
    pub resource: Entity,
    /// What the stage does with it.
    pub access: Access,
}

/// What a stage does with a resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Gives it its first contents.
    Create,
    /// Leaves it unchanged.
    Read,
    /// Changes it in place.
    Write,
    /// Has its bytes sent to a sink after the stage, from the tier where it lies. Later stages may read it meanwhile.
    Stream,
    /// Copies parts of it into the stage's own scratch, as often as the kernel likes. It lies in a lower tier meanwhile.
    Fetch,
    /// Uses it for the last time. Its memory is freed and its entity despawned.
    Consume,
}

impl Access {
    /// Whether the resource is afterwards not what it was.
    pub fn changes(self) -> bool {
        !matches!(self, Self::Read | Self::Stream | Self::Fetch)
    }

    /// Whether the resource has to be on the device.
    pub fn is_on_device(self) -> bool {
        !matches!(self, Self::Stream | Self::Fetch)
    }
}

/// An estimate of what a stage takes, beyond its needs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// Floating-point operations.
    pub flops: u64,
    /// Memory held only while the stage runs.
    pub scratch_bytes: u64,
    /// The bytes that it reads beyond going over its needs once.
    pub reread_bytes: u64,
    /// The bytes that it copies from lower tiers, of the resources that it [fetches](Access::Fetch).
    pub fetched_bytes: u64,
}

/// A stage's plain data.
#[derive(Debug, Clone)]
pub struct Payload {
    type_name: &'static str,
    value: Arc<dyn Any + Send + Sync>,
}

impl Payload {
    /// The payload's value, to be downcast.
    pub fn value(&self) -> &(dyn Any + Send + Sync) {
        &*self.value
    }

    /// The name of its type, without the module.
    pub fn name(&self) -> &'static str {
        self.type_name.rsplit("::").next().unwrap_or(self.type_name)
    }
}
