//! Stacks of experts in MXFP4, as gpt-oss is released.
//!
//! The tensor NAME [experts, inputs, outputs] is stored transposed, as `NAME_blocks` [experts, outputs, inputs / 32, 16]
//! with two weights in each byte, and `NAME_scales` with an exponent for each block.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use safetensors::Dtype;
use tidepool_config::input_error;

use super::stored_tensor::{Scales, StoredTensor, Widen};

const BLOCK_WEIGHTS: usize = 32;
const BLOCK_BYTES: i64 = 16;
/// What the three low bits of a weight stand for. The fourth is its sign.
const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const EXPONENT_BIAS: i32 = 127;

/// Replaces each pair of blocks and scales in `tensors` by the tensor that it stands for.
pub(super) fn join_blocks_and_scales(tensors: &mut BTreeMap<String, StoredTensor>) -> Result<()> {
    let names = Vec::from_iter(tensors.keys().filter_map(|name| name.strip_suffix("_blocks")).map(String::from));
    for name in names {
        let blocks = tensors.remove(&format!("{name}_blocks")).expect("it was just listed");
        let is_packed = |scales: &StoredTensor| {
            let are_bytes = blocks.dtype == Dtype::U8 && scales.dtype == Dtype::U8;
            are_bytes && scales.shape.len() == 3 && blocks.shape == [&scales.shape[..], &[BLOCK_BYTES]].concat()
        };
        let Some(stored) = tensors.remove(&format!("{name}_scales")).filter(is_packed) else {
            return Err(input_error!(
                "`{name}_blocks` is not in MXFP4, which has {BLOCK_BYTES} bytes for each byte of `{name}_scales`; \
                 download or copy the weight files again"
            ));
        };
        let shape = vec![stored.shape[0], stored.shape[2] * BLOCK_WEIGHTS as i64, stored.shape[1]];
        let scales = Some(Arc::new(Scales::Mxfp4(stored)));
        tensors.insert(name.clone(), StoredTensor { name, shape, scales, ..blocks });
    }
    Ok(())
}

/// It holds one expert's bytes at a time, because neighbouring weights lie far apart in them.
pub(super) struct Mxfp4Reader<'a> {
    tensor: &'a StoredTensor,
    stored_scales: &'a StoredTensor,
    held_expert: Option<usize>,
    blocks: Vec<u8>,
    exponents: Vec<u8>,
}

impl<'a> Mxfp4Reader<'a> {
    pub fn new(tensor: &'a StoredTensor, stored_scales: &'a StoredTensor) -> Self {
        let weights = (tensor.shape[1] * tensor.shape[2]) as usize;
        let [blocks, exponents] = [2, BLOCK_WEIGHTS].map(|weights_per_byte| vec![0; weights / weights_per_byte]);
        Self { tensor, stored_scales, held_expert: None, blocks, exponents }
    }

    fn hold(&mut self, expert: usize) -> Result<()> {
        if self.held_expert.replace(expert) != Some(expert) {
            self.tensor.read_bytes((expert * self.blocks.len()) as u64, &mut self.blocks)?;
            self.stored_scales.read_bytes((expert * self.exponents.len()) as u64, &mut self.exponents)?;
        }
        Ok(())
    }
}

impl Widen for Mxfp4Reader<'_> {
    fn widen(&mut self, first: u64, mut values: &mut [[u8; 4]]) -> Result<()> {
        let [inputs, outputs] = [1, 2].map(|axis| self.tensor.shape[axis] as usize);
        let scales: [f32; 256] = std::array::from_fn(|exponent| 2.0_f64.powi(exponent as i32 - EXPONENT_BIAS) as f32);
        let mut element = first as usize;
        while !values.is_empty() {
            self.hold(element / outputs / inputs)?;
            let input = element / outputs % inputs;
            let own_outputs = element % outputs..outputs.min(element % outputs + values.len());
            element += own_outputs.len();
            for (value, output) in values.split_off_mut(..own_outputs.len()).into_iter().flatten().zip(own_outputs) {
                let place = output * inputs + input;
                let code = self.blocks[place / 2] >> (4 * (place % 2));
                let scale = scales[usize::from(self.exponents[place / BLOCK_WEIGHTS])];
                let magnitude = MAGNITUDES[usize::from(code & 7)] * scale;
                *value = if code & 8 == 0 { magnitude } else { -magnitude }.to_ne_bytes();
            }
        }
        Ok(())
    }
}
