//! Feeds an engine with a round's prompts, and collects their completions.

use anyhow::Result;
use tidepool_api::device::StageContext;
use tidepool_api::generation::{Completer, Completions, Ended, Request};

use super::round::{Generated, GenerationRound, Groups};

impl GenerationRound {
    pub(super) fn generate(&self, engine: &mut dyn Completer, context: &StageContext<'_>) -> Result<Generated> {
        match (&self.episode_runner, &self.agent_runner) {
            (Some(episode_runner), _) => episode_runner.play(self, engine, context),
            (_, Some(agent_runner)) => agent_runner.play(self, engine, context),
            (None, None) => self.complete(engine, context),
        }
    }

    /// The request for all the completions of `group`.
    pub fn request(&self, group: usize) -> Request {
        let keys = (0..self.group_size as u64).map(|member| self.keys[group].0.with(member)).collect();
        let prompt = &self.prompts.0[group];
        Request { prompt: prompt.ids.clone(), images: prompt.images.clone(), keys }
    }

    fn complete(&self, engine: &mut dyn Completer, context: &StageContext<'_>) -> Result<Generated> {
        for &group in &self.own {
            engine.submit(group, &self.request(group), &self.sampling)?;
        }
        let mut groups = Groups::new(self);
        while !engine.is_idle() && !self.is_cut_short() {
            context.keep_going()?;
            for Ended { request, member, completion } in engine.collect()? {
                if let Some((group, listener)) = groups.add(request, member, completion).zip(self.listener.as_ref()) {
                    listener.0(request, group, &[]);
                }
            }
        }
        Ok(Generated(Completions(groups.whole), None))
    }
}
