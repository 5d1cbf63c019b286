//! Where metrics go. Each sink has a thread and a queue, so that a slow or broken one costs the run nothing.

pub(crate) mod console;
pub(crate) mod json_lines;
pub(crate) mod sink;
mod step_line;
pub(crate) mod tensorboard;
pub(crate) mod wandb;
