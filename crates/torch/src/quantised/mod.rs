//! Matrices in 4 or 8 bits for each weight, with the codes and scales that bitsandbytes gives them.
//!
//! A quantised matrix is one tensor [rows, bytes]. Each row holds its codes, then its f32 scales, then padding. So
//! neighbouring matrices are one matrix, and any run of rows can be moved alone. The tensor's type tells its format.
//!
//! Shapes: R rows, C columns, B bytes of a row.

mod cpu;

use std::ops::Range;

use tch::{Device, Kind, Tensor};

pub use self::cpu::cpu_quantised_linear;
use crate::host::upload;

/// The values that NF4's codes stand for, before scaling. They are quantiles of a normal distribution.
pub const NF4_VALUES: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];
const LARGEST_INT8_CODE: f32 = 127.0;
const SCALE_BYTES: i64 = size_of::<f32>() as i64;
/// Keeps a block of zeros from being divided by 0.
const LEAST_DIVISOR: f64 = 1e-30;

/// How the weights of a frozen matrix are held.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum WeightFormat {
    /// Four bits for each weight, and a scale for each block.
    ///
    /// A block's first half is in the low bits of its bytes and its second half in the high bits, so that a vector of
    /// bytes gives neighbouring weights.
    Nf4,
    /// Eight bits for each weight, and a scale for each row.
    Int8,
}

/// Some rows of a quantised matrix, before they are packed.
#[derive(Debug)]
pub struct QuantisedRows {
    /// [R, C] One code for each weight, in the type of the format.
    pub codes: Tensor,
    /// [R, blocks or 1] The largest magnitude among the weights that share a scale, in f32.
    pub maxima: Tensor,
}

impl WeightFormat {
    /// The weights of a block. A matrix has whole blocks in each row.
    pub const BLOCK: i64 = 64;
    /// Rows start at multiples of this many bytes, which is the widest load of a GPU's thread.
    pub const ALIGNMENT: i64 = 16;
    /// The most that [`quantise`](Self::quantise) and [`pack`](Self::pack) hold for each weight, with their input.
    pub const QUANTISING_BYTES: u64 = 16;
    /// The most that the generic [`dequantise`] holds for each weight, beside its result.
    pub const DEQUANTISING_BYTES: u64 = 12;

    /// The format of `weights`. None if they are plain numbers.
    pub fn of(weights: &Tensor) -> Option<Self> {
        [Self::Nf4, Self::Int8].into_iter().find(|format| format.kind() == weights.kind())
    }

    /// The type of a tensor in this format.
    pub fn kind(self) -> Kind {
        match self {
            Self::Nf4 => Kind::Uint8,
            Self::Int8 => Kind::Int8,
        }
    }

    /// The size of a row of so many `columns`.
    pub fn row_bytes(self, columns: i64) -> i64 {
        let bytes = self.code_bytes(columns) + self.num_scales(columns) * SCALE_BYTES;
        (bytes as u64).next_multiple_of(Self::ALIGNMENT as u64) as i64
    }

    /// How many columns the quantised `weights` have.
    pub fn columns(self, weights: &Tensor) -> i64 {
        let row_bytes = weights.size()[weights.dim() - 1];
        let block_bytes = match self {
            Self::Nf4 => Self::BLOCK / 2 + SCALE_BYTES,
            Self::Int8 => Self::BLOCK,
        };
        // Whatever else a row holds is smaller than a block.
        row_bytes / block_bytes * Self::BLOCK
    }

    /// The size of the codes of so many `columns`.
    pub fn code_bytes(self, columns: i64) -> i64 {
        match self {
            Self::Nf4 => columns / 2,
            Self::Int8 => columns,
        }
    }

    /// How many scales a row of so many `columns` has.
    pub fn num_scales(self, columns: i64) -> i64 {
        match self {
            Self::Nf4 => columns / Self::BLOCK,
            Self::Int8 => 1,
        }
    }

    /// The factor that turns the largest magnitude of some weights into their scale.
    pub fn scale_of_maximum(self) -> f32 {
        match self {
            Self::Nf4 => 1.0,
            Self::Int8 => LARGEST_INT8_CODE.recip(),
        }
    }

    /// Rounds the contiguous f32 `weights` [R, C] to their nearest codes.
    pub fn quantise(self, weights: &Tensor) -> QuantisedRows {
        let (num_rows, columns) = weights.size2().expect("weights have two axes");
        let groups = weights.view([num_rows, self.num_scales(columns), -1]);
        let maxima = groups.abs().amax(2, false);
        // bitsandbytes multiplies by a reciprocal, and a division would round some weights to the next code.
        let reciprocals = maxima.clamp_min(LEAST_DIVISOR).reciprocal().unsqueeze(2);
        let codes = match self {
            Self::Nf4 => {
                let midpoints = Vec::from_iter(NF4_VALUES.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0));
                (groups * reciprocals).bucketize(
                    &upload(&Tensor::from_slice(&midpoints), weights.device()),
                    true,
                    false,
                )
            }
            Self::Int8 => (groups * (reciprocals * f64::from(LARGEST_INT8_CODE))).round_(),
        };
        QuantisedRows { codes: codes.to_kind(self.kind()).view([num_rows, columns]), maxima }
    }

    /// The matrix [R, B] that holds `rows`.
    pub fn pack(self, QuantisedRows { codes, maxima }: &QuantisedRows) -> Tensor {
        let (num_rows, columns) = codes.size2().expect("codes have two axes");
        let packed = Tensor::zeros([num_rows, self.row_bytes(columns)], (self.kind(), codes.device()));
        let [mut own_codes, mut own_scales] = self.parts(&packed);
        own_scales.copy_(&(maxima * f64::from(self.scale_of_maximum())));
        match self {
            Self::Nf4 => {
                let halves = codes.view([num_rows, -1, 2, Self::BLOCK / 2]);
                own_codes.copy_(&(halves.select(2, 0) + halves.select(2, 1) * 16).view([num_rows, -1]));
            }
            Self::Int8 => own_codes.copy_(codes),
        }
        packed
    }

    /// Views of the codes and of the f32 scales of `packed` [R, B].
    fn parts(self, packed: &Tensor) -> [Tensor; 2] {
        let columns = self.columns(packed);
        let code_bytes = self.code_bytes(columns);
        let scales = packed.view_dtype(Kind::Float).narrow(1, code_bytes / SCALE_BYTES, self.num_scales(columns));
        [packed.narrow(1, 0, code_bytes), scales]
    }
}

/// The values of some `columns` of the quantised `weights` [R, B], as `kind`. The columns are whole blocks.
pub fn dequantise(weights: &Tensor, columns: Range<i64>, kind: Kind) -> Tensor {
    let format = WeightFormat::of(weights).expect("the weights are quantised");
    let is_whole = |column: i64| column % WeightFormat::BLOCK == 0;
    assert!(is_whole(columns.start) && is_whole(columns.end) && columns.end <= format.columns(weights));
    let on_cpu = (weights.device() == Device::Cpu).then(|| cpu::dequantise(format, weights, columns.clone()));
    on_cpu.flatten().unwrap_or_else(|| generic_dequantise(format, weights, columns)).to_kind(kind)
}

fn generic_dequantise(format: WeightFormat, weights: &Tensor, columns: Range<i64>) -> Tensor {
    let num_rows = weights.size()[0];
    let [codes, scales] = format.parts(weights);
    let codes = codes.slice(1, format.code_bytes(columns.start), format.code_bytes(columns.end), 1);
    match format {
        WeightFormat::Nf4 => {
            let bytes = codes.unflatten(1, [-1, WeightFormat::BLOCK / 2]);
            let halves = [bytes.bitwise_and(15), bytes.bitwise_right_shift_tensor_scalar(4)];
            let places = Tensor::cat(&halves, 2).view(-1).to_kind(Kind::Int);
            let values = upload(&Tensor::from_slice(&NF4_VALUES), weights.device()).index_select(0, &places);
            let scales = scales.slice(1, format.num_scales(columns.start), format.num_scales(columns.end), 1);
            values.view([num_rows, -1, WeightFormat::BLOCK]).g_mul_(&scales.unsqueeze(2)).view([num_rows, -1])
        }
        WeightFormat::Int8 => codes.to_kind(Kind::Float).contiguous().g_mul_(&scales),
    }
}
