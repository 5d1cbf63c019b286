//! A resource as a sink sees it.

use anyhow::Result;
use tch::Kind;

pub(crate) type Sink = Box<dyn FnOnce(Streamed<'_>) + Send>;
pub(crate) type Consumer<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// A resource on its way out of the device, the host tier or the disk.
pub struct Streamed<'a> {
    /// The type of each of the resource's tensors.
    pub kinds: Vec<Kind>,
    /// The resource's scalars.
    pub scalars: Vec<f64>,
    pub(crate) produce: &'a mut dyn FnMut(Consumer<'_>) -> Result<()>,
}

impl Streamed<'_> {
    /// Calls `consume` with the bytes of its tensors, a few megabytes at a time.
    pub fn read(self, mut consume: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        (self.produce)(&mut consume)
    }
}
