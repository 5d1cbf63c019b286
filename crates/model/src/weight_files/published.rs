//! Lets an export keep the layout of the files that a model came from: their names, their stacks of experts, and the
//! tensors that were not trained. Servers load only that layout.

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tidepool_checkpoint::Portion;
use tidepool_nn::{Architecture, CHOICE_BIAS_NAME, Parameter, ParameterRole};

use super::stored_tensor::StoredTensor;
use super::{WeightFiles, centred};
use crate::export::ExportWriter;

/// An untrained tensor is copied in pieces of this many elements.
const PIECE_ELEMENTS: u64 = 1 << 20;

impl WeightFiles {
    /// Whether an export of a model of `architecture` needs these files for more than the weights that were trained.
    pub fn shape_exports(&self, architecture: &Architecture) -> bool {
        let is_stored_otherwise = |parameter: Parameter| {
            let stored_name = self.tensors.get(&parameter.name).map(|located| &located.stored.name);
            parameter.role == ParameterRole::ChoiceBias || stored_name != Some(&parameter.name)
        };
        architecture.is_nested() || !self.others.is_empty() || architecture.parameters().any(is_stored_otherwise)
    }

    /// The names and shapes in an export of a model of `architecture`. Its data is that of each parameter in order, and
    /// then what [`append_untrained`](Self::append_untrained) adds.
    pub fn exported_tensors(&self, architecture: &Architecture) -> Result<Vec<(String, Vec<i64>)>> {
        let mut stored = Vec::new();
        for parameter in architecture.parameters() {
            let located = self.find(&parameter.name)?;
            // The matrices of a stack follow each other as they lie in it, so the first stands for them all.
            stored.extend((located.first_element == 0).then_some(&*located.stored));
        }
        for tensor in self.others.iter().filter(|tensor| tensor.kind().is_err()) {
            tracing::warn!("the export leaves out `{}`, which is stored as {}", tensor.name, tensor.dtype);
        }
        let all = stored.into_iter().chain(self.untrained());
        Ok(all.map(|tensor| (tensor.name.clone(), tensor.shape.clone())).collect())
    }

    /// Appends `parameter`, whose values in the run are `own`. A choice bias is as the files have it, if it stays in f32.
    pub fn append_parameter(&self, writer: &mut ExportWriter, parameter: &Parameter, own: &Tensor) -> Result<()> {
        if parameter.role != ParameterRole::ChoiceBias {
            return writer.append(own);
        }
        append_choice_bias(writer, &self.find(&parameter.name)?.stored)
    }

    /// Appends the tensors that are no part of the model that was trained.
    pub fn append_untrained(&self, writer: &mut ExportWriter) -> Result<()> {
        for tensor in self.untrained() {
            if tensor.name.ends_with(CHOICE_BIAS_NAME) {
                append_choice_bias(writer, tensor)?;
                continue;
            }
            for first in (0..tensor.elements()).step_by(PIECE_ELEMENTS as usize) {
                let length = PIECE_ELEMENTS.min(tensor.elements() - first);
                let piece = Tensor::empty(length as i64, (Kind::Float, Device::Cpu));
                tensor.read(first, &Portion::whole(length), &piece)?;
                writer.append(&piece)?;
            }
        }
        Ok(())
    }

    fn untrained(&self) -> impl Iterator<Item = &StoredTensor> {
        self.others.iter().map(|tensor| &**tensor).filter(|tensor| tensor.kind().is_ok())
    }
}

fn append_choice_bias(writer: &mut ExportWriter, stored: &StoredTensor) -> Result<()> {
    let bias = Tensor::empty(stored.elements() as i64, (Kind::Float, Device::Cpu));
    stored.read(0, &Portion::whole(stored.elements()), &bias)?;
    writer.append(&if writer.rounds() { centred(&bias) } else { bias })
}
