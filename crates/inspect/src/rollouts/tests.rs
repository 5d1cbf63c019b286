use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Completion, Order, Page, RolloutLog};
use crate::RunFiles;

/// The log ends with a line that is still being written.
fn log_of(lines: impl IntoIterator<Item = Value>) -> RolloutLog {
    let folder = TempDir::new().unwrap();
    let text = String::from_iter(lines.into_iter().map(|line| format!("{line}\n")));
    fs::write(folder.path().join("rollouts.jsonl"), text + r#"{"step":99,"group""#).unwrap();
    RolloutLog::open(&RunFiles { folder: folder.path().into() }).unwrap().unwrap()
}

fn step(log: &RolloutLog, number: u64) -> Vec<Completion> {
    log.read(log.find(number).unwrap().unwrap().bytes).unwrap()
}

#[test]
fn a_step_is_found_with_its_neighbours_however_long_its_lines() {
    let line = |step: usize| json!({"step": step, "completion_ids": [1, 2], "text": "x".repeat(step * 50_000)});
    let log = log_of([2, 2, 2, 3, 7, 7, 9].map(line));
    for (wanted, steps, count) in [
        (0, (None, 2, Some(3)), 3),
        (3, (Some(2), 3, Some(7)), 1),
        (6, (Some(2), 3, Some(7)), 1),
        (7, (Some(3), 7, Some(9)), 2),
        (u64::MAX, (Some(7), 9, None), 1),
    ] {
        let found = log.find(wanted).unwrap().unwrap();
        assert_eq!(((found.earlier, found.step, found.later), found.latest), (steps, 9));
        assert_eq!(Vec::from_iter(step(&log, wanted).iter().map(|one| one.tokens)), vec![2; count]);
    }
    assert!(log_of([]).find(1).unwrap().is_none());
}

#[test]
fn a_whole_step_is_searched_as_text_and_sorted() {
    let line = |index: usize| {
        let text = if index == 2900 { "He said \"Éh\"\n\"logprobs\":[1]".into() } else { format!("reply {index}") };
        let reward = (index != 5).then_some(index as f64);
        json!({"step": 1, "group": index / 4, "completion_ids": vec![0; index % 7], "text": text, "reward": reward})
    };
    let completions = step(&log_of((0..3000).map(line)), 1);
    let page = |search, order, number| Page::of(&completions, search, order, number);
    let indices = |page: Page<'_>| Vec::from_iter(page.entries.iter().map(|entry| entry.completion.index));

    assert_eq!(indices(page("\"éh\"\n\"LOGPROBS\":[1]", Order::Group, 1)), [2900]);
    assert_eq!(page("\\n", Order::Group, 1).found, 0);
    assert_eq!(indices(page("", Order::Group, 1))[..8], [3, 2, 1, 0, 7, 6, 4, 5]);
    assert_eq!(indices(page("", Order::Best, 1))[0], 2999);
    assert_eq!(indices(page("", Order::Worst, 1000)).last(), Some(&5));
    assert_eq!(page("", Order::Longest, 1).entries[0].completion.tokens, 6);
    assert_eq!(page("reply 2999", Order::Group, 1).entries[0].group_reward, Some(2997.5));
}

#[test]
fn an_episode_keeps_its_branches_and_a_prompt_is_followed_across_steps() {
    let branch = |step: u64, group: usize, episode: usize, prompt: &str, image: &str| {
        json!({"step": step, "group": group, "prompt": prompt, "images": [image], "completion_ids": [5, 6, 7],
            "reward": step, "episode": episode, "loss_mask": [1, 0, 1]})
    };
    let log = log_of([
        branch(1, 0, 0, "Plan.", "images/a.png"),
        branch(1, 0, 0, "Solve.", "images/b.png"),
        branch(1, 0, 1, "Plan.", "images/a.png"),
        branch(1, 1, 1, "Plan.", "images/b.png"),
        branch(2, 0, 0, "Other.", "images/a.png"),
        branch(3, 4, 0, "Plan.", "images/a.png"),
        branch(3, 4, 0, "Solve.", "images/c.png"),
    ]);
    let first = step(&log, 1);
    assert_eq!(Vec::from_iter(first.iter().map(|one| one.tokens)), [4, 2, 2]);
    let followed = log.follow(&first[0]).unwrap();
    assert_eq!(Vec::from_iter(followed.iter().map(|one| (one.step, one.tokens))), [(1, 4), (1, 2), (3, 4)]);
    assert_eq!(Page::of(&followed, "", Order::Group, 1).step_rewards, [(1, 1.0), (3, 3.0)]);
}
