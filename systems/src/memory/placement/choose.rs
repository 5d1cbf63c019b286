//! Decides what moves: only each stage's shortfall, and first whatever the eviction policy picks.

use std::collections::{BTreeMap, HashMap, VecDeque};

use bevy_ecs::prelude::Entity;
use tidepool_api::world::{
    Access, Budget, Cause, Claim, Movement, Pinning, Placement, ResourceKind, ResourceUse, Stage, Tier, Transfer,
};

use super::eviction::{Candidate, EvictionPolicy};
use super::ledger::Ledger;
use super::overlap::{Choices, Move};

/// What the world says of a resource.
#[derive(Debug, Clone, Copy)]
pub(super) struct ResourceFacts {
    pub kind: ResourceKind,
    pub bytes: u64,
    pub claim: Option<Claim>,
    pub pinning: Option<Pinning>,
}

/// The stages to place, and what decides how.
pub(super) struct Queue<'a> {
    pub stages: Vec<&'a Stage>,
    /// The stages after `stages`, in a queue that is placed a window at a time. They only show what is used next.
    pub later_stages: Vec<&'a Stage>,
    /// The phase of each stage's job, for messages.
    pub phases: Vec<&'static str>,
    pub policy: &'a dyn EvictionPolicy,
    /// The most that one stage may have. It exceeds the budget only if that was lowered after an allocation failed.
    pub ceiling_bytes: u64,
}

/// A stage that no eviction can make room for.
#[derive(Debug)]
pub(super) struct StageTooLarge {
    pub stage: usize,
    pub needed_bytes: u64,
}

struct Chooser<'a, F> {
    ledger: &'a mut Ledger,
    budget: Budget,
    ceiling_bytes: u64,
    policy: &'a dyn EvictionPolicy,
    facts: &'a F,
    /// The stages yet to use each resource.
    uses: HashMap<Entity, VecDeque<usize>>,
    /// The first stage after each resource's latest use.
    idle_from: HashMap<Entity, usize>,
    /// The first stage after the latest that has fetched each resource. Until then it stays where it is.
    fetched_until: HashMap<Entity, usize>,
    now: usize,
    moves: Vec<Move>,
    growth: i128,
}

/// The transfers around each stage of `queue`. `ledger` is advanced past those stages.
pub(super) fn place(
    ledger: &mut Ledger,
    queue: &Queue<'_>,
    budget: Budget,
    facts: &impl Fn(Entity) -> Option<ResourceFacts>,
) -> Result<Vec<Placement>, StageTooLarge> {
    let choices = choose_moves(ledger, queue, budget, facts)?;
    Ok(ledger.transfers.schedule(&queue.stages, &choices, budget.device_bytes))
}

/// Advances `ledger` past `stages`, every one of whose needs exists by its turn.
fn choose_moves(
    ledger: &mut Ledger,
    Queue { stages, later_stages, phases, policy, ceiling_bytes }: &Queue<'_>,
    budget: Budget,
    facts: &impl Fn(Entity) -> Option<ResourceFacts>,
) -> Result<Choices, StageTooLarge> {
    let mut uses = HashMap::<_, VecDeque<_>>::new();
    for (index, stage) in stages.iter().chain(later_stages).enumerate() {
        on_device_needs(stage).for_each(|need| uses.entry(need.resource).or_default().push_back(index));
    }
    let mut chooser = Chooser {
        ledger,
        budget,
        ceiling_bytes: *ceiling_bytes,
        policy: *policy,
        facts,
        uses,
        idle_from: HashMap::new(),
        fetched_until: HashMap::new(),
        now: 0,
        moves: Vec::new(),
        growth: 0,
    };
    let on_device = chooser.ledger.on_device.iter().map(|(&resource, &bytes)| (resource, bytes));
    let mut pinned =
        on_device.filter(|&(resource, _)| chooser.facts(resource).pinning == Some(Pinning::OnDevice)).collect();
    let demand = stages
        .iter()
        .zip(phases)
        .map(|(stage, phase)| chooser.pass(stage, phase, &mut pinned))
        .collect::<Result<Vec<_>, _>>()?;
    if later_stages.is_empty() {
        chooser.prefetch_claims();
    }
    Ok(Choices { moves: chooser.moves, demand })
}

fn on_device_needs(stage: &Stage) -> impl Iterator<Item = &ResourceUse> {
    stage.needs.iter().filter(|need| need.access.is_on_device())
}

impl<F: Fn(Entity) -> Option<ResourceFacts>> Chooser<'_, F> {
    /// Meets one stage's needs and applies its effects. Returns its demand.
    fn pass(
        &mut self,
        stage: &Stage,
        phase: &'static str,
        pinned: &mut BTreeMap<Entity, u64>,
    ) -> Result<i128, StageTooLarge> {
        for need in stage.needs.iter().filter(|need| need.access == Access::Fetch) {
            self.evict(need.resource, Cause::Fetch(phase));
            self.fetched_until.insert(need.resource, self.now + 1);
            pinned.remove(&need.resource);
        }
        let needs: BTreeMap<_, _> =
            on_device_needs(stage).map(|need| (need.resource, self.facts(need.resource))).collect();
        pinned.extend(
            needs
                .iter()
                .filter(|(_, facts)| facts.pinning == Some(Pinning::OnDevice))
                .map(|(&one, facts)| (one, facts.bytes)),
        );
        let unpinned = needs.values().filter(|facts| facts.pinning != Some(Pinning::OnDevice)).map(|facts| facts.bytes);
        let needed_bytes = unpinned.chain(pinned.values().copied()).fold(stage.cost.scratch_bytes, u64::saturating_add);
        self.ledger.least_budget_bytes = self.ledger.least_budget_bytes.max(needed_bytes);

        let absent: Vec<_> =
            needs.iter().filter(|(resource, _)| !self.ledger.on_device.contains_key(resource)).collect();
        let added_bytes =
            absent.iter().map(|(_, facts)| facts.bytes).fold(stage.cost.scratch_bytes, u64::saturating_add);
        // A stage that needs more than the budget runs with nothing else on the device.
        let excess_bytes = needed_bytes.saturating_sub(self.budget.device_bytes);
        let room_bytes = self.budget.device_bytes + excess_bytes;
        let is_unneeded = |resource, _| !needs.contains_key(&resource);
        if needed_bytes > self.ceiling_bytes
            || !self.make_room(added_bytes, room_bytes, Cause::Room(phase, added_bytes), is_unneeded)
        {
            return Err(StageTooLarge { stage: self.now, needed_bytes });
        }
        for (&resource, facts) in absent {
            if !self.load(resource, Cause::Use(phase)) {
                self.ledger.enter(resource, facts.bytes);
            }
        }
        for need in stage.needs.iter().filter(|need| need.access.changes()) {
            if let Some(transfer) = self.ledger.forgetting(need.resource) {
                self.push(transfer, self.fetched_until.get(&need.resource).copied().unwrap_or(0));
            }
        }
        let demand = i128::from(self.ledger.device_bytes) - self.growth + i128::from(stage.cost.scratch_bytes)
            - i128::from(excess_bytes);

        self.now += 1;
        for &ResourceUse { resource, .. } in stage.needs.iter().filter(|need| need.access == Access::Stream) {
            self.push(
                Transfer {
                    resource,
                    bytes: self.facts(resource).bytes,
                    movement: Movement::Stream,
                    cause: Cause::Use(phase),
                },
                self.now,
            );
        }
        for need in on_device_needs(stage) {
            self.uses.get_mut(&need.resource).and_then(VecDeque::pop_front);
            self.idle_from.insert(need.resource, self.now);
            if need.access == Access::Consume {
                self.ledger.leave(need.resource);
                pinned.remove(&need.resource);
            }
        }
        for (resource, facts) in needs {
            if facts.pinning == Some(Pinning::Offloaded) && self.next_use(resource) != Some(self.now) {
                self.evict(resource, Cause::Pinning);
            }
        }
        Ok(demand)
    }

    /// Loads what the next job is known to need, so that it overlaps the jobs that exist.
    fn prefetch_claims(&mut self) {
        let absent =
            self.ledger.copies.keys().copied().filter(|resource| !self.ledger.on_device.contains_key(resource));
        for (resource, facts) in absent.map(|resource| (resource, self.facts(resource))).collect::<Vec<_>>() {
            let is_wanted = facts.claim == Some(Claim::Next) && facts.pinning.is_none();
            if is_wanted
                && self.make_room(
                    facts.bytes,
                    self.budget.device_bytes,
                    Cause::RoomForClaim(facts.bytes),
                    |_, other| other.claim != Some(Claim::Next),
                )
            {
                self.load(resource, Cause::Claim);
            }
        }
    }

    /// Evicts just enough of what `may_go` for `bytes` more to fit in `room_bytes`, or nothing if that cannot be done.
    fn make_room(
        &mut self,
        bytes: u64,
        room_bytes: u64,
        cause: Cause,
        may_go: impl Fn(Entity, ResourceFacts) -> bool,
    ) -> bool {
        let mut short_bytes = self.ledger.device_bytes.saturating_add(bytes).saturating_sub(room_bytes);
        if short_bytes == 0 {
            return true;
        }
        let mut candidates: Vec<_> = (self.ledger.on_device.iter())
            .map(|(&resource, &bytes)| (resource, bytes, self.facts(resource)))
            .filter(|&(resource, bytes, facts)| {
                bytes > 0 && facts.pinning != Some(Pinning::OnDevice) && may_go(resource, facts)
            })
            .map(|(resource, bytes, ResourceFacts { kind, claim, .. })| Candidate {
                resource,
                kind,
                bytes,
                next_use: self.next_use(resource).map(|stage| stage - self.now),
                claim,
                has_copy: self.ledger.copies.contains_key(&resource),
            })
            .collect();
        let mut victims = Vec::new();
        while short_bytes > 0 {
            if candidates.is_empty() {
                return false;
            }
            let chosen = self.policy.choose(&candidates, short_bytes).resource;
            let index =
                candidates.iter().position(|one| one.resource == chosen).expect("only placement can make a candidate");
            victims.push(chosen);
            short_bytes = short_bytes.saturating_sub(candidates.swap_remove(index).bytes);
        }
        victims.into_iter().for_each(|victim| self.evict(victim, cause));
        true
    }

    fn next_use(&self, resource: Entity) -> Option<usize> {
        self.uses.get(&resource)?.front().copied()
    }

    fn evict(&mut self, resource: Entity, cause: Cause) {
        let Some(&bytes) = self.ledger.on_device.get(&resource) else { return };
        let movement = if self.ledger.copies.contains_key(&resource) {
            Movement::Drop
        } else if bytes > 0 && self.ledger.host_bytes + bytes <= self.budget.host_bytes {
            Movement::Store(Tier::Host)
        } else {
            Movement::Store(Tier::Disk)
        };
        self.push(Transfer { resource, bytes, movement, cause }, self.idle_from.get(&resource).copied().unwrap_or(0));
    }

    /// Loads `resource` from its copy. False if it has no copy, which means that it is about to be created.
    fn load(&mut self, resource: Entity, cause: Cause) -> bool {
        let Some(&(tier, bytes)) = self.ledger.copies.get(&resource) else { return false };
        let earliest = self.fetched_until.get(&resource).copied().unwrap_or(0);
        self.push(Transfer { resource, bytes, movement: Movement::Load(tier), cause }, earliest);
        true
    }

    fn push(&mut self, transfer: Transfer, earliest: usize) {
        self.ledger.apply(transfer);
        self.growth += transfer.growth();
        self.moves.push(Move { transfer, earliest, latest: self.now });
    }

    fn facts(&self, resource: Entity) -> ResourceFacts {
        (self.facts)(resource).expect("a resource leaves the ledger when it loses its footprint")
    }
}
