//! Runs a [`FlashPlan`], forward and backward.
//!
//! Shapes: N nodes, M the queries of one call, Q query heads, K key-value heads, D head size.

use tch::{Kind, Tensor};
use tidepool_kernels::{FlashSegments, Heads, Visibility};
use tidepool_model::AttentionShape;
use tidepool_torch::upload;

use super::flash_plan::{Call, FlashPlan, MOST_SEGMENTS};

/// The backward pass sums the gradient of the queries in blocks of this many rows and columns.
const BLOCK_ROWS: u64 = 128;
const BLOCK_COLUMNS: u64 = 64;

/// What it holds beyond a layer's usual scratch, for a tree of `nodes` that merges `sequences`.
pub(crate) fn scratch_bytes(shape: AttentionShape, nodes: u64, sequences: u64) -> u64 {
    let head_dim = (shape.head_dim as u64).next_multiple_of(BLOCK_COLUMNS);
    let query_bytes = shape.heads as u64 * (head_dim + 1) * size_of::<f32>() as u64;
    (2 * nodes + BLOCK_ROWS * sequences.min(MOST_SEGMENTS as u64)) * query_bytes
}

impl FlashPlan {
    /// The output [N, Q, D], and each query's log-sum-exp [Q, N].
    pub fn forward(&self, heads: &Heads) -> (Tensor, Tensor) {
        let causal = self.causal.iter().map(|call| {
            let call = DeviceCall::new(call, heads);
            call.segments.forward(&call.inputs(heads))
        });
        let (outputs, log_totals): (Vec<_>, Vec<_>) = causal.unzip();
        let mut output = joined(outputs, 0);
        let mut log_totals = joined(log_totals, 1);

        for call in &self.shared {
            let call = DeviceCall::new(call, heads);
            let (shared_output, shared_totals) = call.segments.forward(&call.inputs(heads));
            let own_totals = call.of_queries(&log_totals, 1);
            let share = (&shared_totals - &own_totals).sigmoid().tr().unsqueeze(2);
            let mut merged = call.of_queries(&output, 0).to_kind(Kind::Float);
            let _ = merged.lerp_tensor_(&shared_output.to_kind(Kind::Float), &share);

            let nodes = call.queries.to_kind(Kind::Int64);
            let _ = output.index_copy_(0, &nodes, &merged.to_kind(shared_output.kind()));
            let _ = log_totals.index_copy_(1, &nodes, &own_totals.logaddexp(&shared_totals));
        }
        (output, log_totals)
    }

    /// The gradients of `heads`, given what [`forward`](Self::forward) returned. Those of keys and values are f32.
    pub fn backward(&self, heads: &Heads, output: &Tensor, log_totals: &Tensor, d_output: &Tensor) -> Heads {
        let zeros = || Tensor::zeros(heads.keys.size(), (Kind::Float, heads.keys.device()));
        let mut d_keys = zeros();
        let mut d_values = zeros();
        // Given the merged output and totals, a call's own backward pass is its exact share of the whole.
        let mut run = |call: &DeviceCall| {
            let share = call.segments.backward(
                &call.inputs(heads),
                &call.of_queries(output, 0),
                &call.of_queries(log_totals, 1),
                &call.of_queries(d_output, 0),
            );
            let _ = d_keys.index_add_(0, &call.keys, &share.keys.to_kind(Kind::Float));
            let _ = d_values.index_add_(0, &call.keys, &share.values.to_kind(Kind::Float));
            share.queries
        };

        let mut d_queries = joined(self.causal.iter().map(|call| run(&DeviceCall::new(call, heads))).collect(), 0);
        for call in &self.shared {
            let call = DeviceCall::new(call, heads);
            let _ = d_queries.index_add_(0, &call.queries, &run(&call));
        }
        Heads { queries: d_queries, keys: d_keys, values: d_values }
    }
}

/// A [`Call`] with its tables on the device. They are small, so each layer uploads them anew, as one tensor.
struct DeviceCall {
    /// \[M\] The nodes whose queries it takes, in i32. A causal call's are consecutive from `first_query`.
    queries: Tensor,
    first_query: i64,
    /// The nodes whose keys it takes, in i32.
    keys: Tensor,
    segments: FlashSegments,
}

impl DeviceCall {
    fn new(call: &Call, heads: &Heads) -> Self {
        let mut query_starts = vec![0];
        let mut key_starts = vec![0];
        for (index, (queries, keys)) in call.lengths.iter().enumerate() {
            query_starts.push(query_starts[index] + queries);
            key_starts.push(key_starts[index] + keys);
        }
        let tables = [&call.queries, &call.keys, &query_starts, &key_starts];
        let words = Vec::from_iter(tables.into_iter().flatten().map(|&word| word as i32));
        let lengths = tables.map(|table| table.len() as i64);
        let tables = upload(&Tensor::from_slice(&words), heads.queries.device()).split_with_sizes(lengths, 0);
        let [queries, keys, query_starts, key_starts] = tables.try_into().expect("there are four tables");
        let segments = FlashSegments::with_starts(&call.lengths, call.visibility, query_starts, key_starts);
        Self { queries, first_query: call.queries[0] as i64, keys, segments }
    }

    fn inputs(&self, heads: &Heads) -> Heads {
        Heads {
            queries: self.of_queries(&heads.queries, 0),
            keys: heads.keys.index_select(0, &self.keys),
            values: heads.values.index_select(0, &self.keys),
        }
    }

    /// Its queries' part of `all`, whose `axis` has the nodes.
    fn of_queries(&self, all: &Tensor, axis: i64) -> Tensor {
        match self.segments.visibility {
            Visibility::Causal | Visibility::Window(_) => {
                all.narrow(axis, self.first_query, self.queries.numel() as i64)
            }
            Visibility::Full => all.index_select(axis, &self.queries),
        }
    }
}

/// `parts` end to end. One part is not copied.
fn joined(mut parts: Vec<Tensor>, axis: i64) -> Tensor {
    if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(&parts, axis) }
}
