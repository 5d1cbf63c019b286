//! The operations of image encoders.

mod attention;
mod gelu;
mod layer_norm;
mod patch_embedding;

use anyhow::{Result, bail};

pub use self::attention::PatchAttention;
pub use self::gelu::Gelu;
pub use self::layer_norm::PatchNorm;
use crate::encoder::PatchContext;
use crate::mixer::Mixing;
use crate::operation::Call;

/// The patches that are the rows of `call`.
fn patches_of<'a>(call: &Call<'a>) -> Result<&'a PatchContext> {
    match call.context.mixing {
        Mixing::Patches(patches) => Ok(patches),
        _ => bail!("only an encoder's stem and blocks have patches as their rows"),
    }
}
