//! Every test that needs libtorch, in one binary because linking is slow. Names that start with a letter and a digit,
//! such as `p1`, are the faults listed in docs/testing.md.

#![allow(clippy::print_stderr, reason = "tests print their figures")]

mod algorithms;
mod buffer;
mod checkpoints;
mod command;
mod critic;
mod data_formats;
mod episodes;
mod evaluation;
mod examples;
mod export;
mod families;
mod faults;
mod generation;
mod gpu;
mod hardware;
mod health;
mod hub;
mod inference;
mod inputs;
mod inspection;
mod job_properties;
mod kernels;
mod library_ranks;
mod limits;
mod lora;
mod memory;
mod offline;
mod optimizers;
mod oracles;
mod parity;
mod placement;
mod plugins;
mod ranks;
mod resume;
mod reward_model;
mod rewards;
mod rows;
mod scheduler;
mod scoring;
mod sinks;
mod sizes;
mod stages;
mod stopping;
mod support;
mod token_tree;
mod training;
mod trl_templates;
mod updates;
mod vllm;
