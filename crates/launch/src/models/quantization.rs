//! Settles how each model's frozen matrices are held, and refuses a run that cannot have them quantised.

use anyhow::Result;
use tidepool_collective::Grid;
use tidepool_config::{Quantization, Run, setting_error};
use tidepool_model::{Architecture, FileEncoding, WeightFormat};

use super::gather::Models;

const FORMATS: [(Quantization, WeightFormat); 2] =
    [(Quantization::Nf4, WeightFormat::Nf4), (Quantization::Int8, WeightFormat::Int8)];

/// The format that a config's `quantization` asks for.
pub fn weight_format(quantization: Option<Quantization>) -> Option<WeightFormat> {
    FORMATS.into_iter().find(|&(setting, _)| Some(setting) == quantization).map(|(_, format)| format)
}

/// The format of the frozen matrices of a model, whose `setting` is at `path` in the config.
///
/// One that is left open becomes that of the model's files, if bitsandbytes saved them.
pub(super) fn settle_format(
    setting: &mut Option<Quantization>,
    architecture: &Architecture,
    path: &str,
) -> Result<Option<WeightFormat>> {
    if let Some(FileEncoding::Bitsandbytes { format, .. }) = architecture.file_encoding {
        let (stored, _) = FORMATS.into_iter().find(|&(_, one)| one == format).expect("every format has a setting");
        if *setting.get_or_insert(stored) != stored {
            return Err(setting_error!(path, "the model's files are in {stored:?} already; leave this setting out"));
        }
    }
    if setting.is_some() {
        architecture.require_quantisable(path)?;
    }
    Ok(weight_format(*setting))
}

/// Refuses quantised weights where `grid` would split them, or where a server generates with weights of its own.
pub(super) fn check_quantization(grid: Grid, run: &Run, models: &Models) -> Result<()> {
    let of_reference = run.policy.reference_quantization.map(|_| "policy.reference_quantization".to_owned());
    if let Some(path) = &of_reference {
        if models.policy.network.lora.is_some() {
            let remedy = "set `policy.quantization`, which holds for both";
            return Err(setting_error!(path, "under LoRA the reference has the policy's weights; {remedy}"));
        }
        settle_format(&mut run.policy.reference_quantization.clone(), &models.policy.network.architecture, path)?;
    }
    if run.has_server() && models.policy.network.quantisation.is_some() {
        return Err(setting_error!(
            "policy.quantization",
            "a server would sample from other weights than are trained; generate here, or use unquantised weights"
        ));
    }
    let quantised = models.all().find(|model| model.network.quantisation.is_some());
    match quantised.map(|model| format!("{}.quantization", model.section)).or(of_reference) {
        Some(path) if grid.tensor_parallel > 1 || grid.generation_tensor_parallel > 1 => Err(setting_error!(
            path,
            "tensor parallelism cannot split quantised weights; divide them with `devices.shard_weights`"
        )),
        _ => Ok(()),
    }
}
