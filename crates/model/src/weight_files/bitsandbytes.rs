//! Weights as transformers saves them with bitsandbytes.
//!
//! In NF4, `X.weight` has two codes in each byte, the first in the high bits. `X.weight.absmax` has the largest
//! magnitude of each block, and a tensor of JSON has the shape. With double quantisation those maxima are codes too.
//! In 8 bits, `X.weight` has the codes and `X.SCB` the largest magnitude of each row.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use safetensors::Dtype;
use serde::Deserialize;
use tch::Tensor;
use tidepool_config::input_error;
use tidepool_torch::{NF4_VALUES, QuantisedRows, WeightFormat};

use super::stored_tensor::{Scales, StoredTensor, Widen};

const NF4_STATE_SUFFIX: &str = ".quant_state.bitsandbytes__nf4";
const ROW_MAXIMA_SUFFIX: &str = ".SCB";
/// A state is a few short keys, so a longer one is no state.
const MOST_STATE_BYTES: u64 = 4096;

type Tensors = BTreeMap<String, StoredTensor>;

/// The largest magnitude of each block of one tensor.
#[derive(Debug)]
pub(super) struct BlockScales {
    pub format: WeightFormat,
    /// How many weights share one.
    block: u64,
    maxima: StoredTensor,
    nested: Option<NestedScales>,
}

/// What turns the codes of doubly quantised maxima back into numbers.
#[derive(Debug)]
struct NestedScales {
    /// What each code stands for.
    values: Vec<f32>,
    /// The scale of each `block` of codes.
    scales: Vec<f32>,
    block: u64,
    offset: f32,
}

#[derive(Deserialize)]
struct Nf4State {
    blocksize: i64,
    shape: [u32; 2],
    nested_blocksize: Option<u64>,
    nested_offset: Option<f32>,
}

/// Replaces the parts of each quantised matrix in `tensors` by the one tensor that they stand for.
pub(super) fn join_codes_and_scales(tensors: &mut Tensors) -> Result<()> {
    let names_before =
        |suffix| Vec::from_iter(tensors.keys().filter_map(|name| name.strip_suffix(suffix)).map(String::from));
    let nf4_names = names_before(NF4_STATE_SUFFIX);
    let int8_modules = names_before(ROW_MAXIMA_SUFFIX);
    nf4_names.iter().try_for_each(|name| join_nf4(tensors, name))?;
    int8_modules.iter().try_for_each(|module| join_int8(tensors, module))
}

fn join_nf4(tensors: &mut Tensors, name: &str) -> Result<()> {
    let mut take = |suffix: &str| take(tensors, &format!("{name}{suffix}"));
    let stored_state = take(NF4_STATE_SUFFIX)?;
    let text = stored_state.bytes(0..stored_state.elements().min(MOST_STATE_BYTES))?;
    let state: Nf4State = serde_json::from_slice(&text).map_err(|_| damaged(&stored_state.name))?;
    let block = WeightFormat::BLOCK;
    if state.blocksize != block {
        let size = state.blocksize;
        return Err(input_error!(
            "`{name}` has blocks of {size} weights, and not {block}; use the unquantised release"
        ));
    }

    let num_weights = u64::from(state.shape[0]) * u64::from(state.shape[1]);
    let num_blocks = num_weights.div_ceil(block as u64);
    let codes = take("")?;
    let maxima = take(".absmax")?;
    // For FSDP the bytes may be stored as a wider type.
    let code_bytes = codes.elements() * codes.dtype.bitsize() as u64 / 8;
    let has_nf4_values = take(".quant_map").and_then(|map| all_floats(&map))? == NF4_VALUES;
    if code_bytes < num_weights.div_ceil(2) || maxima.elements() != num_blocks || !has_nf4_values {
        return Err(damaged(name));
    }
    let mut nested = None;
    if let Some((block, offset)) = state.nested_blocksize.zip(state.nested_offset) {
        let values = all_floats(&take(".nested_quant_map")?)?;
        let scales = all_floats(&take(".nested_absmax")?)?;
        let is_whole = block > 0 && scales.len() as u64 == num_blocks.div_ceil(block) && values.len() == 256;
        if !is_whole || maxima.dtype != Dtype::U8 {
            return Err(damaged(name));
        }
        nested = Some(NestedScales { values, scales, block, offset });
    } else {
        // This fails unless the maxima are floats.
        maxima.kind()?;
    }

    let scales = BlockScales { format: WeightFormat::Nf4, block: block as u64, maxima, nested };
    let shape = state.shape.map(i64::from).into();
    let scales = Some(Arc::new(Scales::Bitsandbytes(scales)));
    tensors.insert(name.into(), StoredTensor { shape, dtype: Dtype::U8, scales, ..codes });
    Ok(())
}

fn join_int8(tensors: &mut Tensors, module: &str) -> Result<()> {
    let name = format!("{module}.weight");
    let codes = take(tensors, &name)?;
    let maxima = take(tensors, &format!("{module}{ROW_MAXIMA_SUFFIX}"))?;
    maxima.kind()?;
    let &[rows, columns] = &codes.shape[..] else { return Err(damaged(&name)) };
    if codes.dtype != Dtype::I8 || maxima.shape != [rows] {
        return Err(damaged(&name));
    }
    // Old releases could store the codes in tiles, and 0 stands for plain rows.
    if let Some(order) = tensors.remove(&format!("{module}.weight_format"))
        && order.bytes(0..order.elements().min(1))? != [0]
    {
        return Err(input_error!("`{name}` is stored in tiles; save it again with a current bitsandbytes"));
    }
    let scales = BlockScales { format: WeightFormat::Int8, block: columns as u64, maxima, nested: None };
    tensors.insert(name, StoredTensor { scales: Some(Arc::new(Scales::Bitsandbytes(scales))), ..codes });
    Ok(())
}

fn take(tensors: &mut Tensors, name: &str) -> Result<StoredTensor> {
    tensors.remove(name).ok_or_else(|| input_error!("the weight files have no `{name}`; download or copy them again"))
}

fn damaged(name: &str) -> anyhow::Error {
    input_error!("`{name}` is not as bitsandbytes saves it; download or copy the weight files again")
}

fn all_floats(tensor: &StoredTensor) -> Result<Vec<f32>> {
    tensor.floats(0..tensor.elements())
}

pub(super) struct BitsandbytesReader<'a> {
    pub tensor: &'a StoredTensor,
    pub scales: &'a BlockScales,
}

impl BitsandbytesReader<'_> {
    /// The codes and maxima of some `rows`, on the CPU. Each row has whole blocks.
    pub fn rows(&self, rows: Range<i64>) -> Result<QuantisedRows> {
        let columns = self.tensor.shape[1];
        let weights = (rows.start * columns) as u64..(rows.end * columns) as u64;
        let maxima = self.maxima(weights.start / self.scales.block..weights.end / self.scales.block)?;
        let codes = Tensor::from_slice(&self.codes(weights)?).view_dtype(self.scales.format.kind());
        let num_rows = rows.end - rows.start;
        Ok(QuantisedRows {
            codes: codes.view([num_rows, -1]),
            maxima: Tensor::from_slice(&maxima).view([num_rows, -1]),
        })
    }

    /// A byte for each of `weights`.
    fn codes(&self, weights: Range<u64>) -> Result<Vec<u8>> {
        if self.scales.format == WeightFormat::Int8 {
            return self.tensor.bytes(weights);
        }
        let pairs = self.tensor.bytes(weights.start / 2..weights.end.div_ceil(2))?;
        let mut codes = Vec::from_iter(pairs.iter().map(|pair| [pair >> 4, pair & 15])).into_flattened();
        codes.drain(..(weights.start % 2) as usize);
        codes.truncate((weights.end - weights.start) as usize);
        Ok(codes)
    }

    fn maxima(&self, blocks: Range<u64>) -> Result<Vec<f32>> {
        let BlockScales { maxima, nested, .. } = self.scales;
        let Some(NestedScales { values, scales, block, offset }) = nested else { return maxima.floats(blocks) };
        let widen = |(code, index): (u8, u64)| values[usize::from(code)] * scales[(index / block) as usize] + offset;
        Ok(maxima.bytes(blocks.clone())?.into_iter().zip(blocks).map(widen).collect())
    }
}

impl Widen for BitsandbytesReader<'_> {
    fn widen(&mut self, first: u64, values: &mut [[u8; 4]]) -> Result<()> {
        let BlockScales { format, block, .. } = *self.scales;
        let weights = first..first + values.len() as u64;
        let first_block = first / block;
        let maxima = self.maxima(first_block..weights.end.div_ceil(block))?;
        for ((value, code), weight) in values.iter_mut().zip(self.codes(weights.clone())?).zip(weights) {
            let unscaled = match format {
                WeightFormat::Nf4 => NF4_VALUES[usize::from(code)],
                WeightFormat::Int8 => code.cast_signed().into(),
            };
            let scale = maxima[(weight / block - first_block) as usize] * format.scale_of_maximum();
            *value = (unscaled * scale).to_ne_bytes();
        }
        Ok(())
    }
}
