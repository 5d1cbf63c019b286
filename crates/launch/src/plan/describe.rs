//! A run's models and its batch, each in a line of a report.

use tidepool_model::EncoderUse;

use crate::inputs::Inputs;
use crate::models::RunModel;

pub(super) fn describe_model(RunModel { section, source, network, .. }: &RunModel) -> (&'static str, String) {
    let [all, trained] =
        [network.architecture.parameter_count(), network.trained_count()].map(|count| count as f64 / 1e6);
    let adapters = network
        .lora
        .as_ref()
        .map(|lora| format!(", {trained:.2}M in adapters of rank {}", lora.rank))
        .unwrap_or_default();
    let format = network.weight_format.map(|format| format!(" in {format:?}")).unwrap_or_default();
    let tower = network.architecture.encoder().map_or(String::new(), |encoder| {
        let count = encoder.parameter_count() as f64 / 1e6;
        match network.architecture.encoder_use() {
            EncoderUse::Frozen => format!(", and {count:.1}M in a frozen vision tower"),
            _ => format!(", with {count:.1}M of the parameters in its vision tower"),
        }
    });
    let text = format!(
        "{} ({}, {all:.1}M parameters{format}{adapters}{tower})",
        source.name().escape_debug(),
        network.architecture.model_type
    );
    (if *section == "policy" { "model" } else { section }, text)
}

pub(super) fn describe_batch(Inputs { run, objective, training, .. }: &Inputs) -> String {
    let groups = run.groups_per_step();
    let group_size = objective.group_size;
    if !training.generates() {
        return format!("{groups} rows of {}", format!("{:?}", objective.schema).to_lowercase());
    }
    format!(
        "{groups} prompts x {group_size} = {} completions of up to {} tokens",
        groups * group_size,
        run.rollout.max_new_tokens
    )
}
