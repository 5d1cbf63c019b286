//! A resource as a sink sees it.

use anyhow::{Context, Result, ensure};
use tch::Kind;
use tidepool_torch::EightBits;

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

    /// Like [`read`](Self::read), with every number in f32. If some tensors are [in 8 bits](EightBits), `lengths`
    /// says how many numbers each tensor has.
    pub fn read_as_f32(self, lengths: Option<&[u64]>, mut consume: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let is_known = |&kind: &Kind| kind == Kind::Float || (lengths.is_some() && EightBits::of(kind).is_some());
        ensure!(self.kinds.iter().all(is_known), "a saved resource must hold only f32 tensors");
        let Some(lengths) = lengths else { return self.read(consume) };

        let mut tensors = self.kinds.clone().into_iter().zip(lengths);
        let mut way = None;
        let mut missing_bytes = 0;
        // The start of a block whose end comes with the next bytes.
        let mut unread = Vec::new();
        // The bytes of two tensors never come together.
        self.read(|bytes| {
            if missing_bytes == 0 {
                let (kind, &length) = tensors.next().context("a resource has more tensors than lengths")?;
                way = EightBits::of(kind);
                missing_bytes = length as usize * size_of::<f32>();
            }
            let decoded = way.map(|way| decode_whole_blocks(way, &mut unread, bytes));
            let floats = decoded.as_deref().unwrap_or(bytes);
            // Zeros fill a tensor's last block.
            let floats = &floats[..floats.len().min(missing_bytes)];
            missing_bytes -= floats.len();
            consume(floats)
        })
    }
}

/// The bytes of the f32 numbers of the whole blocks in `unread` and then `bytes`. What is left over stays in `unread`.
fn decode_whole_blocks(way: EightBits, unread: &mut Vec<u8>, bytes: &[u8]) -> Vec<u8> {
    unread.extend(bytes);
    let (blocks, rest) = unread.as_chunks();
    let floats = Vec::from_iter(blocks.iter().map(|block| way.decode_block(block).map(f32::to_ne_bytes)));
    *unread = rest.to_vec();
    floats.into_flattened().into_flattened()
}
