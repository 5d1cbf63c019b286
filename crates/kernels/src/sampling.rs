//! Chooses tokens by inverting the cumulative distribution at given uniform numbers, so libtorch draws nothing.
//!
//! Shapes: R rows, V vocabulary, M draws.

use tch::{Kind, Tensor};

use crate::cuda::{Launch, Program};
use crate::kernel::{Kernel, Kernels};

const THREADS: i64 = 512;

/// Which tokens may be drawn. The filters apply in this order, and each keeps all that tie with the last one it keeps.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Filter {
    /// Keeps this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Keeps the fewest that hold this share of the probability that is left.
    pub top_p: f64,
    /// Keeps the tokens that are at least this share as likely as the likeliest.
    pub min_p: f64,
}

impl Filter {
    /// Whether every token may be drawn.
    pub fn keeps_all(&self) -> bool {
        self.top_k.is_none() && self.top_p >= 1.0 && self.min_p <= 0.0
    }
}

/// One draw for [`Kernels::sample_tokens`] to make.
#[derive(Debug, Clone, Copy)]
pub struct DrawRequest {
    /// The row of logits.
    pub row: usize,
    /// Where the cumulative distribution is inverted, from 0 up to 1.
    pub uniform: f32,
    /// What logits are divided by. At 0 the likeliest token is taken, with the log-probability of temperature 1.
    pub temperature: f64,
    /// Which tokens may be drawn.
    pub filter: Filter,
}

impl DrawRequest {
    /// How many numbers the kernel reads for a draw.
    pub const WORDS: usize = 6;
    /// The numbers of a draw that is not wanted.
    pub const SKIPPED: [f64; Self::WORDS] = [-1.0; Self::WORDS];

    /// The request as the numbers that the kernel reads.
    pub fn words(&self) -> [f64; Self::WORDS] {
        let Filter { top_k, top_p, min_p } = self.filter;
        [self.row as f64, self.uniform.into(), self.temperature, top_k.unwrap_or(0) as f64, top_p, min_p]
    }
}

/// One result of [`Kernels::sample_tokens`].
#[derive(Debug, Clone, Copy)]
pub struct SampledToken {
    /// The id of the token that was drawn.
    pub token: u32,
    /// Its log-probability, after temperature and before any filter.
    pub logprob: f32,
    /// The entropy of the distribution that it was drawn from. It is not finite if a logit is not.
    pub entropy: f32,
}

impl SampledToken {
    /// How many numbers the kernel writes for a draw.
    pub const WORDS: usize = 3;

    /// Decodes the numbers that the kernel wrote.
    pub fn read_all(words: &[f64]) -> impl Iterator<Item = Self> {
        let (draws, _) = words.as_chunks::<{ Self::WORDS }>();
        draws.iter().map(|&[token, logprob, entropy]| Self {
            token: token as u32,
            logprob: logprob as f32,
            entropy: entropy as f32,
        })
    }
}

pub(crate) fn program() -> Program {
    Program::new("sample_tokens", Kind::Float, 1).with("THREADS", THREADS)
}

impl Kernels {
    /// Makes the draws of the f64 `requests` [M, 6] from the f32 `logits` [R, V], into the f64 `results` [M, 3].
    ///
    /// The set must have [`SampleTokens`](Kernel::SampleTokens). Its twin is [`choose_tokens`], which needs the host.
    pub fn sample_tokens(self, logits: &Tensor, requests: &Tensor, results: &Tensor) {
        assert!(self.has(Kernel::SampleTokens));
        let (num_rows, vocabulary) = logits.size2().expect("logits have two axes");
        let num_draws = requests.size()[0];
        assert_eq!(requests.size(), [num_draws, DrawRequest::WORDS as i64]);
        assert_eq!(results.size(), [num_draws, SampledToken::WORDS as i64]);
        // The logits may be the first columns of a padded product.
        let stride = logits.stride()[0];
        assert_eq!(logits.stride()[1], 1);
        let flat = logits.as_strided([(num_rows - 1) * stride + vocabulary], [1], None);
        Launch::new(program(), [num_draws, 1], THREADS)
            .tensor(Kind::Float, &flat)
            .tensor(Kind::Double, requests)
            .tensor(Kind::Double, results)
            .integers([stride, vocabulary])
            .run();
    }
}

/// Token ids [R, M], drawn at `uniforms` [R, M] from what `filter` keeps of `probabilities` [R, V].
pub fn choose_tokens(probabilities: &Tensor, uniforms: &Tensor, filter: Filter) -> Tensor {
    let cumulative = if filter.keeps_all() {
        probabilities.cumsum(1, Kind::Float)
    } else {
        let is_dropped = probabilities.lt_tensor(&least_kept(probabilities, filter));
        probabilities.masked_fill(&is_dropped, 0).cumsum(1, Kind::Float)
    };
    // A product that rounds up to the total would fall on the last token, even if that was dropped.
    let totals = cumulative.narrow(1, -1, 1);
    let thresholds = (uniforms * &totals).minimum(&totals.nextafter(&totals.zeros_like()));
    let last_token = probabilities.size()[1] - 1;
    thresholds.searchsorted(&cumulative, false, true, "right", None::<Tensor>).clamp_max(last_token)
}

/// [R, 1] The probability below which `filter` drops a token.
fn least_kept(probabilities: &Tensor, filter: Filter) -> Tensor {
    let mut least = probabilities.amax(1, true) * filter.min_p;
    if filter.top_k.is_none() && filter.top_p >= 1.0 {
        return least;
    }
    let count = filter.top_k.unwrap_or(usize::MAX).min(probabilities.size()[1] as usize);
    let (sorted, _) = probabilities.topk(count as i64, 1, true, true);
    let last = sorted.narrow(1, -1, 1);
    least = least.maximum(&last);
    if filter.top_p < 1.0 {
        let is_dropped = probabilities.lt_tensor(&last);
        let enough = probabilities.masked_fill(&is_dropped, 0).sum_dim_intlist(1, true, Kind::Float) * filter.top_p;
        // A token stays if the likelier ones fall short without it. The likeliest always stays.
        let num_short = sorted.cumsum(1, Kind::Float).lt_tensor(&enough).sum_dim_intlist(1, true, Kind::Int64);
        least = least.maximum(&sorted.gather(1, &num_short.clamp_max(count as i64 - 1), false));
    }
    least
}
