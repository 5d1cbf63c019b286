//! Chooses tokens by inverting the cumulative distribution at given uniform numbers, so libtorch draws nothing.
//!
//! Shapes: R rows, V vocabulary, M the most draws from one row.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};
use tidepool_torch::{RowDraws, draw_categorical, to_vec};

use crate::{Draw, Sampling};

/// Draws a token for each of a row's `uniforms`, from `logits` [R, V] that are already divided by the temperature.
pub fn sample(logits: &Tensor, uniforms: &[&[f32]], sampling: &Sampling) -> Result<Vec<Draw>> {
    let is_unfiltered = sampling.temperature != 0.0 && sampling.top_k.is_none() && sampling.top_p >= 1.0;
    let draws = match is_unfiltered.then(|| draw_categorical(logits, uniforms)).flatten() {
        Some(rows) => describe(rows, likeliest(logits, sampling.alternatives)),
        None => sample_generic(logits, uniforms, sampling),
    };
    ensure!(
        draws.iter().all(|draw| draw.entropy.is_finite()),
        "the model's logits are not finite; check its weights, or lower `policy.optimizer.lr` if training caused this"
    );
    Ok(draws)
}

/// The CPU kernel's draws, given each row's `highest` logits if any are wanted.
fn describe(rows: Vec<RowDraws>, mut highest: Vec<Vec<(u32, f32)>>) -> Vec<Draw> {
    highest.resize(rows.len(), Vec::new());
    let mut draws = Vec::new();
    for (RowDraws { chosen, log_total, entropy }, highest) in rows.into_iter().zip(highest) {
        let with_logprob = |(token, logit): (u32, f32)| (token, (f64::from(logit) - log_total) as f32);
        let alternatives = Vec::from_iter(highest.into_iter().map(with_logprob));
        let draw = |(token, logprob)| Draw { token, logprob, entropy, alternatives: alternatives.clone() };
        draws.extend(chosen.into_iter().map(with_logprob).map(draw));
    }
    draws
}

fn sample_generic(logits: &Tensor, uniforms: &[&[f32]], sampling: &Sampling) -> Vec<Draw> {
    let most_draws = uniforms.iter().map(|row| row.len()).max().unwrap_or(0);
    let logprobs = logits.log_softmax(1, Kind::Float);
    let probabilities = logprobs.exp();
    let entropies = to_vec::<f32>(&-(&probabilities * &logprobs).sum_dim_intlist(1, false, Kind::Float));
    let tokens = if sampling.temperature == 0.0 {
        logits.argmax(1, true).repeat([1, most_draws as i64])
    } else {
        let padded: Vec<f32> =
            uniforms.iter().flat_map(|row| (0..most_draws).map(|at| *row.get(at).unwrap_or(&0.0))).collect();
        choose(
            &probabilities,
            &Tensor::from_slice(&padded).view([-1, most_draws as i64]).to_device(logits.device()),
            sampling,
        )
    };
    let (chosen_logprobs, tokens) = (to_vec::<f32>(&logprobs.gather(1, &tokens, false)), to_vec::<i64>(&tokens));
    let places = uniforms
        .iter()
        .enumerate()
        .flat_map(|(row, draws)| (0..draws.len()).map(move |at| (row, row * most_draws + at)));
    let mut alternatives = likeliest(&logprobs, sampling.alternatives);
    alternatives.resize(uniforms.len(), Vec::new());
    let draw = |(row, at): (usize, usize)| Draw {
        token: tokens[at] as u32,
        logprob: chosen_logprobs[at],
        entropy: entropies[row],
        alternatives: alternatives[row].clone(),
    };
    places.map(draw).collect()
}

/// For each row, its `count` likeliest tokens with their `scores`.
fn likeliest(scores: &Tensor, count: usize) -> Vec<Vec<(u32, f32)>> {
    let count @ 1.. = count.min(scores.size()[1] as usize) else { return Vec::new() };
    let (values, ids) = scores.topk(count as i64, 1, true, true);
    let pairs = Vec::from_iter(to_vec::<i64>(&ids).into_iter().map(|id| id as u32).zip(to_vec::<f32>(&values)));
    pairs.chunks(count).map(Vec::from).collect()
}

/// Token ids [R, M].
fn choose(probabilities: &Tensor, uniforms: &Tensor, sampling: &Sampling) -> Tensor {
    if sampling.top_k.is_none() && sampling.top_p >= 1.0 {
        return invert(probabilities, uniforms);
    }
    let kept = sampling.top_k.unwrap_or(usize::MAX).min(probabilities.size()[1] as usize);
    let (mut sorted, ids) = probabilities.topk(kept as i64, 1, true, true);
    if sampling.top_p < 1.0 {
        let cumulative = sorted.cumsum(1, Kind::Float);
        let enough = cumulative.narrow(1, -1, 1) * sampling.top_p;
        // A token stays if the likelier ones fall short without it. The likeliest always stays.
        let needed = (cumulative - &sorted).lt_tensor(&enough);
        let _ = needed.select(1, 0).fill_(1);
        sorted *= needed;
    }
    ids.gather(1, &invert(&sorted, uniforms), false)
}

/// Indices [R, M] into `weights`, whose rows need not add up to 1.
fn invert(weights: &Tensor, uniforms: &Tensor) -> Tensor {
    let cumulative = weights.cumsum(1, Kind::Float);
    let thresholds = uniforms * cumulative.narrow(1, -1, 1);
    thresholds.searchsorted(&cumulative, false, true, "right", None::<Tensor>).clamp_max(weights.size()[1] - 1)
}
