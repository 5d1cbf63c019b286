//! Keeps a launcher that restarts the command from beginning the run again in a new folder.

use anyhow::Result;
use tidepool_config::input_error;

/// Variables that are above 0 if the command has been or may be restarted, each with what it means.
///
/// torchrun counts restarts on each machine alone, so rank 0 may not know of one, but it does know that they are
/// allowed.
const RESTART_VARIABLES: [(&str, &str); 3] = [
    ("SLURM_RESTART_COUNT", "Slurm has requeued this job"),
    ("TORCHELASTIC_RESTART_COUNT", "torchrun has restarted this command"),
    ("TORCHELASTIC_MAX_RESTARTS", "torchrun may restart this command"),
];

/// Fails if this launch is, or may be followed by, a restart. Only a run with a named folder can be found again.
pub fn require_single_launch() -> Result<()> {
    let is_above_zero =
        |name: &str| std::env::var(name).is_ok_and(|count| count.parse::<u64>().is_ok_and(|count| count > 0));
    match RESTART_VARIABLES.into_iter().find(|(name, _)| is_above_zero(name)) {
        Some((name, meaning)) => Err(input_error!(
            "{meaning} ({name}), and with no `--out` a restart would train from the start in a new folder; \
             give `--out` the run's folder, which is under runs/ if it has begun"
        )),
        None => Ok(()),
    }
}
