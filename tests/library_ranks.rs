//! Runs of several ranks with a test's own [`Library`]. The `tidepool` command lacks what a test registers, so each
//! rank is this test binary, started again for the same test.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use tidepool::prelude::{App, Config, Library, Setup};

use crate::support::{Ended, Trial};

/// In a rank's process: the trial's folder and its overrides, as JSON.
const TRIAL_VARIABLE: &str = "TIDEPOOL_TEST_TRIAL";

/// Starts the ranks of one test.
pub struct Launcher {
    test_name: &'static str,
}

/// Runs `body`, which is the whole of a test. In a process that its [`Launcher`] has started, runs that rank instead.
pub fn with_ranks(library: Library, body: impl FnOnce(&Launcher)) {
    if let Ok(trial) = std::env::var(TRIAL_VARIABLE) {
        return run_rank(&trial, &library);
    }
    // The closure's type is named `CRATE::PATH::{{closure}}`, where the path is the test's.
    let type_name = std::any::type_name_of_val(&body);
    let test_name = type_name.split_once("::").unwrap().1.trim_end_matches("::{{closure}}");
    body(&Launcher { test_name });
}

fn run_rank(trial: &str, library: &Library) {
    tidepool_torch::install_cpu_allocator();
    let (folder, overrides): (PathBuf, Vec<String>) = serde_json::from_str(trial).unwrap();
    let config = Config::from_file(&folder.join("config.ron"), &overrides).unwrap();
    let setup = Setup::with_library(&config, Some(&folder.join("out")), library).unwrap();
    tidepool::run(App::new().add_plugins(setup.plugins())).unwrap();
}

impl Launcher {
    /// Runs or resumes `trial` on `num_ranks` processes.
    #[track_caller]
    pub fn run(&self, trial: &Trial, num_ranks: usize) {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let overrides = [&trial.overrides[..], &["devices.timeout_s=120".into()]].concat();
        let start = |rank: usize| {
            Command::new(std::env::current_exe().unwrap())
                .args([self.test_name, "--exact"])
                .env(TRIAL_VARIABLE, serde_json::to_string(&(trial.folder.path(), &overrides)).unwrap())
                .env("RANK", rank.to_string())
                .env("LOCAL_RANK", rank.to_string())
                .env("WORLD_SIZE", num_ranks.to_string())
                .env("MASTER_ADDR", "127.0.0.1")
                .env("MASTER_PORT", port.to_string())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        };
        let ranks = Vec::from_iter((0..num_ranks).map(start));
        let outputs = Vec::from_iter(ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()));
        for output in outputs {
            Ended::from(output).said(0, &["1 passed"]);
        }
    }
}
