//! The files of one split of a data set, as the `datasets` library finds them on the hub or in a saved folder.

mod card;
mod file_types;
mod patterns;
mod saved;
mod splits;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::Result;
use tidepool_config::{Source, input_error, setting_error};
use tidepool_quote::{quote, shorten};

use self::card::Subset;
pub use self::saved::saved_data_files;
use crate::client::{DataRepository, HubSettings, Listing};
use crate::files::read_text;

const README: &str = "README.md";
/// Holds the same YAML as the top of the README, and overrides it.
const STANDALONE_CARD: &str = ".huggingface.yaml";

/// Each file's name, and its path in the cache. The commit is written back into `source`, which is at `setting`.
pub fn hub_data_files(id: &str, source: &mut Source, setting: &str) -> Result<Vec<(String, PathBuf)>> {
    let data_set = HubDataSet::open(id, source.revision.as_deref(), HubSettings::from_environment())?;
    source.revision = Some(data_set.repository.commit().into());
    data_set.fetch(source, setting)
}

/// One commit of a data set on the hub.
#[derive(Debug)]
struct HubDataSet {
    id: String,
    repository: DataRepository,
    /// The paths of all its files, sorted.
    files: Vec<String>,
    /// Whether `files` are only those that happen to be in the cache.
    may_be_partial: bool,
    /// The subsets that its card declares.
    subsets: Vec<Subset>,
}

impl HubDataSet {
    fn open(id: &str, revision: Option<&str>, settings: HubSettings) -> Result<Self> {
        let repository = DataRepository::open(id, revision.unwrap_or("main"), settings)?;
        let listing = repository.listing().cloned();
        let may_be_partial = listing.is_none();
        let mut listing = listing.unwrap_or_else(|| Listing {
            commit: repository.commit().into(),
            files: repository.downloaded_files(),
            subsets: None,
        });
        listing.files.sort();
        let subsets = read_card(id, &repository, &listing)?;
        Ok(Self { id: id.into(), repository, files: listing.files, may_be_partial, subsets })
    }

    /// Downloads the files that `source` asks for.
    fn fetch(&self, source: &Source, setting: &str) -> Result<Vec<(String, PathBuf)>> {
        let names = self.choose_files(source, setting);
        let names = if self.may_be_partial { self.accept_unlisted(names)? } else { names? };
        let mut files = Vec::new();
        for name in names {
            let path = self.repository.file(name)?.ok_or_else(|| {
                input_error!("the hub lists {} in {}, but does not serve it; check HF_ENDPOINT", quote(name), self.id)
            })?;
            files.push((name.to_owned(), path));
        }
        self.repository.remember_revision();
        Ok(files)
    }

    fn choose_files(&self, source: &Source, setting: &str) -> Result<Vec<&str>> {
        let data_files = Vec::from_iter(self.files.iter().map(String::as_str).filter(|file| file_types::is_data(file)));
        let subset = card::choose_subset(&self.subsets, source, setting)?;
        let unusable = |problem: String| setting_error!(setting, "cannot read {}: {problem}", self.id);
        if let Some(declared) = subset.and_then(|subset| subset.splits.as_ref()) {
            let names = Vec::from_iter(declared.iter().map(|split| split.name.as_str()));
            let split = &declared[choose_split(&names, source, setting)?];
            let files = patterns::resolve(&split.patterns, &data_files).map_err(unusable)?;
            return file_types::keep_declared(files).map_err(unusable);
        }
        let mut found = match (subset, source.subset.as_deref()) {
            (Some(subset), _) => splits::infer(&data_files, &subset.folder, source.split.as_deref()),
            (None, None | Some("default")) => splits::infer(&data_files, "", source.split.as_deref()),
            (None, Some(folder)) => splits::infer_in_folders_named(&data_files, folder, source.split.as_deref())
                .ok_or_else(|| {
                    let problem = format!("{} declares no subsets, and has no folder {}", self.id, quote(folder));
                    setting_error!(format!("{setting}.subset"), "{problem}; correct it or leave it out")
                })?,
        };
        if found.is_empty() {
            return Err(unusable(file_types::NO_DATA.into()));
        }
        let names = Vec::from_iter(found.iter().map(|(name, _)| name.as_str()));
        let (_, files) = found.swap_remove(choose_split(&names, source, setting)?);
        file_types::keep_commonest(files).map_err(unusable)
    }

    /// Checks, as far as can be, a choice that was made among the cached files for want of a listing.
    fn accept_unlisted<'a>(&self, choice: Result<Vec<&'a str>>) -> Result<Vec<&'a str>> {
        let doubt = format!("the hub is out of use, and the cache has no list of the files of {}", self.id);
        let names = choice.map_err(|error| error.context(format!("{doubt}, so only the cached ones count")))?;
        if let Some(shard) = splits::missing_shard(&names) {
            return Err(input_error!("{doubt}, and lacks {}; download the data set again", quote(&shard)));
        }
        tracing::warn!("{doubt}; the {} cached file(s) of the split are taken for all of it", names.len());
        Ok(names)
    }
}

/// The subsets that the card declares. The card's files are read only if the listing does not say.
fn read_card(id: &str, repository: &DataRepository, listing: &Listing) -> Result<Vec<Subset>> {
    let text_of = |name| match listing.has(name) {
        true => repository.file(name)?.map(|path| read_text(&path)).transpose(),
        false => Ok(None),
    };
    let damaged = |problem: String| input_error!("the card of {id} is not valid: {problem}; name a local copy's files");
    let standalone = text_of(STANDALONE_CARD)?.map(|yaml| card::configs_in(&yaml)).transpose().map_err(damaged)?;
    let configs = match standalone.flatten().or_else(|| listing.subsets.clone()) {
        Some(configs) => configs,
        None => {
            let readme = text_of(README)?.unwrap_or_default();
            card::configs_in(card::front_matter(&readme)).map_err(damaged)?.unwrap_or_default()
        }
    };
    configs.iter().map(Subset::parse).collect::<Result<_, _>>().map_err(damaged)
}

/// The index among `names` of the split that `source` asks for, or else of the usual one for its list.
fn choose_split(names: &[&str], source: &Source, setting: &str) -> Result<usize> {
    let wanted = match source.split.as_deref() {
        Some(split) => vec![split],
        None if setting.starts_with("data.eval") => vec!["test", "validation"],
        None => vec!["train"],
    };
    wanted.iter().find_map(|wanted| names.iter().position(|name| name == wanted)).ok_or_else(|| {
        let wanted = Vec::from_iter(wanted.iter().map(|name| quote(name))).join(" or ");
        let known = Vec::from_iter(names.iter().map(|name| shorten(name))).join(", ");
        setting_error!(format!("{setting}.split"), "the data set has no split {wanted}; it has {known}")
    })
}
