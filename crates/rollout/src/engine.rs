//! Joins the scheduler, which decides each pass, to the runner, which computes it.

use std::sync::Arc;

use anyhow::Result;
use tidepool_config::input_error;
use tidepool_model::{Network, Shard};

use crate::cache::window_caches;
use crate::completer::Ended;
use crate::decoder::{Decoder, PassOutput};
use crate::images::ImageEncoder;
use crate::limits::EngineLimits;
use crate::request::{Completion, Request, Sampling};
use crate::runner::Runner;
use crate::scheduler::{Chunk, Scheduler, SlotUse, TokenOutput};

/// Generates for requests that may come and go between its passes.
pub struct Engine<'a> {
    scheduler: Scheduler,
    runner: Runner<'a>,
    flops: u64,
}

impl<'a> Engine<'a> {
    /// An engine for sequences of up to `longest` tokens.
    pub(crate) fn new(
        decoder: Decoder<'a>,
        encoder: Option<ImageEncoder<'a>>,
        limits: EngineLimits,
        longest: usize,
    ) -> Self {
        let scheduler = Scheduler::new(limits, &window_caches(&decoder.pools))
            .recording_routes(decoder.route_shape)
            .keeping_states(decoder.states.as_ref().map(|states| states.pool.slots));
        Self { scheduler, runner: Runner::new(decoder, encoder, limits, longest), flops: 0 }
    }

    /// Queues a request, which must be within the job's [`Demand`](crate::Demand), under a `number` of the caller's.
    pub fn submit(&mut self, number: usize, request: &Request, sampling: &Arc<Sampling>) -> Result<()> {
        self.resume(number, request, &vec![Completion::unstarted(); request.keys.len()], sampling)
    }

    /// Like [`submit`](Self::submit), for a request whose completions have come this far, perhaps under other weights.
    ///
    /// The unfinished ones are prefilled like prompts, and keep the log-probabilities and routes that they have.
    pub fn resume(
        &mut self,
        number: usize,
        request: &Request,
        so_far: &[Completion],
        sampling: &Arc<Sampling>,
    ) -> Result<()> {
        let embedded = self.runner.network().architecture.outline.vocab_size;
        if let Some(id) = request.prompt.iter().find(|&&id| i64::from(id) >= embedded) {
            return Err(input_error!(
                "a prompt has token {id}, but the model embeds only {embedded}; use the model's own tokenizer"
            ));
        }
        if !request.images.is_empty() {
            self.runner.network().require_encoder()?;
        }
        self.scheduler.resume(number, request, so_far, sampling);
        Ok(())
    }

    /// Stops every completion where it is, and hands it over unfinished.
    pub fn suspend(&mut self) -> Vec<Ended> {
        self.scheduler.suspend()
    }

    /// How the passes so far have used the decode slots.
    pub fn slot_use(&self) -> SlotUse {
        self.scheduler.slot_use()
    }

    /// Drops what is left of a request.
    pub fn cancel(&mut self, number: usize) {
        self.scheduler.cancel(number);
    }

    /// Whether every completion has ended.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// Runs one pass, if there is anything to do.
    pub fn advance(&mut self) -> Result<Vec<TokenOutput>> {
        let Some(pass) = self.scheduler.plan() else { return Ok(Vec::new()) };
        let PassOutput { draws, routes } = self.runner.run(&pass)?;
        self.flops += flops(self.runner.network(), &pass.chunks);
        self.scheduler.record_routes(&routes);
        Ok(self.scheduler.apply(draws))
    }

    pub(crate) fn streamed_bytes(&self) -> u64 {
        self.runner.streamed_bytes()
    }

    /// How many images have been encoded. None if the model takes none.
    pub(crate) fn encoded_images(&self) -> Option<usize> {
        self.runner.encoder.as_ref().map(|encoder| encoder.num_encoded)
    }

    /// The arithmetic of the passes so far: their images, projections, attention and logits.
    pub fn flops(&self) -> u64 {
        self.flops + self.runner.encoder.as_ref().map_or(0, |encoder| encoder.flops)
    }
}

fn flops(network: &Network, chunks: &[Chunk<'_>]) -> u64 {
    network.projection_flops(chunks.iter().map(|chunk| chunk.tokens.len()).sum())
        + network.attention_flops(chunks.iter().flat_map(Chunk::positions))
        + network.forward_flops(Shard::Head, chunks.iter().filter(|chunk| !chunk.uniforms.is_empty()).count())
}
