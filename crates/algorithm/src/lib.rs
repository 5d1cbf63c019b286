//! Algorithms and their parts. They see samples and per-sequence columns, and know nothing of models or token trees.
//!
//! [`Algorithms`] holds the parts by name.
//! [`Objective::resolve`] builds those that a run asks for, and checks that they fit together.

mod advantage;
mod aggregate;
mod arguments;
mod branches;
mod columns;
mod combination;
mod correction;
mod entropy;
mod expert_load;
mod kl;
mod library;
mod loss;
mod objective;
mod policy_loss;
mod preset;
mod python;
mod rates;
mod resolve;
mod routes;
mod sample;
mod saved_group;
mod schedule;
mod selection;
mod shaping;
mod statistics;
mod strategy;
mod value;

pub use advantage::{AdvantageContext, AdvantageFn, baseline_of};
pub use aggregate::{Aggregation, AggregationMode, Aggregator, Counts, Totals};
pub use columns::Columns;
pub use correction::Correction;
pub use entropy::EntropyLossFn;
pub use expert_load::{expert_loads, log_expert_load};
pub use kl::{KlCoefficient, KlFn, apply_kl_penalty};
pub use library::Algorithms;
pub use loss::{Evaluation, Loss};
pub use objective::Objective;
pub use policy_loss::PolicyLossFn;
pub use preset::{AlgorithmType, Preset};
pub use routes::{RouteShape, Routes};
pub use sample::{Group, Need, Needs, Sample, VersionSpan};
pub use schedule::Rates;
pub use selection::{Exclusions, GroupFilter};
pub use shaping::Shaping;
pub use statistics::{is_uniform, whiten};
pub use strategy::SampleStrategy;
pub use tidepool_config::Schema;
pub use value::{ValueLoss, explained_variance};
