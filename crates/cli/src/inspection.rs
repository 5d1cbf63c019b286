//! `tidepool inspect`, `compare`, `dashboard` and `trace`, and what `plan --out` writes.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};
use tidepool_config::input_error;
use tidepool_inspect::{Dashboard, Filter, Location, RunFiles};
use tidepool_world::ResourceKind;

use crate::output::print_result;

#[derive(Args)]
pub struct InspectArgs {
    /// A run folder, or one that `plan --out` wrote
    dir: PathBuf,
    /// Only these kinds of resource, such as weights,kv_cache
    #[arg(long, value_delimiter = ',')]
    kind: Vec<String>,
    /// Only those of these models, such as policy
    #[arg(long, value_delimiter = ',')]
    model: Vec<String>,
    /// Only what is in these places
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',')]
    location: Vec<Place>,
    /// How many of the latest moves to show
    #[arg(long, value_name = "N", default_value_t = 12)]
    moves: usize,
    /// A row for each resource
    #[arg(long, conflicts_with = "json")]
    each: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct CompareArgs {
    /// Run folders
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// Also show the last value of these metrics, such as rewards/boxed
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    metric: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Place {
    Device,
    Host,
    Disk,
}

pub fn inspect(InspectArgs { dir, kind, model, location, moves, each, json }: InspectArgs) -> Result<()> {
    let locations =
        location.into_iter().map(|place| [Location::Device, Location::Host, Location::Disk][place as usize]).collect();
    let mut snapshot = RunFiles::open(&dir)?.snapshot()?;
    Filter { kinds: kind, models: model, locations, moves }
        .apply(&mut snapshot, &Vec::from_iter(ResourceKind::BUILT_IN.iter().map(|kind| kind.0)))?;
    if json {
        crate::output::print_json(&serde_json::to_value(snapshot)?);
    } else {
        print_result(tidepool_inspect::tables(&snapshot, each).trim_end());
    }
    Ok(())
}

pub fn compare(CompareArgs { runs, metric, json }: CompareArgs) -> Result<()> {
    let runs = runs.iter().map(|folder| RunFiles::open(folder)).collect::<Result<Vec<_>>>()?;
    let comparison = tidepool_inspect::compare(&runs, &metric)?;
    if json {
        crate::output::print_json(&serde_json::to_value(comparison)?);
    } else {
        print_result(&comparison.to_string());
    }
    Ok(())
}

pub fn dashboard(dirs: Vec<PathBuf>, port: u16) -> Result<()> {
    let dashboard = Dashboard::bind(dirs, port)?;
    print_result(&format!("the dashboard is at http://{}/", dashboard.address()?));
    dashboard.serve()
}

/// `5`, `5-8`, or `5-` for all from there on.
pub fn parse_steps(text: &str) -> Result<RangeInclusive<u64>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first
        .parse()
        .ok()
        .zip(if last.is_empty() { Some(u64::MAX) } else { last.parse().ok() })
        .map(|(first, last)| first..=last);
    range.filter(|range| !range.is_empty()).ok_or("write a step, or a range such as 5-8".into())
}

pub fn write_trace(dir: &Path, steps: &RangeInclusive<u64>, to: &Path) -> Result<()> {
    let trace = tidepool_inspect::trace(&RunFiles::open(dir)?, steps)?;
    let write = |mut file: BufWriter<File>| {
        serde_json::to_writer(&mut file, &trace).map_err(Into::into).and_then(|()| file.flush())
    };
    File::create_new(to)
        .map(BufWriter::new)
        .and_then(write)
        .map_err(|error| input_error!("cannot write {}: {error}; give `--to` a new file", to.display()))
}
