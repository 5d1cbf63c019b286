//! The size of a micro-batch, which is all that planning its memory needs to know of it.

/// The counts that decide how much memory a micro-batch's stages take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchSize {
    /// The tree's nodes.
    pub tokens: u64,
    /// The nodes that go through the head.
    pub head_rows: u64,
    /// The nodes that are tokens of images. Its distinct images have no more tokens than this.
    pub image_tokens: u64,
    /// The sequences that it merges.
    pub sequences: u64,
    /// The responses' tokens.
    pub targets: u64,
    /// The elements of attention's masks.
    pub mask_elements: u64,
    /// The sequences, times the longest response.
    pub column_elements: u64,
}
