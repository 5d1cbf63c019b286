//! Scoring and training on trees of tokens, and the optimizer, as stages.

mod backward;
mod balance_loss;
mod batch_size;
mod columns;
mod context;
mod forward;
mod gradients;
mod images;
mod loss;
mod loss_scale;
mod micro_batch;
mod mixing;
mod optimizer;
mod packing;
mod pass;
mod pass_memory;
mod pass_stages;
mod replay;
mod share;
mod simulated_share;
mod stand_by;
mod token_tree;
mod tree_attention;
mod tree_recurrence;
mod zeros;

pub use balance_loss::BalanceLoss;
pub use batch_size::BatchSize;
pub use columns::{FetchColumns, ScoreColumns, Scored};
pub use gradients::{Gradients, PassGradients, Reduction};
pub use loss::{Criterion, LossInputs, MISMATCH_KEY};
pub use loss_scale::LossScale;
pub use micro_batch::MicroBatch;
pub use optimizer::{
    OPTIMIZER_FILE, Optimizer, Optimizers, ParameterInfo, ParameterUpdate, ResolvedOptimizer, StateTensor,
    UpdateOutcome, UpdateRule, UpdateTensors, builtin_optimizers,
};
pub use packing::{MicroBatchLimits, SampleBounds};
pub use pass::Pass;
pub use pass_memory::PassSettings;
pub use replay::route_shape;
pub use share::{Share, Turn, balance};
pub use simulated_share::SimulationScale;
pub use token_tree::{TokenTree, common_prefix};
pub use tree_attention::{AttentionKernel, LayerAttention, TreeAttention};

/// Registers the kernels of scoring, training and the optimizer.
pub fn register_kernels(app: &mut bevy_app::App) {
    forward::register_kernels(app);
    images::register_kernels(app);
    columns::register_kernels(app);
    loss::register_kernels(app);
    loss_scale::register_kernels(app);
    backward::register_kernels(app);
    stand_by::register_kernels(app);
    zeros::register_kernels(app);
    optimizer::register_kernels(app);
}
