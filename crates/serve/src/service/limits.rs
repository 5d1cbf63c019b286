//! Sizes a service's engine for its memory.

use anyhow::Result;
use tidepool_config::{ByteSize, input_error};
use tidepool_launch::usual_decode_slots;
use tidepool_model::Network;
use tidepool_rollout::{EngineLimits, Sampling, StreamedShards};

/// On a CPU, the rest of memory is better left to others.
const MOST_CPU_CACHE_BYTES: u64 = 2 << 30;
/// A context that the user has left open is halved until it fits, or is no longer than this.
const SHORTEST_CHOSEN_CONTEXT: usize = 256;
/// Layers with a sliding window get a share of the cache that suits sequences of up to this length.
const USUAL_LONGEST: usize = 4096;
/// The decode slots that are tried first with a context that has been halved.
const SLOTS_AFTER_HALVING: usize = 64;

/// The sizes that a service works in.
#[derive(Clone, Copy)]
pub(super) struct ServiceLimits {
    pub engine: EngineLimits,
    /// The longest sequence.
    pub context: usize,
}

impl ServiceLimits {
    /// The most slots and the longest context that fit `budget_bytes` beside the weights. If none do, some of the
    /// weights are streamed.
    pub fn fit(network: &Network, budget_bytes: u64, max_context: Option<usize>) -> Result<Self> {
        Self::beside(network.bytes(), network, budget_bytes, max_context).or_else(|error| {
            let allowances = [budget_bytes, 0].map(|bytes| StreamedShards::weight_allowance(network, bytes));
            let fit_beside = |weight_bytes| Self::beside(weight_bytes, network, budget_bytes, max_context).ok();
            let mut limits = allowances.into_iter().find_map(fit_beside).ok_or(error)?;
            limits.engine.memory_bytes = Some(budget_bytes);
            tracing::warn!(
                "the model's {} do not fit in {}, so some are copied in for every token; `--quantization` may spare that",
                ByteSize(network.bytes()),
                ByteSize(budget_bytes)
            );
            Ok(limits)
        })
    }

    /// The limits when the weights take `weight_bytes` of the budget.
    fn beside(weight_bytes: u64, network: &Network, budget_bytes: u64, max_context: Option<usize>) -> Result<Self> {
        let max_positions = network.architecture.max_positions;
        let mut context = max_context.unwrap_or(max_positions);
        if !(2..=max_positions).contains(&context) {
            return Err(input_error!("--max-context must be from 2 to the model's {max_positions}, not {context}"));
        }
        let spare_bytes = budget_bytes.saturating_sub(weight_bytes);
        let most_cache_bytes = if network.is_on_gpu { u64::MAX } else { MOST_CPU_CACHE_BYTES };
        let mut slots = usual_decode_slots(network, budget_bytes);
        loop {
            let mut engine = EngineLimits {
                decode_slots: slots,
                kv_cache_tokens: context,
                prompt_tokens_per_pass: (8 * slots).max(32),
                usual_longest: context.min(USUAL_LONGEST),
                memory_bytes: None,
            };
            let room = spare_bytes.saturating_sub(engine.scratch_bytes(network, &Sampling::costliest(1), context));
            // More slots are not worth having if their scratch and their recurrent states take over half of what the weights leave.
            let least_room = if slots > 1 { spare_bytes / 2 + engine.state_bytes(network) } else { 0 };
            if room >= engine.cache_bytes(network).max(least_room) {
                let cache_bytes = room.min(most_cache_bytes.saturating_add(engine.state_bytes(network)));
                engine.kv_cache_tokens = context.max(engine.cache_tokens_in(network, cache_bytes));
                return Ok(Self { engine, context });
            }
            if slots > 1 {
                slots /= 2;
            } else if max_context.is_none() && context > SHORTEST_CHOSEN_CONTEXT {
                context /= 2;
                slots = SLOTS_AFTER_HALVING;
            } else {
                return Err(input_error!(
                    "the model's {} and a context of {context} tokens do not fit in {}; raise `--memory`, \
                     lower `--max-context`, or use `--dtype bf16` or `--quantization`",
                    ByteSize(network.bytes()),
                    ByteSize(budget_bytes)
                ));
            }
        }
    }
}
