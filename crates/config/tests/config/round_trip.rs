//! Seeded properties: a written run loads back equal, and no text makes the loader panic.

use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value};
use tidepool_config::{Args, InputError, Part, Precision, Reward, Run};

use crate::load;

const SAMPLE: &str = include_str!("../../../../assets/configs/gsm8k.ron");

fn text() -> impl Strategy<Value = String> {
    vec(any::<char>(), 0..8).prop_map(String::from_iter)
}

fn json_map(values: impl Strategy<Value = Value>) -> impl Strategy<Value = Map<String, Value>> {
    btree_map(text(), values, 0..4).prop_map(Map::from_iter)
}

fn json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        text().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![vec(inner.clone(), 0..3).prop_map(Value::from), json_map(inner).prop_map(Value::from)]
    })
}

prop_compose! {
    fn runs()(
        seed in any::<u64>(),
        (name, revision) in (text(), option::of(text().prop_map(|text| text + "v"))),
        precision in select(vec![Precision::Auto, Precision::F32, Precision::Bf16, Precision::F16]),
        (lr, weight) in (0.0..1e-4, -1e20..1e20),
        (config_overrides, args) in (json_map(json()), json_map(json())),
        (top_k, stop_token_ids) in (option::of(1..100usize), vec(any::<u32>(), 0..20)),
    ) -> Run {
        let mut run = Run::default();
        run.seed = seed;
        run.policy.model = "org/model".into();
        run.policy.revision = revision;
        run.policy.precision = precision;
        run.policy.optimizer.lr = Some(lr);
        run.policy.config_overrides = config_overrides;
        run.algorithm.kl_loss = Some(Part::named(&name));
        run.data.train = vec!["/a.jsonl".into(), "builtin:b".into()];
        run.data.chat_template = Some("/t.jinja".into());
        run.rewards = vec![Reward::named(&name), Reward::named("length")];
        run.rewards[0].weight = weight;
        run.rewards[0].args = Args::of(&args);
        run.rollout.top_k = top_k;
        run.rollout.stop_token_ids = stop_token_ids;
        run
    }
}

fn fragments() -> impl Strategy<Value = String> {
    let pieces = r##"( ) [ ] { } , : " ' r r#" \ // /* */ #![ = . 0 - é Some( None rewards args data"##;
    vec(select(pieces.split(' ').collect::<Vec<_>>()), 0..6).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_written_run_loads_back_equal(run in runs()) {
        prop_assert_eq!(load(&run.to_ron().unwrap(), &[]).unwrap().run, run);
    }

    #[test]
    fn a_written_run_is_standard_ron(run in runs()) {
        let options = ron::Options::default().with_default_extension(ron::extensions::Extensions::IMPLICIT_SOME);
        prop_assert_eq!(options.from_str::<Run>(&run.to_ron().unwrap()).unwrap(), run);
    }

    #[test]
    fn damage_never_panics(place in any::<Index>(), damage in fragments(), path in fragments()) {
        let (before, after) = SAMPLE.split_at(place.index(SAMPLE.len()));
        for result in [
            load(&format!("{before}{damage}{after}"), &[]),
            load(&format!("{before}{damage}"), &[]),
            load(SAMPLE, &[&format!("{path}={damage}")]),
            load(SAMPLE, &[&format!("rewards[0].args.x={damage}")]),
        ] {
            match result {
                Ok(config) => prop_assert_eq!(load(&config.run.to_ron().unwrap(), &[]).unwrap().run, config.run),
                Err(error) => prop_assert!(InputError::caused(&error)),
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::with_cases(256) })]

    #[test]
    fn set_gives_a_setting_exactly_the_value_that_was_typed(bare in "[a-z0-9][ -~é]{0,12}", quoted in text(), take in 1..usize::MAX, weight in 1e-9..1e9) {
        prop_assume!(!bare.starts_with("r\"") && !bare.starts_with("r#"));
        let overrides = [
            format!("data.system_prompt={bare}"),
            format!("data.train[0].system_prompt={}", ron::to_string(&quoted).unwrap()),
            format!("data.train.0.take={take}"),
            format!("data.train[0].weight={weight:e}"),
        ];
        let run = load(SAMPLE, &overrides.each_ref().map(String::as_str)).unwrap().run;
        let source = &run.data.train[0];
        prop_assert_eq!((&run.data.system_prompt, &source.system_prompt), (&Some(bare), &Some(quoted)));
        prop_assert_eq!((source.take, source.weight), (Some(take), Some(weight)));
        prop_assert_eq!(&load(&run.to_ron().unwrap(), &[]).unwrap().run, &run);
    }
}
