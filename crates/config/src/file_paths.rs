//! Makes the paths in a run absolute, so that the run folder's copy of the config works from anywhere.

use std::path::{Path, PathBuf};

use crate::{Resume, Run, setting_error};

/// Resolves each path in `run` against the folder that `base_of` gives for its setting.
pub(crate) fn make_absolute<'a>(run: &mut Run, base_of: impl Fn(&str) -> &'a Path) -> anyhow::Result<()> {
    let resolve = |setting: &str, path: &Path| {
        let path = absolute(path, base_of(setting))
            .map_err(|error| setting_error!(setting, "cannot resolve `{}`: {error}", path.display()))?;
        path.into_os_string()
            .into_string()
            .map_err(|path| setting_error!(setting, "{path:?} is not valid UTF-8; move or rename it"))
    };

    for (section, model, _) in run.models_mut().into_iter().filter(|(_, model, _)| !model.is_empty()) {
        let setting = format!("{section}.model");
        let looks_like_path = ["./", "../", "/", "~/"].iter().any(|start| model.starts_with(start));
        if looks_like_path || base_of(&setting).join(&model).is_dir() {
            *model = resolve(&setting, model.as_ref())?;
        }
    }
    for (list, sources) in run.data.lists_mut() {
        for (index, source) in sources.iter_mut().enumerate().filter(|(_, source)| source.is_local()) {
            source.path = resolve(&format!("{list}[{index}].path"), source.path.as_ref())?;
        }
    }
    let rewards =
        run.rewards.iter_mut().enumerate().map(|(index, reward)| (format!("rewards[{index}]"), &mut reward.args));
    let environment = run.environment.as_mut().map(|one| ("environment".into(), &mut one.args));
    let agent = run.agent.as_mut().map(|one| ("agent".into(), &mut one.args));
    let algorithm = run.algorithm.programmable_parts_mut().map(|(setting, part)| (setting.into(), &mut part.args));
    for (part, args) in rewards.chain(environment).chain(agent).chain(algorithm) {
        args.change_text("file", |file| resolve(&format!("{part}.args.file"), file.as_ref()))?;
    }
    let checkpoint = match &mut run.checkpoint.resume {
        Resume::From(path) | Resume::Branch(path) => Some(path),
        Resume::Auto | Resume::Never => None,
    };
    for (setting, path) in [
        ("policy.lora.adapter", run.policy.lora.as_mut().and_then(|lora| lora.adapter.as_mut())),
        ("policy.reference", run.policy.reference.as_mut()),
        ("critic.lora.adapter", run.critic.as_mut().and_then(|critic| critic.lora.as_mut()?.adapter.as_mut())),
        ("data.chat_template", run.data.chat_template.as_mut()),
        ("devices.spill_folder", run.devices.spill_folder.as_mut()),
        ("vllm.folder", run.vllm.as_mut().and_then(|vllm| vllm.folder.as_mut())),
        ("checkpoint.resume", checkpoint),
    ] {
        if let Some(path) = path {
            *path = resolve(setting, path)?.into();
        }
    }
    Ok(())
}

fn absolute(path: &Path, base: &Path) -> std::io::Result<PathBuf> {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(below_home), Some(home)) => std::path::absolute(home.join(below_home)),
        _ => std::path::absolute(base.join(path)),
    }
}
