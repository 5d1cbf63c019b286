//! The table that `tidepool eval` prints.

use indexmap::{IndexMap, IndexSet};
use serde_json::{Map, Value};

use tidepool_launch::REWARD_PREFIX;

/// The figures of each source, by name.
pub type Sources = IndexMap<String, Map<String, Value>>;

/// The headings that are not a reward's, but for those with a k in them.
const FIXED_HEADINGS: [&str; 6] = ["run", "source", "rows", "reward", "accuracy", "loss"];

/// A line for each source of each run. The lines of one source are together, and one run alone goes unnamed.
pub fn table(runs: &IndexMap<String, Sources>) -> String {
    let all_figures = runs.values().flat_map(IndexMap::values);
    let mut columns = IndexSet::<&str>::from_iter(all_figures.flat_map(Map::keys).map(String::as_str));
    columns.sort_by_cached_key(|name| place(name));
    let names_runs = runs.len() > 1;

    let mut header = Vec::from_iter(names_runs.then(|| "run".to_owned()));
    header.push("source".into());
    header.extend(columns.iter().map(|name| heading(name).to_owned()));
    let mut lines = vec![header];
    for source in IndexSet::<&String>::from_iter(runs.values().flat_map(IndexMap::keys)) {
        for (run, sources) in runs {
            let Some(figures) = sources.get(source) else { continue };
            let mut line = Vec::from_iter(names_runs.then(|| run.clone()));
            line.push(source.clone());
            line.extend(columns.iter().map(|&name| cell(figures.get(name))));
            lines.push(line);
        }
    }
    tidepool_inspect::table(&lines)
}

/// Each reward's own column comes after those that sum up.
fn place(name: &str) -> usize {
    let usual = FIXED_HEADINGS.iter().position(|&fixed| fixed == name);
    usual.unwrap_or(FIXED_HEADINGS.len() + usize::from(name.starts_with(REWARD_PREFIX)))
}

/// A reward goes by its name, unless another column does.
fn heading(name: &str) -> &str {
    name.strip_prefix(REWARD_PREFIX).filter(|reward| !FIXED_HEADINGS.contains(reward)).unwrap_or(name)
}

fn cell(figure: Option<&Value>) -> String {
    match figure {
        None => "-".into(),
        Some(count) if count.is_u64() => count.to_string(),
        Some(mean) => format!("{:.3}", mean.as_f64().unwrap_or(f64::NAN)),
    }
}
