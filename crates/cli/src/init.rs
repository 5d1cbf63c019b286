//! `tidepool init`: a recipe with its files, to start from.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use tidepool_config::{BUILTIN_PREFIX, input_error, unknown_name};
use tidepool_dataset::BUILTIN_FILES;

macro_rules! embed {
    ($folder:literal, $suffix:literal: $($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../assets/", $folder, "/", $name, $suffix)))),*]
    };
}

const RECIPES: &[(&str, &str)] = embed!(
    "configs", ".ron":
    "agent", "async", "custom", "dapo", "distill", "dpo", "experts", "experts_node", "grpo", "gsm8k", "gspo", "hybrid",
    "lora", "node", "ppo", "rloo", "sft", "shapes", "slurm", "sums", "tools", "vllm"
);
const PYTHON_FILES: &[(&str, &str)] = embed!("python", "": "agent.py", "calculator.py", "reward.py");

/// Writes the files into `folder`, unless one of them is there already. Returns what to tell the user.
pub fn init(recipe: &str, folder: &Path) -> Result<String> {
    let Some(&(_, text)) = RECIPES.iter().find(|(name, _)| *name == recipe) else {
        return Err(input_error!(
            "{}",
            unknown_name("recipe", recipe, &Vec::from_iter(RECIPES.iter().map(|(name, _)| *name)))
        ));
    };
    let data =
        BUILTIN_FILES.iter().map(|&(name, contents)| (name.into(), name.trim_start_matches(BUILTIN_PREFIX), contents));
    let code = PYTHON_FILES.iter().map(|&(name, contents)| (format!("../python/{name}"), name, contents));
    let mut text = text.to_owned();
    let mut files = Vec::new();
    for (written, name, contents) in data.chain(code) {
        if text.contains(&written) {
            text = text.replace(&written, name);
            files.push((folder.join(name), contents));
        }
    }
    let config = folder.join(format!("{recipe}.ron"));
    // Recipes share their data.
    files.retain(|(path, contents)| !fs::read(path).is_ok_and(|found| found == contents.as_bytes()));
    files.push((config.clone(), &text));
    if let Some((path, _)) = files.iter().find(|(path, _)| path.symlink_metadata().is_ok()) {
        return Err(input_error!(
            "{} exists, and nothing is overwritten; move it, or give `--dir` another folder",
            path.display()
        ));
    }
    for (path, contents) in &files {
        let write = || {
            path.parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| File::create_new(path)?.write_all(contents.as_bytes()))
        };
        write()
            .map_err(|error| input_error!("cannot write {}: {error}; give `--dir` another folder", path.display()))?;
    }
    let listed = String::from_iter(files.iter().map(|(path, _)| format!("wrote {}\n", path.display())));
    Ok(format!("{listed}`tidepool run {}` trains with it", config.display()))
}
