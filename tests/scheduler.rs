//! Continuous batching, against a model that is a hash of what its pages hold.

use std::hash::{DefaultHasher, Hash, Hasher};

use proptest::collection::vec;
use proptest::prelude::*;
use tidepool_config::{Purpose, RandomKey};
use tidepool_rollout::{
    Completions, ConcurrencyLimit, DecodeEstimate, Demand, Draw, EngineLimits, FinishReason, Request, Sampling,
    Scheduler, WindowCache,
};

use crate::support::seeded;

const AMPLE: EngineLimits = EngineLimits {
    decode_slots: 64,
    kv_cache_tokens: 10_000,
    prompt_tokens_per_pass: 10_000,
    usual_longest: 100,
    memory_bytes: None,
};

fn request(index: usize, prompt: Vec<u32>, completions: u64) -> Request {
    let key = RandomKey::new(0, Purpose::Rollout).with(index as u64);
    Request {
        prompt,
        images: Default::default(),
        keys: (0..completions).map(|completion| key.with(completion)).collect(),
    }
}

fn sampling(max_new_tokens: usize, stop_ids: &[u32]) -> Sampling {
    Sampling {
        temperature: 1.0,
        top_k: None,
        top_p: 1.0,
        min_p: 0.0,
        max_new_tokens,
        stop_ids: stop_ids.into(),
        stop_strings: None,
        alternatives: 0,
    }
}

/// The completions, and the number of tokens that each pass computed. `model` sees the context as the cache has it.
fn generate(
    requests: &[Request],
    sampling: &Sampling,
    limits: EngineLimits,
    model: impl Fn(&[u32], f32) -> u32,
) -> (Completions, Vec<usize>) {
    generate_with_cache(requests, sampling, limits, &[], None, model)
}

/// Like [`generate`], and it checks that each token finds its whole window in each of `windows`, and that each
/// sequence finds its own state among any `state_slots`.
fn generate_with_cache(
    requests: &[Request],
    sampling: &Sampling,
    limits: EngineLimits,
    windows: &[WindowCache],
    state_slots: Option<usize>,
    model: impl Fn(&[u32], f32) -> u32,
) -> (Completions, Vec<usize>) {
    let mut scheduler = Scheduler::new(limits, windows).keeping_states(state_slots);
    let mut states: Vec<Vec<u32>> = vec![Vec::new(); state_slots.unwrap_or(0)];
    let sampling = std::sync::Arc::new(sampling.clone());
    let mut window_caches = Vec::from_iter(windows.iter().map(|window| vec![Vec::new(); window.pages]));
    requests.iter().enumerate().for_each(|(number, request)| scheduler.submit(number, request, &sampling));
    let mut groups = Vec::from_iter(requests.iter().map(|request| vec![None; request.keys.len()]));
    // A page's contents depend on every token before it, as real keys and values do.
    let mut cache = vec![Vec::new(); limits.kv_cache_tokens];
    let mut work = Vec::new();
    while let Some(pass) = scheduler.plan() {
        for copy in &pass.state_copies {
            states[copy.to as usize] = copy.from.map_or(Vec::new(), |from| states[from as usize].clone());
        }
        for chunk in &pass.chunks {
            if let Some(slot) = chunk.state_slot {
                states[slot as usize].extend(chunk.tokens);
            }
            for (at, &token) in chunk.positions().zip(chunk.tokens).skip(chunk.filled_tokens) {
                let before = at.checked_sub(1).map_or(Vec::new(), |before| cache[chunk.pages[before] as usize].clone());
                cache[chunk.pages[at] as usize] = [before, vec![token]].concat();
                for (window_cache, pages) in window_caches.iter_mut().zip(&chunk.window_pages) {
                    window_cache[pages[at] as usize].clone_from(&cache[chunk.pages[at] as usize]);
                }
            }
        }
        let mut draws = Vec::new();
        for chunk in &pass.chunks {
            let context = &cache[*chunk.pages.last().unwrap() as usize];
            assert!(chunk.pages.iter().enumerate().all(|(at, &page)| cache[page as usize] == context[..=at]));
            assert_eq!(chunk.state_slot.map(|slot| &states[slot as usize]), state_slots.map(|_| context));
            for ((window, window_cache), pages) in windows.iter().zip(&window_caches).zip(&chunk.window_pages) {
                let mut seen = (chunk.positions().start + 1).saturating_sub(window.window)..context.len();
                assert!(seen.all(|at| window_cache[pages[at] as usize] == context[..=at]));
            }
            draws.extend(chunk.uniforms.iter().map(|&uniform| Draw {
                token: model(context, uniform),
                logprob: -(context.len() as f32),
                entropy: 1.0,
                alternatives: Vec::new(),
            }));
        }
        assert!(draws.len() <= limits.decode_slots);
        work.push(pass.chunks.iter().map(|chunk| chunk.tokens.len()).sum());
        assert!((1..=limits.decode_slots + limits.prompt_tokens_per_pass).contains(work.last().unwrap()));
        for progress in scheduler.apply(draws) {
            groups[progress.request][progress.member] = progress.ended;
        }
    }
    (Completions(groups.into_iter().map(|group| group.into_iter().map(Option::unwrap).collect()).collect()), work)
}

fn hashed(context: &[u32], uniform: f32) -> u32 {
    let mut hasher = DefaultHasher::new();
    context.hash(&mut hasher);
    (hasher.finish() % 9) as u32 + u32::from(uniform < 0.3)
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn completions_do_not_depend_on_batching_or_eviction(
        prompts in vec((vec(0..2_u32, 1..12), 1..7_u64), 1..6),
        (decode_slots, spare_pages, prompt_tokens_per_pass) in (1..20_usize, 0..40_usize, 1..16_usize),
        windows in vec((1..8_usize, 0..12_usize), 0..3),
        (spare_states, system_prompt) in (0..3_usize, prop_oneof![Just(0), 0..20_usize]),
    ) {
        let requests: Vec<_> = prompts.into_iter().enumerate().map(|(index, (prompt, count))| request(index, [vec![5; system_prompt], prompt].concat(), count)).collect();
        let sampling = sampling(10, &[0]);
        let longest = requests.iter().map(|request| request.prompt.len()).max().unwrap();
        let limits = EngineLimits { decode_slots, kv_cache_tokens: longest + 10 + spare_pages, prompt_tokens_per_pass, ..AMPLE };
        let window_cache = |(window, spare)| WindowCache { window, pages: limits.kv_cache_tokens.min(window + prompt_tokens_per_pass + spare) };
        let windows = Vec::from_iter(windows.into_iter().map(window_cache));
        let alone = |request: &Request| {
            let one = |&key| generate(&[Request { keys: vec![key], ..request.clone() }], &sampling, EngineLimits { kv_cache_tokens: 50, ..AMPLE }, hashed);
            request.keys.iter().map(|key| one(key).0.0.remove(0).remove(0)).collect()
        };
        let expected = Completions(requests.iter().map(alone).collect());
        prop_assert_eq!(&generate_with_cache(&requests, &sampling, limits, &windows, None, hashed).0, &expected);
        let state_slots = Some(decode_slots + spare_states);
        prop_assert_eq!(&generate_with_cache(&requests, &sampling, limits, &[], state_slots, hashed).0, &expected);
    }
}

#[test]
fn with_recurrent_states_a_question_is_computed_once_and_a_system_prompt_twice() {
    let requests: Vec<_> =
        (0..6).map(|index| request(index, [vec![1; 100], vec![index as u32 + 2; 5]].concat(), 8)).collect();
    let (_, work) = generate_with_cache(&requests, &sampling(1, &[]), AMPLE, &[], Some(72), |_, _| 9);
    // The second request finds where it parts from the first, and leaves the state there for the others.
    assert_eq!(work, [105 + 100, 5 * 5]);
}

#[test]
fn a_later_turn_continues_from_the_state_that_an_earlier_one_ended_in() {
    let first_turn = request(0, vec![1; 100], 1);
    let second_turn = request(1, [vec![1; 100], vec![9; 3], vec![2; 5]].concat(), 1);
    let one_at_a_time = EngineLimits { decode_slots: 1, ..AMPLE };
    let (_, work) =
        generate_with_cache(&[first_turn, second_turn], &sampling(3, &[]), one_at_a_time, &[], Some(2), |_, _| 9);
    assert_eq!(work, [100, 1, 1, 6, 1, 1]);
}

#[test]
fn a_system_prompt_a_question_and_agreeing_completions_are_computed_once() {
    let requests: Vec<_> =
        (0..4).map(|index| request(index, [vec![1; 100], vec![index as u32 + 2; 5]].concat(), 8)).collect();
    let (_, work) = generate(&requests, &sampling(3, &[]), AMPLE, |_, _| 9);
    assert_eq!(work, [100 + 4 * 5, 4, 4]);
    // Also when the first request has ended before the next one starts.
    let (_, work) = generate(&requests, &sampling(3, &[]), EngineLimits { decode_slots: 8, ..AMPLE }, |_, _| 9);
    assert_eq!(work.iter().sum::<usize>(), 100 + 4 * 5 + 8);
}

#[test]
fn a_window_frees_its_pages_as_it_slides_and_still_shares_a_prompt() {
    let requests =
        Vec::from_iter((0..4).map(|index| request(index, [vec![1; 20], vec![index as u32 + 2]].concat(), 2)));
    let limits = EngineLimits { decode_slots: 8, prompt_tokens_per_pass: 24, ..AMPLE };
    let windows = [WindowCache { window: 4, pages: 8 * 4 + 24 }];
    let model = |_: &[u32], uniform: f32| (uniform * 1e6) as u32;
    // Eight completions of 200 tokens pass through 56 pages, and no token is computed twice.
    let (_, work) = generate_with_cache(&requests, &sampling(200, &[]), limits, &windows, None, model);
    assert_eq!(work.iter().sum::<usize>(), 20 + 4 + 8 * 199);
}

#[test]
fn finished_slots_cost_nothing_and_are_refilled() {
    let requests: Vec<_> = (0..64).map(|index| request(index, vec![index as u32 + 1], 1)).collect();
    let model = |context: &[u32], _| u32::from(context[0] == 1 || context.len() < 16);
    let (_, work) = generate(&requests, &sampling(512, &[0]), AMPLE, model);
    assert_eq!(work, [vec![64; 16], vec![1; 512 - 16]].concat());
    // With 4 slots, the 63 short ones pass through while the long one runs.
    let (_, work) = generate(&requests, &sampling(512, &[0]), EngineLimits { decode_slots: 4, ..AMPLE }, model);
    assert_eq!((work.len(), work.iter().sum::<usize>()), (512, 63 * 16 + 512));
}

#[test]
fn a_stop_id_is_a_stop_wherever_it_falls() {
    use FinishReason::{Length, Stop};
    for (script, length, reason) in
        [([7, 5, 5], 1, Stop), ([5, 8, 5], 2, Stop), ([5, 5, 7], 3, Stop), ([5, 5, 5], 3, Length)]
    {
        let (Completions(groups), _) =
            generate(&[request(0, vec![7], 1)], &sampling(3, &[7, 8]), AMPLE, |context, _| script[context.len() - 1]);
        assert_eq!((&groups[0][0].ids[..], groups[0][0].finish_reason), (&script[..length], reason));
    }
}

#[test]
fn a_cancelled_request_frees_its_slots_and_pages() {
    let mut scheduler = Scheduler::new(EngineLimits { decode_slots: 1, kv_cache_tokens: 12, ..AMPLE }, &[]);
    let sampling = std::sync::Arc::new(sampling(2, &[]));
    (0..3).for_each(|number| scheduler.submit(number, &request(number, vec![number as u32; 10], 1), &sampling));
    for (expected, cancelled) in [(0, [0, 1]), (2, [2, 2])] {
        assert_eq!(scheduler.plan().unwrap().chunks[0].tokens, [expected; 10]);
        scheduler.apply(vec![Draw { token: 9, logprob: 0.0, entropy: 0.0, alternatives: Vec::new() }]);
        cancelled.into_iter().for_each(|number| scheduler.cancel(number));
    }
    assert!(scheduler.is_idle());
}

#[test]
fn a_rounds_estimate_is_close_to_what_the_scheduler_does() {
    const NEW_TOKENS: usize = 96;
    let requests = Vec::from_iter((0..32).map(|index| request(index, vec![index as u32; 12], 8)));
    let demand = Demand::of_groups(&[12; 32], 8, NEW_TOKENS);
    for (decode_slots, kv_cache_tokens, limit) in [
        (256, 30_000, ConcurrencyLimit::Completions),
        (48, 30_000, ConcurrencyLimit::Slots),
        (64, 4_000, ConcurrencyLimit::Cache),
        (64, 2_000, ConcurrencyLimit::Cache),
        (256, 2_000, ConcurrencyLimit::Cache),
    ] {
        let limits = EngineLimits { decode_slots, kv_cache_tokens, ..AMPLE };
        let (_, work) = generate(&requests, &sampling(NEW_TOKENS, &[]), limits, |_, uniform| (uniform * 1e6) as u32);
        let estimate = DecodeEstimate::new(demand, NEW_TOKENS, limits);
        let ratios =
            [estimate.passes / work.len() as f64, estimate.computed_tokens / work.iter().sum::<usize>() as f64];
        eprintln!("{limits:?}: {ratios:.2?}");
        assert!(ratios.iter().all(|ratio| (0.8..1.2).contains(ratio)), "{limits:?}: {ratios:?}");
        assert_eq!(estimate.limit, limit);
    }
}
