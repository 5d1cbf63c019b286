//! The token embeddings.
//!
//! Shapes: N tokens, H hidden size.

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_collective::ProcessGroup;

use crate::layout::{Buffers, Shard};
use crate::network::Network;

/// This rank's rows of the token embeddings, or of their gradient.
#[derive(Debug)]
pub struct Embedding {
    weight: Tensor,
    first_row: i64,
    padding_row: Option<i64>,
    scale: f64,
    process_group: ProcessGroup,
}

impl Embedding {
    /// Views the embeddings, or their gradient.
    pub fn view(network: &Network, buffers: &Buffers) -> Self {
        let outline = &network.architecture.outline;
        let buffer = buffers.base_of(Shard::Embedding).expect("the embeddings' buffer is given");
        Self {
            weight: network.layout(Shard::Embedding).parameters[0].view(buffer),
            first_row: network.process_group.share(outline.vocab_size).start,
            padding_row: outline.pad_token_id.map(|id| id.rem_euclid(outline.vocab_size)),
            scale: rounded(outline.embedding_scale, network.kind),
            process_group: network.process_group.clone(),
        }
    }

    /// From tokens \[N\] to the residual stream [N, H].
    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        if self.process_group.is_alone() {
            return Ok(self.scaled(self.weight.index_select(0, tokens).to_kind(Kind::Float)));
        }
        let (rows, is_elsewhere) = self.locate(tokens);
        let own = self.weight.index_select(0, &rows).to_kind(Kind::Float).masked_fill_(&is_elsewhere.unsqueeze(1), 0);
        Ok(self.scaled(self.process_group.sum("embed tokens", own)?))
    }

    /// Adds to this view of the gradient buffer. It needs no weights.
    pub fn accumulate(&mut self, tokens: &Tensor, d_output: &Tensor) {
        let (rows, mut is_skipped) = self.locate(tokens);
        // As in transformers, looking up the padding token trains nothing, even where it is also a real token.
        if let Some(row) = self.padding_row {
            is_skipped = is_skipped.logical_or(&tokens.eq(row));
        }
        let d_rows = self.scaled(d_output.masked_fill(&is_skipped.unsqueeze(1), 0));
        let _ = self.weight.index_add_(0, &rows, &d_rows);
    }

    fn scaled(&self, mut rows: Tensor) -> Tensor {
        if self.scale != 1.0 {
            rows *= self.scale;
        }
        rows
    }

    /// Each token's row here, and whether another rank has it instead. One that no rank has stays out of range.
    fn locate(&self, tokens: &Tensor) -> (Tensor, Tensor) {
        let is_last_rank = self.process_group.index() + 1 == self.process_group.size();
        let end = if is_last_rank { i64::MAX } else { self.weight.size()[0] };
        let rows = tokens - self.first_row;
        let is_elsewhere = rows.lt(0).logical_or(&rows.ge(end));
        (rows.masked_fill(&is_elsewhere, 0), is_elsewhere)
    }
}

/// `scale` in the type of the weights. transformers rounds Gemma's so, which in bf16 changes it by up to 0.4%.
fn rounded(scale: f64, kind: Kind) -> f64 {
    if scale == 1.0 { scale } else { Tensor::from(scale).to_kind(kind).double_value(&[]) }
}
