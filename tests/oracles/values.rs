//! The critic's loss, and which position each value comes from.

use anyhow::Result;
use serde_json::{Value, json};
use tch::{Device, Kind, Tensor};
use tidepool_algorithm::{Sample, Totals, explained_variance};
use tidepool_torch::indices;
use tidepool_train::MicroBatchLimits;

use super::losses::{AGGREGATION, aggregation, counts};
use super::*;
use crate::support::micro_batches;

/// For each position of a row but the first, the one whose output is its value, as a micro-batch's tree has it.
fn sources(width: i64) -> Tensor {
    let sample = Sample::new(vec![0], (1..width as u32).collect());
    let limits = MicroBatchLimits { tokens: usize::MAX, rows: 1, unit: 1, simulated_shared_tokens: None };
    let batches = if width > 1 { micro_batches(limits, &[sample].into()) } else { Vec::new() };
    indices(
        batches
            .iter()
            .flat_map(|batch| batch.target_rows.iter().map(|&row| batch.tree.positions[batch.head_nodes[row]])),
        Device::Cpu,
    )
}

fn shifted(outputs: &Tensor) -> Tensor {
    outputs.index_select(1, &sources(outputs.size()[1])).constant_pad_nd([1, 0])
}

fn value_loss(args: &Args, convention: &str, values: &Tensor, inputs: &Value) -> Result<Value> {
    let names = [&AGGREGATION[..], &[("scale", "loss_scale"), ("cliprange", "cliprange_value")]].concat();
    let own = renamed(args, &names).into_iter().filter(|(_, value)| !value.is_null()).collect();
    let chosen = vec!["algorithm.name=ppo".into(), format!("algorithm.loss_agg_convention={convention}")];
    let loss = objective(&[chosen, settings("critic", &own), aggregation("critic", args, inputs)].concat())?
        .value_loss
        .unwrap();

    let [old, returns, mut mask] = ["old_values", "returns", "mask"].map(|key| matrix(inputs, key).unwrap());
    if let Some(is_kept) = flags(inputs, "sample_mask") {
        mask *= Tensor::from_slice(&is_kept).unsqueeze(1);
    }
    let mut usual = counts(&mask, args);
    usual.tokens = inputs["global_valid_toks"].as_f64().map_or(usual.tokens, |tokens| tokens as usize);
    let evaluation =
        loss.evaluate(values, [&old, &returns, &mask.to_kind(Kind::Bool)], Totals { usual, ..Totals::default() });
    // With no token there is no least or greatest, and the reference gives 0.
    let metrics = with_defaults(
        to_json(&evaluation.metrics).as_object().unwrap(),
        json!({"loss": evaluation.loss, "values_min": 0, "values_max": 0}),
    );
    let explained = explained_variance(&evaluation.metrics, "");
    Ok(
        json!({"loss": evaluation.loss, "grad": rows(&evaluation.d_outputs), "metrics": metrics, "explained_var": explained}),
    )
}

#[test]
fn values() {
    check("value.json", 1e-6, |function, args, inputs| {
        let values = matrix(inputs, "values").unwrap_or_default();
        match function {
            "nemo.right_shift" => Ok(json!({"values": rows(&shifted(&values))})),
            "verl.value_loss" => value_loss(args, "Verl", &values, inputs),
            "nemo.value_loss" => value_loss(args, "Trinity", &values, inputs),
            "nemo.value_loss_shifted" => {
                let mut outputs = value_loss(args, "Trinity", &shifted(&values), inputs)?;
                let width = values.size()[1];
                let d_values = matrix(&outputs, "grad").unwrap().narrow(1, 1, width - 1);
                outputs["grad"] = json!(rows(&values.zeros_like().index_add(1, &sources(width), &d_values)));
                Ok(outputs)
            }
            other => unknown(other),
        }
    });
}
