//! Reading a model's `config.json`.

mod dimensions;
mod fields;
mod file;
mod layer_types;
mod rope_settings;
mod rope_types;
mod vision;

pub use dimensions::Dimensions;
pub(crate) use fields::Fields;
pub use file::ConfigFile;
pub(crate) use file::TEXT_CONFIG;
pub use rope_settings::{LayerTypeRopes, RopeOptions};
