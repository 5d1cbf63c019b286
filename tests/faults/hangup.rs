//! A terminal that goes away, as when ssh drops.

use super::{holding_trial, stand_ins, start_and_hold};
use crate::ranks::on_ranks;
use crate::support::{Ended, Trial};

/// Runs `trial` behind `wrapper` on a terminal that closes in step 4.
fn hang_up(trial: &Trial, wrapper: &str) -> Ended {
    let shell = format!("set -- python3 {:?} {wrapper} \"$@\";", stand_ins().join("terminal.py"));
    let output = start_and_hold(trial, &shell).wait_with_output().unwrap();
    // The terminal may have closed in the middle of a character.
    let stdout = String::from_utf8_lossy(&output.stdout).as_bytes().into();
    std::process::Output { stdout, ..output }.into()
}

#[test]
fn a_hangup_saves_and_stops_one_rank_or_several() {
    for ranks in [1, 2] {
        let trial = on_ranks(holding_trial(), ranks);
        hang_up(&trial, "").said(75, &[]);
        assert_eq!(trial.checkpoints(), ["step_3"]);
        trial.launch().said(0, &["(step 3)"]);
        assert_eq!(trial.outcome().metrics.len(), 6);
    }
}

#[test]
fn under_nohup_the_run_goes_on() {
    for ranks in [1, 2] {
        let trial = on_ranks(holding_trial(), ranks);
        hang_up(&trial, "nohup").succeeded();
        assert_eq!(trial.checkpoints(), ["step_5"]);
    }
}
