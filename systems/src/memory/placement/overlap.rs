//! Decides when things move: as early as the budget allows, with each stage waiting for as little as it can.

use std::collections::VecDeque;

use tidepool_api::world::{Placement, Stage, Transfer};

/// How many stages ahead of its need a transfer may begin.
const LOOKAHEAD_STAGES: usize = 32;

/// A transfer, and the stages before which it may begin. One past the last stage means after them all.
#[derive(Debug, Clone, Copy)]
pub(super) struct Move {
    pub transfer: Transfer,
    pub earliest: usize,
    pub latest: usize,
}

#[derive(Debug)]
pub(super) struct Choices {
    /// The moves, in the order in which they must happen.
    pub moves: Vec<Move>,
    /// For each stage, the bytes on the device, scratch included, if none of `moves` happened.
    /// What a stage is allowed beyond the budget is not counted.
    pub demand: Vec<i128>,
}

/// A device's transfers, as the stages placed so far leave them.
#[derive(Debug, Clone, Default)]
pub(super) struct TransferQueue {
    /// How many transfers some stage has waited for.
    awaited: u64,
    /// The transfers that no stage has waited for, any number of which may have ended.
    unfinished: VecDeque<Transfer>,
}

impl TransferQueue {
    pub fn begin(&mut self, transfer: Transfer) {
        self.unfinished.push_back(transfer);
    }

    /// Transfers keep their order, so beginning one early never changes what moves, or what the host tier holds.
    pub fn schedule(
        &mut self,
        stages: &[&Stage],
        Choices { moves, demand }: &Choices,
        budget_bytes: u64,
    ) -> Vec<Placement> {
        let mut moves = moves.iter().peekable();
        // What the moves that have begun will add to `demand`.
        let mut growth = 0;
        let mut placements = Vec::with_capacity(stages.len());
        for (now, stage) in stages.iter().enumerate() {
            let may_begin = |&&Move { transfer, earliest, latest }: &&Move, growth: i128| {
                let fits = || {
                    demand[now..latest].iter().all(|bytes| bytes + growth + transfer.growth() <= budget_bytes.into())
                };
                latest == now
                    || (earliest <= now && latest - now <= LOOKAHEAD_STAGES && (transfer.growth() <= 0 || fits()))
            };
            let mut before = Vec::new();
            while let Some(&Move { transfer, .. }) = moves.next_if(|next| may_begin(next, growth)) {
                growth += transfer.growth();
                self.begin(transfer);
                before.push(transfer);
            }
            self.wait_as_needed(stage, i128::from(budget_bytes) - (demand[now] + growth));
            placements.push(Placement { before, awaited: self.awaited, after: Vec::new() });
        }
        let after: Vec<_> = moves.map(|last| last.transfer).collect();
        self.unfinished.extend(&after);
        placements.last_mut().expect("there is a stage").after = after;
        placements
    }

    /// Waits for the loads of the stage's needs, and for the evictions whose room it uses.
    ///
    /// `spare_bytes` is the room that the stage would have if every transfer had ended.
    fn wait_as_needed(&mut self, stage: &Stage, mut spare_bytes: i128) {
        let is_needed = |transfer: &Transfer| stage.needs.iter().any(|need| transfer.holds_up(need));
        let last_to_wait_for = self.unfinished.iter().rposition(|transfer| {
            spare_bytes += transfer.growth();
            spare_bytes < 0 || is_needed(transfer)
        });
        let count = last_to_wait_for.map_or(0, |index| index + 1);
        self.unfinished.drain(..count);
        self.awaited += count as u64;
    }
}
