//! `tidepool serve`.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use tidepool_config::ByteSize;
use tidepool_launch::Library;
use tidepool_serve::{HttpServer, ServedModel, ServerSettings};

use crate::model_args::ModelArgs;
use crate::output::print_result;

#[derive(Args)]
pub struct ServeArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: IpAddr,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// What clients must send as a bearer token [default: TIDEPOOL_API_KEY, or else none]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Leave out the model's vision tower, and refuse images
    #[arg(long)]
    text_only: bool,
    /// The largest request
    #[arg(long, value_name = "SIZE", default_value = "4MiB")]
    max_request: ByteSize,
    /// How long a request's headers may take to arrive, and then its body
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    request_timeout: u32,
    /// Let clients replace the weights, as `tidepool push` does
    #[arg(long)]
    allow_updates: bool,
    /// How long new weights wait for the completions in progress, which after that go on with the new weights
    #[arg(long, value_name = "SECONDS", default_value_t = 30, requires = "allow_updates")]
    update_wait: u32,
}

pub fn serve(arguments: ServeArgs, library: &Library) -> Result<()> {
    let server = HttpServer::bind(ServerSettings {
        address: SocketAddr::new(arguments.host, arguments.port),
        api_key: arguments.api_key.or_else(|| std::env::var("TIDEPOOL_API_KEY").ok()),
        max_request: arguments.max_request,
        request_timeout: Duration::from_secs(arguments.request_timeout.into()),
        update_wait: arguments.allow_updates.then(|| Duration::from_secs(arguments.update_wait.into())),
    })?;
    let model = arguments.model.resolve(library, arguments.text_only.then_some(false))?;
    let max_context = arguments.model.max_context;
    if arguments.allow_updates {
        ServedModel::require_updatable(&model, max_context)?;
    }
    let (served, engine) = ServedModel::start(model, max_context)?;
    server
        .run(arguments.model.model, served, engine, |address| print_result(&format!("serving at http://{address}/v1")))
}
