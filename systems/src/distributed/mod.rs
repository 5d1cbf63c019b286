//! What several processes need: keeping ranks in step, and pushing weights to an engine that has its own.

pub(crate) mod push;
pub(crate) mod ranks;
