//! Device threads, which own tensors and run jobs.
