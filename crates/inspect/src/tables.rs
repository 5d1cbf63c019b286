//! `tidepool inspect`.

use anyhow::Result;
use indexmap::IndexMap;
use tidepool_config::{ByteSize, input_error, unknown_name};

use crate::moves::list_names;
use crate::{Device, Location, Resource, Snapshot, plain, table};

/// Which resources and moves are shown. An empty list lets everything through.
#[derive(Debug, Default)]
pub struct Filter {
    /// The kinds of resource to show, such as `weights`.
    pub kinds: Vec<String>,
    /// The models to show, such as `policy`.
    pub models: Vec<String>,
    /// Where a resource is, or where a move starts or ends.
    pub locations: Vec<Location>,
    /// How many of the latest moves.
    pub moves: usize,
}

impl Filter {
    /// Removes the rest from `snapshot`. Its totals stay as they are. `usual_kinds` are those that any run may have.
    pub fn apply(&self, snapshot: &mut Snapshot, usual_kinds: &[&str]) -> Result<()> {
        let seen = snapshot.resources.iter().map(|one| &*one.kind).chain(snapshot.moves.iter().map(|one| &*one.kind));
        let kinds = Vec::from_iter(std::collections::BTreeSet::from_iter(seen.chain(usual_kinds.iter().copied())));
        let models = Vec::from_iter(snapshot.models.iter().map(|model| &*model.name));
        for (what, wanted, known) in [("kind", &self.kinds, kinds), ("model", &self.models, models)] {
            if let Some(name) = wanted.iter().find(|name| !known.contains(&name.as_str())) {
                return Err(input_error!("--{what}: {}", unknown_name(what, name, &known)));
            }
        }
        let passes = |kind: &String, model: &Option<String>, locations: &[Location]| {
            (self.kinds.is_empty() || self.kinds.contains(kind))
                && (self.models.is_empty() || model.as_ref().is_some_and(|model| self.models.contains(model)))
                && (self.locations.is_empty() || locations.iter().any(|location| self.locations.contains(location)))
        };
        snapshot.resources.retain(|one| passes(&one.kind, &one.model, &[one.location]));
        snapshot.moves.retain(|one| passes(&one.kind, &one.model, &[one.from, one.to]));
        snapshot.moves.drain(..snapshot.moves.len().saturating_sub(self.moves));
        Ok(())
    }
}

/// The snapshot as text. Resources that are alike share a row, unless `each_resource` is set.
pub fn tables(snapshot: &Snapshot, each_resource: bool) -> String {
    let size = |bytes| ByteSize(bytes).to_string();
    let dash = || "-".to_owned();
    let shows_reserved = snapshot.devices.iter().any(|device| device.reserved_bytes.is_some());
    let mut place_header = vec!["PLACE", "USED", "SCRATCH", "CAPACITY", "ALLOCATOR"];
    place_header.extend(shows_reserved.then_some("RESERVED"));
    let places = snapshot.places().into_iter().enumerate().map(|(index, (name, capacity, by_kind))| {
        let device = snapshot.devices.get(index);
        let measured = device
            .and_then(|device| device.measured)
            .map(|one| format!("{} when {} was listed", size(one.allocated_bytes), size(one.listed_bytes)));
        let mut row = vec![
            name,
            size(by_kind.values().sum()),
            device.map_or_else(dash, |device| size(device.scratch_bytes)),
            capacity.map_or_else(dash, size),
            measured.unwrap_or_else(dash),
        ];
        if shows_reserved {
            row.push(device.and_then(Device::describe_reserved).unwrap_or_else(dash));
        }
        row
    });
    let mut alike = IndexMap::<_, Vec<&Resource>>::new();
    for (index, one) in snapshot.resources.iter().enumerate() {
        alike
            .entry((
                one.location,
                one.device,
                &one.model,
                &one.kind,
                one.weight_version,
                one.copy,
                each_resource.then_some(index),
            ))
            .or_default()
            .push(one);
    }
    alike.sort_keys();
    let resources = alike.into_iter().map(|((location, device, model, kind, version, copy, _), all)| {
        let place =
            if location == Location::Device { snapshot.device_name(Some(device)) } else { location.to_string() };
        vec![
            copy.map_or(place.clone(), |copy| format!("{place} (+{copy})")),
            model.clone().unwrap_or_else(dash),
            kind.clone(),
            size(all.iter().map(|one| one.bytes).sum()),
            version.map_or_else(dash, |version| version.to_string()),
            list_names(all.iter().map(|one| &one.name)),
        ]
    });
    let jobs = snapshot.jobs.iter().map(|job| {
        vec![
            job.phase.clone(),
            snapshot.device_name(job.device),
            format!("{}/{}", job.finished_stages, job.stages),
            snapshot.job_state(job),
        ]
    });
    let moves =
        snapshot.moves.iter().map(|one| vec![one.step.unwrap_or(0).to_string(), size(one.bytes), one.to_string()]);
    let episodes = snapshot.episodes.iter().map(|episode| {
        vec![
            format!("{}.{}", episode.group, episode.member),
            format!("{:.0} s", (snapshot.written_at - episode.opened_at).max(0.0)),
            episode.calls.to_string(),
            episode.tokens.to_string(),
            if episode.is_generating { "generating" } else { "acting" }.into(),
        ]
    });
    let episode_title = format!("EPISODE ({} OPEN)", snapshot.open_episodes);
    let sections: [(&[&str], Vec<_>); 5] = [
        (&place_header, places.collect()),
        (&["WHERE", "MODEL", "KIND", "SIZE", "VERSION", "PARTS"], resources.collect()),
        (&["JOB", "ON", "STAGES", "STATE"], jobs.collect()),
        (&[&episode_title, "AGE", "CALLS", "TOKENS", "STATE"], episodes.collect()),
        (&["STEP", "SIZE", "MOVE"], moves.collect()),
    ];
    let sections = sections.into_iter().filter(|(_, rows)| !rows.is_empty());
    let text = sections.map(|(header, rows)| {
        format!("\n{}", table(&[vec![header.iter().map(|&name| name.into()).collect()], rows].concat()))
    });
    let health = String::from_iter(snapshot.health.iter().map(|finding| format!("health: {}\n", plain(finding))));
    format!("{}\n{health}{}", plain(&snapshot.headline()), String::from_iter(text))
}
