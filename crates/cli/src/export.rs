//! `tidepool export`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use tidepool_launch::{ExportOptions, Library, export_with_library};

use crate::output::print_result;

/// A number format that an export can have.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Dtype {
    F32,
    Bf16,
}

#[derive(Args)]
pub struct ExportArgs {
    /// A checkpoint, or a run folder for its newest
    dir: PathBuf,
    /// The new folder
    #[arg(long, value_name = "OUT")]
    to: PathBuf,
    /// Add LoRA adapters to the base model's weights, and write a whole model
    #[arg(long)]
    merge: bool,
    /// Merge into the unquantised weights, and not into the quantised ones that the adapters were trained on
    #[arg(long, requires = "merge")]
    unquantized_base: bool,
    /// The number format of the weights
    #[arg(long, value_enum, ignore_case = true, default_value = "f32")]
    dtype: Dtype,
    /// The base model's folder, if it has moved since the run
    #[arg(long, value_name = "DIR")]
    base: Option<PathBuf>,
}

pub fn export(arguments: ExportArgs, library: &Library) -> Result<()> {
    let mut options = ExportOptions::default();
    options.merge = arguments.merge;
    options.unquantized_base = arguments.unquantized_base;
    options.bf16 = arguments.dtype == Dtype::Bf16;
    options.base_model = arguments.base;
    print_result(&export_with_library(&arguments.dir, &arguments.to, &options, library)?);
    Ok(())
}
