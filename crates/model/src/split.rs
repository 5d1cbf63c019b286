//! Tensor parallelism: which part of each parameter a rank holds.
//!
//! Attention heads, MLP columns and the vocabulary are divided. A projection into them is split by rows, and one out of
//! them by columns, so that its outputs are summed over the process group. Every rank holds the rest whole, and computes a share of
//! its gradient, which the optimizer sums.

use std::ops::Range;

use anyhow::Result;
use tch::Tensor;
use tidepool_collective::{ProcessGroup, even_share};
use tidepool_world::Portion;

use crate::layout::{DOWN_PROJ, EMBED_TOKENS, GATE_UP, LM_HEAD, O_PROJ, QKV};
use crate::lora::{DOWN, UP};
use crate::{Layout, Network, Parameter};

/// Where a rank's part of a parameter lies in the whole.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Split {
    axis: usize,
    start: i64,
    /// The whole's size on that axis.
    length: i64,
}

/// The axis along which the parameter `name` is split, if it is.
fn axis(name: &str) -> Option<usize> {
    let is = |modules: &[&str], suffixes: &[&str]| {
        modules.iter().any(|module| suffixes.iter().any(|suffix| name.ends_with(&format!("{module}.{suffix}"))))
    };
    if is(&[&QKV[..], &GATE_UP, &[EMBED_TOKENS, LM_HEAD]].concat(), &["weight", "bias", UP]) {
        Some(0)
    } else {
        is(&[O_PROJ, DOWN_PROJ].concat(), &["weight", DOWN]).then_some(1)
    }
}

impl Parameter {
    /// Its shape in a checkpoint, before any split.
    pub fn whole_shape(&self) -> Vec<i64> {
        let mut shape = self.shape.clone();
        self.split.iter().for_each(|split| shape[split.axis] = split.length);
        shape
    }

    /// Its part of a tensor that has its whole shape.
    fn within(&self, whole: &Tensor) -> Tensor {
        match self.split {
            Some(Split { axis, start, .. }) => whole.narrow(axis as i64, start, self.shape[axis]),
            None => whole.shallow_clone(),
        }
    }

    /// Which elements of the whole those are that it holds.
    pub(crate) fn portion(&self) -> Portion {
        let mut portion = Portion::whole(self.elements() as u64);
        if let Some(Split { axis, start, length }) = self.split {
            let inner: i64 = self.shape[axis + 1..].iter().product();
            [portion.start, portion.run, portion.stride] =
                [start, self.shape[axis], length].map(|count| (count * inner) as u64);
        }
        portion
    }
}

impl Layout {
    /// The part of it that this member of `process_group` holds.
    pub(crate) fn split(&self, process_group: &ProcessGroup) -> Self {
        self.of_member(process_group.index(), process_group.size())
    }

    /// The part of the whole that member `index` of `count` holds. `self` may be the whole or any member's part.
    fn of_member(&self, index: usize, count: usize) -> Self {
        let mut own = self.clone();
        own.elements = 0;
        for parameter in &mut own.parameters {
            parameter.shape = parameter.whole_shape();
            parameter.split = axis(&parameter.name).map(|axis| {
                let length = parameter.shape[axis];
                let share = even_share(length, index, count);
                parameter.shape[axis] = share.end - share.start;
                Split { axis, start: share.start, length }
            });
            parameter.offset = own.elements;
            own.elements += parameter.elements();
        }
        own
    }

    /// The length of the buffer before any split.
    pub fn whole_elements(&self) -> i64 {
        self.parameters.iter().map(|parameter| parameter.whole_shape().iter().product::<i64>()).sum()
    }

    /// Where in the elements `slice` of the buffer, counted from its start, the parameters lie that are not split.
    pub fn unsplit(&self, slice: &Range<i64>) -> impl Iterator<Item = Range<i64>> {
        let within = |at: i64| at.clamp(slice.start, slice.end) - slice.start;
        let whole = self.parameters.iter().filter(|parameter| parameter.split.is_none());
        whole.map(move |one| within(one.offset)..within(one.offset + one.elements())).filter(|range| !range.is_empty())
    }

    /// The size of all the members' buffers together, when each is padded to the first one's, which is the longest.
    pub(crate) fn gathered_elements(&self, process_group: &ProcessGroup) -> i64 {
        self.of_member(0, process_group.size()).elements * process_group.size() as i64
    }

    /// The buffer before any split, from the `own` buffer of each member of `process_group`. It allocates before it gathers.
    pub(crate) fn join(&self, own: &Tensor, process_group: &ProcessGroup) -> Result<Tensor> {
        let options = (own.kind(), own.device());
        let whole = Tensor::empty(self.whole_elements(), options);
        let gathered = Tensor::empty(self.gathered_elements(process_group), options);
        process_group.part(&gathered).narrow(0, 0, self.elements).copy_(own);
        process_group.all_gather("join weights", &gathered)?.wait()?;
        for (index, buffer) in process_group.parts(&gathered).iter().enumerate() {
            let layout = self.of_member(index, process_group.size());
            for (parameter, target) in layout.parameters.iter().zip(self.whole_views(&whole)) {
                if parameter.split.is_some() || index == process_group.index() {
                    parameter.within(&target).copy_(&parameter.view(buffer));
                }
            }
        }
        Ok(whole)
    }

    /// Fills this rank's buffer `own` from the one before any split.
    pub fn copy_own_part(&self, whole: &Tensor, own: &Tensor) {
        for (parameter, source) in self.parameters.iter().zip(self.whole_views(whole)) {
            parameter.view(own).copy_(&parameter.within(&source));
        }
    }

    fn whole_views(&self, whole: &Tensor) -> impl Iterator<Item = Tensor> {
        self.parameters.iter().map(Parameter::whole_shape).scan(0, |offset, shape| {
            let elements: i64 = shape.iter().product();
            Some(whole.narrow(0, std::mem::replace(offset, *offset + elements), elements).view(&shape[..]))
        })
    }
}

impl Network {
    /// Whether `count` ranks can split it. They need equal layers, and some of the vocabulary each.
    pub fn divides_among(&self, count: usize) -> bool {
        let (shape, last_rows) = (&self.architecture, even_share(self.architecture.vocab_size, count - 1, count));
        let tokens = if shape.output == crate::Output::Tokens { self.vocabulary } else { shape.vocab_size };
        [shape.num_key_value_heads, shape.intermediate_size].iter().all(|size| size % count as i64 == 0)
            && last_rows.start < tokens
    }

    /// The query heads that this rank computes.
    pub fn heads(&self) -> i64 {
        self.architecture.num_attention_heads / self.process_group.size() as i64
    }

    /// Its key-value heads.
    pub fn kv_heads(&self) -> i64 {
        self.architecture.num_key_value_heads / self.process_group.size() as i64
    }

    /// Its columns of the MLP.
    pub fn mlp_width(&self) -> i64 {
        self.architecture.intermediate_size / self.process_group.size() as i64
    }

    /// The tokens whose logits the member `index` of its process group computes.
    pub(crate) fn tokens_of(&self, index: usize) -> Range<i64> {
        let rows = even_share(self.architecture.vocab_size, index, self.process_group.size());
        rows.start.min(self.vocabulary)..rows.end.min(self.vocabulary)
    }
}
