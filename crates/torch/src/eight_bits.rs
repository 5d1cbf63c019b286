//! Optimizer state in one byte for each number.
//!
//! Numbers are held in blocks, as a tensor [blocks, bytes]. A block has a code for each number, and then the largest
//! magnitude among them in f32. A code is a root of a number's share of that, so small numbers keep some digits.
//!
//! Decoding a block and encoding it again to the nearest codes changes nothing. So a checkpoint can hold f32.

use tch::{Device, Kind, Tensor};

use crate::host::{Elements, parallel_for};
use crate::simd::CpuKernels;

const BLOCK: usize = EightBits::BLOCK as usize;
const BLOCKS_PER_THREAD: usize = 64;

/// A way of holding numbers in one byte each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum EightBits {
    /// A sign and a square root, for a mean of gradients.
    Signed,
    /// A fourth root, for a mean of their squares. Only 0 becomes 0, since an update divides by such a number.
    Positive,
}

impl EightBits {
    /// The numbers of a block.
    pub const BLOCK: i64 = 256;
    /// The size of a block.
    pub const BLOCK_BYTES: usize = BLOCK + size_of::<f32>();
    /// The `dither` that rounds to the nearest code.
    pub const NEAREST: f32 = 0.5;
    /// The most that decoding or encoding holds for each number, beside its f32 value.
    pub const SCRATCH_BYTES: u64 = 2 * size_of::<f32>() as u64;

    /// The way in which a tensor of `kind` holds its numbers. None if they are plain.
    pub fn of(kind: Kind) -> Option<Self> {
        [Self::Signed, Self::Positive].into_iter().find(|way| way.kind() == kind)
    }

    /// How many blocks hold `length` numbers. Zeros fill the last.
    pub fn num_blocks(length: i64) -> i64 {
        (length as u64).div_ceil(BLOCK as u64) as i64
    }

    /// A tensor of `length` zeros.
    pub fn zeros(self, length: i64, device: Device) -> Tensor {
        Tensor::zeros([Self::num_blocks(length), Self::BLOCK_BYTES as i64], (self.kind(), device))
    }

    /// The f32 numbers of all of `blocks`, as a vector.
    pub fn decode(self, blocks: &Tensor) -> Tensor {
        if has_cpu_kernel(blocks) {
            let values = Tensor::empty(blocks.size()[0] * Self::BLOCK, (Kind::Float, Device::Cpu));
            for_each_block(blocks, &values, |block, values| *values = self.decode_block(block));
            return values;
        }
        let [codes, maxima] = parts(blocks);
        let mut values = codes.to_kind(Kind::Float).contiguous();
        values /= self.largest_code();
        match self {
            Self::Signed => values *= values.abs(),
            Self::Positive => drop(values.square_().square_()),
        }
        values.g_mul_(&maxima).view(-1)
    }

    /// Fills `blocks` from the f32 vector `values`, which has a number for each of their codes.
    ///
    /// A number goes up to the next code if its way there, plus `dither`, reaches 1. So a dither that varies evenly
    /// from 0 to 1 lets changes of less than a code add up over many updates.
    pub fn encode(self, blocks: &Tensor, values: &Tensor, dither: f32) {
        if has_cpu_kernel(blocks) {
            return for_each_block(blocks, values, |block, values| self.encode_block(block, values, dither));
        }
        let [mut codes, mut maxima] = parts(blocks);
        let values = values.view([-1, Self::BLOCK]);
        let mut roots = values.abs();
        maxima.copy_(&roots.amax(1, true));
        roots /= maxima.clamp_min(f64::from(f32::MIN_POSITIVE));
        let _ = roots.sqrt_();
        if self == Self::Positive {
            let _ = roots.sqrt_();
        }
        roots *= self.largest_code();
        roots += dither;
        let least_code = if self == Self::Positive { 1.0 } else { 0.0 };
        codes.copy_(&roots.floor_().clamp_(least_code, f64::from(self.largest_code())).g_mul_(&values.sign()));
    }

    /// The numbers of one `block`.
    pub fn decode_block(self, block: &[u8; Self::BLOCK_BYTES]) -> [f32; BLOCK] {
        let maximum = f32::from_ne_bytes(*block.last_chunk().expect("a block ends in its maximum"));
        let mut values = [0.0; BLOCK];
        for (value, &code) in values.iter_mut().zip(block) {
            let share = match self {
                Self::Signed => {
                    let root = f32::from(code.cast_signed()) / self.largest_code();
                    root * root.abs()
                }
                Self::Positive => (f32::from(code) / self.largest_code()).powi(2).powi(2),
            };
            *value = share * maximum;
        }
        values
    }

    fn encode_block(self, block: &mut [u8; Self::BLOCK_BYTES], values: &[f32; BLOCK], dither: f32) {
        // Magnitudes are ordered as their bits are, and the compiler vectorises a maximum only of integers.
        let maximum = f32::from_bits(values.iter().fold(0, |most, value| value.abs().to_bits().max(most)));
        let divisor = maximum.max(f32::MIN_POSITIVE);
        let code_of = |root: f32| {
            let code = (root * self.largest_code() + dither).min(self.largest_code());
            // SAFETY: it is from 0 to the largest code, since `min` replaces a NaN.
            unsafe { code.to_int_unchecked::<i32>() }
        };
        for (code, value) in block.iter_mut().zip(values) {
            let root = (value.abs() / divisor).sqrt();
            *code = match self {
                Self::Signed if *value < 0.0 => -code_of(root),
                Self::Signed => code_of(root),
                Self::Positive => code_of(root.sqrt()).max(i32::from(*value > 0.0)),
            } as u8;
        }
        block[BLOCK..].copy_from_slice(&maximum.to_ne_bytes());
    }

    fn kind(self) -> Kind {
        match self {
            Self::Signed => Kind::Int8,
            Self::Positive => Kind::Uint8,
        }
    }

    fn largest_code(self) -> f32 {
        match self {
            Self::Signed => i8::MAX.into(),
            Self::Positive => u8::MAX.into(),
        }
    }
}

/// Views of the codes [blocks, numbers] and of the f32 maxima [blocks, 1].
fn parts(blocks: &Tensor) -> [Tensor; 2] {
    [blocks.narrow(1, 0, EightBits::BLOCK), blocks.view_dtype(Kind::Float).narrow(1, -1, 1)]
}

fn has_cpu_kernel(blocks: &Tensor) -> bool {
    blocks.device() == Device::Cpu && CpuKernels::chosen().is_some()
}

fn for_each_block(
    blocks: &Tensor,
    values: &Tensor,
    body: impl Fn(&mut [u8; EightBits::BLOCK_BYTES], &mut [f32; BLOCK]) + Sync,
) {
    let bytes = Elements::<u8>::of(blocks);
    let numbers = Elements::<f32>::of(values);
    parallel_for(blocks.size()[0] as usize, BLOCKS_PER_THREAD, |own| {
        // SAFETY: both tensors are borrowed, and no other thread has these blocks.
        let own_bytes = unsafe { bytes.part(own.start * EightBits::BLOCK_BYTES..own.end * EightBits::BLOCK_BYTES) };
        // SAFETY: as above.
        let own_numbers = unsafe { numbers.part(own.start * BLOCK..own.end * BLOCK) };
        for (block, values) in own_bytes.as_chunks_mut().0.iter_mut().zip(own_numbers.as_chunks_mut().0) {
            body(block, values);
        }
    });
}
