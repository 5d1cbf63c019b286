//! What the products of experts and of quantised matrices are compared with their twins on.

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use tidepool_torch::{WeightFormat, indices};

use super::comparison::Comparison;
use crate::grouped::RowGroups;

/// Groups of 0, 1, 19, 0, 8 and 0 rows. A kernel may go wrong on an empty one, or on one that fills no tile.
const ENDS: [i64; 6] = [0, 1, 20, 20, 28, 28];
const NUM_GROUPS: i64 = ENDS.len() as i64;
const NUM_ROWS: i64 = ENDS[ENDS.len() - 1];

fn ends(device: Device) -> Tensor {
    indices(ENDS, device).to_kind(Kind::Int)
}

pub(super) fn grouped_linear(comparison: &mut Comparison) -> Result<()> {
    let groups = RowGroups::new(ends(comparison.device), true);
    [(520, 40), (33, 7)].into_iter().try_for_each(|(inputs, outputs)| {
        let input = comparison.noise(&[NUM_ROWS, inputs]);
        let weights = comparison.noise(&[NUM_GROUPS, outputs, inputs]);
        let left = comparison.noise(&[NUM_ROWS, outputs]);
        comparison.both_ways(|kernels| {
            vec![kernels.grouped_linear(&input, &weights, &groups), kernels.grouped_matmul(&left, &weights, &groups)]
        })
    })
}

pub(super) fn sum_rows(comparison: &mut Comparison) -> Result<()> {
    // 5 and the number of rows have no common factor, so each row is chosen once.
    let chosen = indices((0..NUM_ROWS).map(|place| 5 * place % NUM_ROWS), comparison.device);
    [(2056, 4), (33, 7), (8, 1)].into_iter().try_for_each(|(width, per_token)| {
        let rows = comparison.noise(&[NUM_ROWS, width]);
        comparison.both_ways(|kernels| vec![kernels.sum_rows(rows.shallow_clone(), &chosen.view([-1, per_token]))])
    })
}

pub(super) fn grouped_products(comparison: &mut Comparison) -> Result<()> {
    let groups = RowGroups::new(ends(comparison.device), false);
    // The second shape is that of an adapter.
    [(264, 136), (64, 8)].into_iter().try_for_each(|(inputs, outputs)| {
        let input = comparison.noise(&[NUM_ROWS, inputs]);
        let weights = comparison.noise(&[NUM_GROUPS, outputs, inputs]);
        let d_output = comparison.noise(&[NUM_ROWS, outputs]);
        let earlier = comparison.wide_noise(&[NUM_GROUPS, outputs, inputs]);
        comparison.both_ways(|kernels| {
            let mut total = earlier.copy();
            kernels.add_grouped_products(&mut total, &d_output, &input, &groups);
            let output = kernels.grouped_linear(&input, &weights, &groups);
            vec![output, kernels.grouped_matmul(&d_output, &weights, &groups), total]
        })
    })
}

pub(super) fn quantised_products(comparison: &mut Comparison) -> Result<()> {
    const INPUTS: i64 = 576;
    const OUTPUTS: i64 = 7;
    let groups = RowGroups::new(ends(comparison.device), true);
    [WeightFormat::Nf4, WeightFormat::Int8].into_iter().try_for_each(|format| {
        let input = comparison.noise(&[NUM_ROWS, INPUTS]);
        let weights = format.pack(&format.quantise(&comparison.wide_noise(&[NUM_GROUPS * OUTPUTS, INPUTS])));
        comparison.both_ways(|kernels| {
            vec![
                kernels.dequantise(&weights, WeightFormat::BLOCK..INPUTS, input.kind()),
                kernels.quantised_linear(&input.narrow(0, 1, 9), &weights),
                kernels.quantised_grouped_linear(&input, &weights.unflatten(0, [NUM_GROUPS, OUTPUTS]), &groups),
            ]
        })
    })
}
