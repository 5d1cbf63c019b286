//! Advantages and losses. They see per-sequence columns, and know nothing of models or token trees.

mod advantage;
mod aggregate;
mod entropy;
mod kl;
mod loss;
mod objective;
mod policy_loss;

pub use advantage::{AdvantageFn, advantage_fns};
pub use aggregate::{AggregationMode, Aggregator, Totals};
pub use loss::{Columns, Evaluation, Inputs, Loss};
pub use objective::Objective;
