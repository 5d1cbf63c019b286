//! One token of a linear recurrence for each of many sequences.
//!
//! Shapes: N tokens, S slots, K key heads, V value heads, Dk and Dv their sizes.

use tch::Tensor;

use crate::host::{Elements, parallel_for, to_vec};
use crate::simd::{CpuKernels, Vector, starts, vectorised};

/// What each token does to its sequence's state. All are contiguous f32.
#[derive(Debug, Clone, Copy)]
pub struct StateUpdate<'a> {
    /// [N, K, Dk]
    pub queries: &'a Tensor,
    /// [N, K, Dk]
    pub keys: &'a Tensor,
    /// [N, V, Dv]
    pub values: &'a Tensor,
    /// [N, V, 1] The factor on the state, before it is written to.
    pub decays: &'a Tensor,
    /// [N, V, 1] The factor on what is written.
    pub strengths: &'a Tensor,
    /// Whether what the state recalls for the key is first taken from the value.
    pub is_delta: bool,
}

/// One head of one token.
struct HeadUpdate<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    decay: f32,
    strength: f32,
    is_delta: bool,
}

/// Updates the `states` [S, V, Dk, Dv] in the distinct `slots` \[N\], and gives what the queries read [N, V, Dv].
pub fn update_states(states: &Tensor, slots: &Tensor, update: StateUpdate<'_>) -> Tensor {
    let Some(kernels) = CpuKernels::for_tensors([states, update.values]) else {
        return update_generic(states, slots, update);
    };
    let (_, value_heads, key_dim, value_dim) = states.size4().expect("states have four axes");
    let heads_per_key = (value_heads / update.keys.size()[1]) as usize;
    let [value_heads, key_dim, value_dim] = [value_heads, key_dim, value_dim].map(|size| size as usize);
    let slots = to_vec::<i64>(slots);
    let mut sorted = slots.clone();
    sorted.sort_unstable();
    assert!(sorted.is_sorted_by(|one, next| one < next), "no two tokens have the same slot");

    let output = update.values.empty_like();
    let [all_states, outputs] = [states, &output].map(Elements::<f32>::of);
    let inputs = [update.queries, update.keys, update.values, update.decays, update.strengths].map(Elements::<f32>::of);
    parallel_for(slots.len() * value_heads, 1, |tasks| {
        for task in tasks {
            let of_index = |index: usize, size: usize| index * size..(index + 1) * size;
            let state_index = slots[task / value_heads] as usize * value_heads + task % value_heads;
            // SAFETY: the tensors outlive the loop, and each task has a state and an output of its own.
            let ([queries, keys, values, decays, strengths], state, output) = unsafe {
                (
                    inputs.each_ref().map(|input| input.all()),
                    all_states.part(of_index(state_index, key_dim * value_dim)),
                    outputs.part(of_index(task, value_dim)),
                )
            };
            let head = HeadUpdate {
                query: &queries[of_index(task / heads_per_key, key_dim)],
                key: &keys[of_index(task / heads_per_key, key_dim)],
                value: &values[of_index(task, value_dim)],
                decay: decays[task],
                strength: strengths[task],
                is_delta: update.is_delta,
            };
            vectorised!(kernels, update_head(state, output, &head));
        }
    });
    output
}

/// The state comes from main memory once. The second pass over it finds it in the cache.
#[inline(always)]
fn update_head<V: Vector>(state: &mut [f32], output: &mut [f32], head: &HeadUpdate<'_>) {
    let width = output.len();
    // Until the last loop, `output` holds what the state recalls.
    output.fill(0.0);
    if head.is_delta {
        for (row, &key) in state.chunks_exact(width).zip(head.key) {
            for at in starts::<V>(width) {
                V::load(&row[at..]).mul_add(V::splat(key), V::load(&output[at..])).store(&mut output[at..]);
            }
        }
    }
    let decay = V::splat(head.decay);
    for at in starts::<V>(width) {
        let update = (V::load(&head.value[at..]) - decay * V::load(&output[at..])) * V::splat(head.strength);
        let mut read = V::zero();
        for ((row, &key), &query) in state.chunks_exact_mut(width).zip(head.key).zip(head.query) {
            let written = update.mul_add(V::splat(key), decay * V::load(&row[at..]));
            written.store(&mut row[at..]);
            read = written.mul_add(V::splat(query), read);
        }
        read.store(&mut output[at..]);
    }
}

fn update_generic(states: &Tensor, slots: &Tensor, update: StateUpdate<'_>) -> Tensor {
    let by_key_head = |heads: &Tensor| heads.unflatten(1, [update.keys.size()[1], -1]);
    let own = states.index_select(0, slots);
    let mut grouped = by_key_head(&own);
    let keys = update.keys.unsqueeze(2).unsqueeze(3);
    let queries = update.queries.unsqueeze(2).unsqueeze(3);

    grouped *= by_key_head(update.decays).unsqueeze(4);
    let mut written = by_key_head(update.values).unsqueeze(3).copy();
    if update.is_delta {
        written -= keys.matmul(&grouped);
    }
    written *= by_key_head(update.strengths).unsqueeze(4);
    let _ = grouped.addcmul_(&keys.mt(), &written);
    let _ = states.shallow_clone().index_copy_(0, slots, &own);
    queries.matmul(&grouped).view_as(update.values)
}
