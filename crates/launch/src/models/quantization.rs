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
    *setting = setting.or(stored_format(architecture));
    require_possible(*setting, architecture, path)?;
    Ok(weight_format(*setting))
}

fn stored_format(architecture: &Architecture) -> Option<Quantization> {
    let Some(FileEncoding::Bitsandbytes { format, .. }) = architecture.file_encoding else { return None };
    FORMATS.into_iter().find(|&(_, one)| one == format).map(|(setting, _)| setting)
}

fn require_possible(setting: Option<Quantization>, architecture: &Architecture, path: &str) -> Result<()> {
    if weight_format(setting).is_none() {
        return Ok(());
    }
    if let Some(stored) = stored_format(architecture).filter(|&stored| Some(stored) != setting) {
        return Err(setting_error!(path, "the model's files are in {stored:?} already; leave this setting out"));
    }
    architecture.require_quantisable(path)
}

/// Refuses quantised weights where `grid` would split them, or where a server generates with weights of its own.
pub(super) fn check_quantization(grid: Grid, run: &Run, models: &Models) -> Result<()> {
    let of_reference =
        weight_format(run.policy.reference_quantization).map(|_| "policy.reference_quantization".to_owned());
    if let Some(path) = &of_reference {
        if models.policy.network.lora.is_some() {
            let remedy = "set `policy.quantization`, which holds for both";
            return Err(setting_error!(path, "under LoRA the reference has the policy's weights; {remedy}"));
        }
        require_possible(run.policy.reference_quantization, &models.policy.network.architecture, path)?;
    }
    if run.has_server() && models.policy.network.weight_format.is_some() {
        return Err(setting_error!(
            "policy.quantization",
            "a server would sample from other weights than are trained; generate here, or set this to `Off`"
        ));
    }
    let quantised = models.all().find(|model| model.network.weight_format.is_some());
    match quantised.map(|model| format!("{}.quantization", model.section)).or(of_reference) {
        Some(path) if grid.tensor_parallel > 1 || grid.generation_tensor_parallel > 1 => Err(setting_error!(
            path,
            "tensor parallelism cannot split quantised weights; divide them with `devices.shard_weights`"
        )),
        _ => Ok(()),
    }
}
