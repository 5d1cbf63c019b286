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
/// A scale is too small if the scaled gradient's norm, over the square root of the tokens, is under this. That happens
/// when a NaN that was no overflow has cut it.
const LEAST_SCALED_NORM: f64 = 1.0 / 16.0;
/// What the scale is multiplied by after an update in which it was too small.
const RECOVERY: f64 = 8.0;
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

    /// Puts it into checkpoints, in the folder `name`.
    pub fn save_as(self, commands: &mut Commands, name: &str) {
        let saved = Saved::new(LossScale::file_of(name), []).with_scalars(&["share", "calm_updates"]);
        commands.entity(self.0).insert(saved);
    }

    /// The scale of an update of this size.
    pub fn for_update(self, totals: Totals) -> LossScale {
        let num_tokens = (totals.usual.tokens + totals.expert.tokens) as u64;
        LossScale { state: self, uncut: SCALE_PER_TOKEN * num_tokens.next_power_of_two() as f64 }
    }
}

impl LossScale {
    /// Where a checkpoint has the scale of the model in `folder`. It is a file of its own, so that a branch can do without.
    pub fn file_of(folder: &str) -> String {
        format!("{folder}/loss_scale.safetensors")
    }

    /// What a stage must declare to read it.
    pub(crate) fn resource(self) -> Entity {
        self.state.0
    }

    /// The factor that `scale` stands for. It is 1 without one.
    pub(crate) fn value(scale: Option<Self>, context: &StageContext<'_>) -> Result<f64> {
        scale.map_or(Ok(1.0), |scale| Ok(scale.uncut * context.read(scale.resource())?.scalars[0]))
    }

    /// Adjusts the scale of later updates, given the norm of this one's scaled gradient.
    pub(crate) fn adapt(self, scaled_norm: f64, context: &mut StageContext<'_>) -> Result<()> {
        let num_tokens = self.uncut / SCALE_PER_TOKEN;
        let scalars = &mut context.write(self.resource())?.scalars;
        let cut = Cut { share: scalars[0], calm_updates: scalars[1] }.after(scaled_norm / num_tokens.sqrt());
        *scalars = vec![cut.share, cut.calm_updates];
        Ok(())
    }
}

/// What overflows have done to the scale.
#[derive(Debug, Clone, Copy)]
struct Cut {
    /// The share of the uncut scale that is in use.
    share: f64,
    /// The updates since that last changed.
    calm_updates: f64,
}

impl Cut {
    /// After an update whose scaled gradient had this norm, over the square root of its tokens.
    fn after(self, norm: f64) -> Self {
        let calm_updates = self.calm_updates + 1.0;
        let factor = if !norm.is_finite() {
            1.0 / CUT
        } else if norm < LEAST_SCALED_NORM {
            RECOVERY
        } else if calm_updates >= UPDATES_PER_DOUBLING {
            2.0
        } else {
            return Self { calm_updates, ..self };
        };
        Self { share: (self.share * factor).clamp(LEAST_SHARE, 1.0), calm_updates: 0.0 }
    }
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(|&LossScaleState(state), context| context.create(state, Contents::of_scalars([1.0, 0.0])));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share after updates with these norms before scaling.
    fn share_after(norms: &[f64]) -> f64 {
        let uncut = Cut { share: 1.0, calm_updates: 0.0 };
        norms.iter().fold(uncut, |cut, norm| cut.after(norm * cut.share)).share
    }

    #[test]
    fn a_cut_lasts_only_while_the_gradient_is_large() {
        let overflow_then = |norms: &[f64]| share_after(&[&[f64::INFINITY], norms].concat());
        assert_eq!(overflow_then(&[1e4; 99]), 1.0 / 64.0);
        assert_eq!(overflow_then(&[1e4; 100]), 1.0 / 32.0);
        assert_eq!(overflow_then(&[1e-3; 3]), 1.0);
        assert_eq!(share_after(&[f64::NAN, 1.0, f64::NAN, 1.0, f64::NAN, 1.0, 1.0, 1.0]), 1.0 / 8.0);
    }
}
