//! `tidepool generate`.

use std::io::{self, Read, Write};

use anyhow::Result;
use clap::Args;
use serde_json::json;
use tidepool_config::input_error;
use tidepool_launch::Library;
use tidepool_tokenizer::Prompt;

use crate::model_args::ModelArgs;
use crate::output::as_plain_text;
use tidepool_serve::{CompletionRequest, Delta, ServedModel};

const USUAL_MAX_TOKENS: usize = 256;

#[derive(Args)]
pub struct GenerateArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// The user's message [default: standard input]
    prompt: Option<String>,
    /// A system message [default: the one that a run was trained with]
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the text as it is, with no chat template
    #[arg(long)]
    raw: bool,
    /// The longest completion [default: 256, if the context has room]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 is greedy
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    temperature: f64,
    /// Sample among the likeliest tokens that have this probability together
    #[arg(long, default_value_t = 1.0)]
    top_p: f64,
    /// Sample among this many of the likeliest tokens
    #[arg(long)]
    top_k: Option<usize>,
    /// Sample among the tokens that are at least this share as likely as the likeliest
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    min_p: f64,
    /// Makes sampling repeat [default: a new one]
    #[arg(long)]
    seed: Option<u64>,
}

/// Prints the completion as it is sampled.
pub fn generate(
    GenerateArgs { model, prompt, system, raw, max_tokens, temperature, top_p, top_k, min_p, seed }: GenerateArgs,
    library: &Library,
) -> Result<()> {
    let mut text = prompt.clone().unwrap_or_default();
    if prompt.is_none() {
        io::stdin()
            .read_to_string(&mut text)
            .map_err(|error| input_error!("cannot read the prompt from standard input: {error}"))?;
        text.truncate(text.trim_end_matches(['\r', '\n']).len());
    }
    let (ServedModel { service, .. }, engine) =
        ServedModel::start(model.resolve(library, Some(false))?, model.max_context)?;
    let complete = async move {
        let system = system.map(|text| json!({"role": "system", "content": text})).or(service.system_message());
        let ids = match system {
            _ if raw => service.tokenizer.encode_plain(&text)?,
            Some(system) => service
                .tokenizer
                .encode_prompt(&Prompt::Messages(vec![system, json!({"role": "user", "content": text})]))?,
            None => service.tokenizer.encode_prompt(&Prompt::Text(text))?,
        };
        let max_tokens = max_tokens.or((ids.len() + USUAL_MAX_TOKENS <= service.context).then_some(USUAL_MAX_TOKENS));
        let mut choices = service.submit(CompletionRequest {
            prompts: vec![ids.into()],
            count: 1,
            max_tokens,
            temperature,
            top_p,
            top_k,
            min_p,
            alternatives: 0,
            seed,
            stop_ids: Vec::new(),
            stop: Vec::new(),
            continues_text: raw,
        })?;
        while let Some(Delta { text, finish_reason, .. }) = choices.next().await? {
            let ending = if finish_reason.is_some() { "\n" } else { "" };
            if write!(io::stdout(), "{}{ending}", as_plain_text(&text)).and_then(|()| io::stdout().flush()).is_err() {
                break;
            }
        }
        Ok(())
    };
    let outcome = tokio::runtime::Builder::new_current_thread().build()?.block_on(complete);
    engine.join().and(outcome)
}
