//! Sharing prefixes changes the cost of training and not its result.

use std::collections::HashSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use tch::{Kind, Tensor};
use tidepool_algorithm::{RouteShape, Routes, Sample};
use tidepool_train::{BatchSize, MicroBatchLimits, SampleBounds, TokenTree, TreeAttention};

use crate::support::*;

/// Mostly short, so that branches are many, and now and then long enough to be a part of its own in attention.
fn tokens() -> impl Strategy<Value = Vec<u32>> {
    prop_oneof![3 => vec(10..13_u32, 0..6), 1 => vec(4..290_u32, 40..160)]
}

/// Sequences of which each continues some prefix of an earlier one. None is empty.
fn tree(size: std::ops::Range<usize>) -> impl Strategy<Value = Vec<Vec<u32>>> {
    vec((any::<Index>(), any::<Index>(), tokens()), size).prop_map(|growth| {
        let mut sequences = vec![Vec::new()];
        for (parent, cut, tail) in growth {
            let parent: &Vec<u32> = parent.get(&sequences);
            let sequence = [&parent[..cut.index(parent.len() + 1)], &tail].concat();
            sequences.push(if sequence.is_empty() { vec![10] } else { sequence });
        }
        sequences.split_off(1)
    })
}

fn rollouts() -> impl Strategy<Value = Vec<Rollout>> {
    (tree(1..4), vec((tree(2..6), vec(0..3_u8, 5)), 3)).prop_map(|(prompts, groups)| {
        let group = |(group, (prompt, (completions, rewards))): (usize, (Vec<u32>, (Vec<Vec<u32>>, Vec<u8>)))| {
            completions
                .into_iter()
                .zip(rewards)
                .map(move |(ids, reward)| Rollout::new(group, &prompt, ids, reward.into()))
        };
        let mut rollouts: Vec<_> = prompts.into_iter().zip(groups).enumerate().flat_map(group).collect();
        // So that at least one group has a gradient.
        rollouts[0].reward = Some(5.0);
        rollouts[0].completion_ids.push(20);
        rollouts[0].logprobs.push(0.0);
        rollouts
    })
}

/// Gives most of `rollouts` routes through the tiny `qwen3_moe`, which agree at first and part at any position.
fn with_routes(mut rollouts: Vec<Rollout>, partings: &[Option<Index>]) -> Vec<Rollout> {
    let shape = RouteShape { layers: 2, chosen_experts: 2, all_experts: 6 };
    for (index, (rollout, parting)) in rollouts.iter_mut().zip(partings.iter().cycle()).enumerate() {
        let Some(parting) = parting else { continue };
        let length = rollout.tokens().len() - 1;
        let route = |position: usize| {
            let first = if position < parting.index(length + 1) { position } else { position + index };
            // The last expert is never chosen.
            [0, 1, 2, 4].map(|offset| ((first + offset) % 5) as u8)
        };
        rollout.routes = Routes::new(shape, &Vec::from_iter((0..length).flat_map(route)));
    }
    rollouts
}

/// GRPO's loss at a ratio of 1, with an entropy bonus, on padded sequences.
fn padded_gradients(model: &str, rollouts: &[Rollout], temperature: f64, entropy_coef: f64) -> Tensors {
    let twin = Twin::load(&model_folder(model));
    let terms = twin.score(rollouts, temperature).into_iter().zip(rollouts).map(|(scores, rollout)| {
        let peers = rollouts.iter().filter(|other| other.group == rollout.group).filter_map(|other| other.reward);
        let peers = Tensor::from_slice(&peers.collect::<Vec<_>>());
        let advantage = (rollout.reward.unwrap() - peers.mean(None)) / (peers.std(true) + 1e-6);
        -(scores.logprobs * advantage + scores.entropies * entropy_coef)
    });
    twin.gradients(&Tensor::cat(&terms.collect::<Vec<_>>(), 0).mean(Kind::Float))
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn shared_prefix_gradients_equal_those_of_padded_sequences(
        rollouts in rollouts(),
        model in select(&MODELS[..]),
        micro_batch_tokens in select(&[1, 200, 100_000][..]),
        vocabulary_slice in 20..400,
        temperature in 0.5..1.5,
        entropy_coef in select(&[0.0, 0.3][..]),
    ) {
        let trial = Trial::new(model)
            .set("steps=1")
            .set(format!("train=(micro_batch_tokens: {micro_batch_tokens}, vocabulary_slice: {vocabulary_slice})"))
            .set(format!("rollout.temperature={temperature}"))
            .set(format!("algorithm.entropy_loss.args.entropy_coef={entropy_coef}"));
        let error = relative_error(&trial.replay(&rollouts).0.gradients[0], &padded_gradients(model, &rollouts, temperature, entropy_coef));
        prop_assert!(error < 1e-4, "{error}");
    }

    #[test]
    fn a_micro_batch_computes_each_prefix_once_and_keeps_to_its_budget(rollouts in rollouts(), budget in 1..600_usize, rows in 1..20_usize, unit in 1..3_usize) {
        let sample = |rollout: &Rollout| Sample::new(rollout.prompt_ids.clone(), rollout.completion_ids.clone());
        let groups = rollouts.chunk_by(|a, b| a.group == b.group);
        let samples: std::sync::Arc<[_]> = groups.flat_map(|group| group.chunks_exact(unit).flatten()).map(sample).collect();
        let limits = MicroBatchLimits { tokens: budget, rows, unit, simulated_shared_tokens: None };
        let batches = micro_batches(limits, &samples);
        let most = limits.largest_size(SampleBounds::of(samples.iter()), 0);
        prop_assert_eq!(batches.iter().map(|batch| batch.samples().count()).sum::<usize>(), samples.len());
        let counts = |size: BatchSize| [size.tokens, size.head_rows, size.targets, size.mask_elements, size.column_elements];
        for batch in batches {
            prop_assert!(counts(batch.size).iter().zip(counts(most)).all(|(&count, most)| count <= most), "{:?} {most:?}", batch.size);
            let sequences = Vec::from_iter(batch.samples().map(|one| [&one.prompt[..], &one.response].concat()));
            prop_assert!(sequences.len().is_multiple_of(unit) && sequences.len() <= rows.max(unit));
            if unit == 1 {
                let prefixes: HashSet<_> = sequences.iter().flat_map(|one| (1..one.len()).map(|end| &one[..end])).collect();
                prop_assert_eq!(batch.tree.tokens.len(), prefixes.len());
                prop_assert!(prefixes.len() <= budget.max(sequences.iter().map(|one| one.len() - 1).max().unwrap()));
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn each_sequence_of_a_tree_goes_through_its_own_experts(
        rollouts in rollouts(),
        partings in vec(proptest::option::weighted(0.8, any::<Index>()), 1..6),
        micro_batch_tokens in select(&[1, 200, 100_000][..]),
        recompute in any::<bool>(),
    ) {
        let rollouts = with_routes(rollouts, &partings);
        let trial = Trial::new("qwen3_moe")
            .set("steps=1")
            .set(format!("train=(micro_batch_tokens: {micro_batch_tokens}, recompute: {recompute})"));
        let expected = padded_gradients("qwen3_moe", &rollouts, 1.0, 0.0);
        let error = relative_error(&trial.replay(&rollouts).0.gradients[0], &expected);
        prop_assert!(error < 1e-4, "{error}");
    }

    #[test]
    fn each_branch_of_a_tree_starts_from_its_own_parents_state(
        rollouts in rollouts(),
        micro_batch_tokens in select(&[200, 100_000][..]),
        recompute in any::<bool>(),
    ) {
        let gradients = |model, tokens: usize| {
            let settings = format!("train=(micro_batch_tokens: {tokens}, recompute: {recompute})");
            Trial::new(model).set_all(&["steps=1", &settings]).replay(&rollouts).0.gradients.remove(0)
        };
        let expected = padded_gradients("qwen3_5_text", &rollouts, 1.0, 0.0);
        let error = relative_error(&gradients("qwen3_5_text", micro_batch_tokens), &expected);
        prop_assert!(error < 1e-4, "Gated DeltaNet: {error}");

        // In micro-batches of one token, every sequence is on its own.
        let error = relative_error(&gradients("nemotron_h", micro_batch_tokens), &gradients("nemotron_h", 1));
        prop_assert!(error < 1e-4, "Mamba-2: {error}");
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    /// The plan counts on this bound, whatever the tree.
    #[test]
    fn a_scan_keeps_at_most_two_states_for_each_64_nodes(mut sequences in tree(1..120)) {
        sequences.sort();
        let tree = TokenTree::new(sequences.iter().map(Vec::as_slice));
        let (num_states, num_chunks) = tidepool_kernels::Ancestry::new(&tree.subtree_ends).counts();
        prop_assert!(num_states <= 2 * tree.tokens.len() / 64 && num_chunks <= 6 * tree.tokens.len() / 64 + 1);
    }
}

#[test]
fn a_micro_batch_that_is_two_thirds_full_ends_before_a_group_that_would_be_split() {
    // Each group has 10 nodes of prompt and 4 x 5 of responses. The prompts share their first 2.
    let sample = |index: u32| Sample::new([vec![0; 2], vec![index / 4 + 1; 8]].concat(), vec![index; 6]);
    let samples: std::sync::Arc<[_]> = (0..12).map(sample).collect();
    let sizes = |tokens| {
        let batches = micro_batches(
            MicroBatchLimits { tokens, rows: usize::MAX, unit: 1, simulated_shared_tokens: None },
            &samples,
        );
        Vec::from_iter(batches.iter().map(|batch| batch.size.tokens))
    };
    assert_eq!(sizes(45), [30, 30, 30]);
    assert_eq!(sizes(46), [43, 43, 20]);
    assert_eq!(sizes(58), [58, 30]);
    assert_eq!(sizes(85), [58, 30]);
    assert_eq!(sizes(86), [86]);
}

#[test]
fn attention_cost_and_masks_grow_in_line_with_the_batch() {
    let cost = |prompts: u32, completion_tokens: usize| {
        let sequence = |index: u32| [vec![0; 300], vec![index / 8 + 1; 30], vec![index; completion_tokens]].concat();
        let sequences: Vec<_> = (0..prompts * 8).map(sequence).collect();
        let attention = TreeAttention::new(&TokenTree::new(sequences.iter().map(Vec::as_slice)));
        [attention.pairs(None), attention.mask_elements()]
    };
    for completion_tokens in [3, 40, 400] {
        for (small, large) in cost(10, completion_tokens).into_iter().zip(cost(100, completion_tokens)) {
            assert!(large <= 10 * small, "ten times the batch took {small} to {large}");
        }
    }
}

#[test]
fn the_gradient_does_not_depend_on_the_micro_batch_split() {
    let prompt: Vec<u32> = (50..80).collect();
    let rollouts: Vec<_> = [(1, 1.0), (2, 0.0), (50, 0.7), (200, 0.2)]
        .map(|(length, reward)| {
            Rollout::new(0, &prompt, (length + 10..2 * length + 10).map(|id| id.min(id % 200 + 90)).collect(), reward)
        })
        .into();
    let mut by_mode = Vec::new();
    for (mode, _) in tidepool_algorithm::AggregationMode::ALL {
        let splits = [(1000, 1), (250, 2), (40, 3), (1, 4)].map(|(tokens, ways)| {
            let trial = Trial::new("llama")
                .set_all(&[
                    "steps=1",
                    "algorithm.kl_loss=(name: \"k1\", args: (kl_coef: 0.5))",
                    "algorithm.entropy_loss.args.entropy_coef=0.1",
                ])
                .set(format!("algorithm.loss_agg_mode={mode}"))
                .set(format!("train.micro_batch_tokens={tokens}"));
            let (mut replayed, outcome) = trial.replay(&rollouts);
            assert_eq!(replayed.micro_batches.len(), ways);
            (replayed.gradients.remove(0), outcome.metric(1, "train/loss"))
        });
        let [(whole, whole_loss), limits @ ..] = splits;
        for (gradients, loss) in limits {
            assert!(relative_error(&gradients, &whole) < 1e-5 && (loss / whole_loss - 1.0).abs() < 1e-5, "{mode}");
        }
        assert!(by_mode.iter().all(|other| relative_error(&whole, other) > 0.1), "{mode} is no different from another");
        by_mode.push(whole);
    }
}

/// In step 2, the reference and the old weights differ from the current ones, so every term has a gradient.
#[test]
fn the_micro_batch_split_changes_no_gradient_under_any_loss() {
    let prompts = [(50..80).collect(), (90..99).collect::<Vec<u32>>()];
    let lengths = [(1, 1.0), (2, 0.0), (50, 0.7), (200, 0.2)];
    let rollout = |group: usize, (length, reward): (u32, f64)| {
        let mut rollout = Rollout::new(
            group,
            &prompts[group],
            (length + 10..2 * length + 10).map(|id| id.min(id % 200 + 90)).collect(),
            reward,
        );
        rollout.logprobs.fill(-5.5);
        rollout
    };
    let rollouts = Vec::from_iter((0..2).flat_map(|group| lengths.map(|one| rollout(group, one))));
    let library = tidepool_algorithm::Algorithms::default();
    let others = ["critic", "tis"];
    // Every loss goes through the same aggregation, so each has one mode, and the policy's and the critic's own have
    // all.
    let modes = tidepool_algorithm::AggregationMode::ALL.map(|(mode, _)| mode);
    // `python` has no meaning without a file, and `python_parts` splits its micro-batches.
    let built_in = library.policy_losses.names().into_iter().filter(|&name| name != "python");
    let in_turn = built_in.chain(["tis"]).zip(modes.into_iter().cycle());
    for (name, mode) in in_turn.chain(modes.into_iter().flat_map(|mode| [("ppo", mode), ("critic", mode)])) {
        let settings: &[&str] = match name {
            "dpo" => &[
                "algorithm.name=dpo",
                "data.train=builtin:sums/preferences.jsonl",
                "rewards=[]",
                "train.prompts_per_step=6",
            ],
            "sft" | "sft_is" | "sft_phi" => &["algorithm.advantage.name=none"],
            "mix" | "mix_chord" => &["algorithm.name=mix", "data.expert=builtin:sums/demonstrations.jsonl"],
            "critic" => &["algorithm.name=ppo", "critic=(cliprange_value: 0.05, optimizer: (kind: Sgd, lr: 0.1))"],
            "tis" => &["algorithm.importance_sampling=(name: \"tis\", args: (ratio_max: 1.5))"],
            _ => &[],
        };
        let [whole, limits @ ..] = [2000, 60, 1].map(|tokens| {
            let trial = Trial::new("llama")
                .set_all(&[
                    KL_LOSS,
                    "policy.optimizer=(kind: Sgd, lr: 0.01)",
                    "train.updates_per_step=2",
                    "checkpoint.at_end=false",
                ])
                .set_all(&["algorithm.entropy_loss.args.entropy_coef=0.1", &format!("algorithm.loss_agg_mode={mode}")])
                .set(format!("algorithm.policy_loss.name={}", if others.contains(&name) { "ppo" } else { name }))
                .set(format!("train.micro_batch_tokens={tokens}"))
                .set_all(settings);
            let trial = if name == "critic" { trial.set(format!("critic.loss_agg_mode={mode}")) } else { trial };
            if name == "dpo" { trial.record().0 } else { trial.replay(&rollouts).0 }
        });
        for replayed in limits {
            assert!(
                replayed.micro_batches.len() > whole.micro_batches.len() && replayed.gradients.len() >= 4,
                "{name}"
            );
            for (gradients, expected) in replayed.gradients.iter().zip(&whole.gradients) {
                assert!(
                    relative_error(gradients, expected) < 1e-4,
                    "{name}, {mode}: {}",
                    relative_error(gradients, expected)
                );
            }
        }
    }
}
