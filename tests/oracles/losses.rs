//! The terms of the policy's loss. Each case is also cut into single rows, which must change nothing.

use anyhow::Result;
use serde_json::{Value, json};
use tch::{Device, Kind, Tensor};
use tidepool_algorithm::{Columns, Counts, Need, Totals, apply_kl_penalty};
use tidepool_kernels::RowTargets;
use tidepool_model::{Buffers, Detail, Head, HeadGradients, Network, Shard, Targets};
use tidepool_torch::indices;

use super::*;

/// The arguments that go to the aggregation, and not to a part.
pub const AGGREGATION: [(&str, &str); 6] = [
    ("loss_agg_mode", ""),
    ("normalizer", ""),
    ("loss_scale_factor", ""),
    ("batch_num_tokens", ""),
    ("global_batch_size", ""),
    ("dp_size", ""),
];

/// The references' constant is the padded width unless it is given.
pub fn aggregation(section: &str, args: &Args, inputs: &Value) -> Vec<String> {
    let mode = args.get("loss_agg_mode").map(|mode| format!("{section}.loss_agg_mode={mode}"));
    let width = json!(inputs["mask"][0].as_array().map_or(1, Vec::len));
    let constant = args.get("normalizer").or(args.get("loss_scale_factor")).unwrap_or(&width);
    mode.into_iter().chain([format!("rollout.max_new_tokens={constant}")]).collect()
}

pub fn counts(mask: &Tensor, args: &Args) -> Counts {
    let lengths = to_vec::<i64>(&mask.sum_dim_intlist(1, false, Kind::Int64));
    let given = |key| args.get(key)?.as_u64();
    let tokens = given("batch_num_tokens").map_or(lengths.iter().sum::<i64>() as usize, |tokens| tokens as usize);
    match given("global_batch_size") {
        Some(sequences) => Counts { tokens, sequences: sequences as usize, empty_sequences: 0 },
        None => Counts {
            tokens,
            sequences: lengths.len(),
            empty_sequences: lengths.iter().filter(|&&length| length == 0).count(),
        },
    }
}

/// The outputs of the objective that `settings` give. `grad` is that of the entropies if they are an input.
fn evaluate(settings: &[String], args: &Args, inputs: &Value) -> Result<Value> {
    let loss = objective(&[settings, &aggregation("algorithm", args, inputs)].concat())?.loss;
    let mask = matrix(inputs, "mask").unwrap().to_kind(Kind::Bool);
    let num_rows = mask.size()[0] as usize;
    // Training leaves excluded samples out altogether.
    let is_kept = flags(inputs, "sample_mask").unwrap_or_else(|| vec![true; num_rows]);
    let kept = Vec::from_iter((0..num_rows).filter(|&row| is_kept[row]));
    let is_expert = flags(inputs, "expert_mask").unwrap_or_else(|| vec![false; num_rows]);
    let side = |wanted| {
        counts(
            &mask.index_select(0, &indices(kept.iter().copied().filter(|&row| is_expert[row] == wanted), Device::Cpu)),
            args,
        )
    };
    let totals =
        Totals { usual: side(false), expert: if is_expert.contains(&true) { side(true) } else { Counts::default() } };

    let in_pieces = |piece_rows: usize| {
        let mut total = 0.0;
        let mut metrics = Metrics::default();
        let mut gradient = mask.zeros_like().to_kind(Kind::Double);
        for piece in kept.chunks(piece_rows).map(|piece| indices(piece.iter().copied(), Device::Cpu)) {
            let mut columns = Columns::new(mask.index_select(0, &piece), inputs["step"].as_u64().unwrap_or(0));
            let zeros = columns.logprobs.zeros_like();
            [
                columns.logprobs,
                columns.old_logprobs,
                columns.sampled_logprobs,
                columns.reference_logprobs,
                columns.entropies,
                columns.advantages,
            ] = ["logprob", "old_logprob", "rollout_logprob", "ref_logprob", "entropy", "advantages"]
                .map(|key| matrix(inputs, key).map_or_else(|| zeros.copy(), |all| all.index_select(0, &piece)));
            columns.is_expert = Tensor::from_slice(&is_expert).index_select(0, &piece).unsqueeze(1);
            columns.trainer_logprobs = inputs.get("rollout_logprob").map(|_| columns.old_logprobs.shallow_clone());
            let evaluation = loss.evaluate(columns, totals).unwrap();
            let _ = gradient.index_copy_(
                0,
                &piece,
                if inputs.get("entropy").is_some() { &evaluation.d_entropies } else { &evaluation.d_outputs },
            );
            total += evaluation.loss;
            metrics.merge(evaluation.metrics);
        }
        // With no token to average over, the references give 0.
        let no_means =
            if totals.usual.tokens == 0 { json!({"ppo_kl": 0, "ratio/mean": 0, "approx_kl": 0}) } else { json!({}) };
        // verl multiplies by the number of ranks to undo their averaging.
        let ranks = args.get("dp_size").and_then(Value::as_f64).unwrap_or(1.0);
        json!({"loss": total * ranks, "grad": rows(&(gradient * ranks)), "metrics": with_defaults(to_json(&metrics).as_object().unwrap(), no_means)})
    };
    let whole = in_pieces(num_rows);
    assert_eq!(
        disagreement(&in_pieces(if loss.needs().contains(&Need::Pairs) { 2 } else { 1 }), &whole, (1e-9, 1e-9)),
        None,
        "{settings:?}"
    );
    Ok(whole)
}

/// What `name` needs beside it, if it is a policy loss.
fn setting_for(name: &str) -> Vec<String> {
    let settings: &[&str] = match name {
        "dpo" => &["algorithm.name=dpo"],
        "sft" | "sft_is" | "sft_phi" => &["algorithm.advantage.name=none"],
        "mix" | "mix_chord" => &["algorithm.sample_strategy.name=mix", "data.expert=any.jsonl"],
        _ => &[],
    };
    settings.iter().map(|&setting| setting.into()).collect()
}

fn policy_loss(name: &str, args: &Args, more: &[String], inputs: &Value) -> Result<Value> {
    evaluate(
        &[&setting_for(name), &part("policy_loss", name, &renamed(args, &AGGREGATION)), more].concat(),
        args,
        inputs,
    )
}

/// The bonus itself, which the loss subtracts.
fn entropy_bonus(name: &str, coefficient: f64, args: &Args, more: &[String], inputs: &Value) -> Result<Value> {
    let own = if name == "none" { json!({}) } else { json!({"entropy_coef": -coefficient}) };
    evaluate(&[&part("entropy_loss", name, own.as_object().unwrap()), more].concat(), args, inputs)
}

fn nemo_clipped_pg(args: &Args, inputs: &Value) -> Result<Value> {
    let defaults = json!({
        "ratio_clip_min": 0.2, "ratio_clip_max": 0.2, "ratio_clip_c": null, "token_level_loss": true,
        "reference_policy_kl_penalty": 0.01, "reference_policy_kl_type": "k3",
        "sequence_level_importance_ratios": false, "disable_ppo_ratio": false, "use_cispo": false,
    });
    let args = Value::from(with_defaults(args, defaults));
    let mut inputs = inputs.clone();
    let ours = json!({
        "clip_range_low": args["ratio_clip_min"], "clip_range_high": args["ratio_clip_max"], "clip_ratio_c": args["ratio_clip_c"],
        "sequence_level_importance_ratios": args["sequence_level_importance_ratios"], "clamp_log_ratio": false,
        "disable_ppo_ratio": args["disable_ppo_ratio"], "use_cispo": args["use_cispo"],
        "loss_agg_mode": if args["token_level_loss"] == true { "token-mean" } else { "seq-mean-token-mean" },
    });
    let weight = if args["use_on_policy_kl_approximation"] == true { "importance" } else { "score_function" };
    let kl = json!({"kl_coef": args["reference_policy_kl_penalty"], "clamp": true, "weight": weight});
    let mut more = part("kl_loss", args["reference_policy_kl_type"].as_str().unwrap(), kl.as_object().unwrap());
    if args["use_importance_sampling_correction"] == true {
        let bounds = json!({
            "ratio_min": args["truncated_importance_sampling_ratio_min"], "ratio_max": args["truncated_importance_sampling_ratio"],
            "sequence_level": args["sequence_level_importance_ratios"],
        });
        let bounds = bounds.as_object().unwrap().clone().into_iter().filter(|(_, value)| !value.is_null()).collect();
        more.extend(part(
            "importance_sampling",
            args["truncated_importance_sampling_type"].as_str().unwrap_or("untruncated"),
            &bounds,
        ));
    }
    // This is what the trainer does in a step's first update.
    if args["force_on_policy_ratio"] == true {
        inputs["old_logprob"] = inputs["logprob"].clone();
    }
    let mut outputs = policy_loss("ppo", ours.as_object().unwrap(), &more, &inputs)?;
    let loss = outputs["loss"].clone();
    let metrics = &mut outputs["metrics"];
    metrics["loss"] = loss;
    metrics["kl_penalty"] = metrics.get("kl_loss").cloned().unwrap_or(json!(0));
    if let Some(weight) = metrics.get("importance_weight").cloned() {
        metrics["sampling_importance_ratio"] = weight;
    }
    Ok(outputs)
}

#[test]
fn policy_losses() {
    check("policy_losses.json", 1e-6, |function, args, inputs| {
        let as_verl = ["algorithm.loss_agg_convention=Verl".into()];
        let as_entropies = json!({"entropy": inputs["values"], "mask": inputs["mask"]});
        match function {
            "aggregate" => entropy_bonus("default", 1.0, args, &[], &as_entropies),
            "verl.aggregate" => entropy_bonus("default", 1.0, args, &as_verl, &as_entropies),
            "verl.sapo" => policy_loss("sapo", args, &as_verl, inputs),
            "nemo.clipped_pg" => nemo_clipped_pg(args, inputs),
            "mix_chord.mu" => {
                let at = |step| {
                    Ok(policy_loss("mix_chord", args, &[], &json!({"mask": [[1]], "step": step}))?["metrics"]["mu"]
                        .take())
                };
                Ok(json!({"mu": inputs["steps"].as_array().unwrap().iter().map(at).collect::<Result<Vec<_>>>()?}))
            }
            name if Algorithms::default().policy_losses.names().contains(&name) => policy_loss(name, args, &[], inputs),
            other => unknown(other),
        }
    });
}

#[test]
fn kl_functions() {
    check("kl.json", 1e-6, |function, args, inputs| {
        let (name, usage) = function.split_once('.').unwrap_or(("k1", function));
        if !Algorithms::default().kl_fns.names().contains(&name) {
            unknown(function);
        }
        let own = if name == "none" { Args::new() } else { renamed(args, &AGGREGATION) };
        let penalty = || anyhow::Ok(objective(&part("kl_penalty", name, &own))?.kl_penalty);
        // With no old log-probabilities, the ratio is 1.
        let name = if name == "corrected_k3" && inputs.get("old_logprob").is_none() { "k3" } else { name };
        match usage {
            "loss" => evaluate(&part("kl_loss", name, &own), args, inputs),
            "per_token" => {
                let shape = matrix(inputs, "logprob").unwrap().size();
                let mut inputs = inputs.clone();
                let settings =
                    [part("kl_loss", name, &own), vec!["algorithm.loss_agg_mode=seq-mean-token-sum-norm".into()]]
                        .concat();
                let [divergences, gradient] = [(); 2].map(|()| Tensor::zeros(&shape[..], (Kind::Double, Device::Cpu)));
                for token in 0..divergences.numel() as i64 {
                    let mask = divergences.zeros_like();
                    let _ = mask.view(-1).get(token).fill_(1);
                    inputs["mask"] = json!(rows(&mask));
                    let outputs = evaluate(&settings, json!({"normalizer": 1}).as_object().unwrap(), &inputs)?;
                    let _ =
                        divergences.view(-1).get(token).fill_(outputs["metrics"]["kl_loss"].as_f64().unwrap_or(0.0));
                    let _ = gradient.shallow_clone().g_add_(
                        &(matrix(&outputs, "grad").unwrap() / outputs["metrics"]["kl_coef"].as_f64().unwrap_or(1.0)),
                    );
                }
                Ok(json!({"kl": rows(&divergences), "grad": rows(&gradient)}))
            }
            "reward_penalty" => {
                let mut samples = advantages::samples(inputs);
                let mut metrics = Metrics::default();
                penalty()?
                    .map(|kl| apply_kl_penalty(&*kl, kl.coefficient().initial, &mut samples, &mut metrics))
                    .transpose()?;
                Ok(
                    json!({"token_rewards": Vec::from_iter(samples.iter().map(|sample| &sample.token_rewards)), "metrics": to_json(&metrics)}),
                )
            }
            "controller" => {
                let coefficient = penalty()?.unwrap().coefficient();
                let batches = input::<Vec<f64>>(inputs, "current_kl")
                    .unwrap()
                    .into_iter()
                    .zip(input::<Vec<usize>>(inputs, "batch_size").unwrap());
                let series = batches.scan(coefficient.initial, |current, (kl, rows)| {
                    *current = coefficient.next(*current, kl, rows);
                    Some(*current)
                });
                Ok(json!({"kl_coef": Vec::from_iter(series)}))
            }
            _ => unknown(function),
        }
    });
}

/// Through the model's own head, in slices. Row `i` of the hidden states picks column `i` of the output weights.
fn entropy_from_logits(logits: &Tensor) -> Result<Value> {
    let (num_rows, vocabulary) = logits.size2()?;
    // A width whose square root is exact, so that the norm rounds nothing.
    let width = (1..).map(|power| 4_i64.pow(power)).find(|&width| width >= num_rows).unwrap();
    let config = json!({
        "model_type": "llama", "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": 1,
        "num_hidden_layers": 1, "num_attention_heads": 1, "rms_norm_eps": 0,
    });
    let network =
        Network::new(crate::support::architecture(&config, &Args::new())?, Kind::Float, vocabulary as usize, false, 1);
    let layout = network.layout(Shard::Head);
    let [weights, gradient] = [(); 2].map(|()| Tensor::zeros(layout.elements, (Kind::Float, Device::Cpu)));
    let output_weights = |buffer| layout.parameters[1].view(buffer).narrow(1, 0, num_rows).tr();
    let _ = layout.parameters[0].view(&weights).fill_((width as f64).sqrt().recip());
    output_weights(&weights).copy_(logits);

    let [weights, gradients] = [&weights, &gradient]
        .map(|buffer| Buffers { base: vec![(Shard::Head, buffer.shallow_clone())], adapters: Vec::new() });
    let head = Head::view(&network, &weights);
    let hidden = Tensor::eye_m(num_rows, width, (Kind::Float, Device::Cpu));
    let first_token_of_each = Vec::from_iter((0..num_rows as usize).map(|row| (row, 0)));
    let tokens = RowTargets::new(&first_token_of_each, num_rows as usize, Device::Cpu);
    let targets = Targets { tokens, temperature: 1.0, vocabulary_slice: 3 };
    let scores = head.score(&hidden, &targets, Detail::Entropies, None)?;
    let _ = head.backward(
        &gradients,
        &hidden,
        &targets,
        &scores,
        Vec::new(),
        HeadGradients { logprobs: &scores.logprobs.zeros_like(), entropies: Some(&scores.logprobs.ones_like()) },
    )?;
    Ok(json!({"entropy": to_vec::<f64>(scores.entropies.as_ref().unwrap()), "grad": rows(&output_weights(&gradient))}))
}

#[test]
fn entropy_losses() {
    check("entropy.json", 1e-6, |function, args, inputs| match function {
        "default" | "mix" | "none" => {
            let mut outputs = entropy_bonus(
                function,
                args.get("entropy_coef").and_then(Value::as_f64).unwrap_or(0.0),
                args,
                &[],
                inputs,
            )?;
            // With a coefficient of 0, training does not compute the entropy at all.
            if outputs["metrics"].get("entropy_loss").is_none() {
                outputs["metrics"] = entropy_bonus(function, 1.0, args, &[], inputs)?["metrics"].take();
            }
            Ok(outputs)
        }
        "verl.entropy_from_logits" => entropy_from_logits(&matrix(inputs, "logits").unwrap()),
        other => unknown(other),
    });
}
