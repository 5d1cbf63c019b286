//! Reading a model's `config.json`.

mod dimensions;
mod fields;
mod file;
mod rope_settings;
mod rope_types;
mod windows;

pub use dimensions::Dimensions;
pub(crate) use fields::Fields;
pub use file::ConfigFile;
pub use rope_settings::{LayerTypeRopes, RopeOptions};
