//! The README and the tutorial are followed word for word, with a tiny model in SmolLM2's place. Links are checked.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use regex::Regex;

use crate::hub::download;
use crate::support::*;

const MODEL_IN_CACHE: &str = "models--HuggingFaceTB--SmolLM2-135M-Instruct";
/// These build and install what the test is already running.
const BUILD_COMMANDS: [&str; 3] = ["python3 -m venv ", "pip install .", "./x test"];
const SERVE_ADDRESS: &str = "http://127.0.0.1:8000";

/// Someone who follows a page, in an empty folder.
struct Reader {
    trial: Trial,
    servers: Vec<Child>,
    /// Where the last server listens. The page's own port may be taken on this machine.
    served_at: Option<String>,
    num_commands: usize,
}

impl Reader {
    fn new() -> Self {
        let trial = Trial::new("qwen2");
        let read = |entry: std::io::Result<fs::DirEntry>| {
            let entry = entry.unwrap();
            (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
        };
        download(&trial, MODEL_IN_CACHE, &Vec::from_iter(fs::read_dir(model_folder("qwen2")).unwrap().map(read)));
        fs::create_dir(trial.path("work")).unwrap();
        Self { trial, servers: Vec::new(), served_at: None, num_commands: 0 }
    }

    fn follow(&mut self, page: &str) {
        // A config that names no file is shown before the command that writes its data, so it is run last.
        let mut unnamed_configs = Vec::new();
        for (language, code) in code_blocks(page) {
            let first_line = code.lines().next().unwrap();
            let file_name = first_line.strip_prefix("# ").or(first_line.strip_prefix("// "));
            match (language, file_name) {
                ("text", _) => {}
                ("sh", _) => code.replace("\\\n", "").lines().for_each(|line| self.type_in(line)),
                ("ron" | "python", Some(name)) => self.save(name, code),
                ("ron", None) => unnamed_configs.push(code),
                ("python", None) => {
                    self.save("script.py", code);
                    self.type_in("python3 -B script.py");
                }
                _ => panic!("this test cannot run a block of {language:?}"),
            }
        }
        for config in unnamed_configs {
            self.save("shown.ron", config);
            self.type_in("tidepool run shown.ron");
        }
    }

    fn save(&self, name: &str, text: &str) {
        fs::write(self.trial.path("work").join(name), text).unwrap();
    }

    fn type_in(&mut self, line: &str) {
        let line = line.split(" # ").next().unwrap().trim().replace("./x run", "tidepool run");
        if BUILD_COMMANDS.iter().any(|command| line.starts_with(command)) {
            return;
        }
        self.num_commands += 1;
        let line = match Vec::from_iter(line.split(' '))[..] {
            ["tidepool", "serve" | "dashboard", ..] => return self.start_server(&line),
            // Two steps try all that more would.
            ["tidepool", "run", ..] => format!("{line} --set steps=2"),
            // It needs a terminal, which `script` provides.
            ["tidepool", "top", ..] => format!("(sleep 1; echo q) | script --quiet --return -c '{line}' /dev/null"),
            ["curl", ..] => {
                assert!(line.contains(SERVE_ADDRESS), "{line}");
                line.replace(SERVE_ADDRESS, self.served_at.as_ref().unwrap()) + " --noproxy '*'"
            }
            _ => line,
        };
        let ended = Ended::from(self.shell(&line).output().unwrap());
        assert_eq!(ended.status, 0, "`{line}` failed: {}{}", ended.stdout, ended.stderr);
    }

    fn start_server(&mut self, line: &str) {
        let line = format!("exec {} --port 0", line.replace(" --port 8000", ""));
        let mut server = self.shell(&line).stdout(Stdio::piped()).spawn().unwrap();
        let mut greeting = String::new();
        BufReader::new(server.stdout.take().unwrap()).read_line(&mut greeting).unwrap();
        self.servers.push(server);
        let address = Regex::new(r"http://127\.0\.0\.1:\d+").unwrap().find(&greeting);
        self.served_at = Some(address.unwrap_or_else(|| panic!("`{line}` did not start")).as_str().into());
    }

    fn shell(&self, line: &str) -> Command {
        let binary = Path::new(env!("CARGO_BIN_EXE_tidepool"));
        let search_path = format!("{}:{}", binary.parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut shell = Command::new("sh");
        shell.args(["-c", line]).current_dir(self.trial.path("work")).env("PATH", search_path);
        shell.env("HF_HUB_CACHE", self.trial.path("hub")).env("HF_HUB_OFFLINE", "1");
        shell.env("PYTHONPATH", repository().join("python")).env("TIDEPOOL_ENGINE", binary);
        shell.env("XDG_CACHE_HOME", self.trial.path("cache"));
        shell
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        for server in &mut self.servers {
            server.kill().and_then(|()| server.wait()).unwrap();
        }
    }
}

fn repository() -> PathBuf {
    fixture("../..").canonicalize().unwrap()
}

/// The language and the text of each fenced block.
fn code_blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
}

fn prose(page: &Path) -> String {
    let text = fs::read_to_string(page).unwrap();
    Regex::new(r"(?ms)^ *```.*?^ *```").unwrap().replace_all(&text, "").into()
}

/// The anchor of each heading, as GitHub makes it.
fn anchors(page: &Path) -> BTreeSet<String> {
    let is_kept = |letter: &char| letter.is_alphanumeric() || " -_".contains(*letter);
    let anchor = |line: &str| {
        let title = line.trim_start_matches('#').trim().to_lowercase();
        String::from_iter(title.chars().filter(is_kept)).replace(' ', "-")
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_command_and_config_in_the_readme_works() {
    let mut reader = Reader::new();
    reader.follow(include_str!("../README.md"));
    assert!(reader.num_commands >= 15 && reader.trial.path("work/my-model/config.json").exists());
}

#[test]
fn every_command_and_config_in_the_tutorial_works() {
    let mut reader = Reader::new();
    reader.follow(include_str!("../docs/tutorial.md"));
    assert!(reader.num_commands >= 12 && reader.trial.path("work/runs/grpo/model/config.json").exists());
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page() {
    let root = repository();
    let in_docs = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let manual = Vec::from_iter(in_docs.filter(|path| path.extension().is_some_and(|extension| extension == "md")));
    let others = ["README.md", "CHANGELOG.md", "tests/gpu/mock/README.md", "tests/gpu/null/README.md"];
    let inline_code = Regex::new("`[^`\n]*`").unwrap();
    let link = Regex::new(r"\]\(([^)#\s]*)(?:#([^)]*))?\)").unwrap();

    let mut broken = Vec::new();
    for page in manual.iter().cloned().chain(others.map(|name| root.join(name))) {
        let text = inline_code.replace_all(&prose(&page), "code").into_owned();
        for found in link.captures_iter(&text).filter(|found| !found[1].contains("://")) {
            let target = if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            let has_anchor = |anchor: regex::Match<'_>| anchors(&target).contains(anchor.as_str());
            if !target.exists() || !found.get(2).is_none_or(has_anchor) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
        }
    }
    assert_eq!(broken, Vec::<String>::new());

    let (_, contents) = include_str!("../README.md").split_once("## Manual").unwrap();
    for page in &manual {
        assert!(contents.contains(&format!("({})", page.strip_prefix(&root).unwrap().display())), "{page:?}");
    }
}
