//! Parts are built by name, and mistakes inside their arguments are traced to the config.

use serde::{Deserialize, Serialize};
use tidepool_config::{Args, Config, NoArgs, Part, Registry, input_error, setting_error};

use crate::{check_error, load, minimal_with};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Clip {
    label: String,
    #[serde(default)]
    ceiling: Option<f32>,
    #[serde(default)]
    mode: Mode,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
enum Mode {
    #[default]
    Token,
    Window(u8),
    Range {
        low: i32,
    },
}

/// Builds the KL loss written as `part`, on line 6 of a config.
fn build(part: &str, overrides: &[&str]) -> anyhow::Result<(String, Part)> {
    let mut registry = Registry::new("KL loss");
    registry.register("none", |NoArgs| Ok(String::new()));
    registry.register("clip", |clip: Clip| match clip.label.as_str() {
        "" => Err(setting_error!("label", "is empty")),
        "broken" => anyhow::bail!("cannot start"),
        _ => Ok(clip.label),
    });
    let config = load(&minimal_with(&format!("algorithm: (kl_loss:\n{part})")), overrides)?;
    let part = config.run.algorithm.kl_loss.as_ref().unwrap();
    registry.build(part, "algorithm.kl_loss").map_err(|error| config.locate(error))
}

#[test]
fn defaults_are_filled_in() {
    let (label, part) = build(r#"(name: "clip", args: (ceiling: 2))"#, &["algorithm.kl_loss.args.label=x"]).unwrap();
    assert_eq!(label, "x");
    assert_eq!(part, ron::from_str(r#"(name: "clip", args: (label: "x", ceiling: 2.0, mode: Token))"#).unwrap());
    for text in [r#"(name: "none")"#, r#"(name: "none", args: ( /* none */ ))"#] {
        assert!(build(text, &[]).unwrap().1.args.is_empty());
    }
}

#[test]
fn arguments_keep_their_enum_variants() {
    for mode in [Mode::Token, Mode::Window(3), Mode::Range { low: -1 }] {
        let clip = Clip { label: "\"\\d\n".into(), ceiling: Some(0.1), mode };
        assert_eq!(Args::of(&clip).parse::<Clip>().unwrap(), clip);
    }
}

#[test]
fn mistakes_get_their_line() {
    for (part, place, expected) in [
        (r#"(name: "clp")"#, "6:2", "name: unknown KL loss `clp`; did you mean `clip`? The choices are `clip`, `none`"),
        (r#"(name: "clip", args: (lable: "x"))"#, "6:23", "args.lable: unknown setting `lable`; did you mean `label`?"),
        (r#"(name: "clip")"#, "5:13", "args.label: is required; add `label: ...` (in the KL loss `clip`)"),
        (r#"(name: "clip", args: (label: 3))"#, "6:23", "args.label: expected a string in double quotes, found `3`"),
        (r#"(name: "clip", args: 3)"#, "6:16", "args: expected settings, `(label: ...)`, found `3`"),
        (r#"(name: "clip", args: (label: ""))"#, "6:23", "args.label: is empty"),
        (r#"(name: "clip", args: (label: "broken"))"#, "6:16", "args: cannot start"),
        (r#"(name: "none", args: (x: 1))"#, "6:23", "args.x: unknown setting `x`; there are none here"),
    ] {
        check_error(&build(part, &[]).expect_err(part), &format!("run.ron:{place}: algorithm.kl_loss.{expected}"));
    }
    let error = build(r#"(name: "none")"#, &["algorithm.kl_loss.args.x=1"]).unwrap_err();
    check_error(&error, "--set algorithm.kl_loss.args.x=1: algorithm.kl_loss.args.x: unknown setting");
}

#[test]
fn only_errors_about_a_written_setting_are_located() {
    let config = load(&minimal_with(""), &[]).unwrap();
    let in_context = setting_error!("data.train[0]", "is missing").context("reading data");
    check_error(&config.locate(config.locate(in_context)), "run.ron:3:16: reading data: data.train[0]: is missing");
    check_error(&config.locate(setting_error!("devices.kind", "no GPU")), "devices.kind: no GPU");
    check_error(&config.locate(input_error!("no network")), "no network");
}

#[test]
fn configs_and_registries_cross_threads() {
    fn check<T: Send + Sync>() {}
    check::<Config>();
    check::<Registry<std::rc::Rc<u8>>>();
}
