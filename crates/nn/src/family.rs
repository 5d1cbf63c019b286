//! The trait that a family of models implements, in one file.

use anyhow::Result;

use crate::config::ConfigFile;
use crate::encoder::Encoder;
use crate::graph::{Graph, Value};
use crate::outline::Outline;

/// A kind of decoder, such as Llama or Gemma 3. A value of it holds one model's settings.
///
/// It says what the model computes going forward, and nothing else. Generation, the backward pass, LoRA, tensor
/// parallelism, the plan and export are all derived from that.
pub trait Family: Sized {
    /// Reads the settings, and refuses any that it would not compute as transformers does.
    ///
    /// The keys that it reads are those that `config_overrides` may set.
    fn read(config: &mut ConfigFile) -> Result<Self>;

    /// What lies around the layers.
    fn outline(&self) -> Outline;

    /// Describes layer `index`, from the residual stream before it to the residual stream after it.
    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value;

    /// Describes what comes between the last layer and the output weights, which is usually one norm.
    /// Its names are whole, such as `model.norm`.
    fn head(&self, graph: &mut Graph, input: Value) -> Value;

    /// Describes the model's image encoder, if it has one. It is called only for a run that takes images.
    ///
    /// `config` is as [`read`](Self::read) has left it, and gives the [encoder's settings](ConfigFile::vision_config).
    fn encoder(&self, _config: &mut ConfigFile) -> Result<Option<Encoder>> {
        Ok(None)
    }
}
