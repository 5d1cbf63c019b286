//! From a layer's projections to what its recurrence reads, and back for their gradients.
//!
//! Shapes: N tokens, X channels, K key heads, V value heads, Dk and Dv their sizes.

use tch::{Kind, Tensor};

use super::shape::{RecurrenceRule, RecurrentShape};

/// What is added to the squared length of a query or a key, before it is scaled to unit length.
pub(super) const LENGTH_EPS: f64 = 1e-6;

/// A recurrent layer's tokens after their convolution, and its parameters.
#[derive(Debug, Clone, Copy)]
pub struct RecurrenceInputs<'a> {
    /// The heads of these tensors.
    pub shape: RecurrentShape,
    /// [N, X] The queries, keys and values.
    pub channels: &'a Tensor,
    /// Under the delta rule [N, 2V], the logits of the strengths and then the raw step sizes. Otherwise only the latter.
    pub gates: &'a Tensor,
    /// \[V\] The logarithm of each head's rate of decay, `A_log`.
    pub log_rates: &'a Tensor,
    /// \[V\] What is added to the raw step sizes, `dt_bias`.
    pub step_biases: &'a Tensor,
    /// \[V\] In Mamba-2, the share of each value that is added to the output directly, `D`.
    pub skips: Option<&'a Tensor>,
}

/// The terms of a linear recurrence for each token, or their gradients. All are contiguous f32.
#[derive(Debug)]
pub struct ScanInputs {
    /// [N, K, Dk]
    pub queries: Tensor,
    /// [N, K, Dk]
    pub keys: Tensor,
    /// [N, V, Dv]
    pub values: Tensor,
    /// [N, V, 1]
    pub log_decays: Tensor,
    /// [N, V, 1]
    pub strengths: Tensor,
}

/// The f32 gradients of [`RecurrenceInputs`].
#[derive(Debug)]
pub struct RecurrenceGradients {
    /// That of the channels.
    pub channels: Tensor,
    /// That of the gates.
    pub gates: Tensor,
    /// Those of the log rates, of the step biases, and of any skips.
    pub parameters: Vec<Tensor>,
}

impl RecurrenceInputs<'_> {
    /// The same inputs with other tokens.
    #[must_use]
    pub fn of_tokens<'b>(&'b self, channels: &'b Tensor, gates: &'b Tensor) -> RecurrenceInputs<'b> {
        RecurrenceInputs { channels, gates, ..*self }
    }

    /// What the recurrence reads.
    pub fn for_scan(&self) -> ScanInputs {
        let [queries, keys, values] = self.heads(self.channels).map(|heads| heads.to_kind(Kind::Float).contiguous());
        let steps = self.raw_steps().softplus();
        let log_decays = (&steps * self.negative_rates()).unsqueeze(2);
        match self.shape.rule {
            RecurrenceRule::GatedDelta => ScanInputs {
                queries: &queries * (inverse_lengths(&queries) * self.query_scale()),
                keys: &keys * inverse_lengths(&keys),
                values,
                log_decays,
                strengths: self.strength_logits().sigmoid().unsqueeze(2),
            },
            RecurrenceRule::Mamba2 => ScanInputs { queries, keys, values, log_decays, strengths: steps.unsqueeze(2) },
        }
    }

    /// The layer's output [N, V Dv], from that of its recurrence [N, V, Dv].
    pub fn finish(&self, mut scanned: Tensor) -> Tensor {
        if let Some(skips) = self.skips {
            let [_, _, values] = self.heads(self.channels);
            let _ = scanned.addcmul_(&values, &skips.unsqueeze(1));
        }
        scanned.flatten(1, 2)
    }

    /// Their gradients, given that of the output [N, V, Dv] and those of what [`for_scan`](Self::for_scan) gave.
    pub fn backward(&self, scan: &ScanInputs, d_scan: ScanInputs, d_output: &Tensor) -> RecurrenceGradients {
        let over_tokens = |terms: Tensor| terms.sum_dim_intlist(0, false, Kind::Float);
        let [queries, keys, values] = self.heads(self.channels);
        let d_channels = Tensor::empty(self.channels.size(), (Kind::Float, d_output.device()));
        let [mut d_queries, mut d_keys, mut d_values] = self.heads(&d_channels);
        d_values.copy_(&d_scan.values);

        let d_log_decays = d_scan.log_decays.squeeze_dim(2);
        let d_strengths = d_scan.strengths.squeeze_dim(2);
        let mut d_steps = &d_log_decays * self.negative_rates();
        let mut d_gates = Vec::new();
        match self.shape.rule {
            RecurrenceRule::GatedDelta => {
                d_queries.copy_(&through_unit_length(&queries, d_scan.queries * self.query_scale()));
                d_keys.copy_(&through_unit_length(&keys, d_scan.keys));
                d_gates.push(Tensor::sigmoid_backward(&d_strengths, &scan.strengths.squeeze_dim(2)));
            }
            RecurrenceRule::Mamba2 => {
                d_queries.copy_(&d_scan.queries);
                d_keys.copy_(&d_scan.keys);
                d_steps += d_strengths;
            }
        }
        let d_raw_steps = d_steps * self.raw_steps().sigmoid();

        let d_log_rates = over_tokens(d_log_decays * scan.log_decays.squeeze_dim(2));
        let mut parameters = vec![d_log_rates, over_tokens(d_raw_steps.shallow_clone())];
        if let Some(skips) = self.skips {
            let _ = d_values.addcmul_(d_output, &skips.unsqueeze(1));
            parameters.push((d_output * values).sum_dim_intlist([0, 2].as_slice(), false, Kind::Float));
        }
        d_gates.push(d_raw_steps);
        RecurrenceGradients { channels: d_channels, gates: Tensor::cat(&d_gates, 1), parameters }
    }

    /// Views of the queries, keys and values in `channels`, by head.
    fn heads(&self, channels: &Tensor) -> [Tensor; 3] {
        let RecurrentShape { key_heads, key_dim, value_heads, value_dim, .. } = self.shape;
        let view = |start, heads, size| channels.narrow(1, start, heads * size).unflatten(1, [heads, size]);
        let [queries, keys, values] = self.shape.channel_starts();
        [view(queries, key_heads, key_dim), view(keys, key_heads, key_dim), view(values, value_heads, value_dim)]
    }

    fn strength_logits(&self) -> Tensor {
        self.gates.narrow(1, 0, self.shape.value_heads).to_kind(Kind::Float)
    }

    /// The step sizes before their softplus.
    fn raw_steps(&self) -> Tensor {
        let heads = self.shape.value_heads;
        self.gates.narrow(1, -heads, heads).to_kind(Kind::Float) + self.step_biases
    }

    fn negative_rates(&self) -> Tensor {
        -self.log_rates.to_kind(Kind::Float).exp()
    }

    fn query_scale(&self) -> f64 {
        (self.shape.key_dim as f64).sqrt().recip()
    }
}

fn inverse_lengths(heads: &Tensor) -> Tensor {
    (heads.square().sum_dim_intlist(2, true, Kind::Float) + LENGTH_EPS).rsqrt()
}

/// The gradient of `heads`, given that of the same heads at unit length.
fn through_unit_length(heads: &Tensor, d_unit: Tensor) -> Tensor {
    let heads = heads.to_kind(Kind::Float);
    let inverse_lengths = inverse_lengths(&heads);
    let unit = heads * &inverse_lengths;
    let along_unit = (&unit * &d_unit).sum_dim_intlist(2, true, Kind::Float);
    (d_unit - unit * along_unit) * inverse_lengths
}
