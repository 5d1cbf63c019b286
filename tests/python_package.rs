//! `import tidepool`. Each test runs the function of its name in `tests/python/package.py`.

use std::fs;
use std::process::Command;

use crate::support::*;

fn scenario(trial: &Trial, mut python: Command, name: &str) -> Ended {
    let search_path = std::env::join_paths([fixture("../../python"), torch_path()]).unwrap();
    python.arg("-B").arg(python_file("package.py")).arg(name).arg(model_folder("qwen3"));
    python.env("PYTHONPATH", search_path).env("TIDEPOOL_ENGINE", env!("CARGO_BIN_EXE_tidepool"));
    python.env("XDG_CACHE_HOME", trial.path("cache")).current_dir(trial.folder.path());
    python.output().unwrap().into()
}

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        $(
            #[test]
            fn $name() {
                scenario(&Trial::new("qwen3"), Command::new("python3"), stringify!($name)).succeeded();
            }
        )*
    };
}

scenarios!(
    closures_see_and_change_the_callers_state,
    keywords_are_laid_over_a_config_and_checked_by_the_program,
    plan_evaluate_and_export_take_the_same_keywords,
    an_exception_comes_back_and_the_mended_function_resumes,
    a_change_to_a_lambda_or_to_a_bound_number_is_refused_on_resume,
    a_closure_can_end_the_processes_that_it_forks,
    rows_may_hold_numbers_that_json_cannot,
    an_agent_that_blocks_the_callers_loop_ends_the_run_with_the_cause,
    a_closure_that_hangs_is_interrupted,
    ctrl_c_saves_and_the_same_call_resumes_to_the_bit,
    environments_tools_and_agents_may_be_closures,
    a_loss_and_callbacks_serve_every_rank,
);

#[test]
fn no_process_outlives_a_caller_that_is_killed() {
    let trial = Trial::new("qwen3");
    scenario(&trial, Command::new("python3"), "is_killed_in_the_middle_of_a_run").said(-1, &["run folder"]);
    let folder = trial.folder.path().canonicalize().unwrap();
    let works_in_folder =
        |process: fs::DirEntry| fs::read_link(process.path().join("cwd")).is_ok_and(|cwd| cwd == folder);
    assert!(eventually(|| !fs::read_dir("/proc").unwrap().flatten().any(works_in_folder)));
}

#[test]
fn the_package_knows_every_section_and_every_field_of_a_source() {
    let mut run = Trial::new("qwen3").config().run;
    run.data.train[0].skip = 1;
    let settings = run.to_json();
    let read = |file: &str| fs::read_to_string(fixture("../../python/tidepool").join(file)).unwrap();
    for section in settings.as_object().unwrap().keys().filter(|&section| section != "settled") {
        assert!(read("_sections.py").contains(&format!("\n    {section}: ")), "{section}");
    }
    for field in settings["data"]["train"][0].as_object().unwrap().keys() {
        assert!(read("_settings.py").contains(&format!("{field:?}")), "{field}");
    }
}

#[test]
#[ignore = "needs datasets and pandas; `./x parity` runs it"]
fn tables_give_what_a_list_does() {
    scenario(&Trial::new("qwen3"), Command::new(peer_python()), "tables_give_what_a_list_does").succeeded();
}

#[test]
#[ignore = "downloads SmolLM2, and needs Jupyter's kernel; `./x parity` runs it"]
fn the_example_notebook_runs() {
    let mut python = Command::new(peer_python());
    // The scenario's own cache must not hide the model that has been downloaded.
    let home = std::env::home_dir().unwrap();
    python.env("HF_HOME", std::env::var_os("HF_HOME").unwrap_or(home.join(".cache/huggingface").into()));
    scenario(&Trial::new("qwen3"), python, "the_example_notebook_runs").succeeded();
}
