//! Puts a round together from the groups that each rank has generated and scored.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tidepool_api::generation::Completion;
use tidepool_api::images::{ImageTable, PlacedImages};

use super::round::Round;
use crate::distributed::ranks::peers::Peers;
use crate::pipeline::episode::{Episode, Episodes};
use crate::pipeline::experience::{Completions, ScoredCompletion};
use crate::pipeline::partial::LeftOver;

/// Each group's scores, or why the user's code should stop the run.
pub(super) type RoundScores = Result<Vec<Vec<ScoredCompletion>>, String>;

/// One rank's groups. The others' are empty.
#[derive(Serialize, Deserialize)]
struct Part {
    completions: Vec<Vec<Completion>>,
    episodes: Option<Vec<Vec<Episode>>>,
    left_over: Option<Vec<Vec<Completion>>>,
    /// The images of the episodes.
    images: ImageTable,
    scores: RoundScores,
}

/// The whole round, or None if the ranks abandon it.
pub(super) fn complete(peers: &Peers, round: &Round, scores: RoundScores) -> Result<Option<(Round, RoundScores)>> {
    let mut episodes = round.episodes.as_ref().map(|episodes| episodes.0.to_vec());
    let images = ImageTable::take(images_in(&mut episodes));
    let own = round.is_scored_here.then(|| Part {
        completions: round.completions.0.clone(),
        episodes,
        left_over: round.left_over.clone().map(|left_over| left_over.0),
        images,
        scores,
    });
    let Some(parts) = peers.share_round(own, !round.experience.is_ahead)? else { return Ok(None) };
    let count = round.completions.0.len();
    let mut completions = vec![Vec::new(); count];
    let mut episodes = None;
    let mut left_over = None;
    let mut scores = Ok(vec![Vec::new(); count]);
    for mut part in parts.into_iter().flatten() {
        part.images.give_back(images_in(&mut part.episodes))?;
        fill(&mut completions, part.completions);
        fill_optional(&mut episodes, part.episodes);
        fill_optional(&mut left_over, part.left_over);
        scores = scores.and_then(|mut all: Vec<_>| part.scores.map(|part| fill(&mut all, part)).map(|()| all));
    }
    let completions = Completions(completions);
    let episodes = episodes.map(|all| Episodes(all.into()));
    let left_over = left_over.map(LeftOver);
    Ok(Some((Round { completions, episodes, left_over, ..round.clone() }, scores)))
}

fn images_in(episodes: &mut Option<Vec<Vec<Episode>>>) -> impl Iterator<Item = &mut PlacedImages> {
    episodes.iter_mut().flatten().flatten().flat_map(Episode::all_images)
}

fn fill<T>(whole: &mut [Vec<T>], part: Vec<Vec<T>>) {
    whole.iter_mut().zip(part).for_each(|(group, members)| group.extend(members));
}

fn fill_optional<T: Clone>(whole: &mut Option<Vec<Vec<T>>>, part: Option<Vec<Vec<T>>>) {
    if let Some(part) = part {
        fill(whole.get_or_insert_with(|| vec![Vec::new(); part.len()]), part);
    }
}
