//! Computes the scheduler's passes, each in the fastest way that the device has for it.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_kernels::annotate;
use tidepool_model::Network;
use tidepool_torch::{indices, to_vec};

use crate::attention::{CopiedAttention, FlashPrefill, InPlaceAttention};
use crate::decoder::{CachedLayer, Decoder, PassOutput};
use crate::graphs::DecodeGraphs;
use crate::images::ImageEncoder;
use crate::limits::EngineLimits;
use crate::sampler::sample_chunks;
use crate::scheduler::{Chunk, Draw, ForwardBatch};

pub(crate) struct Runner<'a> {
    /// First, so that the graphs are dropped before the tensors that they read.
    graphs: Option<DecodeGraphs>,
    /// One for each pool of the cache, if the model can attend in place.
    in_place: Option<Vec<InPlaceAttention>>,
    prefills_by_flash: bool,
    decoder: Decoder<'a>,
    /// None unless the model takes images.
    pub encoder: Option<ImageEncoder<'a>>,
    longest: usize,
}

impl<'a> Runner<'a> {
    /// A runner for sequences of up to `longest` tokens.
    pub fn new(decoder: Decoder<'a>, encoder: Option<ImageEncoder<'a>>, limits: EngineLimits, longest: usize) -> Self {
        let of_pool = |&pool| InPlaceAttention::new(pool, limits.decode_slots, longest, decoder.device);
        let in_place: Option<Vec<_>> =
            if InPlaceAttention::suits(decoder.network) { decoder.pools.iter().map(of_pool).collect() } else { None };
        let graphs = in_place.as_ref().and_then(|in_place| DecodeGraphs::new(&decoder, in_place, limits));
        let prefills_by_flash = in_place.is_some() && FlashPrefill::suits(decoder.network);
        Self { graphs, in_place, prefills_by_flash, decoder, encoder, longest }
    }

    pub fn network(&self) -> &'a Network {
        self.decoder.network
    }

    /// The bytes of weights that have been streamed so far.
    pub fn streamed_bytes(&self) -> u64 {
        self.decoder.stream.copied_bytes()
    }

    pub fn run(&mut self, pass: &ForwardBatch<'_>) -> Result<PassOutput> {
        let chunks = Vec::from_iter(&pass.chunks);
        let name = if only_decode(&chunks) { c"tidepool::decode_step" } else { c"tidepool::prefill_step" };
        if let Some(states) = &self.decoder.states {
            states.copy(&pass.state_copies);
        }
        annotate(name, || match (&mut self.graphs, &mut self.in_place) {
            (Some(graphs), Some(in_place)) if DecodeGraphs::takes(&chunks) => {
                graphs.step(&self.decoder, in_place, &chunks)
            }
            _ => self.launch_each_kernel(&chunks),
        })
    }

    fn launch_each_kernel(&mut self, chunks: &[&Chunk<'_>]) -> Result<PassOutput> {
        // The chunks for flash attention go last, so that each kind of attention has neighbouring rows.
        let takes_flash = |chunk: &Chunk<'_>| self.prefills_by_flash && FlashPrefill::takes(chunk);
        let (mut order, for_flash): (Vec<_>, Vec<_>) = (0..chunks.len()).partition(|&at| !takes_flash(chunks[at]));
        if self.decoder.states.is_some() {
            // Recurrent layers take the chunks of one token together, and the longer ones together.
            order.sort_by_key(|&at| chunks[at].tokens.len() > 1);
        }
        let num_others = order.len();
        order.extend(for_flash);

        let mut rows_of_chunks = vec![0..0; chunks.len()];
        let mut num_rows = 0;
        for &at in &order {
            rows_of_chunks[at] = num_rows..num_rows + chunks[at].tokens.len();
            num_rows = rows_of_chunks[at].end;
        }
        let route_bytes = self.decoder.route_bytes(num_rows) as i64;
        let routes = (route_bytes > 0).then(|| Tensor::empty(route_bytes, (Kind::Uint8, self.decoder.device)));
        let hidden = self.hidden(&Vec::from_iter(order.iter().map(|&at| chunks[at])), num_others, routes.as_ref())?;
        let draws = self.draw(&hidden, chunks, &rows_of_chunks)?;

        let by_row = routes.map_or(Vec::new(), |routes| to_vec::<u8>(&routes));
        let of_rows =
            |rows: Range<usize>| &by_row[self.decoder.route_bytes(rows.start)..self.decoder.route_bytes(rows.end)];
        Ok(PassOutput { draws, routes: rows_of_chunks.into_iter().flat_map(of_rows).copied().collect() })
    }

    /// A draw for each uniform number of `chunks`, which have these rows of the last residual stream `hidden`.
    fn draw(&self, hidden: &Tensor, chunks: &[&Chunk<'_>], rows_of_chunks: &[Range<usize>]) -> Result<Vec<Draw>> {
        let last_rows = rows_of_chunks.iter().map(|rows| rows.end - 1);
        let (rows, sampled): (Vec<_>, Vec<&Chunk<'_>>) =
            last_rows.zip(chunks.iter().copied()).filter(|(_, chunk)| !chunk.uniforms.is_empty()).unzip();
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let logits = self.decoder.head.logits(&hidden.index_select(0, &indices(rows, self.decoder.device)))?;
        let mut draws = sample_chunks(self.network().kernels, &logits, &sampled)?;
        self.follow_first_rank(&mut draws)?;
        Ok(draws)
    }

    /// The last residual stream of `chunks`, of which those from `first_flash` on take flash attention.
    ///
    /// It fills any `routes`.
    fn hidden(&mut self, chunks: &[&Chunk<'_>], first_flash: usize, routes: Option<&Tensor>) -> Result<Tensor> {
        let decoder = &self.decoder;
        let device = decoder.device;
        let count_rows = |chunks: &[&Chunk<'_>]| chunks.iter().map(|chunk| chunk.tokens.len()).sum::<usize>();
        let words = indices(decoder.row_words(chunks, count_rows(chunks)), device);
        let mut rows = decoder.rows(&words, routes.map(Tensor::shallow_clone), only_decode(chunks));
        if let Some(encoder) = &mut self.encoder {
            rows.images = encoder.rows(chunks)?;
        }
        if rows.images.is_some() && decoder.network.architecture.rope_axes().is_some() {
            rows.places = Some(indices(decoder.places(chunks).flatten(), device).view([-1, 3]));
        }
        rows.states =
            decoder.states.as_ref().zip(rows.states).map(|(states, each)| states.rows(chunks, &each.step_slots));
        let Some(in_place) = &mut self.in_place else {
            let by_pool = Vec::from_iter(decoder.pools.iter().map(|pool| CopiedAttention::new(chunks, pool, device)));
            return decoder.hidden(&rows, |queries, sinks, layer| {
                by_pool[layer.pool].attend(queries, &layer.keys, &layer.values, sinks)
            });
        };

        let (short, long) = chunks.split_at(first_flash);
        let num_short = count_rows(short);
        let mut by_pool = Vec::new();
        for (pool, in_place) in decoder.pools.iter().zip(in_place) {
            let paged = (num_short > 0).then(|| {
                let words = indices(in_place.plan(short, num_short), device);
                in_place.start(&words, num_short)
            });
            by_pool.push((paged, FlashPrefill::new(long, pool, num_short, self.longest, device)));
        }
        decoder.hidden(&rows, |queries, sinks, CachedLayer { pool, keys, values, .. }| {
            let (paged, flash) = &by_pool[*pool];
            let of_short =
                paged.iter().map(|paged| paged.attend(&queries.narrow(0, 0, num_short as i64), keys, values, sinks));
            let mut parts = Vec::from_iter(of_short.chain(flash.attend(queries, keys, values, sinks)));
            if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(&parts, 0) }
        })
    }

    /// Ranks that split the model have the same logits, but their kernels may round differently in sampling from them.
    fn follow_first_rank(&self, draws: &mut [Draw]) -> Result<()> {
        let process_group = &self.network().process_group;
        if !process_group.is_alone() {
            let tokens = indices(draws.iter().map(|draw| draw.token), self.decoder.device).to_kind(Kind::Double);
            process_group.broadcast("agree on tokens", 0, &tokens)?;
            draws.iter_mut().zip(to_vec::<f64>(&tokens)).for_each(|(draw, token)| draw.token = token as u32);
        }
        Ok(())
    }
}

fn only_decode(chunks: &[&Chunk<'_>]) -> bool {
    chunks.iter().all(|chunk| chunk.tokens.len() == 1)
}
