//! Reads the elements of one tensor in a file. Those in FP8 are widened to f32, and multiplied by their scales.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use tch::{Device, Kind, Tensor};
use tidepool_checkpoint::Portion;
use tidepool_config::input_error;
use tidepool_torch::to_vec;

/// Loading holds no more than this beside the weights.
pub(super) const CHUNK_BYTES: usize = 4 << 20;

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

/// A factor for each block of each matrix of a tensor in FP8.
#[derive(Debug)]
pub(super) struct Scales {
    stored: StoredTensor,
    /// The rows and columns of a block.
    block: [usize; 2],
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
            Dtype::F8_E4M3 if self.scales.is_some() => Ok(Kind::Float),
            other => Err(input_error!(
                "`{}` is stored as {other}; use weights in f32, bf16 or f16, or in FP8 with its scales and its \
                 `quantization_config`",
                self.name
            )),
        }
    }

    /// Gives it `scales`, one for each `block` of its last two axes.
    pub fn set_scales(&mut self, scales: Self, block: [usize; 2]) -> Result<()> {
        let expected = self.shape.split_last_chunk().map(|(matrices, &[rows, columns])| {
            let blocks = (rows as usize).div_ceil(block[0]) * (columns as usize).div_ceil(block[1]);
            matrices.iter().product::<i64>() as u64 * blocks as u64
        });
        if expected != Some(scales.elements()) {
            return Err(input_error!(
                "`{}` of shape {:?} does not hold one scale for each block of a tensor of shape {:?}; \
                 check `weight_block_size` in config.json",
                scales.name,
                scales.shape,
                self.shape
            ));
        }
        scales.kind()?;
        self.scales = Some(Arc::new(Scales { stored: scales, block }));
        Ok(())
    }

    /// Copies `portion`, counted from its element `first`, into the contiguous `target`. Nothing else is read.
    pub fn read(&self, first: u64, portion: &Portion, target: &Tensor) -> Result<()> {
        ensure!(portion.elements() == target.numel() as u64, "`{}` has another size than its target", self.name);
        let kind = self.kind()?;
        let element_bytes = kind.elt_size_in_bytes();
        let scales = self.scales.as_ref().map(|scales| scales.read_all()).transpose()?;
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
                match self.scales.as_ref().zip(scales.as_ref()) {
                    Some((layout, scales)) => self.read_widened(first + run.start, layout.block, scales, piece)?,
                    None => self.read_bytes((first + run.start) * element_bytes as u64, piece)?,
                }
                run.start += length as u64;
            }
            chunk.copy_(&Tensor::from_data_size(&bytes, &chunk.size(), kind));
        }
        Ok(())
    }

    /// Fills `target` with its bytes from `offset` on, as they are stored.
    pub fn read_bytes(&self, offset: u64, target: &mut [u8]) -> Result<()> {
        let (path, file) = &*self.file;
        file.read_exact_at(target, self.start + offset).with_context(|| format!("cannot read {}", path.display()))
    }

    /// Fills `target` with the f32 values of its FP8 elements from `first` on.
    fn read_widened(&self, first: u64, block: [usize; 2], scales: &[f32], target: &mut [u8]) -> Result<()> {
        let (mut values, _) = target.as_chunks_mut::<4>();
        let mut codes = vec![0; values.len()];
        self.read_bytes(first, &mut codes)?;

        let [rows, columns] = [2, 1].map(|from_end| self.shape[self.shape.len() - from_end] as usize);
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

impl Scales {
    fn read_all(&self) -> Result<Vec<f32>> {
        let count = self.stored.elements();
        let scales = Tensor::empty(count as i64, (Kind::Float, Device::Cpu));
        self.stored.read(0, &Portion::whole(count), &scales)?;
        Ok(to_vec(&scales))
    }
}
