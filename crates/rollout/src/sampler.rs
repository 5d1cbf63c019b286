//! Chooses tokens by inverting the cumulative distribution at given uniform numbers, so libtorch draws nothing.
//!
//! Shapes: R rows, V vocabulary, M the most draws from one row.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};
use tidepool_kernels::{DrawRequest, Kernel, Kernels, SampledToken, choose_tokens};
use tidepool_torch::{RowDraws, draw_categorical, to_vec, upload};

use crate::request::Sampling;
use crate::scheduler::{Chunk, Draw};

/// Draws a token for each uniform number of `chunks`, from their rows of `logits` [R, V], which may be overwritten.
pub(crate) fn sample_chunks(kernels: Kernels, logits: &Tensor, chunks: &[&Chunk<'_>]) -> Result<Vec<Draw>> {
    if kernels.has(Kernel::SampleTokens) && chunks.iter().all(|chunk| chunk.sampling.alternatives == 0) {
        let requests = draw_requests(chunks);
        let results =
            Tensor::empty([requests.len() as i64, SampledToken::WORDS as i64], (Kind::Double, logits.device()));
        let requests = Tensor::from_slice(requests.as_flattened()).view([-1, DrawRequest::WORDS as i64]);
        kernels.sample_tokens(logits, &upload(&requests, logits.device()), &results);
        return read_draws(&to_vec(&results));
    }

    // Neighbouring chunks with the same settings are sampled together.
    let settings =
        |Chunk { sampling, .. }: &Chunk<'_>| (sampling.temperature, sampling.filter(), sampling.alternatives);
    let mut draws = Vec::new();
    let mut first_row = 0;
    for alike in chunks.chunk_by(|one, next| settings(one) == settings(next)) {
        let sampling = alike[0].sampling;
        let mut logits = logits.narrow(0, first_row, alike.len() as i64);
        if ![0.0, 1.0].contains(&sampling.temperature) {
            logits /= sampling.temperature;
        }
        let uniforms = Vec::from_iter(alike.iter().map(|chunk| &chunk.uniforms[..]));
        draws.extend(sample(&logits, &uniforms, sampling)?);
        first_row += alike.len() as i64;
    }
    Ok(draws)
}

/// What the GPU's kernel reads for each uniform number of `chunks`, where each chunk has one row of logits.
pub(crate) fn draw_requests(chunks: &[&Chunk<'_>]) -> Vec<[f64; DrawRequest::WORDS]> {
    let mut requests = Vec::new();
    for (row, chunk) in chunks.iter().enumerate() {
        let temperature = chunk.sampling.temperature;
        let filter = chunk.sampling.filter();
        requests
            .extend(chunk.uniforms.iter().map(|&uniform| DrawRequest { row, uniform, temperature, filter }.words()));
    }
    requests
}

/// Reads the `results` of the GPU's sampling kernel.
pub(crate) fn read_draws(results: &[f64]) -> Result<Vec<Draw>> {
    let draw = |SampledToken { token, logprob, entropy }| Draw { token, logprob, entropy, alternatives: Vec::new() };
    require_finite(SampledToken::read_all(results).map(draw).collect())
}

/// Draws a token for each of a row's `uniforms`, from `logits` [R, V] that are already divided by the temperature.
pub fn sample(logits: &Tensor, uniforms: &[&[f32]], sampling: &Sampling) -> Result<Vec<Draw>> {
    let is_unfiltered = sampling.temperature != 0.0 && sampling.filter().keeps_all();
    require_finite(match is_unfiltered.then(|| draw_categorical(logits, uniforms)).flatten() {
        Some(rows) => draws_of_rows(rows, likeliest(logits, sampling.alternatives)),
        None => sample_generic(logits, uniforms, sampling),
    })
}

fn require_finite(draws: Vec<Draw>) -> Result<Vec<Draw>> {
    ensure!(
        draws.iter().all(|draw| draw.entropy.is_finite()),
        "the model's logits are not finite; check its weights, or lower `policy.optimizer.lr` if training caused this. \
         In f16 its activations may have overflowed, so try `policy.precision: F32`"
    );
    Ok(draws)
}

/// Converts the CPU kernel's results. `highest` has each row's highest logits, or is empty if none are wanted.
fn draws_of_rows(rows: Vec<RowDraws>, mut highest: Vec<Vec<(u32, f32)>>) -> Vec<Draw> {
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
        let padded = upload(&Tensor::from_slice(&padded).view([-1, most_draws as i64]), logits.device());
        choose_tokens(&probabilities, &padded, sampling.filter())
    };
    let chosen_logprobs = to_vec::<f32>(&logprobs.gather(1, &tokens, false));
    let tokens = to_vec::<i64>(&tokens);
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
