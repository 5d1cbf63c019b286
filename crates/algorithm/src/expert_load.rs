//! How evenly a batch has used the experts of a mixture.

use tidepool_world::Metrics;

use crate::routes::Routes;
use crate::sample::Sample;

/// Load is measured on about this many tokens of a batch at most, which tells it well and takes no time.
const MOST_MEASURED_TOKENS: usize = 1 << 18;

/// Logs how evenly the tokens that predicted the responses of `samples` were spread over the experts.
pub fn log_expert_load(samples: &[Sample], metrics: &mut Metrics) {
    let Some(shape) = samples.iter().map(|sample| &sample.routes).find(|routes| !routes.is_empty()).map(Routes::shape)
    else {
        return;
    };
    let all_tokens: usize = samples.iter().map(|sample| sample.response.len()).sum();
    let stride = all_tokens.div_ceil(MOST_MEASURED_TOKENS);

    let mut loads = vec![vec![0_u64; shape.all_experts]; shape.layers];
    for sample in samples.iter().filter(|sample| sample.routes.shape() == shape) {
        let predictors = (sample.prompt.len() - 1..).take(sample.response.len()).step_by(stride);
        for route in predictors.filter_map(|position| sample.routes.of_token(position)) {
            for (of_layer, experts) in loads.iter_mut().zip(route.chunks(shape.chosen_experts)) {
                experts.iter().for_each(|&expert| of_layer[usize::from(expert)] += 1);
            }
        }
    }
    for of_layer in loads {
        let mean_load = of_layer.iter().sum::<u64>() as f64 / shape.all_experts as f64;
        let highest_load = of_layer.iter().copied().max().unwrap_or(0) as f64;
        let num_idle = of_layer.iter().filter(|&&load| load == 0).count();
        metrics.summarise("experts/peak_load", highest_load / mean_load);
        metrics.average("experts/idle_fraction", num_idle as f64, shape.all_experts as f64);
    }
}
