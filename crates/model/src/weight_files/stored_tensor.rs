//! Reads the elements of one tensor in a file. Quantised ones are widened to f32.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use tch::{Device, Kind, Tensor};
use tidepool_checkpoint::Portion;
use tidepool_config::input_error;
use tidepool_torch::to_vec;

use super::bitsandbytes::{BitsandbytesReader, BlockScales};
use super::fp8::Fp8Reader;
use super::mxfp4::Mxfp4Reader;

/// Loading holds no more than this beside the weights, and the scales or the one expert that it is widening.
pub(super) const CHUNK_BYTES: usize = 4 << 20;

#[derive(Debug, Clone)]
pub(super) struct StoredTensor {
    /// The name that its file gives it.
    pub name: String,
    /// Kept open, so that a file replaced after the check cannot be read in its place.
    pub file: Arc<(PathBuf, File)>,
    /// The byte of the file at which it starts.
    pub start: u64,
    pub dtype: Dtype,
    pub shape: Vec<i64>,
    pub scales: Option<Arc<Scales>>,
}

/// The factors of a quantised tensor's blocks.
#[derive(Debug)]
pub(super) enum Scales {
    /// One for each `block` of rows and columns.
    Fp8 {
        stored: StoredTensor,
        block: [usize; 2],
    },
    Mxfp4(StoredTensor),
    Bitsandbytes(BlockScales),
}

/// A reader of one quantised tensor.
pub(super) trait Widen {
    /// Fills `values` with the bytes of the f32 elements from `first` on.
    fn widen(&mut self, first: u64, values: &mut [[u8; 4]]) -> Result<()>;
}

impl StoredTensor {
    pub fn elements(&self) -> u64 {
        self.shape.iter().product::<i64>() as u64
    }

    /// The type in which its elements are read.
    pub fn kind(&self) -> Result<Kind> {
        match self.dtype {
            Dtype::F32 => Ok(Kind::Float),
            Dtype::BF16 => Ok(Kind::BFloat16),
            Dtype::F16 => Ok(Kind::Half),
            _ if self.scales.is_some() => Ok(Kind::Float),
            other => Err(input_error!(
                "`{}` is stored as {other}; use weights in f32, bf16 or f16, or quantised ones with their scales and \
                 a `quantization_config`",
                self.name
            )),
        }
    }

    /// Copies `portion`, counted from its element `first`, into the contiguous `target`. Nothing else is read.
    pub fn read(&self, first: u64, portion: &Portion, target: &Tensor) -> Result<()> {
        ensure!(portion.elements() == target.numel() as u64, "`{}` has another size than its target", self.name);
        let kind = self.kind()?;
        let element_bytes = kind.elt_size_in_bytes();
        let mut widener = self.widener()?;
        let mut runs = portion.ranges();
        let mut run = 0..0;
        let mut bytes = Vec::new();
        for mut chunk in target.view(-1).split((CHUNK_BYTES / element_bytes) as i64, 0) {
            bytes.resize(chunk.numel() * element_bytes, 0);
            let mut unfilled = &mut bytes[..];
            while !unfilled.is_empty() {
                if run.is_empty() {
                    run = runs.next().expect("the portion is as large as the target");
                }
                let length = (unfilled.len() / element_bytes).min((run.end - run.start) as usize);
                let piece = unfilled.split_off_mut(..length * element_bytes).expect("it is no longer than that");
                match &mut widener {
                    Some(widener) => widener.widen(first + run.start, piece.as_chunks_mut().0)?,
                    None => self.read_bytes((first + run.start) * element_bytes as u64, piece)?,
                }
                run.start += length as u64;
            }
            chunk.copy_(&Tensor::from_data_size(&bytes, &chunk.size(), kind));
        }
        Ok(())
    }

    /// Its `elements` in f32.
    pub fn floats(&self, elements: Range<u64>) -> Result<Vec<f32>> {
        let count = elements.end - elements.start;
        let values = Tensor::empty(count as i64, (Kind::Float, Device::Cpu));
        self.read(elements.start, &Portion::whole(count), &values)?;
        Ok(to_vec(&values))
    }

    /// The `range` of its bytes, as they are stored.
    pub fn bytes(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read_bytes(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Fills `target` with its bytes from `offset` on, as they are stored.
    pub fn read_bytes(&self, offset: u64, target: &mut [u8]) -> Result<()> {
        let (path, file) = &*self.file;
        file.read_exact_at(target, self.start + offset).with_context(|| format!("cannot read {}", path.display()))
    }

    /// None if it is not quantised.
    fn widener(&self) -> Result<Option<Box<dyn Widen + '_>>> {
        let Some(scales) = self.scales.as_deref() else { return Ok(None) };
        Ok(Some(match scales {
            Scales::Fp8 { stored, block } => Box::new(Fp8Reader::new(self, stored, *block)?),
            Scales::Mxfp4(stored) => Box::new(Mxfp4Reader::new(self, stored)),
            Scales::Bitsandbytes(scales) => Box::new(BitsandbytesReader { tensor: self, scales }),
        }))
    }
}
