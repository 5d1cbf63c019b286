//! What the output head needs of a softmax, without holding one.
//!
//! Shapes: R rows, S a slice of the vocabulary.

use tch::{Kind, Tensor};

use crate::rows::for_each_row;
use crate::simd::{CpuKernels, Vector, highest, vectorised};

/// The value that pads a row of logits. Its probability is 0. Unlike minus infinity, it gives 0 when multiplied by 0.
pub const NO_LOGIT: f32 = -1e30;
/// Lanes are added up after this many elements, which bounds the rounding of a long row.
const RUN: usize = 1 << 10;

/// The first `count` of these, in f64 \[R\]: the log total of `logits` [R, S], and then for their softmax `q` the sums
/// of `q ln q`, `q²` and `q² ln q`.
///
/// The log total has the same bits for every `count`, so that a ratio between two passes is exactly 1.
pub fn softmax_sums(logits: Tensor, count: usize) -> Vec<Tensor> {
    let (highest, raw) = match CpuKernels::for_tensors([&logits]) {
        Some(kernels) => {
            let mut raw = Tensor::empty([logits.size()[0], 5], (Kind::Float, logits.device()));
            for_each_row(&mut raw, [&logits], |raw, [logits]| vectorised!(kernels, sum_row(raw, logits)));
            let mut raw = raw.to_kind(Kind::Double).unbind(1);
            (raw.remove(0), raw)
        }
        None => sums_generic(logits, count),
    };
    let total = &raw[0];
    let log_total = raw[0].log();
    let mut sums = vec![&log_total + highest];
    if count > 1 {
        sums.push(&raw[1] / total - &log_total);
    }
    if count > 2 {
        let squares = &raw[2] / total.square();
        let by_log = &raw[3] / total.square() - log_total * &squares;
        sums.extend([squares, by_log]);
    }
    sums.truncate(count);
    sums
}

/// The highest logit, and with `x` each logit less that, the sums of `eˣ`, `x eˣ`, `e²ˣ` and `x e²ˣ`.
fn sums_generic(mut logits: Tensor, count: usize) -> (Tensor, Vec<Tensor>) {
    let highest = logits.amax(1, false);
    logits -= highest.unsqueeze(1);
    let mut shares = if count == 1 { logits.exp_() } else { logits.exp() };
    let sum = |terms: &Tensor| terms.sum_dim_intlist(1, false, None).to_kind(Kind::Double);
    let mut sums = vec![sum(&shares)];
    if count > 1 {
        sums.push(sum(&(&shares * &logits)));
    }
    if count > 2 {
        sums.push(sum(&shares.square_()));
        sums.push(sum(&(shares * logits)));
    }
    (highest, sums)
}

/// Writes the five numbers of [`sums_generic`] for one row of `logits`.
#[inline(always)]
fn sum_row<V: Vector>(output: &mut [f32], logits: &[f32]) {
    let highest = highest::<V>(logits);
    let mut totals = [0.0; 4];
    for run in logits.chunks(RUN) {
        let [mut plain, mut by_log, mut squares, mut squares_by_log] = [V::zero(); 4];
        for part in run.chunks(V::LANES) {
            let log_share = V::load_or(part, NO_LOGIT) - V::splat(highest);
            let share = log_share.exp();
            plain = plain + share;
            by_log = share.mul_add(log_share, by_log);
            squares = share.mul_add(share, squares);
            squares_by_log = (share * share).mul_add(log_share, squares_by_log);
        }
        for (total, sum) in totals.iter_mut().zip(V::sums([plain, by_log, squares, squares_by_log])) {
            *total += f64::from(sum);
        }
    }
    output[0] = highest;
    output[1..].copy_from_slice(&totals.map(|total| total as f32));
}

/// Turns each of `logits` [R, S] into `p (constant + slope ln p)`, where `ln p` is it less its row's log total.
///
/// That is the form of the gradients of both a log-probability and an entropy. The other arguments are [R, 1].
pub fn softmax_slopes(logits: &mut Tensor, log_totals: &Tensor, constants: &Tensor, slopes: Option<&Tensor>) {
    if let Some(kernels) = CpuKernels::for_tensors([logits, log_totals, constants].into_iter().chain(slopes)) {
        let slopes = slopes.map_or_else(|| constants.zeros_like(), Tensor::shallow_clone);
        return for_each_row(logits, [log_totals, constants, &slopes], |logits, by_row| {
            vectorised!(kernels, slopes_of_row(logits, by_row.map(|one| one[0])));
        });
    }
    *logits -= log_totals;
    let factors = slopes.map(|slopes| constants.addcmul(logits, slopes));
    let _ = logits.exp_();
    *logits *= factors.as_ref().unwrap_or(constants);
}

#[inline(always)]
fn slopes_of_row<V: Vector>(logits: &mut [f32], [log_total, constant, slope]: [f32; 3]) {
    for part in logits.chunks_mut(V::LANES) {
        let logprob = V::load_or(part, NO_LOGIT) - V::splat(log_total);
        (logprob.exp() * logprob.mul_add(V::splat(slope), V::splat(constant))).store(part);
    }
}
