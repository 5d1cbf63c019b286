//! The models of a run: where their files are, and what they compute.

mod adapter_base;
mod adapter_eos;
mod checkpoint_tower;
mod files;
mod gather;
mod locate;
mod model;
mod parallelism;
mod quantization;
mod saved;
mod saved_folder;
mod trained_base;
mod vision;

pub(crate) use self::adapter_base::{BASE_CHECKSUM, BASE_QUANTIZATION};
pub use self::files::checksum;
pub use self::gather::Models;
pub use self::locate::{keep_starting_weights, locate_models, use_as_policy};
pub use self::model::RunModel;
pub use self::parallelism::{check_grid, training_layouts};
pub use self::quantization::weight_format;
pub use self::saved::SavedModel;
pub use self::vision::{Images, tokenizer_with_images};
