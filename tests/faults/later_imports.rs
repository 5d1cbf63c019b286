//! Code that a reward or an environment imports only when it is called.

use std::fs;

use serde_json::Value;

use crate::episodes::{GAME, game};
use crate::support::{Trial, read_json};

const MODULES: [&str; 5] = ["helper.py", "deeper.py", "graders/exact.py", "graders/__init__.py", "plot.py"];

/// Trains a step of `trial`, with all of `MODULES` beside its code.
fn begin(trial: Trial) -> Trial {
    fs::create_dir(trial.path("graders")).unwrap();
    for name in MODULES {
        let code = if name == "helper.py" { "def unused():\n    import deeper\n" } else { "" };
        fs::write(trial.path(name), format!("{code}SCORE = 1\n")).unwrap();
    }
    trial.run_until(1);
    trial
}

fn reward_that_runs(statement: &str) -> Trial {
    let code = format!(
        "import importlib\ndef compute_score(solution_str, **_):\n    name = 'exact'\n    {statement}\n    return 1\n\
         if __name__ == '__main__':\n    import plot\n"
    );
    Trial::new("llama").python_reward(&code, "workers: 1")
}

/// The modules whose change is refused.
fn noticed(trial: &Trial) -> Vec<&'static str> {
    let is_noticed = |name: &&str| {
        let original = fs::read_to_string(trial.path(name)).unwrap();
        fs::write(trial.path(name), original.replace("= 1", "= 2")).unwrap();
        let refusal = trial.set_up().err().map(|error| error.to_string());
        fs::write(trial.path(name), original).unwrap();
        refusal.inspect(|refusal| assert!(refusal.contains(".args.file` have changed"), "{refusal}")).is_some()
    };
    MODULES.into_iter().filter(is_noticed).collect()
}

#[test]
fn a_change_to_what_a_call_imports_is_refused_and_no_other() {
    for (statement, expected) in [
        ("import helper", &MODULES[..2]),
        ("from graders import exact", &MODULES[2..4]),
        ("from .graders.exact import SCORE", &MODULES[2..4]),
        ("importlib.import_module('deeper')", &MODULES[1..2]),
        ("importlib.import_module(f'graders.{name}')", &MODULES[2..4]),
        ("__import__('REPEED'[::-1].lower())", &MODULES[..]),
    ] {
        assert_eq!(noticed(&begin(reward_that_runs(statement))), expected, "{statement}");
    }
    let environment = game(&GAME.replace("self.left -= 1", "import deeper; self.left -= deeper.SCORE"));
    assert_eq!(noticed(&begin(environment.set("rollout.prompts_per_step=1"))), ["deeper.py"]);
}

#[test]
fn a_run_that_recorded_only_the_code_imported_at_the_start_resumes() {
    let trial = begin(reward_that_runs("import helper"));
    // With no checkpoint, the folder's own record is the one that is compared.
    fs::remove_dir_all(trial.path("out/checkpoints")).unwrap();
    let mut inputs: Value = read_json(trial.path("out/inputs.json"));
    let checksum = &mut inputs["rewards[0].args.file"];
    *checksum = checksum.as_str().unwrap().split_once('+').unwrap().0.into();
    fs::write(trial.path("out/inputs.json"), inputs.to_string()).unwrap();
    trial.run_until(1);
    assert_eq!(noticed(&trial), MODULES[..2]);
}
