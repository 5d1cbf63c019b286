//! Runs the scheduler's passes through the model.
//!
//! Shapes: N tokens of a pass, P pages, C a sequence's context, Q query heads, K key-value heads, D head size.

use anyhow::Result;
use tch::{Device, Tensor};
use tidepool_device::StageContext;
use tidepool_model::{Embedding, Head, Heads, Layer, Model, Network, Rotary};
use tidepool_torch::{MaskedAttention, PagedRows, indices};

use crate::{Chunk, Draw, Pass, Sampling, sample};

/// Views of a model's weights and of a KV cache.
pub(crate) struct Engine<'a> {
    network: &'a Network,
    device: Device,
    embedding: Embedding,
    /// Each layer, with its keys and values [P, K, D].
    layers: Vec<(Layer, Tensor, Tensor)>,
    head: Head,
}

impl<'a> Engine<'a> {
    /// `cache` is [layers, 2, P, K, D].
    pub fn new(model: &'a Model, cache: &Tensor, context: &StageContext<'_>) -> Result<Self> {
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

    pub fn run(&mut self, pass: &Pass<'_>, sampling: &Sampling) -> Result<Vec<Draw>> {
        let (chunks, device) = (&pass.chunks, self.device);
        let rotary = Rotary::new(&self.network.architecture.rope, &indices(chunks.iter().flat_map(positions), device));
        let new_pages = indices(chunks.iter().flat_map(|chunk| positions(chunk).map(|at| chunk.pages[at])), device);
        let attention = CacheAttention::new(chunks, device);
        let mut hidden =
            self.embedding.forward(&indices(chunks.iter().flat_map(|chunk| chunk.tokens).copied(), device));
        for (layer, keys, values) in &mut self.layers {
            (hidden, _) = layer.forward(hidden, &rotary, |heads| {
                let _ = keys.index_copy_(0, &new_pages, &heads.keys);
                let _ = values.index_copy_(0, &new_pages, &heads.values);
                attention.attend(heads, keys, values)
            });
        }

        let sampled = with_first_rows(chunks).filter(|(_, chunk)| !chunk.uniforms.is_empty());
        let (rows, uniforms): (Vec<_>, Vec<_>) =
            sampled.map(|(first_row, chunk)| (first_row + chunk.tokens.len() - 1, &chunk.uniforms[..])).unzip();
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let temperature = if sampling.temperature == 0.0 { 1.0 } else { sampling.temperature };
        sample(&self.head.logits(&hidden.index_select(0, &indices(rows, device)), temperature), &uniforms, sampling)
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
