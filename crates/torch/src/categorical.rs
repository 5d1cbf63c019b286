//! Draws from rows of logits with two passes over each, and no copy of them.

use std::sync::OnceLock;

use tch::Tensor;

use crate::host::{Elements, parallel_for};
use crate::simd::{CpuKernels, Vector, highest, vectorised};
use crate::softmax::NO_LOGIT;

/// The first pass keeps a total for each run of this many logits, so that a draw looks again at only one run.
const RUN: usize = 256;

/// What was drawn from one row.
#[derive(Debug)]
pub struct RowDraws {
    /// For each uniform number, the index at which the cumulative distribution passes it, and the logit there.
    pub chosen: Vec<(u32, f32)>,
    /// A logit less this is a log-probability.
    pub log_total: f64,
    /// The entropy of the row's distribution. It is not finite if a logit is not.
    pub entropy: f32,
}

/// Draws from each row of `logits` at its `uniforms`. None if they are not f32 on a CPU.
pub fn draw_categorical(logits: &Tensor, uniforms: &[&[f32]]) -> Option<Vec<RowDraws>> {
    let kernels = CpuKernels::for_tensors([logits])?;
    let logits = logits.contiguous();
    assert_eq!(logits.size()[0] as usize, uniforms.len());
    let width = logits.numel() / uniforms.len();
    let elements = Elements::<f32>::of(&logits);
    let draws = Vec::from_iter(uniforms.iter().map(|_| OnceLock::new()));
    parallel_for(uniforms.len(), 1, |rows| {
        for row in rows {
            // SAFETY: the tensor outlives the loop, which only reads it.
            let logits = unsafe { &elements.all()[row * width..][..width] };
            draws[row].get_or_init(|| vectorised!(kernels, draw_from_row(logits, uniforms[row])));
        }
    });
    draws.into_iter().map(OnceLock::into_inner).collect()
}

#[inline(always)]
fn draw_from_row<V: Vector>(logits: &[f32], uniforms: &[f32]) -> RowDraws {
    let highest = highest::<V>(logits);
    let mut total = 0.0;
    let mut total_by_log = 0.0;
    let mut cumulative = Vec::with_capacity(logits.len().div_ceil(RUN));
    for run in logits.chunks(RUN) {
        let mut plain = V::zero();
        let mut by_log = V::zero();
        for part in run.chunks(V::LANES) {
            let log_share = V::load_or(part, NO_LOGIT) - V::splat(highest);
            let share = log_share.exp();
            plain = plain + share;
            by_log = share.mul_add(log_share, by_log);
        }
        let [plain, by_log, ..] = V::sums([plain, by_log, plain, by_log]);
        total += f64::from(plain);
        total_by_log += f64::from(by_log);
        cumulative.push(total);
    }
    let mut chosen = Vec::with_capacity(uniforms.len());
    for &uniform in uniforms {
        let threshold = f64::from(uniform) * total;
        let run = cumulative.partition_point(|&sum| sum <= threshold && sum < total).min(cumulative.len() - 1);
        let within = threshold - run.checked_sub(1).map_or(0.0, |before| cumulative[before]);
        let index = run * RUN + first_past::<V>(&logits[run * RUN..logits.len().min((run + 1) * RUN)], highest, within);
        chosen.push((index as u32, logits[index]));
    }
    RowDraws { chosen, log_total: total.ln() + f64::from(highest), entropy: (total.ln() - total_by_log / total) as f32 }
}

/// Where the sum of shares passes `threshold`. If rounding leaves it short, the last logit that has a share.
#[inline(always)]
fn first_past<V: Vector>(logits: &[f32], highest: f32, threshold: f64) -> usize {
    let mut sum = 0.0;
    let mut last_possible = 0;
    for (vector, part) in logits.chunks(V::LANES).enumerate() {
        let shares = (V::load_or(part, NO_LOGIT) - V::splat(highest)).exp().to_array();
        for (lane, &share) in shares[..part.len()].iter().enumerate().filter(|&(_, &share)| share > 0.0) {
            sum += f64::from(share);
            last_possible = vector * V::LANES + lane;
            if sum > threshold {
                return last_possible;
            }
        }
    }
    last_possible
}
