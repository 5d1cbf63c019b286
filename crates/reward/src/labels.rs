//! The names of the rewards in the metrics.

use tidepool_config::Reward;

/// Names that the metrics have other uses for.
const RESERVED_NAMES: [&str; 5] = ["reward", "reward_model", "environment", "source", "loss"];

/// A distinct name for each reward: its `label`, or else its function's `default_labels`, or else its `name`.
///
/// A label that the settings alone do not give is written into them, so that a run's config records it.
pub(crate) fn settle(rewards: &mut [Reward], default_labels: Vec<Option<String>>) -> Vec<String> {
    let mut names = Vec::new();
    for reward in &*rewards {
        names.push(unused_name(reward.label.as_ref().unwrap_or(&reward.name), &names));
    }
    // A default label takes no name from another reward, and frees none for one. So a metric's name, as in
    // `checkpoint.best_metric`, never comes to mean another reward.
    let taken = names.clone();
    let is_usable = |label: &String| {
        let is_word = !label.is_empty() && label.chars().all(|c| c.is_alphanumeric() || c == '_');
        is_word && !taken.contains(label) && !RESERVED_NAMES.contains(&label.as_str())
    };
    let mut is_any_renamed = false;
    for (index, (reward, default_label)) in rewards.iter_mut().zip(default_labels).enumerate() {
        if reward.label.is_some() {
            continue;
        }
        if let Some(label) = default_label.filter(is_usable) {
            names[index] = unused_name(&label, &names);
            is_any_renamed = true;
        }
        if is_any_renamed && names[index] != reward.name {
            reward.label = Some(names[index].clone());
        }
    }
    names
}

fn unused_name(name: &str, used: &[String]) -> String {
    let mut candidates = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}_{number}")));
    candidates
        .find(|one| !used.contains(one) && !RESERVED_NAMES.contains(&&**one))
        .expect("the candidates never run out")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_label_takes_no_other_rewards_name_and_is_recorded() {
        let mut rewards = ["python", "python", "python", "python", "python", "length"].map(Reward::named);
        let defaults = [Some("f"), Some("f"), None, Some("length"), Some("reward"), None];
        let names = settle(&mut rewards, defaults.map(|label| label.map(String::from)).into());
        assert_eq!(names, ["f", "f_2", "python_3", "python_4", "python_5", "length"]);
        assert_eq!(settle(&mut rewards, vec![None; 6]), names);
    }
}
