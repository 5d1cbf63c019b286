//! Makes one view of what several ranks publish, each of which knows only its own device.

use crate::{Event, EventKind, Snapshot, Status};

impl Snapshot {
    /// Takes in the next rank's. How the run stands stays rank 0's word, unless that is outdated.
    pub(crate) fn add_rank(&mut self, other: Self) {
        let rank = self.devices.len();
        if self.status == Status::Running && matches!(other.status, Status::Failed | Status::Crashed) {
            self.waiting_for = Some(format!("rank {rank}, which has {}", other.status));
        }
        self.devices.push(other.devices.into_iter().next().unwrap_or_default());
        for (total, tier) in self.tiers.iter_mut().zip(other.tiers) {
            total.capacity_bytes = total.capacity_bytes.zip(tier.capacity_bytes).map(|(a, b)| a.saturating_add(b));
            total.used_bytes += tier.used_bytes;
            tier.bytes_by_kind
                .into_iter()
                .for_each(|(kind, bytes)| *total.bytes_by_kind.entry(kind).or_default() += bytes);
        }
        for model in other.models {
            if self.models.iter().all(|known| known.name != model.name) {
                self.models.push(model);
            }
        }
        self.resources.extend(other.resources.into_iter().map(|resource| crate::Resource { device: rank, ..resource }));
        let on_device = other.jobs.into_iter().filter(|job| job.device.is_some());
        self.jobs.extend(on_device.map(|job| crate::Job { device: Some(rank), ..job }));
        self.open_episodes += other.open_episodes;
        self.episodes.extend(other.episodes);
        self.episodes.sort_by(|first, second| first.opened_at.total_cmp(&second.opened_at));
        self.moves.extend(other.moves.into_iter().map(|one| crate::Move { device: rank, ..one }));
        self.moves.sort_by_key(|one| one.step);
    }
}

impl Event {
    /// This event, with `rank` as its device. The hosts all do much the same, so only rank 0's events are kept.
    pub(crate) fn on_rank(mut self, rank: usize) -> Option<Self> {
        match &mut self.what {
            EventKind::Job { device: Some(device), .. } => *device += rank,
            EventKind::Move(one) => one.device += rank,
            EventKind::Memory(held) => held.device += rank,
            _ if rank > 0 => return None,
            _ => {}
        }
        Some(self)
    }
}
