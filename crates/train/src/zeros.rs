//! The stage that starts a gradient as zeros.

use bevy_app::App;
use bevy_ecs::prelude::Entity;
use tch::{Kind, Tensor};
use tidepool_device::RegisterKernel;
use tidepool_world::{Access, Retry, Stage};

struct CreateZeros {
    resource: Entity,
    elements: i64,
}

/// The stage that creates `resource` as one flat f32 tensor of zeros.
pub(crate) fn zeros(resource: Entity, elements: i64) -> Stage {
    Stage::new(CreateZeros { resource, elements }).needs(Access::Create, [resource]).retry(Retry::BeforeWriting)
}

pub(crate) fn register_kernels(app: &mut App) {
    app.register_kernel(|&CreateZeros { resource, elements }, context| {
        context.create(resource, Tensor::zeros(elements, (Kind::Float, context.device())))
    });
}
