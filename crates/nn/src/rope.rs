//! Rotary position embeddings.
//!
//! Shapes: N tokens, R the first dimensions of a head, which are rotated.

use tch::{Device, Kind, Tensor};
use tidepool_torch::{indices, upload};

use crate::encoder::RopeAxes;

/// How positions become angles.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// Radians per position, for each pair of a head's dimensions that rotates.
    pub inverse_frequencies: Vec<f32>,
    /// A factor on all that is rotated.
    pub attention_factor: f64,
    /// The factor that YaRN puts on the scores of latent attention, most of whose dimensions are not rotated.
    pub(crate) latent_score_factor: f64,
    /// The longest sequence that it is meant for.
    pub(crate) max_positions: usize,
    /// Whether that is only the part of the context that longrope's short factors cover.
    pub(crate) ends_at_original_context: bool,
}

impl Rope {
    /// That of a layer which is told nothing of positions. It turns one pair by an angle of 0, so no kernel needs a
    /// case for it.
    pub fn none() -> Self {
        Self {
            inverse_frequencies: vec![0.0],
            attention_factor: 1.0,
            latent_score_factor: 1.0,
            max_positions: usize::MAX,
            ends_at_original_context: false,
        }
    }

    /// How many of a head's dimensions rotate.
    pub fn rotary_dim(&self) -> i64 {
        2 * self.inverse_frequencies.len() as i64
    }

    /// Its inverse frequencies on `device`, as [`Rotary::new`] takes them.
    pub fn frequencies_on(&self, device: Device) -> Tensor {
        upload(&Tensor::from_slice(&self.inverse_frequencies), device)
    }
}

/// The rotations of some tokens' positions.
#[derive(Debug)]
pub struct Rotary {
    /// The cosines [N, 1, R].
    pub cos: Tensor,
    /// The sines [N, 1, R], negated in the first half.
    pub sin: Tensor,
}

impl Rotary {
    /// The rotations of `positions` \[N\].
    pub fn new(rope: &Rope, frequencies: &Tensor, positions: &Tensor) -> Self {
        Self::of_angles(rope, &(positions.to_kind(Kind::Float).view([-1, 1, 1]) * frequencies))
    }

    /// The rotations of `positions` [N, 3] in time, height and width, among which `axes` divides the frequencies.
    pub fn on_axes(rope: &Rope, frequencies: &Tensor, positions: &Tensor, axes: RopeAxes) -> Self {
        let axes = indices((0..rope.inverse_frequencies.len()).map(|index| axes.axis_of(index)), positions.device());
        Self::of_angles(rope, &(positions.to_kind(Kind::Float).index_select(1, &axes).unsqueeze(1) * frequencies))
    }

    fn of_angles(rope: &Rope, angles: &Tensor) -> Self {
        let cos = angles.cos() * rope.attention_factor;
        let sin = angles.sin() * rope.attention_factor;
        Self { cos: Tensor::cat(&[&cos, &cos], -1), sin: Tensor::cat(&[-&sin, sin], -1) }
    }
}
