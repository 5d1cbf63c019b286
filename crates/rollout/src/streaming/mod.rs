//! Generation with weights that do not all fit: some shards stay in a lower tier, and each pass copies them in again.
//!
//! Experts are streamed first, because a pass copies only those that its tokens choose. After them come whole layers,
//! through two buffers, so that one layer is copied while another computes. No number changes either way.

mod stream;

use tidepool_model::{ExpertProjection, Network, Shard};

pub(crate) use self::stream::WeightStream;

/// A buffer on the device, which streamed shards take turns in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Slot {
    Layer(usize),
    Experts(ExpertProjection),
}

impl Slot {
    const ALL: [Self; 4] =
        [Self::Layer(0), Self::Layer(1), Self::Experts(ExpertProjection::Up), Self::Experts(ExpertProjection::Down)];
}

/// The shards that a generation job streams. The default is none.
#[derive(Debug, Clone, Default)]
pub struct StreamedShards(Vec<(Shard, Slot)>);

impl StreamedShards {
    /// The fewest that let the weights of `network` take at most `bytes`. If none do, those under which they take least.
    pub fn within(network: &Network, bytes: u64) -> Self {
        let mut best = Self::default();
        let mut best_bytes = network.bytes();
        let num_expert_layers = network.architecture.expert_layers.len();
        for count in 1..=num_expert_layers + network.architecture.num_layers() {
            if best_bytes <= bytes {
                break;
            }
            let candidate =
                Self::of_counts(network, count.min(num_expert_layers), count.saturating_sub(num_expert_layers));
            let own_bytes = candidate.device_bytes(network);
            if own_bytes < best_bytes {
                best = candidate;
                best_bytes = own_bytes;
            }
        }
        best
    }

    /// What to allow the weights of `network` in `budget_bytes`, if they must be streamed.
    ///
    /// A pass copies the same layers however few sequences it has, so a larger cache saves copies too. The weights and
    /// the cache therefore share equally what is left beyond the least that the weights need.
    pub fn weight_allowance(network: &Network, budget_bytes: u64) -> u64 {
        let least_bytes = Self::within(network, 0).device_bytes(network);
        network.bytes().min(least_bytes + budget_bytes.saturating_sub(least_bytes) / 2)
    }

    /// The experts of `num_mixtures` layers, and the rest of `num_layers` layers, each spread evenly over the model.
    fn of_counts(network: &Network, num_mixtures: usize, num_layers: usize) -> Self {
        let architecture = &network.architecture;
        let spread = |count: usize, among: usize| (0..count).map(move |index| index * among / count);
        let mixtures = spread(num_mixtures, architecture.expert_layers.len()).map(|at| architecture.expert_layers[at]);
        let experts = mixtures
            .flat_map(|layer| ExpertProjection::ALL.map(|one| (Shard::Experts(layer, one), Slot::Experts(one))));
        let layers = spread(num_layers, architecture.num_layers()).enumerate();
        Self(experts.chain(layers.map(|(turn, layer)| (Shard::Layer(layer), Slot::Layer(turn % 2)))).collect())
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = Shard> {
        self.0.iter().map(|&(shard, _)| shard)
    }

    /// The size of the buffers that they pass through.
    pub(crate) fn buffer_bytes(&self, network: &Network) -> u64 {
        Slot::ALL.into_iter().map(|slot| self.slot_bytes(network, slot)).sum()
    }

    /// The bytes that a pass of so many `tokens` is likely to copy.
    pub(crate) fn bytes_per_pass(&self, network: &Network, tokens: f64) -> f64 {
        self.shards().map(|shard| network.bytes_used(shard, tokens)).sum()
    }

    /// What the weights take on the device: the shards that are not streamed, and the buffers of those that are.
    fn device_bytes(&self, network: &Network) -> u64 {
        let streamed_bytes: u64 = self.shards().map(|shard| network.buffer_shape(shard).bytes()).sum();
        network.bytes() - streamed_bytes + self.buffer_bytes(network)
    }

    fn in_slot(&self, slot: Slot) -> impl Iterator<Item = Shard> + Clone {
        self.0.iter().filter(move |&&(_, own)| own == slot).map(|&(shard, _)| shard)
    }

    fn slot_bytes(&self, network: &Network, slot: Slot) -> u64 {
        self.in_slot(slot).map(|shard| network.buffer_shape(shard).bytes()).max().unwrap_or(0)
    }
}
