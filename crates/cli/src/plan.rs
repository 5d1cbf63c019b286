//! `tidepool plan`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use tidepool_config::input_error;
use tidepool_launch::{Library, PlanRequest, plan_and_publish};

use crate::config_args::ConfigArgs;
use crate::inspection::write_trace;
use crate::output::as_plain_text;

#[derive(Args)]
pub struct PlanArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// Plan for this kind of GPU, such as H100, 8xH100 or 16GiB [default: this machine's device]
    #[arg(long, value_name = "CARD")]
    devices: Option<String>,
    /// Also find the longest sequence that would fit
    #[arg(long)]
    longest_context: bool,
    /// The median length of completions, for the estimate of partial rollouts [default: an eighth of the limit]
    #[arg(long, value_name = "TOKENS")]
    median_length: Option<usize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write its snapshot, events and trace to this new folder, for `inspect` and `dashboard`
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

/// Prints the plan. A run that does not fit is still a plan that succeeded, so it is no error.
pub fn plan(arguments: PlanArgs, library: &Library) -> Result<()> {
    let config = arguments.config.load()?;
    let out = arguments.out.as_deref();
    if let Some(out) = out {
        create_empty_folder(out)?;
    }
    let request = PlanRequest {
        card: arguments.devices.as_deref(),
        out,
        finds_longest_context: arguments.longest_context,
        median_length: arguments.median_length,
    };
    let plan = plan_and_publish(&config, library, request)?;
    if let Some(out) = out {
        write_trace(out, &(0..=u64::MAX), &out.join("trace.json"))?;
    }
    let advice = plan.require_fit().err().map(|error| format!("\n{error}\n")).unwrap_or_default();
    let text = if arguments.json { format!("{:#}\n", plan.to_json()) } else { format!("{plan}{advice}") };
    let _ = write!(io::stdout(), "{}", as_plain_text(&text));
    Ok(())
}

fn create_empty_folder(out: &Path) -> Result<()> {
    if out.exists() && !out.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(input_error!("{} exists, and nothing is overwritten; give `--out` a new folder", out.display()));
    }
    std::fs::create_dir_all(out)
        .map_err(|error| input_error!("cannot create {}: {error}; give `--out` another folder", out.display()))
}
