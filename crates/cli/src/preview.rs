//! `tidepool preview`: a run's rows as the model will see them. It needs no weights, no device and no rewards.

use std::fmt::Write;
use std::sync::Arc;

use anyhow::Result;
use tidepool_algorithm::Objective;
use tidepool_config::{Overlong, Run, Schema, input_error, setting_error};
use tidepool_dataset::{Dataset, EncodedPrompt, LengthCheck};
use tidepool_hub::ModelSource;
use tidepool_launch::{
    Datasets, LengthLimits, Library, Task, build_environment, labelled, locate_models, tokenizer_with_images,
};
use tidepool_model::Output;
use tidepool_tokenizer::{TemplateOverLimit, Tokenizer};

use crate::output::print_result;
use tidepool_config::Config;

/// How many of a data set's refused rows are named.
const MOST_NAMED_REFUSALS: usize = 3;

/// One data set, with the most tokens that its rows may have.
struct Rows {
    setting: &'static str,
    dataset: Arc<Dataset>,
    limit: usize,
}

/// What a run would make of a data set.
#[derive(Default)]
struct Counts {
    /// The tokens of each row that is used.
    lengths: Vec<usize>,
    learned_tokens: usize,
    truncated: usize,
    too_long: usize,
    empty: usize,
    refused: usize,
    /// Why the first of the refused rows were.
    refusals: Vec<anyhow::Error>,
}

impl Counts {
    fn refuse(&mut self, error: anyhow::Error) {
        self.refused += 1;
        if self.refusals.len() < MOST_NAMED_REFUSALS {
            self.refusals.push(error);
        }
    }
}

/// Prints the first `rows_shown` rows of each data set, and counts them all. It is an error if a run would refuse any.
pub fn preview(config: &Config, rows_shown: usize, library: &Library) -> Result<()> {
    let mut run = config.run.clone();
    let (tokenizer, all_rows) = open(&mut run, library).map_err(|error| config.locate(error))?;
    print_result(describe_template(&run, &tokenizer)?.trim_end());

    let mut refused = 0;
    for rows in &all_rows {
        print_result(&format!("\n== {} ==", rows.setting));
        let counts = rows.show_and_count(&tokenizer, run.data.overlong, rows_shown)?;
        print_result(&format!("\n{}", rows.summary(&counts).trim_end()));
        refused += counts.refused;
    }
    if refused > 0 {
        return Err(input_error!("a run would stop at {refused} row(s); the first are named above"));
    }
    Ok(())
}

fn open(run: &mut Run, library: &Library) -> Result<(Tokenizer, Vec<Rows>)> {
    run.validate()?;
    locate_models(run)?;
    if run.agent.is_some() {
        let remedy = "`rollouts.jsonl` shows them once a step has run";
        return Err(setting_error!("agent", "writes its own prompts, so there are none to show; {remedy}"));
    }
    let schema = Objective::resolve(run, &library.algorithms)?.schema;
    let environment = build_environment(run, library)?;
    let datasets = Datasets::open(run, Task::Train, schema, library, None)?;

    let mut data = run.data.clone();
    let first_prompts = datasets.prompts().first().copied();
    if let Some((environment, prompts)) = environment.zip(first_prompts) {
        environment.start(&prompts.get(0)?).map_err(|error| setting_error!("environment", "{error:#}"))?;
        let tools = environment.tools();
        data.chat_template_args.extend((!tools.is_empty()).then(|| ("tools".into(), tools.into())));
    }
    let source = ModelSource::open(&run.policy.model, run.policy.revision.as_deref())?;
    let mut tokenizer = Tokenizer::load(&source, &data)?;
    if datasets.has_images() {
        tokenizer = tokenizer_with_images(tokenizer, run, &source, library)?;
    }
    let context = library.families.parse(Output::Tokens, source.config(), &run.policy.config_overrides)?.max_positions;

    let limited = |setting, dataset: Arc<Dataset>, limits: LengthLimits| {
        let room = match dataset.schema() {
            Schema::Rollouts => {
                context.min(run.rollout.kv_cache_tokens.unwrap_or(context)).saturating_sub(limits.new_tokens)
            }
            _ => context,
        };
        Rows { setting, dataset, limit: room.min(limits.prompt_tokens.unwrap_or(room)) }
    };
    let mut all_rows = vec![limited("data.train", datasets.training, LengthLimits::of_training(run))];
    all_rows.extend(datasets.held_out.map(|rows| limited("data.eval", rows, LengthLimits::of_held_out(run))));
    all_rows.extend(datasets.expert.map(|rows| limited("data.expert", rows, LengthLimits::of_expert(run))));
    Ok((tokenizer, all_rows))
}

fn describe_template(run: &Run, tokenizer: &Tokenizer) -> Result<String> {
    let stop_ids = tokenizer.end_of_sequence_ids().iter().chain(&run.rollout.stop_token_ids);
    let stop_tokens = stop_ids.map(|&id| format!("{} ({id})", tokenizer.spell(&[id]).escape_debug()));
    let stops = Vec::from_iter(stop_tokens.chain(run.rollout.stop.iter().map(|string| format!("{string:?}"))));
    let mut lines = vec![
        ("model", run.policy.model.clone()),
        ("chat template", tokenizer.template_origin().unwrap_or("none").into()),
        ("stops at", if stops.is_empty() { "nothing".into() } else { stops.join(", ") }),
    ];
    if tokenizer.template_origin().is_some() {
        let fate = if tokenizer.keeps_earlier_reasoning() { "kept" } else { "dropped" };
        lines.push(("reasoning", format!("that of earlier turns is {fate}")));
    }
    if run.environment.is_some() && run.data.chat {
        lines.push(("tool calls", tokenizer.tool_call_format()?.to_string()));
    }
    Ok(labelled(&lines))
}

impl Rows {
    fn show_and_count(&self, tokenizer: &Tokenizer, overlong: Overlong, rows_shown: usize) -> Result<Counts> {
        let mut counts = Counts::default();
        for example in self.dataset.iter() {
            let example = example?;
            let mut row = match EncodedPrompt::new(&example, self.dataset.schema(), tokenizer, self.limit) {
                Ok(row) => row,
                Err(error) if error.is::<TemplateOverLimit>() => return Err(error),
                Err(error) => {
                    counts.refuse(error);
                    continue;
                }
            };
            let length = row.ids.len();
            match row.apply_length_limit(self.limit, overlong) {
                LengthCheck::Empty => counts.empty += 1,
                LengthCheck::TooLong if overlong == Overlong::Refuse => {
                    let origin = &example.origin;
                    let limit = self.limit;
                    counts.refuse(input_error!("{origin}: it has {length} tokens, and the limit is {limit}"));
                }
                LengthCheck::TooLong => counts.too_long += 1,
                fit => {
                    if counts.lengths.len() < rows_shown {
                        print_result(&with_images_counted(&show(&row, self.dataset.schema(), tokenizer), tokenizer));
                    }
                    counts.truncated += usize::from(fit == LengthCheck::Truncated);
                    counts.learned_tokens += learned_tokens(&row);
                    counts.lengths.push(row.ids.len());
                }
            }
        }
        counts.lengths.sort_unstable();
        Ok(counts)
    }

    fn summary(&self, counts: &Counts) -> String {
        let Counts { lengths, learned_tokens, truncated, too_long, empty, refused, refusals } = counts;
        let mut lines = vec![("rows", format!("{}, of which {} are used", self.dataset.len(), lengths.len()))];
        if let (Some(shortest), Some(longest)) = (lengths.first(), lengths.last()) {
            let median = lengths[lengths.len() / 2];
            lines.push((
                "tokens in a row",
                format!("{shortest} to {longest}, median {median}; the limit is {}", self.limit),
            ));
        }
        if self.dataset.schema() != Schema::Rollouts {
            lines.push(("learned tokens", learned_tokens.to_string()));
        }
        lines.push(("skipped", format!("{too_long} too long, {empty} with nothing to read or learn")));
        lines.extend((*truncated > 0).then(|| ("truncated", truncated.to_string())));
        lines.extend((*refused > 0).then(|| ("refused", refused.to_string())));
        lines.extend(refusals.iter().map(|error| ("", format!("{error:#}"))));
        labelled(&lines)
    }
}

fn learned_tokens(row: &EncodedPrompt) -> usize {
    row.transcripts.iter().flat_map(|transcript| &transcript.mask).filter(|&&is_learned| is_learned).count()
}

/// A heading and a text for each of the row's sequences.
fn show(row: &EncodedPrompt, schema: Schema, tokenizer: &Tokenizer) -> String {
    let origin = &row.example.origin;
    if schema == Schema::Rollouts {
        let answers = Vec::from_iter(row.example.answers.iter().map(|answer| format!("{answer:?}"))).join(" or ");
        let answers = if answers.is_empty() { "no answer".into() } else { format!("answer {answers}") };
        let prompt = tokenizer.spell(&row.ids);
        return format!("\n-- {origin}: {} tokens, {answers}\n{prompt}⟦the completion⟧", row.ids.len());
    }
    let mut text = String::new();
    for (index, transcript) in row.transcripts.iter().enumerate() {
        let part = match (schema, row.transcripts.len()) {
            (Schema::Preferences, _) => [", chosen", ", rejected"][index].into(),
            (_, 1) => String::new(),
            (_, pieces) => format!(", piece {} of {pieces}", index + 1),
        };
        let marked = tokenizer.mark_learned(transcript);
        let _ = write!(text, "\n-- {origin}{part}: {} tokens\n{marked}", transcript.ids.len());
    }
    text
}

/// `text` with each run of an image's tokens written once, with its length.
fn with_images_counted(text: &str, tokenizer: &Tokenizer) -> String {
    let Some(placeholder) = tokenizer.image_placeholder() else { return text.into() };
    let mut counted = String::new();
    let mut rest = text;
    while let Some(start) = rest.find(placeholder) {
        let after = rest[start..].trim_start_matches(placeholder);
        let count = (rest.len() - start - after.len()) / placeholder.len();
        let _ = write!(counted, "{}⟦{placeholder} × {count}⟧", &rest[..start]);
        rest = after;
    }
    counted + rest
}
