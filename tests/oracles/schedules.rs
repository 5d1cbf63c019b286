//! Both families of schedule, as settings of one.

use serde_json::{Value, json};
use tidepool_algorithm::Rates;

use super::*;

fn verl(function: &str, args: &Args) -> (Value, Value) {
    let mut own = renamed(
        args,
        &[
            ("lr", ""),
            ("num_training_steps", ""),
            ("num_warmup_steps", "warmup_steps"),
            ("stable_ratio", "wsd_stable_ratio"),
        ],
    );
    own = match function {
        "verl.constant" => own,
        "verl.cosine" => with_defaults(&own, json!({"decay": "Cosine"})),
        "verl.wsd" => with_defaults(&own, json!({"decay": "Wsd", "wsd_decay": "Cosine", "wsd_stable_ratio": 0.9})),
        other => unknown(other),
    };
    (json!({"lr": args["lr"]}), own.into())
}

fn megatron(args: &Args) -> (Value, Value) {
    let args = Value::from(args.clone());
    let shape = |key: &str| args[key].as_str().map(|name| name.replace(['-', '_'], ""));
    let share = |key: &str| args[key].as_f64().unwrap() / args["max_lr"].as_f64().unwrap();
    let mut schedule = json!({
        "warmup_steps": args["lr_warmup_steps"], "init_lr_ratio": share("init_lr"), "min_lr_ratio": share("min_lr"),
        "decay": shape("lr_decay_style"), "decay_steps": args["lr_decay_steps"],
        "weight_decay_rise": shape("wd_incr_style"), "end_weight_decay": args["end_wd"], "weight_decay_steps": args["wd_incr_steps"],
    });
    if args["lr_decay_style"] == "WSD" {
        schedule["wsd_decay_steps"] = args["wsd_decay_steps"].clone();
        schedule["wsd_decay"] = json!(shape("lr_wsd_decay_style"));
    }
    (json!({"lr": args["max_lr"], "weight_decay": args["start_wd"]}), schedule)
}

#[test]
fn schedules() {
    check_within("lr_schedules.json", (1e-9, 1e-15), |function, args, inputs| {
        let (optimizer, schedule) = if function == "megatron.schedule" { megatron(args) } else { verl(function, args) };
        let all = [("policy.optimizer", optimizer), ("policy.optimizer.schedule", schedule)]
            .map(|(path, own)| settings(path, own.as_object().unwrap()));
        let optimizer = Config::quick_start(&all.concat())?.run.policy.optimizer;
        let total = args.get("num_training_steps").and_then(Value::as_u64).unwrap_or(0);
        let rates =
            input::<Vec<u64>>(inputs, "steps").unwrap().into_iter().map(|done| Rates::after(&optimizer, done, total));
        let (lr, weight_decay): (Vec<_>, Vec<_>) = rates.map(|rates| (rates.lr, rates.weight_decay)).unzip();
        Ok(json!({"lr": lr, "weight_decay": weight_decay}))
    });
}
