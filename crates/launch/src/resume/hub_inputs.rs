//! Lets a run resume when an input from the hub is the same, and only the choice of its files has been corrected.
//!
//! A commit cannot change, but an input's checksum covers the files that were chosen from it. So a run records which
//! rules chose them. Under the same rules checksums must be equal, and under other rules the commits.

use tidepool_checkpoint::Fingerprints;
use tidepool_config::{HUB_PREFIX, Run, Source};

/// The name of the fingerprint that says by which rules the files of hub inputs were chosen.
pub const HUB_RULES: &str = "hub_rules";
/// Raise it with any change that makes a commit resolve to other files.
const VERSION: &str = "1";

/// The fingerprint [`HUB_RULES`], if `run` takes anything from the hub.
pub fn hub_rules(run: &Run) -> Option<(String, String)> {
    let has_hub_data = run.data.lists().iter().flat_map(|(_, sources)| *sources).any(is_on_hub);
    (has_hub_data || !pinned_models(run).is_empty()).then(|| (HUB_RULES.into(), VERSION.into()))
}

/// If the checksum of `input` may differ from the recorded one because the rules do, what to tell the user.
pub fn correction(input: &str, recorded: &Run, recorded_inputs: &Fingerprints, run: &Run) -> Option<String> {
    if recorded_inputs.get(HUB_RULES).is_some_and(|version| version == VERSION) {
        return None;
    }
    let note = format!("`{input}` is at the same hub commit, from which other files are now chosen");
    if let Some(model) = pinned_models(run).into_iter().find(|model| model.setting == input) {
        return pinned_models(recorded).contains(&model).then_some(note);
    }
    let sources = sources_behind(input, run);
    if sources != sources_behind(input, recorded) || !sources.iter().any(|source| is_on_hub(source)) {
        return None;
    }
    // One checksum covers all the sources of a list.
    let has_local_files = sources.iter().any(|source| source.is_local());
    Some(if has_local_files { format!("{note}, or else its local files have changed") } else { note })
}

#[derive(PartialEq)]
struct PinnedModel {
    setting: String,
    id: String,
    commit: String,
}

/// Once a run is set up, its hub models have their commit as their revision, and its folders have none.
fn pinned_models(run: &Run) -> Vec<PinnedModel> {
    let pinned = |(section, id, revision): (&str, &mut String, &mut Option<String>)| {
        Some(PinnedModel { setting: format!("{section}.model"), id: id.clone(), commit: revision.clone()? })
    };
    run.clone().models_mut().into_iter().filter_map(pinned).collect()
}

/// The sources whose files the fingerprint `input` covers.
pub(super) fn sources_behind<'a>(input: &str, run: &'a Run) -> Vec<&'a Source> {
    let holds_out_training_rows = input == "data.eval" && run.data.eval_fraction > 0.0;
    let is_covered = |list: &str| list == input || (holds_out_training_rows && list == "data.train");
    run.data.lists().into_iter().filter(|(list, _)| is_covered(list)).flat_map(|(_, sources)| sources).collect()
}

fn is_on_hub(source: &Source) -> bool {
    source.path.starts_with(HUB_PREFIX)
}
