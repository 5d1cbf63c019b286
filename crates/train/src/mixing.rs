//! What a layer's mixer gets from a training pass: the rotations of the tree's positions, and the tree itself.

use anyhow::Result;
use tch::{Device, Tensor};
use tidepool_model::{Heads, Mixing, Network, Rotary, TreeMixer};

use crate::context::{HeadExchange, Slice};
use crate::micro_batch::MicroBatch;
use crate::tree_attention::{AttentionKernel, LayerAttention};
use crate::tree_recurrence::SlicedRecurrence;

/// The tensors that all layers need of one tree: the cosines and the sines of each rope, and then any masks.
pub(crate) fn tree_geometry(network: &Network, batch: &MicroBatch, slice: &Slice, device: Device) -> Vec<Tensor> {
    let axes = network.architecture.rope_axes().filter(|_| batch.size.image_tokens > 0);
    let positions = if axes.is_some() {
        let by_node = batch.map_nodes(|sample, position| sample.images.rope_position(position));
        Tensor::stack(&[0, 1, 2].map(|axis| slice.of_nodes(by_node.iter().map(|place| place[axis]), device)), 1)
    } else {
        slice.of_nodes(batch.tree.positions.iter().copied(), device)
    };
    let mut geometry = Vec::new();
    for rope in &network.architecture.ropes {
        let frequencies = rope.frequencies_on(device);
        let Rotary { cos, sin } = match axes {
            Some(axes) => Rotary::on_axes(rope, &frequencies, &positions, axes),
            None => Rotary::new(rope, &frequencies, &positions),
        };
        geometry.extend([cos, sin]);
    }
    if needs_masks(network) {
        geometry.extend(batch.attention.masks(network.kind, device));
    }
    geometry
}

/// Whether any layer attends by a kernel that takes masks. Flash attention takes none.
pub(crate) fn needs_masks(network: &Network) -> bool {
    network.attention_shapes().into_iter().any(|(shape, _)| !AttentionKernel::best_for(network, shape).is_flash())
}

/// One layer's view of a micro-batch.
pub(crate) enum LayerMixing<'a> {
    None,
    Attention(Rotary, SlicedAttention<'a>),
    Recurrence(SlicedRecurrence<'a>),
}

/// Attention over the whole tree, for heads that come from one rank's slice of it.
pub(crate) struct SlicedAttention<'a> {
    attention: LayerAttention<'a>,
    exchange: HeadExchange<'a>,
}

impl<'a> LayerMixing<'a> {
    /// For `layer`, given what [`tree_geometry`] has made.
    pub fn new(network: &Network, layer: usize, batch: &'a MicroBatch, slice: &'a Slice, geometry: &[Tensor]) -> Self {
        if network.recurrence(layer).is_some() {
            return Self::Recurrence(SlicedRecurrence { ancestry: batch.ancestry(), slice });
        }
        let Some((shape, rope)) = network.attention(layer).zip(network.architecture.rope_index(layer)) else {
            return Self::None;
        };
        let rotary = Rotary { cos: geometry[2 * rope].shallow_clone(), sin: geometry[2 * rope + 1].shallow_clone() };
        let masks = geometry[2 * network.architecture.ropes.len()..].iter().map(Tensor::shallow_clone).collect();
        let attention = batch.attention.of_layer(AttentionKernel::best_for(network, shape), shape.window, masks);
        Self::Attention(rotary, SlicedAttention { attention, exchange: slice.head_exchange(shape) })
    }

    pub fn as_mixing(&self) -> Mixing<'_> {
        match self {
            Self::None => Mixing::None,
            Self::Attention(rotary, attention) => Mixing::Tree(rotary, attention),
            Self::Recurrence(recurrence) => Mixing::RecurrentTree(recurrence),
        }
    }
}

impl TreeMixer for SlicedAttention<'_> {
    fn forward(&self, heads: &Heads) -> Result<(Tensor, Tensor)> {
        let (output, log_totals) = self.attention.forward(&self.exchange.spread(heads)?);
        Ok((self.exchange.collect_queries(&output)?, log_totals))
    }

    fn by_query(&self, log_totals: &Tensor) -> Result<Tensor> {
        let of_own_heads = self.attention.by_query(log_totals).unsqueeze(2);
        Ok(self.exchange.collect_queries(&of_own_heads)?.squeeze_dim(2))
    }

    fn backward(&self, heads: &Heads, output: &Tensor, log_totals: &Tensor, d_output: &Tensor) -> Result<Heads> {
        let heads = self.exchange.spread(heads)?;
        let output = self.exchange.spread_queries(output)?;
        let d_output = self.exchange.spread_queries(d_output)?;
        self.exchange.collect(&self.attention.backward(&heads, &output, log_totals, &d_output))
    }
}
