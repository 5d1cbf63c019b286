//! A launcher that starts the same command again.

use std::process::Command;

use super::launch_after;
use crate::support::{Ended, Trial};

fn launch_without_out(trial: &Trial, variables: &[(&str, &str)]) -> Ended {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidepool"));
    command.args(["run", "config.ron"]).args(trial.overrides.iter().flat_map(|setting| ["--set", setting]));
    command.envs(variables.iter().copied()).current_dir(trial.folder.path()).output().unwrap().into()
}

#[test]
fn a_restart_with_no_out_is_refused_and_one_with_it_resumes() {
    let trial = Trial::new("llama");
    let counts = ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"];
    launch_without_out(&trial, &counts.map(|name| (name, "0"))).succeeded();
    for name in counts {
        launch_without_out(&trial, &[(name, "1")]).said(2, &[name, "give `--out`"]);
    }
    trial.run_until(1);
    launch_after(&trial, "export SLURM_RESTART_COUNT=1;").said(0, &["(step 1)"]);

    let trial = trial.set("devices.ranks=2");
    launch_without_out(&trial, &[("SLURM_RESTART_COUNT", "1")]).said(2, &["give `--out`"]);
    assert!(trial.path("runs/1").exists() && !trial.path("runs/2").exists());
}
