//! One new token of each of many sequences, whose histories and states are changed where they lie.
//!
//! No two tokens have the same slot. The fast paths skip a row whose slot is -1, which only pads a CUDA graph.
//!
//! Shapes: N tokens, S slots, X channels, W the convolution's width, V value heads, Dk and Dv the heads' sizes.

use tch::{Kind, Tensor};
use tidepool_torch::{StateUpdate, update_states};

use super::convolution::activate_convolution;
use super::inputs::{LENGTH_EPS, RecurrenceInputs};
use super::shape::RecurrenceRule;
use crate::cuda::{Launch, Program, USUAL_THREADS, num_runs, threads_for};
use crate::kernel::{Kernel, Kernels};

impl Kernels {
    /// Convolves `input` [N, X] with `taps` [X, W] after the `histories` [S, W - 1, X] in `slots` \[N\], and applies any
    /// `bias` and SiLU. The input then joins those histories.
    pub fn convolution_step(
        self,
        input: &Tensor,
        taps: &Tensor,
        bias: Option<&Tensor>,
        histories: &Tensor,
        slots: &Tensor,
    ) -> Tensor {
        let (num_tokens, channels) = input.size2().expect("the input has two axes");
        let width = taps.size()[1];
        let kind = input.kind();
        assert!(histories.size()[1..] == [width - 1, channels] && slots.size() == [num_tokens]);
        if !self.has(Kernel::RecurrentStep) {
            let seen = Tensor::cat(&[histories.index_select(0, slots), input.unsqueeze(1)], 1);
            let _ = histories.shallow_clone().index_copy_(0, slots, &seen.narrow(1, 1, width - 1));
            let convolved = (seen * taps.tr().to_kind(Kind::Float).contiguous()).sum_dim_intlist(1, false, Kind::Float);
            return activate_convolution(convolved, bias).to_kind(kind);
        }
        let output = input.empty_like();
        let grid = [num_tokens, num_runs(channels, USUAL_THREADS)];
        Launch::new(Program::new("convolution_step", kind, 1), grid, USUAL_THREADS)
            .tensor(Kind::Int64, slots)
            .tensor(kind, histories)
            .tensor(kind, input)
            .tensor(kind, taps)
            .tensor(kind, bias)
            .tensor(kind, &output)
            .integers([channels, width])
            .run();
        output
    }

    /// Takes the `states` [S, V, Dk, Dv] in `slots` \[N\] through one token each. It gives the f32 outputs [N, V Dv].
    pub fn recurrent_step(self, inputs: RecurrenceInputs<'_>, states: &Tensor, slots: &Tensor) -> Tensor {
        let shape = inputs.shape;
        let num_tokens = inputs.channels.size()[0];
        let is_delta = shape.rule == RecurrenceRule::GatedDelta;
        assert!(states.size() == shape.states(states.size()[0]) && slots.size() == [num_tokens]);
        if !self.has(Kernel::RecurrentStep) {
            let scan = inputs.for_scan();
            let update = StateUpdate {
                queries: &scan.queries,
                keys: &scan.keys,
                values: &scan.values,
                decays: &scan.log_decays.exp(),
                strengths: &scan.strengths,
                is_delta,
            };
            return inputs.finish(update_states(states, slots, update));
        }
        let kind = inputs.channels.kind();
        assert_eq!(inputs.channels.size()[1], shape.channels());
        assert_eq!(inputs.gates.size(), [num_tokens, shape.value_heads * (1 + i64::from(is_delta))]);
        let output = Tensor::empty([num_tokens, shape.value_width()], (Kind::Float, states.device()));
        Launch::new(step_program(kind, shape.key_dim), [num_tokens, shape.value_heads], threads_for(shape.value_dim))
            .tensor(Kind::Int64, slots)
            .tensor(Kind::Float, states)
            .tensor(kind, inputs.channels)
            .tensor(kind, inputs.gates)
            .tensor(kind, inputs.log_rates)
            .tensor(kind, inputs.step_biases)
            .tensor(kind, inputs.skips)
            .tensor(Kind::Float, &output)
            .integers(shape.channel_starts())
            .integers([shape.channels(), shape.value_heads / shape.key_heads, shape.value_dim, is_delta.into()])
            .real(LENGTH_EPS)
            .run();
        output
    }
}

pub(crate) fn step_program(kind: Kind, key_dim: i64) -> Program {
    Program::new("recurrent_step", kind, 1).with("KEY_DIM", key_dim)
}
