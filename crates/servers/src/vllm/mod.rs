//! Stock vLLM servers, as one engine. A push is a Hugging Face folder, which their development routes load.

mod completer;
mod completions;
mod connector;
mod engine;
mod folder;
mod http;
mod replica;
mod server_info;
mod tied_head;

pub use self::connector::VllmConnector;
pub use self::engine::{VllmEngine, VllmServers};
