//! Trials through the command.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::Result;
use tidepool::prelude::{App, Setup};

use super::Trial;

pub struct Ended {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ended {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: status.code().unwrap_or(-1), stdout: text(stdout), stderr: text(stderr) }
    }
}

impl Ended {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        self.said(0, &[])
    }

    #[track_caller]
    pub fn said(self, status: i32, words: &[&str]) -> Self {
        let text = format!("{}{}", self.stderr, self.stdout);
        assert!(
            self.status == status && words.iter().all(|word| text.contains(word)),
            "{}, {words:?}: {text}",
            self.status
        );
        self
    }
}

impl Trial {
    /// `tidepool run` into `out`, after the commands `shell`.
    pub fn command(&self, shell: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{shell} exec \"$@\""), "sh", env!("CARGO_BIN_EXE_tidepool")]);
        command.args(["run", "config.ron", "--out", "out"]).current_dir(self.folder.path());
        command.args(self.overrides.iter().flat_map(|setting| ["--set", setting]));
        command
    }

    pub fn launch(&self) -> Ended {
        self.command("").output().unwrap().into()
    }

    /// Runs a script of `tests/reference` in the trial's folder, and prints what it does.
    pub fn python(&self, script: &str, arguments: &[&str]) {
        let mut command = Command::new(super::fixture("../../x"));
        command
            .arg("python")
            .arg(super::fixture("../reference").join(script))
            .args(arguments)
            .env("TIDEPOOL_ENGINE", env!("CARGO_BIN_EXE_tidepool"))
            .current_dir(self.folder.path());
        eprint!("{}", Ended::from(command.output().unwrap()).succeeded().stdout);
    }

    /// Any other command line, in the trial's folder. Its words are separated by spaces.
    pub fn tidepool(&self, arguments: &str) -> Ended {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tidepool"));
        command.args(arguments.split(' ')).current_dir(self.folder.path()).output().unwrap().into()
    }
}

impl Trial {
    /// Writes `code` to `code.py`, and makes it the only reward, with any more `args`.
    pub fn python_reward(self, code: &str, args: &str) -> Self {
        std::fs::write(self.path("code.py"), code).unwrap();
        let setting = format!(r#"rewards=[(name: "python", args: (file: {:?}, {args}))]"#, self.path("code.py"));
        self.set(setting)
    }

    /// Runs with what `extend` adds to the library.
    pub fn run_with_library(
        &self,
        extend: impl FnOnce(&mut tidepool::Library),
        plugin: impl Fn(&mut App) + Send + Sync + 'static,
    ) -> Result<()> {
        let mut library = tidepool::Library::default();
        extend(&mut library);
        let setup = Setup::with_library(&self.config(), Some(&self.path("out")), &library)?;
        tidepool::run(App::new().add_plugins((setup.plugins(), plugin)))
    }
}

/// Whether `holds` comes true within half a minute.
pub fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    (0..1500).any(|_| {
        holds() || {
            std::thread::sleep(std::time::Duration::from_millis(20));
            false
        }
    })
}

/// The interpreter that has the other libraries.
pub fn peer_python() -> String {
    let output =
        Command::new(super::fixture("../../x")).args(["python", "-c", "import sys; print(sys.executable)"]).output();
    Ended::from(output.unwrap()).succeeded().stdout.trim().into()
}

/// Set in the process that [`run_test_again`] starts.
const INNER_TEST: &str = "TIDEPOOL_TEST_IS_INNER";

/// Runs `body`, which is the whole of a test, where no other test runs.
#[track_caller]
pub fn in_own_process(body: impl FnOnce()) {
    run_test_again(Command::new(std::env::current_exe().unwrap()), body);
}

/// The folder from which `python3` can import the torch that the tests are linked with.
pub fn torch_path() -> PathBuf {
    Path::new(&std::env::var_os("LIBTORCH").expect("./x sets it")).parent().unwrap().into()
}

/// Runs `body`, which is the whole of a test, where Python's workers can import torch.
#[track_caller]
pub fn with_torch_in_python(body: impl FnOnce()) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env("PYTHONPATH", torch_path());
    run_test_again(command, body);
}

/// A file of `tests/python`.
pub fn python_file(name: &str) -> PathBuf {
    super::fixture("../python").join(name)
}

/// Has `command`, which starts this test binary, run the test whose whole is `body`. None in that second process.
#[track_caller]
pub(super) fn run_test_again(mut command: Command, body: impl FnOnce()) -> Option<Ended> {
    if std::env::var_os(INNER_TEST).is_some() {
        tidepool_torch::install_cpu_allocator();
        body();
        return None;
    }
    // The closure's type is named `CRATE::PATH::{{closure}}`, where the path is the test's.
    let type_name = std::any::type_name_of_val(&body);
    let name = type_name.split_once("::").unwrap().1.trim_end_matches("::{{closure}}");
    command.args([name, "--exact", "--nocapture", "--include-ignored"]).env(INNER_TEST, "1");
    let ended = Ended::from(command.output().unwrap()).said(0, &["1 passed"]);
    eprint!("{}", ended.stderr);
    Some(ended)
}
