//! Replays decode steps as CUDA graphs: one upload, one launch and one download for each token.
//!
//! A graph has fixed shapes and addresses. So a step is padded to a bucket of rows, and all that changes from step to
//! step is in one buffer.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tidepool_kernels::{DrawRequest, Graph, GraphPool, Kernel, SampledToken};
use tidepool_model::Network;
use tidepool_torch::{release_cached_memory, to_vec, upload_into};

use crate::attention::InPlaceAttention;
use crate::decoder::{Decoder, PassOutput};
use crate::limits::EngineLimits;
use crate::sampler::{draw_requests, read_draws};
use crate::scheduler::Chunk;

const DRAW_BYTES: usize = SampledToken::WORDS * size_of::<f64>();

pub(crate) struct DecodeGraphs {
    /// By their rows.
    graphs: BTreeMap<usize, Graph>,
    pool: Option<GraphPool>,
    /// The buckets that have run once, and so have loaded all that they need.
    warm: BTreeSet<usize>,
    buffers: Buffers,
    gpu: usize,
}

/// What every graph reads and writes.
struct Buffers {
    /// The requests for draws, then the rows, then the plan of each pool's attention.
    inputs: Tensor,
    /// Bytes: a sampled token for each slot, and then any routes. They lie together so that one download brings both.
    outputs: Tensor,
    slots: usize,
}

impl DecodeGraphs {
    /// Whether `network` decodes by graphs, given attention in place. No collective is captured.
    pub fn suit(network: &Network) -> bool {
        network.kernels.has(Kernel::Graphs)
            && network.kernels.has(Kernel::SampleTokens)
            && network.process_group.is_alone()
            // The twin of the experts' products waits for the GPU, which no capture allows.
            && (network.architecture.expert_counts.is_none() || network.kernels.has(Kernel::GroupedLinear))
            // The twin of a quantised product uploads its table.
            && (network.weight_format.is_none() || network.kernels.has(Kernel::QuantisedProducts))
            // The twin of a recurrent step cannot skip the rows that pad a graph.
            && (network.recurrent_shape().is_none() || network.kernels.has(Kernel::RecurrentStep))
    }

    /// None if they do not [`suit`](Self::suit) the model.
    pub fn new(decoder: &Decoder<'_>, attention: &[InPlaceAttention], limits: EngineLimits) -> Option<Self> {
        let Device::Cuda(gpu) = decoder.device else { return None };
        if !Self::suit(decoder.network) {
            return None;
        }
        let slots = limits.decode_slots;
        let most_words: i64 = input_lengths(decoder, attention, slots, slots).iter().sum();
        let buffers = Buffers {
            inputs: Tensor::empty(most_words, (Kind::Int64, decoder.device)),
            outputs: Tensor::empty(
                (slots * DRAW_BYTES + decoder.route_bytes(slots)) as i64,
                (Kind::Uint8, decoder.device),
            ),
            slots,
        };
        Some(Self { graphs: BTreeMap::new(), pool: None, warm: BTreeSet::new(), buffers, gpu })
    }

    /// Whether a graph can compute `chunks`.
    pub fn takes(chunks: &[&Chunk<'_>]) -> bool {
        let is_text = |chunk: &Chunk<'_>| chunk.image_tokens().all(|token| token.is_none());
        chunks.iter().all(|chunk| chunk.tokens.len() == 1 && chunk.sampling.alternatives == 0 && is_text(chunk))
    }

    pub fn step(
        &mut self,
        decoder: &Decoder<'_>,
        attention: &mut [InPlaceAttention],
        chunks: &[&Chunk<'_>],
    ) -> Result<PassOutput> {
        let slots = self.buffers.slots;
        let num_rows = bucket(chunks.len()).min(slots);
        let mut requests = draw_requests(chunks);
        let num_draws = requests.len();
        requests.resize(slots, DrawRequest::SKIPPED);

        let mut words = Vec::from_iter(requests.as_flattened().iter().map(|word| word.to_bits().cast_signed()));
        words.extend(decoder.row_words(chunks, num_rows));
        words.extend(attention.iter_mut().flat_map(|of_pool| of_pool.plan(chunks, num_rows)));
        upload_into(&self.buffers.inputs.narrow(0, 0, words.len() as i64), &Tensor::from_slice(&words));

        // No graph can hold the copies of streamed weights. The step is padded all the same, so that it has the same bits.
        if self.warm.insert(num_rows) || !decoder.stream.is_empty() {
            self.buffers.compute(decoder, attention, num_rows)?;
        } else {
            self.graph_for(decoder, attention, num_rows)?.replay()?;
        }
        self.buffers.download(num_draws, decoder.route_bytes(chunks.len()))
    }

    fn graph_for(&mut self, decoder: &Decoder<'_>, attention: &[InPlaceAttention], num_rows: usize) -> Result<&Graph> {
        if !self.graphs.contains_key(&num_rows) {
            // Smaller graphs reuse the blocks of a pool's first. A larger one would add its own to them.
            if self.graphs.keys().all(|&captured| captured < num_rows) {
                self.release();
            }
            let pool = match &mut self.pool {
                Some(pool) => pool,
                none => none.insert(GraphPool::new(self.gpu, decoder.network.kind)?),
            };
            let graph = pool.capture(|| self.buffers.compute(decoder, attention, num_rows))?;
            self.graphs.insert(num_rows, graph);
        }
        Ok(&self.graphs[&num_rows])
    }

    /// Frees the graphs' pool. It also frees the allocator's cache, as the allocator cannot do during a capture.
    fn release(&mut self) {
        self.graphs.clear();
        self.pool = None;
        release_cached_memory(Device::Cuda(self.gpu));
    }
}

impl Drop for DecodeGraphs {
    fn drop(&mut self) {
        if self.pool.is_some() {
            self.release();
        }
    }
}

impl Buffers {
    /// Queues the step of `num_rows` that the inputs describe.
    fn compute(&self, decoder: &Decoder<'_>, attention: &[InPlaceAttention], num_rows: usize) -> Result<()> {
        let lengths = input_lengths(decoder, attention, self.slots, num_rows);
        let parts = self.inputs.narrow(0, 0, lengths.iter().sum()).split_with_sizes(lengths, 0);
        let requests = parts[0].view_dtype(Kind::Double).view([-1, DrawRequest::WORDS as i64]);
        let draw_bytes = (self.slots * DRAW_BYTES) as i64;
        let results = self.outputs.narrow(0, 0, draw_bytes).view_dtype(Kind::Double).view([self.slots as i64, -1]);
        let routes =
            decoder.route_shape.map(|_| self.outputs.narrow(0, draw_bytes, decoder.route_bytes(num_rows) as i64));
        let rows = decoder.rows(&parts[1], routes, true);
        let start = |(pool, of_pool): (usize, &InPlaceAttention)| of_pool.start(&parts[2 + pool], num_rows);
        let paged = Vec::from_iter(attention.iter().enumerate().map(start));

        let hidden = decoder.hidden(&rows, |queries, sinks, layer| {
            paged[layer.pool].attend(queries, &layer.keys, &layer.values, sinks)
        })?;
        decoder.network.kernels.sample_tokens(&decoder.head.logits(&hidden)?, &requests, &results);
        Ok(())
    }

    /// Waits for the step, and reads its first draws and the first bytes of its routes.
    fn download(&self, num_draws: usize, route_bytes: usize) -> Result<PassOutput> {
        let first_route = self.slots * DRAW_BYTES;
        let mut bytes = to_vec::<u8>(&self.outputs.narrow(0, 0, (first_route + route_bytes) as i64));
        let routes = bytes.split_off(first_route);
        let (words, _) = bytes[..num_draws * DRAW_BYTES].as_chunks();
        let draws = read_draws(&Vec::from_iter(words.iter().map(|&word| f64::from_ne_bytes(word))))?;
        Ok(PassOutput { draws, routes })
    }
}

/// The lengths of the parts of the inputs of a step of `num_rows`.
fn input_lengths(decoder: &Decoder<'_>, attention: &[InPlaceAttention], slots: usize, num_rows: usize) -> Vec<i64> {
    let plans = attention.iter().map(|of_pool| of_pool.num_words(num_rows));
    let lengths = [slots * DrawRequest::WORDS, num_rows * decoder.words_per_row()].into_iter().chain(plans);
    lengths.map(|length| length as i64).collect()
}

/// The rows to which `num_rows` are padded. A few rows cost no more than one, since the weights are read once for all.
fn bucket(num_rows: usize) -> usize {
    match num_rows {
        ..=32 => num_rows.next_power_of_two().max(8),
        33..=256 => num_rows.next_multiple_of(32),
        _ => num_rows.next_multiple_of(128),
    }
}
