//! Attention sinks. A sink is a learned score for each head, which joins the softmax as a key with no value would.

use tch::{Kind, Tensor};

/// The f32 share of each query's attention that its keys keep beside its sink.
///
/// `log_totals` are the log-sum-exps over those keys, and `sinks` broadcast to them.
pub fn share_beside_sink(log_totals: &Tensor, sinks: &Tensor) -> Tensor {
    (log_totals - sinks.to_kind(Kind::Float)).sigmoid()
}

/// What the `output` of plain attention becomes with `sinks`, if there are any. It has one more axis than `log_totals`.
pub fn with_sinks(mut output: Tensor, log_totals: &Tensor, sinks: Option<&Tensor>) -> Tensor {
    if let Some(sinks) = sinks {
        output *= share_beside_sink(log_totals, sinks).unsqueeze(-1);
    }
    output
}
