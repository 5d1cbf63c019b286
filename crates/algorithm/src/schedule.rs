//! The learning rate and the weight decay over a run. They follow from the step alone, so there is nothing to save.

use std::f64::consts::{PI, TAU};

use tidepool_config::{Decay, Optimizer, Schedule};

/// What an update uses.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Rates {
    /// The learning rate.
    pub lr: f64,
    /// The weight decay.
    pub weight_decay: f64,
}

impl Rates {
    /// After a model has trained in `done` steps, of `total` in the run.
    pub fn after(optimizer: &Optimizer, done: u64, total: u64) -> Self {
        let schedule = &optimizer.schedule;
        let done = done as f64;
        let end = schedule.decay_steps.unwrap_or(total) as f64;
        let progress = (done / schedule.weight_decay_steps.map_or(end.max(1.0), |steps| steps as f64)).min(1.0);
        let risen =
            if schedule.weight_decay_rise == Decay::Cosine { (1.0 - (PI * progress).cos()) / 2.0 } else { progress };
        let rise = schedule.end_weight_decay.map_or(0.0, |last| last - optimizer.weight_decay);
        Self {
            lr: optimizer.peak_lr() * share_of_peak(schedule, done, end),
            weight_decay: optimizer.weight_decay + risen * rise,
        }
    }
}

fn share_of_peak(schedule: &Schedule, done: f64, end: f64) -> f64 {
    let first = schedule.init_lr_ratio;
    let floor = schedule.min_lr_ratio;
    let warmup =
        schedule.warmup_steps.map_or((schedule.warmup_ratio.unwrap_or(0.0) * end).floor(), |steps| steps as f64);
    if done < warmup {
        return first + (1.0 - first) * done / warmup;
    }
    let fall = |shape, start: f64| {
        let progress = ((done - start) / (end - start).max(1.0)).clamp(0.0, 1.0);
        let left = match shape {
            Decay::Cosine => (1.0 + (TAU * schedule.num_cycles.unwrap_or(0.5) * progress).cos()) / 2.0,
            Decay::Exponential => (1.0 - progress).exp2() - 1.0,
            Decay::MinusSqrt => 1.0 - progress.sqrt(),
            _ => 1.0 - progress,
        };
        floor + (1.0 - floor) * left
    };
    match schedule.decay {
        Decay::Constant => 1.0,
        Decay::InverseSquareRoot if done > end => floor,
        Decay::InverseSquareRoot => (warmup.max(1.0) / done.max(1.0)).sqrt().max(floor),
        Decay::Wsd if done >= end => floor,
        Decay::Wsd => {
            let after_stable = |share: f64| warmup + ((end - warmup).max(0.0) * share).floor();
            let start =
                schedule.wsd_stable_ratio.map_or(end - schedule.wsd_decay_steps.unwrap_or(0) as f64, after_stable);
            fall(schedule.wsd_decay.unwrap_or(Decay::Exponential), start)
        }
        shape => fall(shape, warmup),
    }
}
