//! Advantages, and what is done to rewards before them.

use anyhow::Result;
use serde_json::{Value, json};
use tidepool::prelude::Metrics;
use tidepool_algorithm::{AdvantageContext, Sample, apply_kl_penalty, baseline_of, whiten};
use tidepool_config::{Purpose, RandomKey};

use super::*;

/// One sample for each row of `inputs`, with its index as its offset.
pub fn samples(inputs: &Value) -> Vec<Sample> {
    let masks =
        input::<Rows>(inputs, "mask").unwrap_or_else(|| vec![vec![1.0]; inputs["reward"].as_array().unwrap().len()]);
    let sample = |(row, mask): (usize, Vec<f64>)| {
        let column = |keys: &[&str]| {
            keys.iter().find_map(|key| serde_json::from_value::<Vec<f64>>(inputs[key][row].clone()).ok())
        };
        let number = |key: &str| inputs[key][row].as_f64();
        let mut sample = Sample::new(vec![0], vec![0; mask.len()]);
        sample.offset = row;
        sample.mask = mask.iter().map(|&flag| flag == 1.0).collect();
        [sample.group, sample.run, sample.turn] =
            ["task", "run", "step"].map(|key| number(key).unwrap_or(0.0) as usize);
        [sample.reward, sample.greedy_reward] = ["reward", "reward_baselines"].map(|key| number(key).unwrap_or(0.0));
        sample.step_reward = number("step_reward");
        sample.state_hash = Some(&inputs["env_state_hash"][row]).filter(|hash| !hash.is_null()).map(Value::to_string);
        sample.sampled_logprobs = column(&["rollout_logprob", "logprob"]).unwrap_or_else(|| vec![0.0; mask.len()]);
        [
            sample.old_logprobs,
            sample.reference_logprobs,
            sample.teacher_logprobs,
            sample.values,
            sample.entropies,
            sample.necs,
        ] = ["old_logprob", "ref_logprob", "teacher_logprob", "values", "entropy", "necs"]
            .map(|key| column(&[key]).unwrap_or_default());
        sample.place_reward();
        sample.token_rewards = column(&["token_rewards", "token_scores"]).unwrap_or(sample.token_rewards);
        sample
    };
    masks.into_iter().enumerate().map(sample).collect()
}

fn compute(name: &str, args: &Args, more: &[String], inputs: &Value) -> Result<Value> {
    let objective = objective(&[&part("advantage", name, args), more, &["teacher.model=any/teacher".into()]].concat())?;
    let given = samples(inputs);
    let mut metrics = Metrics::default();
    let mut samples = given.clone();
    if let Some(kl) = objective.kl_penalty.as_deref() {
        apply_kl_penalty(kl, kl.coefficient().initial, &mut samples, &mut metrics)?;
    }
    objective
        .advantage
        .unwrap()
        .compute(&mut samples, &mut AdvantageContext::new(RandomKey::new(0, Purpose::Advantage), &mut metrics))?;
    // The functions on padded batches leave their rows in place.
    if inputs.get("token_rewards").is_some() || inputs.get("mask").is_none() {
        samples.sort_by_key(|sample| sample.offset);
    }
    let per_token = |column: fn(&Sample) -> &[f64]| {
        let row = |sample| {
            Vec::from_iter(
                column(sample)
                    .iter()
                    .zip(&given[sample.offset].mask)
                    .map(|(&value, &is_trained)| if is_trained { json!(value) } else { json!(MASKED) }),
            )
        };
        Vec::from_iter(samples.iter().map(row))
    };
    Ok(json!({
        "order": Vec::from_iter(samples.iter().map(|sample| sample.offset)),
        "advantages": per_token(|sample| &sample.advantages),
        "returns": per_token(|sample| &sample.returns),
        "mask": Vec::from_iter(samples.iter().map(|sample| Vec::from_iter(sample.mask.iter().map(|&flag| u8::from(flag))))),
        "metrics": to_json(&metrics),
    }))
}

fn nemo_gae(args: &Args, inputs: &Value) -> Result<Value> {
    let names = [
        ("gae_gamma", "gamma"),
        ("gae_lambda", "lam"),
        ("normalize_advantages", "whiten"),
        ("gae_lambda_value", "lam_value"),
        ("gae_lambda_policy", "lam_policy"),
        ("kl_coef", ""),
        ("kl_type", ""),
    ];
    let penalty = args.get("kl_coef").map(|coefficient| {
        let name = args.get("kl_type").and_then(Value::as_str).unwrap_or("k1");
        part("kl_penalty", name, json!({"kl_coef": coefficient, "clamp": true}).as_object().unwrap())
    });
    compute("ppo", &with_defaults(&renamed(args, &names), json!({"lam": 0.95})), &penalty.unwrap_or_default(), inputs)
}

/// A completion with no reward is not a sample, so it has no baseline.
fn baselines(args: &Args, inputs: &Value) -> Value {
    let all = samples(inputs);
    let is_valid = flags(inputs, "valid").unwrap();
    let of = |sample: &Sample| {
        let group = Vec::from_iter(all.iter().filter(|other| other.group == sample.group && is_valid[other.offset]));
        let rewards = Vec::from_iter(group.iter().map(|other| other.reward));
        match group.iter().position(|other| other.offset == sample.offset) {
            None => (json!(MASKED), json!(MASKED)),
            Some(index) => {
                let (baseline, deviation) =
                    baseline_of(&rewards, index, rewards.len() > 1 && args.get("leave_one_out") != Some(&json!(false)));
                (json!(baseline), json!(deviation))
            }
        }
    };
    let (baseline, std): (Vec<_>, Vec<_>) = all.iter().map(of).unzip();
    json!({"baseline": baseline, "std": std})
}

fn shaped(field: &str, name: &str, args: &Args, inputs: &Value) -> Result<Value> {
    let objective = objective(&part(field, name, args))?;
    let rewards = samples(inputs).into_iter().map(|mut sample| {
        sample.response = vec![0; inputs["response_length"][sample.offset].as_u64().unwrap_or(1) as usize];
        sample.is_truncated = flags(inputs, "truncated").is_some_and(|flags| flags[sample.offset]);
        objective.shape(&mut sample);
        sample.reward
    });
    Ok(json!({"reward": Vec::from_iter(rewards)}))
}

#[test]
fn advantages() {
    check("advantages.json", 1e-5, |function, args, inputs| match function {
        "whiten" => {
            let all = samples(inputs);
            let trained = Vec::from_iter(all.iter().flat_map(|sample| sample.trained(&sample.values)));
            let whiten = whiten(&trained, args.get("shift_mean") != Some(&json!(false)))?;
            Ok(
                json!({"values": Rows::from_iter(all.iter().map(|sample| sample.values.iter().map(|&value| whiten(value)).collect()))}),
            )
        }
        "verl.gae" => compute("ppo", args, &[], inputs),
        "nemo.gae" => nemo_gae(args, inputs),
        "nemo.baseline_std" => Ok(baselines(args, inputs)),
        "nemo.grpo" => {
            let args =
                renamed(args, &[("use_leave_one_out_baseline", "leave_one_out"), ("normalize_rewards", "normalize")]);
            let outputs = compute(
                "grpo",
                &with_defaults(&args, json!({"leave_one_out": true, "lone_completion": "zero"})),
                &[],
                inputs,
            )?;
            Ok(
                json!({"advantages": Vec::from_iter(outputs["advantages"].as_array().unwrap().iter().map(|row| &row[0]))}),
            )
        }
        "nemo.reward_scaling" => shaped("reward_scaling", "linear", args, inputs),
        "nemo.reward_shaping" => match args
            .get_key_value("stop_properly_penalty_coef")
            .filter(|(_, value)| !value.is_null())
        {
            Some((key, value)) => {
                shaped("reward_shaping", "stop_properly", &[(key.clone(), value.clone())].into_iter().collect(), inputs)
            }
            None => shaped("reward_shaping", "overlong", &renamed(args, &[("stop_properly_penalty_coef", "")]), inputs),
        },
        // Its `chunk_size` only bounds the reference's memory.
        name if Algorithms::default().advantages.names().contains(&name) => {
            compute(name, &renamed(args, &[("chunk_size", "")]), &[], inputs)
        }
        other => unknown(other),
    });
}
