//! Picks some columns of a value, where one projection gives several things in an order that no kernel takes.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::graph::{Graph, Value};
use crate::operation::{Call, Compute, Cost, Gradients, Keeps, Operation, Shape};

/// Some columns of one section of a value. If that is split, each rank has an even share of the section.
#[derive(Debug, Clone)]
pub(super) struct Columns {
    /// The section's place among the columns of all ranks together.
    section: Range<i64>,
    /// The section is groups of this many columns, which no two ranks divide.
    group_width: i64,
    /// What is picked of each group.
    picked: Range<i64>,
}

impl Columns {
    /// All of `section`.
    pub fn all_of(section: Range<i64>) -> Self {
        Self::of_each_group(section, 1, 0..1)
    }

    pub fn of_each_group(section: Range<i64>, group_width: i64, picked: Range<i64>) -> Self {
        Self { section, group_width, picked }
    }

    fn width(&self) -> i64 {
        (self.section.end - self.section.start) / self.group_width * (self.picked.end - self.picked.start)
    }

    /// A view [tokens, groups, picked columns] of one rank's `value`, among `ranks`.
    fn view(&self, value: &Tensor, ranks: i64) -> Tensor {
        let section = value.slice(1, self.section.start / ranks, self.section.end / ranks, 1);
        section.unflatten(1, [-1, self.group_width]).slice(2, self.picked.start, self.picked.end, 1)
    }
}

impl Graph {
    /// The `parts` of `input`, side by side. No two of them share a column.
    pub(super) fn columns(&mut self, input: Value, parts: impl Into<Vec<Columns>>) -> Value {
        self.apply(Pick { parts: parts.into(), input: self.shape(input) }, &[input], &[])
    }
}

#[derive(Debug)]
struct Pick {
    parts: Vec<Columns>,
    input: Shape,
}

impl Pick {
    /// Views that hold the same elements, in pairs: one of `input`, and one of `output`.
    fn matching_views(&self, input: &Tensor, output: &Tensor, compute: &Compute) -> Vec<(Tensor, Tensor)> {
        let ranks = if self.input.is_split { compute.process_group.size() as i64 } else { 1 };
        let of_output = output.split_with_sizes(Vec::from_iter(self.parts.iter().map(|part| part.width() / ranks)), 1);
        let pair = |(part, of_output): (&Columns, Tensor)| {
            let of_input = part.view(input, ranks);
            let of_output = of_output.unflatten(1, &of_input.size()[1..]);
            (of_input, of_output)
        };
        self.parts.iter().zip(of_output).map(pair).collect()
    }
}

impl Operation for Pick {
    fn output(&self, _inputs: &[Shape]) -> Shape {
        Shape { width: self.parts.iter().map(Columns::width).sum(), ..self.input }
    }

    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor> {
        let input = &call.inputs[0];
        let width = self.output(&[]).own_width(call.compute) as i64;
        let output = Tensor::empty([input.size()[0], width], (input.kind(), input.device()));
        for (source, mut target) in self.matching_views(input, &output, call.compute) {
            target.copy_(&source);
        }
        Ok(output)
    }

    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        let d_output = &gradients.output;
        let shape = [d_output.size()[0], self.input.own_width(call.compute) as i64];
        // A later operation may have picked other columns, whose gradient is there already.
        let d_input = gradients.running_total.take();
        let d_input = d_input.unwrap_or_else(|| Tensor::zeros(shape, (Kind::Float, d_output.device())));
        for (mut target, source) in self.matching_views(&d_input, d_output, call.compute) {
            target += source;
        }
        Ok(vec![d_input])
    }

    fn keeps(&self) -> Keeps {
        Keeps::NOTHING
    }

    fn cost(&self, _inputs: &[Shape], _compute: &Compute) -> Cost {
        Cost::default()
    }
}
