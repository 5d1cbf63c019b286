//! A round that a server generates. It counts only if the server held the pushed weights from its start to its end.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tidepool_api::device::StageContext;
use tidepool_api::generation::Completions;
use tidepool_api::updates::GenerationServer;
use tidepool_api::world::Stop;

use super::round::{Generated, GenerationRound};
use crate::distributed::push::server::stop_for_server;
use crate::distributed::ranks::peers::Abandoned;

const MOST_ATTEMPTS: usize = 4;

/// The stage that has a server generate a round.
/// It runs on the host's thread, so the device is free to train meanwhile.
pub(super) struct AskServer {
    pub round: GenerationRound,
    pub server: Option<Arc<dyn GenerationServer>>,
    pub stop: Stop,
    /// Whether something waits for the round even if it fails: an update that has begun, or the other ranks.
    pub must_end: bool,
}

pub(super) fn ask_server(stage: &AskServer, context: &mut StageContext<'_>) -> Result<()> {
    let AskServer { round, server, stop, must_end } = stage;
    let outcome = generate(round, server.as_deref().context("there is no server")?, context);
    context.keep_going()?;
    match outcome.inspect_err(|error| stop_for_server(stop, error)) {
        Ok(Some(generated)) => generated.output(context),
        _ if *must_end => context.output(Completions(vec![Vec::new(); round.keys.len()])),
        _ => context.output(Abandoned),
    }
    Ok(())
}

/// Generates `round` on `server`. None if a request to stop cut it short.
fn generate(
    round: &GenerationRound,
    server: &dyn GenerationServer,
    context: &mut StageContext<'_>,
) -> Result<Option<Generated>> {
    if round.is_cut_short() {
        return Ok(None);
    }
    has_kept_weights(server, context)?;
    for attempt in 0..MOST_ATTEMPTS {
        let generated = round.generate(&mut *server.completer(), context)?;
        if round.is_cut_short() {
            return Ok(None);
        } else if has_kept_weights(server, context)? {
            context.metrics().add("sync/redone_rounds", attempt as f64);
            return Ok(Some(generated));
        }
        tracing::warn!("some of the round may come from other weights, so all of it is discarded");
    }
    bail!(
        "{} lost the weights in {MOST_ATTEMPTS} rounds in a row; check that nothing else updates it",
        server.address()
    )
}

/// Whether `server` still held the pushed weights. If it did not, they are loaded again.
fn has_kept_weights(server: &dyn GenerationServer, context: &mut StageContext<'_>) -> Result<bool> {
    let found = server.reconcile()?;
    context.metrics().add("sync/reloads", found.reloads as f64);
    context.metrics().raise("sync/probe_gap", found.probe_gap);
    Ok(found.reloads == 0)
}
