//! Which function runs which payload.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use bevy_app::App;
use bevy_ecs::prelude::Resource;
use tidepool_world::Payload;

use crate::StageContext;

pub(crate) type Kernel = Arc<dyn Fn(&dyn Any, &mut StageContext<'_>) -> Result<()> + Send + Sync>;

/// The registered kernels, by payload type.
#[derive(Resource, Default)]
pub struct Kernels(HashMap<TypeId, Kernel>);

impl Kernels {
    pub(crate) fn find(&self, payload: &Payload) -> Result<Kernel> {
        let kernel = self.0.get(&Any::type_id(payload.value())).cloned();
        kernel.with_context(|| format!("no kernel runs `{}`: call `register_kernel` in its plugin", payload.name()))
    }
}

/// Adds kernels to an app.
pub trait RegisterKernel {
    /// Has devices call `kernel` for each stage whose payload is a `P`, in place of any earlier kernel for it.
    fn register_kernel<P: Any>(
        &mut self,
        kernel: impl Fn(&P, &mut StageContext<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> &mut Self;
}

impl RegisterKernel for App {
    fn register_kernel<P: Any>(
        &mut self,
        kernel: impl Fn(&P, &mut StageContext<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> &mut Self {
        let erased: Kernel =
            Arc::new(move |payload, context| kernel(payload.downcast_ref().expect("found by its type"), context));
        self.world_mut().get_resource_or_init::<Kernels>().0.insert(TypeId::of::<P>(), erased);
        self
    }
}
