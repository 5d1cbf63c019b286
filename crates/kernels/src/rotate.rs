//! From the fused projection to attention's inputs: the norms of queries and keys, their rotation, and the cache write.
//!
//! Shapes: N tokens, P pages, Q query heads, K key-value heads, D head size, R the first dimensions of a
//! head, which are rotated.

use tch::{Kind, Tensor};
use tidepool_torch::{rms_norm, rms_norm_backward, rotate};

use crate::cuda::{Launch, Program, USUAL_THREADS, WARP, num_runs};
use crate::kernel::{Kernel, Kernels};

const BACKWARD_TOKENS_PER_BLOCK: i64 = 4;

/// The inputs of attention, or their gradients.
#[derive(Debug)]
pub struct Heads {
    /// The query heads [N, Q, D].
    pub queries: Tensor,
    /// The key heads [N, K, D].
    pub keys: Tensor,
    /// The value heads [N, K, D].
    pub values: Tensor,
}

/// What is done to each query and key.
#[derive(Debug, Clone, Copy)]
pub struct Rotation<'a> {
    /// The cosines [N, 1, R].
    pub cos: &'a Tensor,
    /// The sines [N, 1, R], negated in the first half.
    pub sin: &'a Tensor,
    /// The weights \[D\] of the norms that queries and keys get first, if they get any.
    pub norms: Option<[&'a Tensor; 2]>,
    /// The epsilon of the query and key norms.
    pub eps: f64,
    /// The number of key-value heads.
    pub kv_heads: i64,
}

/// One layer's KV cache, and the page of each token that is to be written there.
#[derive(Debug, Clone, Copy)]
pub struct CachePages<'a> {
    /// The cached keys [P, K, D].
    pub keys: &'a Tensor,
    /// The cached values [P, K, D].
    pub values: &'a Tensor,
    /// \[N\] The page that each token is written to.
    pub pages: &'a Tensor,
}

impl Kernels {
    /// Splits `qkv` [N, Q + 2K, D] into heads of the same type, with queries and keys rotated.
    pub fn rotate(self, qkv: &Tensor, rotation: Rotation<'_>) -> Heads {
        let [queries, keys, values] = split(qkv, rotation.kv_heads);
        if !self.has(Kernel::Rotate) {
            let queries = rotate_generic(&queries, rotation.norms.map(|[weight, _]| weight), rotation);
            let keys = rotate_generic(&keys, rotation.norms.map(|[_, weight]| weight), rotation);
            return Heads { queries, keys, values };
        }
        let keys = Tensor::empty(keys.size(), (qkv.kind(), qkv.device()));
        let queries = launch_forward(qkv, rotation, &keys, None);
        Heads { queries, keys, values }
    }

    /// Like [`rotate`](Self::rotate), but it writes keys and values to the `cache`, and gives only the queries.
    pub fn rotate_into_cache(self, qkv: &Tensor, rotation: Rotation<'_>, cache: CachePages<'_>) -> Tensor {
        if self.has(Kernel::Rotate) {
            assert!(cache.pages.size() == qkv.size()[..1] && cache.keys.size() == cache.values.size());
            return launch_forward(qkv, rotation, cache.keys, Some(cache));
        }
        let heads = self.rotate(qkv, rotation);
        let _ = cache.keys.shallow_clone().index_copy_(0, cache.pages, &heads.keys);
        let _ = cache.values.shallow_clone().index_copy_(0, cache.pages, &heads.values);
        heads.queries
    }

    /// The gradient of `qkv`, given that of its heads. Those of the norms' weights are added to any `d_norms`.
    pub fn rotate_backward(
        self,
        qkv: &Tensor,
        rotation: Rotation<'_>,
        d_heads: &Heads,
        d_norms: [Option<Tensor>; 2],
    ) -> Tensor {
        if !self.has(Kernel::RotateBackward) {
            return rotate_backward_generic(qkv, rotation, d_heads, d_norms);
        }
        let kind = qkv.kind();
        let (num_tokens, all_heads, head_dim) = qkv.size3().expect("the projection has three axes");
        let query_heads = all_heads - 2 * rotation.kv_heads;
        let d_queries = d_heads.queries.to_kind(kind).contiguous();
        let d_keys = d_heads.keys.to_kind(Kind::Float).contiguous();
        let d_values = d_heads.values.to_kind(Kind::Float).contiguous();
        assert_eq!(d_queries.size(), [num_tokens, query_heads, head_dim]);
        assert!(d_keys.size() == [num_tokens, rotation.kv_heads, head_dim] && d_values.size() == d_keys.size());

        let d_qkv = qkv.empty_like();
        let blocks = num_runs(num_tokens, BACKWARD_TOKENS_PER_BLOCK);
        let launch = Launch::new(Program::new("rotate_backward", kind, 1), [blocks, 1], USUAL_THREADS)
            .shared_bytes(2 * head_dim as usize * size_of::<f32>())
            .tensor(kind, &d_queries)
            .tensor(Kind::Float, &d_keys)
            .tensor(Kind::Float, &d_values);
        with_inputs(launch, qkv, rotation)
            .tensor(kind, &d_qkv)
            .tensor(Kind::Float, d_norms[0].as_ref())
            .tensor(Kind::Float, d_norms[1].as_ref())
            .integers([num_tokens, BACKWARD_TOKENS_PER_BLOCK, query_heads, rotation.kv_heads, head_dim])
            .integers([rotation.cos.size()[2]])
            .real(rotation.eps)
            .run();
        d_qkv
    }
}

/// Writes `keys`, and the values too if there is a `cache`. It gives the queries.
fn launch_forward(qkv: &Tensor, rotation: Rotation<'_>, keys: &Tensor, cache: Option<CachePages<'_>>) -> Tensor {
    let kind = qkv.kind();
    let (num_tokens, all_heads, head_dim) = qkv.size3().expect("the projection has three axes");
    let query_heads = all_heads - 2 * rotation.kv_heads;
    assert_eq!(keys.size()[1..], [rotation.kv_heads, head_dim]);

    let queries = Tensor::empty([num_tokens, query_heads, head_dim], (kind, qkv.device()));
    let blocks = num_runs(num_tokens * all_heads, USUAL_THREADS / WARP);
    with_inputs(Launch::new(Program::new("rotate", kind, 1), [blocks, 1], USUAL_THREADS), qkv, rotation)
        .tensor(Kind::Int64, cache.map(|cache| cache.pages))
        .tensor(kind, &queries)
        .tensor(kind, keys)
        .tensor(kind, cache.map(|cache| cache.values))
        .integers([num_tokens, query_heads, rotation.kv_heads, head_dim, rotation.cos.size()[2]])
        .real(rotation.eps)
        .run();
    queries
}

/// Adds the five arguments that both kernels take.
fn with_inputs<'a>(launch: Launch<'a>, qkv: &'a Tensor, rotation: Rotation<'a>) -> Launch<'a> {
    let shape = qkv.size();
    let rotary_dim = rotation.cos.size()[2];
    assert!(rotation.cos.size() == [shape[0], 1, rotary_dim] && rotation.sin.size() == rotation.cos.size());
    assert!(rotary_dim <= shape[2] && rotary_dim % 2 == 0);
    launch
        .tensor(qkv.kind(), qkv)
        .tensor(Kind::Float, rotation.cos)
        .tensor(Kind::Float, rotation.sin)
        .tensor(qkv.kind(), rotation.norms.map(|[weight, _]| weight))
        .tensor(qkv.kind(), rotation.norms.map(|[_, weight]| weight))
}

/// Views of the queries, keys and values.
fn split(qkv: &Tensor, kv_heads: i64) -> [Tensor; 3] {
    let query_heads = qkv.size()[1] - 2 * kv_heads;
    [(0, query_heads), (query_heads, kv_heads), (query_heads + kv_heads, kv_heads)]
        .map(|(first, count)| qkv.narrow(1, first, count))
}

fn rotate_generic(heads: &Tensor, norm: Option<&Tensor>, rotation: Rotation<'_>) -> Tensor {
    let normed = norm.map(|weight| rms_norm(heads, weight, rotation.eps));
    rotate(normed.as_ref().unwrap_or(heads), rotation.cos, rotation.sin).to_kind(heads.kind())
}

fn rotate_backward_generic(
    qkv: &Tensor,
    rotation: Rotation<'_>,
    d_heads: &Heads,
    [d_query_norm, d_key_norm]: [Option<Tensor>; 2],
) -> Tensor {
    let reversed_sin = -rotation.sin;
    let mut d_queries = rotate(&d_heads.queries, rotation.cos, &reversed_sin);
    let mut d_keys = rotate(&d_heads.keys, rotation.cos, &reversed_sin);
    if let Some([query_norm, key_norm]) = rotation.norms {
        let [queries, keys, _] = split(qkv, rotation.kv_heads);
        d_queries = rms_norm_backward(&queries, query_norm, rotation.eps, &d_queries, d_query_norm);
        d_keys = rms_norm_backward(&keys, key_norm, rotation.eps, &d_keys, d_key_norm);
    }
    Tensor::cat(&[d_queries, d_keys, d_heads.values.to_kind(Kind::Float)], 1).to_kind(qkv.kind())
}
