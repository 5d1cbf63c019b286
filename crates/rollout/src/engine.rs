//! Runs the scheduler's passes through the model.
//!
//! Shapes: N tokens of a pass, P pages, C a sequence's context, Q query heads, K key-value heads, D head size.

use std::sync::Arc;

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tidepool_config::input_error;
use tidepool_device::StageContext;
use tidepool_model::{Embedding, Head, Heads, Layer, Model, Network, Rotary, Shard};
use tidepool_torch::{MaskedAttention, PagedRows, indices, to_vec};

use crate::{Chunk, Draw, EngineLimits, Pass, Progress, Request, Sampling, Scheduler, sample};

/// Generates for requests that may come and go between its passes.
pub struct Engine<'a> {
    scheduler: Scheduler,
    runner: Runner<'a>,
    flops: u64,
}

impl<'a> Engine<'a> {
    pub(crate) fn new(
        model: &'a Model,
        cache: &Tensor,
        limits: EngineLimits,
        context: &StageContext<'_>,
    ) -> Result<Self> {
        Ok(Self { scheduler: Scheduler::new(limits), runner: Runner::new(model, cache, context)?, flops: 0 })
    }

    /// Queues a request, which must be within the job's [`Demand`](crate::Demand), under a `number` of the caller's.
    pub fn submit(&mut self, number: usize, request: &Request, sampling: &Arc<Sampling>) -> Result<()> {
        let embedded = self.runner.network.architecture.vocab_size;
        if let Some(id) = request.prompt.iter().find(|&&id| i64::from(id) >= embedded) {
            return Err(input_error!(
                "a prompt has token {id}, but the model embeds only {embedded}; use the model's own tokenizer"
            ));
        }
        self.scheduler.submit(number, request, sampling);
        Ok(())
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
    pub fn advance(&mut self) -> Result<Vec<Progress>> {
        let Some(pass) = self.scheduler.plan() else { return Ok(Vec::new()) };
        let draws = self.runner.run(&pass)?;
        self.flops += flops(self.runner.network, &pass.chunks);
        Ok(self.scheduler.apply(draws))
    }

    /// The arithmetic of the passes so far: their projections, attention and logits.
    pub fn flops(&self) -> u64 {
        self.flops
    }
}

fn flops(network: &Network, chunks: &[Chunk<'_>]) -> u64 {
    network.projection_flops(chunks.iter().map(|chunk| chunk.tokens.len()).sum())
        + network.attention_flops(chunks.iter().flat_map(positions).map(|position| position + 1).sum())
        + network.forward_flops(Shard::Head, chunks.iter().filter(|chunk| !chunk.uniforms.is_empty()).count())
}

/// Views of a model's weights and of a KV cache.
struct Runner<'a> {
    network: &'a Network,
    device: Device,
    embedding: Embedding,
    /// Each layer, with its keys and values [P, K, D].
    layers: Vec<(Layer, Tensor, Tensor)>,
    head: Head,
}

impl<'a> Runner<'a> {
    /// `cache` is [layers, 2, P, K, D].
    fn new(model: &'a Model, cache: &Tensor, context: &StageContext<'_>) -> Result<Self> {
        let (network, architecture) = (&*model.network, &model.network.architecture);
        let layer = |index| {
            let pages = cache.get(index as i64);
            Ok((model.layer(index, context)?, pages.get(0), pages.get(1)))
        };
        Ok(Self {
            network,
            device: context.device(),
            embedding: model.embedding(context)?,
            layers: (0..architecture.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            head: model.head(context)?,
        })
    }

    fn run(&mut self, pass: &Pass<'_>) -> Result<Vec<Draw>> {
        let (chunks, device) = (&pass.chunks, self.device);
        let rotary = Rotary::new(&self.network.architecture.rope, &indices(chunks.iter().flat_map(positions), device));
        let new_pages = indices(chunks.iter().flat_map(|chunk| positions(chunk).map(|at| chunk.pages[at])), device);
        let attention = CacheAttention::new(chunks, device);
        let mut hidden =
            self.embedding.forward(&indices(chunks.iter().flat_map(|chunk| chunk.tokens).copied(), device))?;
        for (layer, keys, values) in &mut self.layers {
            (hidden, _) = layer.forward(hidden, &rotary, |heads| {
                let _ = keys.index_copy_(0, &new_pages, &heads.keys);
                let _ = values.index_copy_(0, &new_pages, &heads.values);
                Ok(attention.attend(heads, keys, values))
            })?;
        }

        let sampled = with_first_rows(chunks).filter(|(_, chunk)| !chunk.uniforms.is_empty());
        let (rows, chunks): (Vec<_>, Vec<_>) =
            sampled.map(|(first_row, chunk)| (first_row + chunk.tokens.len() - 1, chunk)).unzip();
        let mut draws = Vec::new();
        if rows.is_empty() {
            return Ok(draws);
        }
        let (logits, mut first) = (self.head.logits(&hidden.index_select(0, &indices(rows, device)), 1.0)?, 0);
        let way = |Chunk { sampling, .. }: &Chunk<'_>| {
            (sampling.temperature, sampling.top_k, sampling.top_p, sampling.alternatives)
        };
        for alike in chunks.chunk_by(|a, b| way(a) == way(b)) {
            let (mut logits, sampling) = (logits.narrow(0, first, alike.len() as i64), alike[0].sampling);
            if ![0.0, 1.0].contains(&sampling.temperature) {
                logits /= sampling.temperature;
            }
            draws.extend(sample(&logits, &Vec::from_iter(alike.iter().map(|chunk| &chunk.uniforms[..])), sampling)?);
            first += alike.len() as i64;
        }
        self.follow_first_rank(&mut draws).map(|()| draws)
    }

    /// Ranks that split the model have the same logits, but their kernels may round differently in sampling from them.
    fn follow_first_rank(&self, draws: &mut [Draw]) -> Result<()> {
        if !self.network.team.is_alone() {
            let tokens = indices(draws.iter().map(|draw| draw.token), self.device).to_kind(Kind::Double);
            self.network.team.broadcast("agree on tokens", 0, &tokens)?;
            draws.iter_mut().zip(to_vec::<f64>(&tokens)).for_each(|(draw, token)| draw.token = token as u32);
        }
        Ok(())
    }
}

fn positions(chunk: &Chunk<'_>) -> std::ops::Range<usize> {
    chunk.pages.len() - chunk.tokens.len()..chunk.pages.len()
}

fn with_first_rows<'a, 'b>(chunks: &'a [Chunk<'b>]) -> impl Iterator<Item = (usize, &'a Chunk<'b>)> {
    chunks.iter().scan(0, |next_row, chunk| Some((std::mem::replace(next_row, *next_row + chunk.tokens.len()), chunk)))
}

/// How the tokens of one pass read the cache: those of short chunks one by one, and long chunks each as a block.
struct CacheAttention<'a> {
    single_rows: Tensor,
    singles: PagedRows<'a>,
    blocks: Vec<Block>,
}

struct Block {
    first_row: i64,
    num_rows: i64,
    /// \[C\]
    pages: Tensor,
    attention: MaskedAttention,
}

impl<'a> CacheAttention<'a> {
    fn new(chunks: &[Chunk<'a>], device: Device) -> Self {
        let (mut single_rows, mut contexts, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
        for (first_row, chunk) in with_first_rows(chunks) {
            if chunk.tokens.len() <= PagedRows::most_rows_per_sequence(device) {
                single_rows.extend(first_row..first_row + chunk.tokens.len());
                contexts.extend(positions(chunk).map(|at| &chunk.pages[..=at]));
            } else {
                let visible =
                    indices(0..chunk.pages.len(), device).le_tensor(&indices(positions(chunk), device).unsqueeze(1));
                blocks.push(Block {
                    first_row: first_row as i64,
                    num_rows: chunk.tokens.len() as i64,
                    pages: indices(chunk.pages.iter().copied(), device),
                    attention: MaskedAttention::new(visible),
                });
            }
        }
        Self { single_rows: indices(single_rows, device), singles: PagedRows::new(contexts), blocks }
    }

    fn attend(&self, Heads { queries, .. }: &Heads, keys: &Tensor, values: &Tensor) -> Tensor {
        if self.blocks.is_empty() {
            return self.singles.attend(queries, keys, values);
        }
        let mut output = queries.empty_like();
        if self.single_rows.numel() > 0 {
            let attended = self.singles.attend(&queries.index_select(0, &self.single_rows), keys, values);
            let _ = output.index_copy_(0, &self.single_rows, &attended);
        }
        for Block { first_row, num_rows, pages, attention } in &self.blocks {
            let by_head = |tokens: Tensor| tokens.transpose(0, 1).unsqueeze(0);
            let own = |rows: &Tensor| by_head(rows.narrow(0, *first_row, *num_rows));
            let [keys, values] = [keys, values].map(|cache| by_head(cache.index_select(0, pages)));
            own(&output).copy_(&attention.attend(&own(queries), &keys, &values));
        }
        output
    }
}
