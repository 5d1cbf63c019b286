//! A recurrent layer over a tree of tokens. Under context parallelism a rank takes some channels or heads of it all.

use anyhow::Result;
use tch::Tensor;
use tidepool_kernels::{Ancestry, ScanInputs};
use tidepool_model::{RecurrenceRule, RecurrentShape, TreeRecurrence};

use crate::context::Slice;

/// The recurrence over a whole tree, for inputs that come from one rank's slice of it.
pub(crate) struct SlicedRecurrence<'a> {
    pub ancestry: &'a Ancestry,
    pub slice: &'a Slice,
}

impl SlicedRecurrence<'_> {
    /// What the trade of slices for heads adds to a layer's scratch, for each node of a slice among `ranks`.
    pub fn scratch_per_node(shape: RecurrentShape, ranks: usize) -> u64 {
        // The inputs, the output and the gradient of each, and a collective's copies.
        const TENSORS: u64 = 8;
        if ranks == 1 {
            return 0;
        }
        let padded_key_heads = (shape.key_heads as u64).next_multiple_of(ranks as u64);
        let of_key_head = shape.split_among(shape.key_heads as usize);
        let traded = TENSORS * of_key_head.channels() as u64 * size_of::<f32>() as u64;
        padded_key_heads * traded + (padded_key_heads - shape.key_heads as u64) * of_key_head.backward_scan_bytes()
    }

    /// From all the channels of this slice to some channels of the whole tree.
    fn spread_channels(&self, slice: &Tensor) -> Result<Tensor> {
        Ok(self.slice.to_tree(&slice.unsqueeze(2), 1)?.squeeze_dim(2))
    }

    fn collect_channels(&self, tree: &Tensor, channels: i64) -> Result<Tensor> {
        Ok(self.slice.to_slice(&tree.unsqueeze(2), channels)?.squeeze_dim(2))
    }

    /// The taps of the channels that [`spread_channels`](Self::spread_channels) gives this rank.
    fn own_taps(&self, taps: &Tensor) -> Tensor {
        let channels = taps.size()[0];
        let own = self.slice.own_heads(channels);
        taps.constant_pad_nd([0, 0, 0, (own.end - channels).max(0)]).slice(0, own.start, own.end, 1)
    }

    /// From all the heads of this slice to some heads of the whole tree. A key head stays with its value heads.
    fn spread(&self, inputs: &ScanInputs) -> Result<ScanInputs> {
        let heads_per_key = heads_per_key(inputs);
        Ok(ScanInputs {
            queries: self.slice.to_tree(&inputs.queries, 1)?,
            keys: self.slice.to_tree(&inputs.keys, 1)?,
            values: self.slice.to_tree(&inputs.values, heads_per_key)?,
            log_decays: self.slice.to_tree(&inputs.log_decays, heads_per_key)?,
            strengths: self.slice.to_tree(&inputs.strengths, heads_per_key)?,
        })
    }
}

impl TreeRecurrence for SlicedRecurrence<'_> {
    fn convolve(&self, input: &Tensor, taps: &Tensor) -> Result<Tensor> {
        let (channels, width) = taps.size2()?;
        let own = self.spread_channels(input)?;
        let predecessors = self.ancestry.predecessors(width, input.device());
        self.collect_channels(&predecessors.convolve(&zero_row(&own), &own, &self.own_taps(taps)), channels)
    }

    fn convolve_backward(&self, input: &Tensor, taps: &Tensor, d_output: &Tensor) -> Result<(Tensor, Tensor)> {
        let (channels, width) = taps.size2()?;
        let own = self.spread_channels(input)?;
        let d_own = self.spread_channels(d_output)?;
        let predecessors = self.ancestry.predecessors(width, input.device());
        let (d_input, d_taps) = predecessors.backward(&zero_row(&own), &own, &self.own_taps(taps), &d_own);

        // The other ranks find the gradients of the other channels' taps, and the optimizer sums them all.
        let own_channels = self.slice.own_heads(channels);
        let d_taps = d_taps.constant_pad_nd([0, 0, own_channels.start, (channels - own_channels.end).max(0)]);
        Ok((self.collect_channels(&d_input, channels)?, d_taps.narrow(0, 0, channels)))
    }

    fn scan(&self, rule: RecurrenceRule, inputs: &ScanInputs) -> Result<Tensor> {
        let output = self.ancestry.scan(inputs.values.device()).forward(rule, &self.spread(inputs)?);
        self.slice.to_slice(&output, inputs.values.size()[1])
    }

    fn scan_backward(&self, rule: RecurrenceRule, inputs: &ScanInputs, d_output: &Tensor) -> Result<ScanInputs> {
        let d_output = self.slice.to_tree(d_output, heads_per_key(inputs))?;
        let own = self.ancestry.scan(d_output.device()).backward(rule, &self.spread(inputs)?, &d_output);
        let key_heads = inputs.keys.size()[1];
        let value_heads = inputs.values.size()[1];
        Ok(ScanInputs {
            queries: self.slice.to_slice(&own.queries, key_heads)?,
            keys: self.slice.to_slice(&own.keys, key_heads)?,
            values: self.slice.to_slice(&own.values, value_heads)?,
            log_decays: self.slice.to_slice(&own.log_decays, value_heads)?,
            strengths: self.slice.to_slice(&own.strengths, value_heads)?,
        })
    }
}

fn heads_per_key(inputs: &ScanInputs) -> i64 {
    inputs.values.size()[1] / inputs.keys.size()[1]
}

/// What a convolution sees before a sequence starts.
fn zero_row(input: &Tensor) -> Tensor {
    input.narrow(0, 0, 1).zeros_like()
}
