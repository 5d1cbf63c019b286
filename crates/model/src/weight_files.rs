//! Reads a model's safetensors files. Every header is checked before any weight is read.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use tch::{Kind, Tensor};
use tidepool_checkpoint::Portion;
use tidepool_config::input_error;
use tidepool_nn::{ADAPTER_WEIGHTS, Architecture, Lora, Outline, Parameter, ParameterRole};

/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;
/// Loading holds no more than this beside the weights.
const CHUNK_BYTES: usize = 4 << 20;

/// Where each of some tensors is stored. The default has none.
#[derive(Debug, Default)]
pub struct WeightFiles {
    /// Kept open, so that a file replaced after the check cannot be read in its place.
    files: Vec<(PathBuf, File)>,
    tensors: BTreeMap<String, StoredTensor>,
}

#[derive(Debug)]
struct StoredTensor {
    file: usize,
    start: u64,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl WeightFiles {
    /// Opens `paths`, and checks that they are whole.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let mut opened = Self::default();
        for path in paths {
            opened.add_file(path).map_err(|cause| {
                input_error!("the weight file {} {cause}; delete it, and download or copy it again", path.display())
            })?;
        }
        Ok(opened)
    }

    /// Opens the files of a whole model, and checks that they hold every parameter of `architecture`.
    pub fn of_model(paths: &[PathBuf], architecture: &Architecture) -> Result<Self> {
        const FIX: &str = "check that config.json and any `config_overrides` describe these weights";
        let outline = &architecture.outline;
        let opened = Self::open(paths)?.renamed(|name| outline.own_name(name));
        for parameter in architecture.parameters().filter(|parameter| !parameter.is_of_value_head()) {
            opened.require(&parameter.name, &parameter.shape, FIX)?;
        }
        let output_weights = format!("{}.weight", outline.output_module);
        let embeddings = format!("{}.weight", outline.embedding_module);
        if outline.tie_word_embeddings && !opened.is_absent_or_equal(&output_weights, &embeddings)? {
            return Err(input_error!(
                "config.json ties the output weights to the embeddings, but the files hold different ones; \
                 set `policy.config_overrides` to {{\"tie_word_embeddings\": false}}"
            ));
        }

        // Files often hold a head that this use of the model does without, and old ones hold rope's frequencies.
        let mut expected = HashSet::from([output_weights, "score.weight".into()]);
        expected.extend(architecture.parameters().map(|parameter| parameter.name));
        let is_unused = |name: &&str| !expected.contains(*name) && !name.ends_with("rotary_emb.inv_freq");
        let unused = Vec::from_iter(opened.names().filter(is_unused));
        if let Some(example) = unused.first() {
            tracing::warn!("config.json leaves {} stored tensors unused, such as {example:?}", unused.len());
        }
        Ok(opened)
    }

    /// Opens the weights of the adapter in `folder`, under the names that a model with `outline` knows them by.
    pub fn of_adapter(folder: &Path, outline: &Outline) -> Result<Self> {
        Ok(Self::open(&[folder.join(ADAPTER_WEIGHTS)])?.renamed(|name| Lora::own_factor_name(name, outline)))
    }

    /// Gives each tensor its `new_name`, and leaves out those that have none.
    fn renamed(mut self, new_name: impl Fn(&str) -> Option<String>) -> Self {
        self.tensors = self.tensors.into_iter().filter_map(|(name, tensor)| Some((new_name(&name)?, tensor))).collect();
        self
    }

    /// The names of the tensors, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The tensors in alphabetical order, each as a matrix with a buffer to itself.
    pub fn parameters(&self) -> impl Iterator<Item = Parameter> {
        self.names().filter_map(|name| Some(Parameter::new(name, self.shape(name)?, ParameterRole::Matrix)))
    }

    /// The shape of the tensor `name`, if there is one.
    pub fn shape(&self, name: &str) -> Option<Vec<i64>> {
        Some(self.tensors.get(name)?.shape.iter().map(|&size| size as i64).collect())
    }

    /// Fails, with the advice `fix`, unless the tensor `name` can be read and has `shape`.
    pub fn require(&self, name: &str, shape: &[i64], fix: &str) -> Result<()> {
        match self.shape(name) {
            None => Err(input_error!("the weight files have no `{name}`; {fix}")),
            Some(stored) if stored != shape => {
                Err(input_error!("`{name}` is stored with shape {stored:?} but should have {shape:?}; {fix}"))
            }
            Some(_) => self.find(name).map(drop),
        }
    }

    /// Copies the tensor `name` into `target`, which is contiguous and of the same size.
    pub fn read_into(&self, name: &str, target: &Tensor) -> Result<()> {
        let elements: usize = self.find(name)?.0.shape.iter().product();
        self.read_portion(name, &Portion::whole(elements as u64), target)
    }

    /// Copies `portion` of the tensor `name` into `target`. Nothing else is read.
    pub fn read_portion(&self, name: &str, portion: &Portion, target: &Tensor) -> Result<()> {
        let (stored, stored_kind) = self.find(name)?;
        ensure!(portion.elements() == target.numel() as u64, "`{name}` has another size than its target");
        let (path, file) = &self.files[stored.file];
        let element_bytes = stored_kind.elt_size_in_bytes();
        let place = |element: u64| stored.start + element * element_bytes as u64;
        let mut places = portion.ranges().map(|range| place(range.start)..place(range.end));
        let mut bytes = Vec::new();
        let mut run = 0..0;
        for mut chunk in target.view(-1).split((CHUNK_BYTES / element_bytes) as i64, 0) {
            bytes.resize(chunk.numel() * element_bytes, 0);
            let mut unfilled = &mut bytes[..];
            while !unfilled.is_empty() {
                if run.is_empty() {
                    run = places.next().expect("the portion is as large as the target");
                }
                let length = unfilled.len().min((run.end - run.start) as usize);
                let piece = unfilled.split_off_mut(..length).expect("it is no longer than that");
                file.read_exact_at(piece, run.start).with_context(|| format!("cannot read {}", path.display()))?;
                run.start += length as u64;
            }
            chunk.copy_(&Tensor::from_data_size(&bytes, &chunk.size(), stored_kind));
        }
        Ok(())
    }

    /// What [`read_into`](Self::read_into) holds beside a target of `elements`.
    pub fn scratch_bytes(elements: u64) -> u64 {
        (CHUNK_BYTES as u64).min(elements * size_of::<f32>() as u64)
    }

    /// Whether the tensor `head` is absent, or has the same bytes as the tensor `embeddings`.
    fn is_absent_or_equal(&self, head: &str, embeddings: &str) -> Result<bool> {
        let Some(head) = self.tensors.get(head) else { return Ok(true) };
        let (embeddings, _) = self.find(embeddings)?;
        if (head.dtype, &head.shape) != (embeddings.dtype, &embeddings.shape) {
            return Ok(false);
        }
        let total_bytes = head.shape.iter().product::<usize>() * head.dtype.bitsize() / 8;
        let chunk = |stored: &StoredTensor, offset: usize| {
            let mut bytes = vec![0; CHUNK_BYTES.min(total_bytes - offset)];
            self.files[stored.file].1.read_exact_at(&mut bytes, stored.start + offset as u64).map(|()| bytes)
        };
        for offset in (0..total_bytes).step_by(CHUNK_BYTES) {
            if chunk(head, offset)? != chunk(embeddings, offset)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The error completes the sentence "the weight file ...".
    fn add_file(&mut self, path: &Path) -> Result<(), String> {
        let unreadable = |error| format!("cannot be read ({error})");
        let mut file = File::open(path).map_err(unreadable)?;
        let file_bytes = file.metadata().map_err(unreadable)?.len();
        let truncated = |needed: u64| format!("is truncated: it has {file_bytes} bytes and needs at least {needed}");
        let mut prefix = [0; 8];
        if file_bytes < 8 {
            return Err(truncated(8));
        }
        file.read_exact(&mut prefix).map_err(unreadable)?;
        let header_bytes = u64::from_le_bytes(prefix);
        if &prefix == b"version " {
            return Err("is a Git LFS pointer, not the weights (`git lfs pull` fetches them)".into());
        } else if header_bytes > MOST_HEADER_BYTES {
            return Err("is not in the safetensors format".into());
        }
        let data_start = 8 + header_bytes;
        if file_bytes < data_start {
            return Err(truncated(data_start));
        }
        let mut header = vec![0; header_bytes as usize];
        file.read_exact(&mut header).map_err(unreadable)?;
        let metadata: Metadata = serde_json::from_slice(&header)
            .map_err(|error| format!("has a damaged header ({})", error.to_string().escape_debug()))?;
        let expected_bytes = data_start.saturating_add(metadata.data_len() as u64);
        if file_bytes < expected_bytes {
            return Err(truncated(expected_bytes));
        } else if file_bytes > expected_bytes {
            return Err(format!("is damaged: it has {file_bytes} bytes where its header describes {expected_bytes}"));
        }
        for (name, info) in metadata.tensors() {
            let start = data_start + info.data_offsets.0 as u64;
            self.tensors.insert(
                name,
                StoredTensor { file: self.files.len(), start, dtype: info.dtype, shape: info.shape.clone() },
            );
        }
        self.files.push((path.into(), file));
        Ok(())
    }

    fn find(&self, name: &str) -> Result<(&StoredTensor, Kind)> {
        let stored = self.tensors.get(name).with_context(|| format!("the weight files have no `{name}`"))?;
        match stored.dtype {
            Dtype::F32 => Ok((stored, Kind::Float)),
            Dtype::BF16 => Ok((stored, Kind::BFloat16)),
            Dtype::F16 => Ok((stored, Kind::Half)),
            other => Err(input_error!("`{name}` is stored as {other}; use weights in f32, bf16 or f16")),
        }
    }
}
