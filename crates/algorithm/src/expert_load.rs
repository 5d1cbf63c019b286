//! How evenly a batch has used the experts of a mixture.

use tidepool_world::Metrics;

use crate::routes::{RouteShape, Routes};
use crate::sample::Sample;

/// Load is measured on about this many tokens of a batch at most, which tells it well and takes no time.
const MOST_MEASURED_TOKENS: usize = 1 << 18;

/// By layer and by expert, how many of the tokens that predicted the responses of `samples` went there.
///
/// Only routes of `shape` count. In a large batch only evenly spaced tokens do.
pub fn expert_loads<'a>(samples: impl Iterator<Item = &'a Sample> + Clone, shape: RouteShape) -> Vec<Vec<u64>> {
    let all_tokens: usize = samples.clone().map(|sample| sample.response.len()).sum();
    let stride = all_tokens.div_ceil(MOST_MEASURED_TOKENS).max(1);
    let mut loads = vec![vec![0_u64; shape.all_experts]; shape.layers];
    for sample in samples.filter(|sample| sample.routes.shape() == shape) {
        let predictors = (sample.prompt.len() - 1..).take(sample.response.len()).step_by(stride);
        for route in predictors.filter_map(|position| sample.routes.of_token(position)) {
            for (place, expert) in shape.experts(route).enumerate() {
                loads[place / shape.chosen_experts][expert] += 1;
            }
        }
    }
    loads
}

/// Logs how evenly the tokens that predicted the responses of `samples` were spread over the experts.
pub fn log_expert_load(samples: &[Sample], metrics: &mut Metrics) {
    let Some(shape) = samples.iter().map(|sample| &sample.routes).find(|routes| !routes.is_empty()).map(Routes::shape)
    else {
        return;
    };
    for of_layer in expert_loads(samples.iter(), shape) {
        let mean_load = of_layer.iter().sum::<u64>() as f64 / shape.all_experts as f64;
        let highest_load = of_layer.iter().copied().max().unwrap_or(0) as f64;
        let num_idle = of_layer.iter().filter(|&&load| load == 0).count();
        metrics.summarise("experts/peak_load", highest_load / mean_load);
        metrics.average("experts/idle_fraction", num_idle as f64, shape.all_experts as f64);
    }
}
