//! Reads a model's safetensors files. Every header is checked before any weight is read.

mod bitsandbytes;
mod fp8;
mod header;
mod mxfp4;
mod published;
mod stored_tensor;

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use tch::{Device, Kind, Tensor};
use tidepool_checkpoint::Portion;
use tidepool_config::input_error;
use tidepool_nn::{ADAPTER_WEIGHTS, Architecture, FileEncoding, Lora, Outline, Parameter, ParameterRole};
use tidepool_torch::{QuantisedRows, WeightFormat};

use self::bitsandbytes::BitsandbytesReader;
use self::stored_tensor::{CHUNK_BYTES, Scales, StoredTensor};

/// Where each of some tensors is stored. The default has none.
#[derive(Debug, Clone, Default)]
pub struct WeightFiles {
    /// By the names that the model knows them by.
    tensors: BTreeMap<String, Located>,
    /// The tensors that are no part of the model, such as those of an image encoder that is not trained.
    others: Vec<Arc<StoredTensor>>,
}

/// A tensor of the model, which is a stored tensor or some neighbouring elements of one.
#[derive(Debug, Clone)]
struct Located {
    stored: Arc<StoredTensor>,
    first_element: u64,
    shape: Vec<i64>,
}

impl WeightFiles {
    /// Opens `paths`, and checks that they are whole.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        Ok(Self::named(stored_tensors(paths)?, |name| Some(name.into())))
    }

    /// Opens the files of a whole model, and checks that they hold every parameter of `architecture`.
    pub fn of_model(paths: &[PathBuf], architecture: &Architecture) -> Result<Self> {
        let fix = match architecture.file_encoding {
            // Some releases of mixtures had their experts renamed, so that bitsandbytes would take them.
            Some(FileEncoding::Bitsandbytes { .. }) => "use the unquantised release, with `quantization`",
            _ => "check that config.json and any `config_overrides` describe these weights",
        };
        let outline = &architecture.outline;
        let mut opened = Self::named(decoded_tensors(paths, architecture)?, |name| outline.own_name(name));
        opened.divide_stacks(architecture, fix)?;
        for parameter in architecture.parameters().filter(|parameter| !parameter.is_of_value_head()) {
            opened.require(&parameter.name, &parameter.shape, fix)?;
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

    /// Opens a model's files for the frozen image encoder of `architecture`, and checks that they hold all of it.
    pub fn of_frozen_encoder(paths: &[PathBuf], architecture: &Architecture) -> Result<Self> {
        let stored = decoded_tensors(paths, architecture)?;
        let opened = Self::named(stored, |name| architecture.outline.name_in_encoder(name));
        for parameter in architecture.frozen_shards().flat_map(|shard| &architecture.layout(shard).parameters) {
            opened.require(&parameter.name, &parameter.shape, "check that `vision_config` describes these weights")?;
        }
        Ok(opened)
    }

    /// Opens the weights of the adapter in `folder`, under the names that a model with `outline` knows them by.
    pub fn of_adapter(folder: &Path, outline: &Outline) -> Result<Self> {
        Ok(Self::named(stored_tensors(&[folder.join(ADAPTER_WEIGHTS)])?, |name| Lora::own_factor_name(name, outline)))
    }

    /// Gives each of `stored` its `own_name`, and sets aside those that have none.
    fn named(stored: BTreeMap<String, StoredTensor>, own_name: impl Fn(&str) -> Option<String>) -> Self {
        let mut files = Self::default();
        for stored in stored.into_values().map(Arc::new) {
            match own_name(&stored.name) {
                Some(name) => {
                    drop(files.tensors.insert(name, Located { shape: stored.shape.clone(), first_element: 0, stored }))
                }
                None => files.others.push(stored),
            }
        }
        files
    }

    /// Finds each expert's matrices within any tensor that holds a projection of all a layer's experts.
    fn divide_stacks(&mut self, architecture: &Architecture, fix: &str) -> Result<()> {
        let mut divided = HashSet::new();
        for parameter in architecture.parameters() {
            let Some(place) = parameter.place_in_stack() else { continue };
            let Some(stack) = self.tensors.get(&place.name) else { continue };
            self.require(&place.name, &place.shape, fix)?;
            let part =
                Located { stored: stack.stored.clone(), first_element: place.offset as u64, shape: parameter.shape };
            self.tensors.insert(parameter.name, part);
            divided.insert(place.name);
        }
        self.tensors.retain(|name, _| !divided.contains(name));
        Ok(())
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
        Some(self.tensors.get(name)?.shape.clone())
    }

    /// Fails, with the advice `fix`, unless the tensor `name` can be read and has `shape`.
    pub fn require(&self, name: &str, shape: &[i64], fix: &str) -> Result<()> {
        match self.shape(name) {
            None => Err(input_error!("the weight files have no `{name}`; {fix}")),
            Some(stored) if stored != shape => {
                Err(input_error!("`{name}` is stored with shape {stored:?} but should have {shape:?}; {fix}"))
            }
            Some(_) => self.find(name)?.stored.kind().map(drop),
        }
    }

    /// Copies the tensor `name` into `target`, which is contiguous and of the same size.
    pub fn read_into(&self, name: &str, target: &Tensor) -> Result<()> {
        let elements: i64 = self.find(name)?.shape.iter().product();
        self.read_portion(name, &Portion::whole(elements as u64), target)
    }

    /// Copies the whole `parameter` into `target`, as a model holds it. A router's choice bias gets a mean of 0.
    pub fn read_parameter(&self, parameter: &Parameter, target: &Tensor) -> Result<()> {
        if parameter.role != ParameterRole::ChoiceBias {
            return self.read_into(&parameter.name, target);
        }
        let bias = Tensor::empty(target.size(), (Kind::Float, Device::Cpu));
        self.read_into(&parameter.name, &bias)?;
        target.shallow_clone().copy_(&centred(&bias));
        Ok(())
    }

    /// Copies `portion` of the tensor `name` into `target`. Nothing else is read.
    pub fn read_portion(&self, name: &str, portion: &Portion, target: &Tensor) -> Result<()> {
        let located = self.find(name)?;
        located.stored.read(located.first_element, portion, target)
    }

    /// Copies the elements of the tensor `name` from `first` on into `target`.
    pub(crate) fn read_run(&self, name: &str, first: u64, target: &Tensor) -> Result<()> {
        let located = self.find(name)?;
        located.stored.read(located.first_element + first, &Portion::whole(target.numel() as u64), target)
    }

    /// Whether the files hold the tensor `name` in `format` already.
    pub fn holds_quantised(&self, name: &str, format: WeightFormat) -> bool {
        self.quantised(name, format).is_some()
    }

    /// Some `rows` of the tensor `name` as they are stored. None unless that is in `format`.
    pub(crate) fn read_quantised(
        &self,
        name: &str,
        format: WeightFormat,
        rows: Range<i64>,
    ) -> Option<Result<QuantisedRows>> {
        Some(self.quantised(name, format)?.rows(rows))
    }

    fn quantised(&self, name: &str, format: WeightFormat) -> Option<BitsandbytesReader<'_>> {
        let tensor = &*self.tensors.get(name)?.stored;
        let Scales::Bitsandbytes(scales) = tensor.scales.as_deref()? else { return None };
        (scales.format == format).then_some(BitsandbytesReader { tensor, scales })
    }

    /// What [`read_into`](Self::read_into) holds beside a target of `elements`.
    pub fn scratch_bytes(elements: u64) -> u64 {
        (CHUNK_BYTES as u64).min(elements * size_of::<f32>() as u64)
    }

    /// Whether the tensor `head` is absent, or has the same bytes as the tensor `embeddings`.
    fn is_absent_or_equal(&self, head: &str, embeddings: &str) -> Result<bool> {
        let Some(Located { stored: head, .. }) = self.tensors.get(head) else { return Ok(true) };
        let embeddings = &self.find(embeddings)?.stored;
        if (head.dtype, &head.shape) != (embeddings.dtype, &embeddings.shape) {
            return Ok(false);
        }
        let total_bytes = head.elements() as usize * head.dtype.bitsize() / 8;
        let chunk = |stored: &StoredTensor, offset: usize| {
            stored.bytes(offset as u64..total_bytes.min(offset + CHUNK_BYTES) as u64)
        };
        for offset in (0..total_bytes).step_by(CHUNK_BYTES) {
            if chunk(head, offset)? != chunk(embeddings, offset)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn find(&self, name: &str) -> Result<&Located> {
        self.tensors.get(name).with_context(|| format!("the weight files have no `{name}`"))
    }
}

/// A choice bias that routes as `bias` does, and whose differences bf16 can hold.
fn centred(bias: &Tensor) -> Tensor {
    bias - bias.mean(Kind::Float)
}

/// The tensors of a model of `architecture`, by name. One that is quantised is joined with its scales.
fn decoded_tensors(paths: &[PathBuf], architecture: &Architecture) -> Result<BTreeMap<String, StoredTensor>> {
    let mut stored = stored_tensors(paths)?;
    match architecture.file_encoding {
        Some(FileEncoding::Fp8 { block }) => fp8::attach_scales(&mut stored, block)?,
        Some(FileEncoding::Mxfp4) => mxfp4::join_blocks_and_scales(&mut stored)?,
        Some(FileEncoding::Bitsandbytes { .. }) => bitsandbytes::join_codes_and_scales(&mut stored)?,
        None => {}
    }
    Ok(stored)
}

/// All that the files at `paths` hold, by name.
fn stored_tensors(paths: &[PathBuf]) -> Result<BTreeMap<String, StoredTensor>> {
    let mut tensors = BTreeMap::new();
    for path in paths {
        let (file, metadata, data_start) = header::open_file(path).map_err(|cause| {
            input_error!("the weight file {} {cause}; delete it, and download or copy it again", path.display())
        })?;
        let file = Arc::new((path.clone(), file));
        for (name, info) in metadata.tensors() {
            let tensor = StoredTensor {
                name: name.clone(),
                file: file.clone(),
                start: data_start + info.data_offsets.0 as u64,
                dtype: info.dtype,
                shape: info.shape.iter().map(|&size| size as i64).collect(),
                scales: None,
            };
            tensors.insert(name, tensor);
        }
    }
    Ok(tensors)
}
