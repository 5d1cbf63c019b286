//! How much more of the host's memory this process can take.

use std::fs::read_to_string;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The kernel's `MemAvailable`, or less if a cgroup of this process, or an ancestor of one, has less room left.
pub fn available_memory_bytes() -> Result<u64> {
    available_memory_bytes_under(Path::new("/"))
}

/// [`available_memory_bytes`] according to the `proc` and `sys` folders in `root`.
pub fn available_memory_bytes_under(root: &Path) -> Result<u64> {
    Ok(tightest_limit(root)?.0)
}

/// A name for the pool of host memory that this process draws on. Processes under one limit get the same name.
pub fn host_memory_id() -> String {
    let cgroup = tightest_limit(Path::new("/")).ok().and_then(|(_, folder)| folder?.metadata().ok());
    // Containers see different cgroups at one path, but not with one inode.
    cgroup.map_or("host".into(), |cgroup| format!("cgroup {}", cgroup.ino()))
}

/// The least room that is left, and the folder of the cgroup whose limit leaves it, unless that is the machine's.
fn tightest_limit(root: &Path) -> Result<(u64, Option<PathBuf>)> {
    let path = root.join("proc/meminfo");
    let meminfo = read_to_string(&path).with_context(|| format!("could not read {}", path.display()))?;
    let kibibytes =
        field(&meminfo, "MemAvailable:").with_context(|| format!("{} has no MemAvailable", path.display()))?;
    let rooms = HIERARCHIES.iter().flat_map(|hierarchy| {
        hierarchy.folders(root).into_iter().filter_map(|folder| Some((hierarchy.room_bytes(&folder)?, Some(folder))))
    });
    Ok(rooms.fold((kibibytes * 1024, None), Ord::min))
}

/// The names that one version of cgroups uses.
struct Hierarchy {
    file_system: &'static str,
    /// The controller's name in `/proc/self/cgroup` and in the mount's options. Version 2 names none.
    controller: &'static str,
    limit_files: &'static [&'static str],
    usage_file: &'static str,
    /// The fields of `memory.stat` that count file cache. They leave out tmpfs, which cannot be dropped.
    reclaimable_fields: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        file_system: "cgroup",
        controller: "memory",
        limit_files: &["memory.limit_in_bytes"],
        usage_file: "memory.usage_in_bytes",
        reclaimable_fields: ["total_active_file", "total_inactive_file"],
    },
    Hierarchy {
        file_system: "cgroup2",
        controller: "",
        // Above `high` a process is not killed, but is throttled to a crawl.
        limit_files: &["memory.max", "memory.high"],
        usage_file: "memory.current",
        reclaimable_fields: ["active_file", "inactive_file"],
    },
];

impl Hierarchy {
    /// The folders of this process's cgroup and of the ancestors that it can see.
    fn folders(&self, root: &Path) -> Vec<PathBuf> {
        let [groups, mounts] = ["cgroup", "mountinfo"].map(|file| read_or_empty(&root.join("proc/self").join(file)));
        let own_group = groups.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            self.is_among(controllers).then_some(Path::new(group))
        });
        let mut folders = Vec::new();
        for (top_group, mount_point) in mounts.lines().filter_map(|line| self.mount(line)) {
            // A container often mounts its own cgroup as the top, which then counts even if the paths do not match.
            let below_top = own_group.and_then(|group| group.strip_prefix(top_group).ok()).unwrap_or(Path::new(""));
            let top_folder = root.join(mount_point.trim_start_matches('/'));
            folders.extend(below_top.ancestors().map(|group| top_folder.join(group)));
        }
        folders
    }

    /// The cgroup that a line of `mountinfo` mounts and where, if it is one of this hierarchy.
    fn mount<'a>(&self, line: &'a str) -> Option<(&'a str, &'a str)> {
        let (place, source) = line.split_once(" - ")?;
        let mut place = place.split(' ');
        let mut source = source.split(' ');
        let file_system = source.next()?;
        let options = source.nth(1)?;
        let is_ours = file_system == self.file_system && (self.controller.is_empty() || self.is_among(options));
        let top_group = place.nth(3)?;
        let mount_point = place.next()?;
        is_ours.then_some((top_group, mount_point))
    }

    fn is_among(&self, names: &str) -> bool {
        names.split(',').any(|name| name == self.controller)
    }

    /// The bytes that the cgroup in `folder` has left, or None if it has no limit.
    fn room_bytes(&self, folder: &Path) -> Option<u64> {
        let number = |file: &str| read_or_empty(&folder.join(file)).trim().parse::<u64>().ok();
        let stat = read_or_empty(&folder.join("memory.stat"));
        // Only version 1 tells the limits of ancestors that are out of sight.
        let inherited = field(&stat, "hierarchical_memory_limit");
        let limit = self.limit_files.iter().filter_map(|file| number(file)).chain(inherited).min()?;
        let reclaimable = self.reclaimable_fields.iter().filter_map(|name| field(&stat, name)).sum();
        Some(limit.saturating_sub(number(self.usage_file).unwrap_or(0).saturating_sub(reclaimable)))
    }
}

fn read_or_empty(path: &Path) -> String {
    read_to_string(path).unwrap_or_default()
}

/// The number that follows `name` at the start of a line.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}
