//! How a device's memory will stand once all that has been placed on it has run.

use std::collections::BTreeMap;

use bevy_ecs::prelude::{Component, Entity};
use tidepool_api::world::{Cause, Movement, Tier, Transfer};

use super::overlap::TransferQueue;

/// Placement's account of one device.
#[derive(Component, Debug, Clone, Default)]
pub struct Ledger {
    /// The bytes of each resource on the device.
    /// The map is ordered, so that ties between victims always break the same way.
    pub(super) on_device: BTreeMap<Entity, u64>,
    pub(super) copies: BTreeMap<Entity, (Tier, u64)>,
    pub(super) device_bytes: u64,
    pub(super) host_bytes: u64,
    disk_bytes: u64,
    pub(super) transfers: TransferQueue,
    /// The smallest budget under which every stage so far could have run.
    pub least_budget_bytes: u64,
    /// The most that the host tier has held.
    pub peak_host_bytes: u64,
    /// The most that the disk has held.
    pub peak_disk_bytes: u64,
}

impl Ledger {
    /// Records a resource that exists already.
    pub(crate) fn adopt(&mut self, resource: Entity, bytes: u64, is_on_device: bool, copy: Option<Tier>) {
        if let Some(tier) = copy {
            self.apply(Transfer { resource, bytes, movement: Movement::Store(tier), cause: Cause::Obsolete });
        }
        if is_on_device {
            self.enter(resource, bytes);
        }
    }

    /// The transfers that free a resource wherever it is. The caller sends them at once.
    pub(crate) fn release(&mut self, resource: Entity) -> Vec<Transfer> {
        let on_device = self.on_device.get(&resource).map(|&bytes| (bytes, Movement::Drop));
        let below = self.copies.get(&resource).map(|&(_, bytes)| (bytes, Movement::Forget));
        let freeing = |(bytes, movement)| Transfer { resource, bytes, movement, cause: Cause::Despawned };
        let transfers: Vec<_> = on_device.into_iter().chain(below).map(freeing).collect();
        for &transfer in &transfers {
            self.apply(transfer);
            self.transfers.begin(transfer);
        }
        transfers
    }

    pub(super) fn contains(&self, resource: Entity) -> bool {
        self.on_device.contains_key(&resource) || self.copies.contains_key(&resource)
    }

    /// The transfer that discards a resource's copy, if it has one.
    pub(super) fn forgetting(&self, resource: Entity) -> Option<Transfer> {
        self.copies.get(&resource).map(|&(_, bytes)| Transfer {
            resource,
            bytes,
            movement: Movement::Forget,
            cause: Cause::Obsolete,
        })
    }

    pub(super) fn enter(&mut self, resource: Entity, bytes: u64) {
        self.on_device.insert(resource, bytes);
        self.device_bytes += bytes;
    }

    pub(super) fn leave(&mut self, resource: Entity) {
        self.device_bytes -= self.on_device.remove(&resource).unwrap_or(0);
    }

    pub(super) fn apply(&mut self, Transfer { resource, bytes, movement, .. }: Transfer) {
        match movement {
            Movement::Load(_) => self.enter(resource, bytes),
            Movement::Drop => self.leave(resource),
            Movement::Stream => {}
            Movement::Store(tier) => {
                self.leave(resource);
                self.copies.insert(resource, (tier, bytes));
                *self.tier_bytes(tier) += bytes;
                self.peak_host_bytes = self.peak_host_bytes.max(self.host_bytes);
                self.peak_disk_bytes = self.peak_disk_bytes.max(self.disk_bytes);
            }
            Movement::Forget => {
                if let Some((tier, _)) = self.copies.remove(&resource) {
                    *self.tier_bytes(tier) -= bytes;
                }
            }
        }
    }

    fn tier_bytes(&mut self, tier: Tier) -> &mut u64 {
        if tier == Tier::Host { &mut self.host_bytes } else { &mut self.disk_bytes }
    }
}
