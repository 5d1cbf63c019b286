//! Commands on the two stand-ins for a GPU, which docs/testing.md describes.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use super::process::run_test_again;
use super::{Ended, Trial};

/// What the mock prints for two accesses that nothing orders.
pub const RACE: &str = "mock GPU: race";

/// A stand-in for a GPU, with the variables that configure it.
#[derive(Clone)]
pub struct FakeGpu {
    folder: &'static str,
    variables: Vec<(String, String)>,
}

impl FakeGpu {
    /// Computes real values, and is strict about devices and streams.
    pub fn mock() -> Self {
        Self { folder: "mock", variables: Vec::new() }
    }

    /// Runs libtorch's real CUDA host code and allocator, and computes nothing.
    pub fn null() -> Self {
        Self { folder: "null", variables: Vec::new() }
    }

    pub fn with(mut self, variable: &str, value: impl ToString) -> Self {
        self.variables.push((variable.into(), value.to_string()));
        self
    }

    /// A command that starts `program` on this GPU.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.script("run");
        command.arg(program);
        command
    }

    /// A command that makes deliberate mistakes on this GPU, and succeeds if each is caught.
    pub fn controls(&self) -> Command {
        self.script("controls")
    }

    fn script(&self, name: &str) -> Command {
        let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let mut command = Command::new(super::fixture("../gpu").join(self.folder).join(name));
        command.env("LIBTORCH", env!("LIBTORCH"));
        // What the product remembers of a stand-in must not reach the developer's own cache.
        command.env("XDG_CACHE_HOME", scratch.join("cache"));
        command.env_remove("CUDA_VISIBLE_DEVICES").envs(self.variables.iter().cloned());
        command
    }

    /// Runs `body`, which is the whole of a test, on this GPU. For that it starts the test again in another process.
    #[track_caller]
    pub fn run_test(&self, body: impl FnOnce()) {
        if let Some(ended) = run_test_again(self.command(std::env::current_exe().unwrap()), body) {
            assert!(!ended.stderr.contains(RACE), "{}", ended.stderr);
        }
    }

    /// `tidepool`, with `arguments`.
    pub fn tidepool(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_tidepool"));
        command.args(arguments);
        command
    }
}

impl Trial {
    /// `tidepool run` into `out`, on `gpu`.
    pub fn command_on(&self, gpu: &FakeGpu) -> Command {
        let mut command = gpu.tidepool(&["run", "config.ron", "--out", "out", "--set", "devices.kind=Cuda"]);
        command.args(self.overrides.iter().flat_map(|setting| ["--set", setting])).current_dir(self.folder.path());
        command
    }

    /// Runs that command to its end. A race fails the test, however the run ended.
    #[track_caller]
    pub fn launch_on(&self, gpu: &FakeGpu) -> Ended {
        let ended = Ended::from(self.command_on(gpu).output().unwrap());
        assert!(!ended.stderr.contains(RACE), "{}", ended.stderr);
        ended
    }
}
