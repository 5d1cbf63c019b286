//! The CUDA path, on the stand-ins in `mock/` and `null/`.

mod controls;
mod counts;
mod half;
mod kernels;
mod memory;
mod plans;
mod ranks;
mod runs;
mod trace;
