//! Weights in FP8, with a scale for each block of each matrix.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use safetensors::Dtype;
use tidepool_config::input_error;

use super::stored_tensor::{Scales, StoredTensor, Widen};

/// What the name of a tensor's scales adds to its own.
const SCALES_SUFFIX: &str = "_scale_inv";

/// What each byte stands for in FP8 with four bits of exponent and three of mantissa.
static FP8_VALUES: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| {
        let exponent = (byte >> 3 & 0xf) as i32;
        let mantissa = (byte & 7) as f32 / 8.0;
        let magnitude = match exponent {
            0 => mantissa * 2.0_f32.powi(-6),
            15 if byte & 7 == 7 => f32::NAN,
            _ => (1.0 + mantissa) * 2.0_f32.powi(exponent - 7),
        };
        if byte >> 7 == 1 { -magnitude } else { magnitude }
    })
});

/// Takes the scales of each tensor in FP8 out of `tensors`, and gives them to it.
pub(super) fn attach_scales(tensors: &mut BTreeMap<String, StoredTensor>, block: [usize; 2]) -> Result<()> {
    let mut all_scales = BTreeMap::from_iter(tensors.extract_if(.., |name, _| name.ends_with(SCALES_SUFFIX)));
    for tensor in tensors.values_mut().filter(|tensor| tensor.dtype == Dtype::F8_E4M3) {
        if let Some(stored) = all_scales.remove(&format!("{}{SCALES_SUFFIX}", tensor.name)) {
            require_scale_for_each_block(tensor, &stored, block)?;
            tensor.scales = Some(Arc::new(Scales::Fp8 { stored, block }));
        }
    }
    tensors.append(&mut all_scales);
    Ok(())
}

fn require_scale_for_each_block(tensor: &StoredTensor, scales: &StoredTensor, block: [usize; 2]) -> Result<()> {
    let expected = tensor.shape.split_last_chunk().map(|(matrices, &[rows, columns])| {
        let blocks = (rows as usize).div_ceil(block[0]) * (columns as usize).div_ceil(block[1]);
        matrices.iter().product::<i64>() as u64 * blocks as u64
    });
    if expected != Some(scales.elements()) {
        return Err(input_error!(
            "`{}` of shape {:?} does not hold one scale for each block of a tensor of shape {:?}; \
             check `weight_block_size` in config.json",
            scales.name,
            scales.shape,
            tensor.shape
        ));
    }
    scales.kind().map(drop)
}

pub(super) struct Fp8Reader<'a> {
    tensor: &'a StoredTensor,
    scales: Vec<f32>,
    /// The rows and columns that share a scale.
    block: [usize; 2],
}

impl<'a> Fp8Reader<'a> {
    pub fn new(tensor: &'a StoredTensor, stored_scales: &StoredTensor, block: [usize; 2]) -> Result<Self> {
        Ok(Self { tensor, scales: stored_scales.floats(0..stored_scales.elements())?, block })
    }
}

impl Widen for Fp8Reader<'_> {
    fn widen(&mut self, first: u64, mut values: &mut [[u8; 4]]) -> Result<()> {
        let Self { tensor, ref scales, block } = *self;
        let mut codes = vec![0; values.len()];
        tensor.read_bytes(first, &mut codes)?;

        let [rows, columns] = [2, 1].map(|from_end| tensor.shape[tensor.shape.len() - from_end] as usize);
        let mut codes = &codes[..];
        let mut element = first as usize;
        while !codes.is_empty() {
            let column = element % columns;
            let row = element / columns % rows;
            let block_row = element / columns / rows * rows.div_ceil(block[0]) + row / block[0];
            let scale = scales[block_row * columns.div_ceil(block[1]) + column / block[1]];

            let length = (block[1] - column % block[1]).min(columns - column).min(codes.len());
            let own_codes = codes.split_off(..length).expect("it is no longer than that");
            for (value, &code) in values.split_off_mut(..length).into_iter().flatten().zip(own_codes) {
                *value = (FP8_VALUES[usize::from(code)] * scale).to_ne_bytes();
            }
            element += length;
        }
        Ok(())
    }
}
