//! How a model's files hold its matrices, where `config.json` says that they are quantised.

use anyhow::Result;
use serde_json::Value;
use tidepool_config::input_error;
use tidepool_torch::WeightFormat;

use crate::outline::Outline;

/// A way of storing weights in fewer bits than bf16 has.
#[derive(Debug, Clone)]
pub enum FileEncoding {
    /// Eight bits for each weight. They are widened as they are loaded.
    Fp8 {
        /// How many rows and columns share a scale.
        block: [usize; 2],
    },
    /// Four bits for each weight, and a power of two for every 32. They are widened as they are loaded.
    Mxfp4,
    /// As bitsandbytes saves them. Frozen weights keep their codes.
    Bitsandbytes {
        /// The format of the matrices that are quantised.
        format: WeightFormat,
        /// The modules that are not. Each is a whole name, or some neighbouring parts of one.
        skipped_modules: Vec<String>,
    },
}

impl FileEncoding {
    /// Reads the `quantization_config` of a model with `outline`.
    pub(crate) fn read(settings: &Value, outline: &Outline) -> Result<Self> {
        // The first releases of bitsandbytes' config had no `quant_method`.
        let has_bitsandbytes_keys = settings.get("load_in_4bit").or(settings.get("load_in_8bit")).is_some();
        match settings["quant_method"].as_str() {
            Some("mxfp4") => Ok(Self::Mxfp4),
            Some("fp8") => read_fp8(settings),
            Some("bitsandbytes") | None if has_bitsandbytes_keys => read_bitsandbytes(settings, outline),
            _ => Err(input_error!(
                "weights quantised by the method {} cannot be trained; \
                 use an unquantised, `bitsandbytes`, `fp8` or `mxfp4` release",
                settings["quant_method"]
            )),
        }
    }

    /// Whether the model's makers have kept the parameter `name` from being quantised.
    pub(crate) fn skips(&self, name: &str) -> bool {
        let Self::Bitsandbytes { skipped_modules, .. } = self else { return false };
        let between_dots = format!(".{name}.");
        skipped_modules.iter().any(|module| between_dots.contains(&format!(".{module}.")))
    }
}

fn read_fp8(settings: &Value) -> Result<FileEncoding> {
    match serde_json::from_value::<Option<[usize; 2]>>(settings["weight_block_size"].clone()) {
        Ok(None) => Ok(FileEncoding::Fp8 { block: [usize::MAX; 2] }),
        Ok(Some(block)) if !block.contains(&0) => Ok(FileEncoding::Fp8 { block }),
        _ => Err(input_error!("config.json: `weight_block_size` must be two positive numbers")),
    }
}

fn read_bitsandbytes(settings: &Value, outline: &Outline) -> Result<FileEncoding> {
    let format = if settings["load_in_8bit"] == true {
        WeightFormat::Int8
    } else if settings["bnb_4bit_quant_type"] == "nf4" {
        WeightFormat::Nf4
    } else {
        return Err(input_error!(
            "config.json: `bnb_4bit_quant_type` is not \"nf4\", and FP4 is not supported; use the unquantised release"
        ));
    };
    let skipped: Option<Vec<String>> = serde_json::from_value(settings["llm_int8_skip_modules"].clone())
        .map_err(|_| input_error!("config.json: `llm_int8_skip_modules` must be a list of names"))?;
    let skipped_modules = skipped.into_iter().flatten().filter_map(|module| outline.own_name(&module)).collect();
    Ok(FileEncoding::Bitsandbytes { format, skipped_modules })
}
