//! Loss scaling, which keeps the gradients of a pass in f16 within that type's narrow range.
//!
//! A mean over many tokens gives each a gradient so small that f16 would round it to 0. So the loss is multiplied by a
//! few times the update's tokens, and the optimizer divides that out. If a gradient overflows all the same, its update
//! is skipped and the scale is cut. Every factor is a power of two, so scaling itself rounds nothing.

use anyhow::Result;
use bevy_app::App;
use bevy_ecs::prelude::{Commands, Entity, Name};
use tidepool_algorithm::Totals;
use tidepool_device::{Contents, RegisterKernel, StageContext};
use tidepool_model::ShardOf;
use tidepool_world::{Access, Footprint, ResourceKind, Saved, Stage};

/// What the scale is for each of the update's tokens, until it is cut.
const SCALE_PER_TOKEN: f64 = 4.0;
/// What an overflow divides the scale by. A run has few updates, so this is large enough to lose only one.
const CUT: f64 = 64.0;
/// A scale that has been cut doubles after this many updates without an overflow.
const UPDATES_PER_DOUBLING: f64 = 100.0;
/// A gradient that is not finite under a scale cut this far has another cause.
const LEAST_SHARE: f64 = 1.0 / (1 << 24) as f64;

/// The resource that remembers how far overflows have cut a model's loss scale, and how many updates ago that changed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LossScaleState(Entity);

/// The factor on the loss of one update. Its value is known only on the device, once the update before it has ended.
#[derive(Debug, Clone, Copy)]
pub struct LossScale {
    state: LossScaleState,
    uncut: f64,
}

impl LossScaleState {
    /// Spawns it for the model entity `owner`, with the stage that creates it.
    pub fn spawn(commands: &mut Commands, owner: Entity) -> (Self, Stage) {
        let no_bytes = Footprint::new(ResourceKind::OPTIMIZER_STATE, 0);
        let state = Self(commands.spawn((Name::new("loss scale"), no_bytes, ShardOf(owner))).id());
        (state, Stage::new(state).needs(Access::Create, [state.0]))
    }

    /// Puts it into checkpoints, in the folder `name`. It has a file of its own, which a branch from bf16 can do without.
    pub fn save_as(self, commands: &mut Commands, name: &str) {
        let saved = Saved::new(format!("{name}/loss_scale.safetensors"), []).with_scalars(&["share", "calm_updates"]);
        commands.entity(self.0).insert(saved);
    }

    /// The scale of an update of this size.
    pub fn for_update(self, totals: Totals) -> LossScale {
        let num_tokens = (totals.usual.tokens + totals.expert.tokens) as u64;
        LossScale { state: self, uncut: SCALE_PER_TOKEN * num_tokens.next_power_of_two() as f64 }
    }
}

impl LossScale {
    /// What a stage must declare to read it.
    pub(crate) fn resource(self) -> Entity {
        self.state.0
    }

    /// The factor that `scale` stands for. It is 1 without one.
    pub(crate) fn value(scale: Option<Self>, context: &StageContext<'_>) -> Result<f64> {
        scale.map_or(Ok(1.0), |scale| Ok(scale.uncut * context.read(scale.resource())?.scalars[0]))
    }

    /// Adjusts the scale of later updates, once this one's gradient is known to be finite or not.
    pub(crate) fn adapt(self, is_finite: bool, context: &mut StageContext<'_>) -> Result<()> {
        let scalars = &mut context.write(self.resource())?.scalars;
        let share = scalars[0];
        let calm_updates = scalars[1] + 1.0;
        *scalars = if !is_finite {
            vec![(share / CUT).max(LEAST_SHARE), 0.0]
        } else if calm_updates >= UPDATES_PER_DOUBLING {
            vec![(2.0 * share).min(1.0), 0.0]
        } else {
            vec![share, calm_updates]
        };
        Ok(())
    }
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(|&LossScaleState(state), context| context.create(state, Contents::of_scalars([1.0, 0.0])));
}
