//! Micro-batching, scoring, the backward pass and the optimizer.
