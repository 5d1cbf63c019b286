//! The libtorch shim and CPU kernels.
