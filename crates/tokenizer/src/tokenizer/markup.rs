//! Learns a chat template's markup by rendering probes: the tokens that end a turn, and how templated text begins.

use crate::conversation::{Message, Role, channels, reasoning};
use crate::template::{ChatTemplate, Ending, PROBE_ANSWER, PROBE_QUESTION, PROBE_REASONING};

/// How conversations begin in the common templates. Text that begins so was templated for some model.
const COMMON_OPENINGS: [&str; 9] = [
    "<|im_start|>",
    "<|start_header_id|>",
    "<|begin_of_text|><|start_header_id|>",
    "<start_of_turn>",
    "<bos><start_of_turn>",
    "[INST]",
    "<s>[INST]",
    "<|system|>",
    "<|user|>",
];

/// What a chat template writes around its messages.
#[derive(Debug, Default)]
pub(super) struct Markup {
    /// The tokens that close an assistant's turn, and that the model's files do not list as ending a sequence.
    pub unlisted_end_ids: Vec<u32>,
    /// What to end a reply with.
    pub end_of_turn_id: Option<u32>,
    /// Whether a last turn is left open, as in GLM's template, where only the next role's token ends a turn.
    pub leaves_last_turn_open: bool,
    /// If a last turn is left open, the token that ends a turn of tool calls by opening their results.
    pub end_of_calls_id: Option<u32>,
    /// The beginning-of-sequence token, if the template writes it.
    pub leading_bos: Option<String>,
    /// The added tokens with which a conversation begins, after any such token.
    opening_tokens: Vec<String>,
    /// The first word of a conversation, and what leads from a user's turn to the assistant's.
    /// They identify a template whose markup is ordinary text.
    first_word: String,
    assistant_header: String,
}

impl Markup {
    pub fn probe(
        template: &ChatTemplate,
        backend: &tokenizers::Tokenizer,
        bos: Option<&str>,
        listed_end_ids: &[u32],
    ) -> Self {
        let probe = MarkupProbe { template, backend };
        let mut markup = Self::default();
        markup.learn_endings(&probe, listed_end_ids);
        markup.learn_openings(&probe, bos);
        markup
    }

    /// Whether this template has been applied to `text` already.
    pub fn is_templated(&self, text: &str) -> bool {
        let text = text.trim_start();
        let after_bos = self.leading_bos.as_ref().and_then(|bos| text.strip_prefix(bos));
        let starts_with =
            |start: &String| [text, after_bos.unwrap_or(text).trim_start()].iter().any(|text| text.starts_with(start));
        let has_header = !self.assistant_header.is_empty() && text.contains(&self.assistant_header);
        self.opening_tokens.iter().any(starts_with)
            || (has_header && (after_bos.is_some() || starts_with(&self.first_word)))
    }

    fn learn_endings(&mut self, probe: &MarkupProbe<'_>, listed_end_ids: &[u32]) {
        let answer = Message::new(Role::Assistant, PROBE_ANSWER);
        let reasoned = Message { reasoning: Some(PROBE_REASONING.into()), ..answer.clone() };
        // Some templates close the reasoning with the same token as the answer. It cannot end a turn.
        let within_turn = probe.added_tokens(&probe.between(&[question(), reasoned], PROBE_REASONING, PROBE_ANSWER));
        let as_last = probe.added_tokens(&probe.between(&[question(), answer.clone()], PROBE_ANSWER, PROBE_QUESTION));
        let before_user =
            probe.added_tokens(&probe.between(&[question(), answer, question()], PROBE_ANSWER, PROBE_QUESTION));

        let listed = |closing: &[u32]| closing.iter().copied().find(|id| listed_end_ids.contains(id));
        let ends_last = listed(&as_last).or(as_last.iter().copied().find(|id| !within_turn.contains(id)));
        // Only the first token can close the earlier turn. Those after it open the user's.
        let ends_earlier = listed(&before_user)
            .or(ends_last.filter(|id| before_user.contains(id)))
            .or(before_user.first().copied().filter(|id| !within_turn.contains(id)));

        self.end_of_turn_id = ends_last.or(ends_earlier);
        self.leaves_last_turn_open = ends_last.is_none() && ends_earlier.is_some();
        if self.leaves_last_turn_open {
            self.end_of_calls_id = probe.token_before_result();
        }
        let ends_call = probe.backend.token_to_id(channels::CALL).filter(|_| probe.template.dialect().writes_channels);
        let end_ids = [ends_last, ends_earlier, self.end_of_calls_id, ends_call];
        self.unlisted_end_ids = end_ids.into_iter().flatten().filter(|id| !listed_end_ids.contains(id)).collect();
    }

    fn learn_openings(&mut self, probe: &MarkupProbe<'_>, bos: Option<&str>) {
        let plain = probe.render(&[question()]);
        let with_system = probe.render(&[Message::new(Role::System, PROBE_ANSWER), question()]);
        // A token that begins every turn, as in SmolLM2, is markup even if the tokenizer calls it the beginning of a
        // sequence.
        let two_turns = probe.render(&[question(), Message::new(Role::Assistant, PROBE_ANSWER)]);
        let is_leading = |bos: &&str| plain.starts_with(bos) && two_turns.matches(bos).count() == 1;
        self.leading_bos = bos.filter(is_leading).map(Into::into);

        for text in [with_system, plain] {
            let text = text.strip_prefix(self.leading_bos.as_deref().unwrap_or_default()).unwrap_or(&text).trim_start();
            let first_token = probe.added_tokens(text).first().and_then(|&id| probe.backend.id_to_token(id));
            self.opening_tokens.extend(first_token.filter(|token| text.starts_with(token)));
            self.first_word = text.split_whitespace().next().unwrap_or(PROBE_QUESTION).into();
        }
        let turn_opening = probe.template.turn_opening().unwrap_or_default();
        let header_end = [reasoning::OPEN, reasoning::CLOSE].iter().filter_map(|tag| turn_opening.find(tag)).min();
        self.assistant_header = turn_opening[..header_end.unwrap_or(turn_opening.len())].trim_end().into();
    }
}

/// Whether `text` is a conversation written out for another model, or a transcript as in HH-RLHF.
pub(super) fn is_written_out(text: &str) -> bool {
    // A question about a dialogue may begin with `Human:` too. It has no blank lines before that, and ends otherwise.
    let is_whole_transcript = text.starts_with("\n\nHuman:") && text.contains("\n\nAssistant:");
    let text = text.trim();
    let is_transcript = is_whole_transcript || (text.starts_with("Human:") && text.ends_with("\n\nAssistant:"));
    is_transcript || COMMON_OPENINGS.iter().any(|opening| text.starts_with(opening))
}

struct MarkupProbe<'a> {
    template: &'a ChatTemplate,
    backend: &'a tokenizers::Tokenizer,
}

impl MarkupProbe<'_> {
    /// The text of `messages`, which is empty if the template fails.
    fn render(&self, messages: &[Message]) -> String {
        self.template.render(messages, Ending::Closed).unwrap_or_default()
    }

    /// What the template writes from `start` up to `end`, or else up to the end of the text.
    fn between(&self, messages: &[Message], start: &str, end: &str) -> String {
        let text = self.render(messages);
        let rest = text.split_once(start).map_or("", |(_, rest)| rest);
        rest.split_once(end).map_or(rest, |(between, _)| between).into()
    }

    /// The added token that comes straight after an assistant's words when a tool's result follows them.
    fn token_before_result(&self) -> Option<u32> {
        let answer = Message::new(Role::Assistant, PROBE_ANSWER);
        let result = Message::new(Role::Tool, PROBE_QUESTION);
        let text = self.between(&[question(), answer, result], PROBE_ANSWER, PROBE_QUESTION);
        let first_id = *self.added_tokens(&text).first()?;
        text.trim_start().starts_with(&self.backend.id_to_token(first_id)?).then_some(first_id)
    }

    fn added_tokens(&self, text: &str) -> Vec<u32> {
        let ids = self.backend.encode_fast(text, false).map(|encoding| encoding.get_ids().to_vec()).unwrap_or_default();
        // An unknown word may be given the id of an added token, which the text does not spell.
        let is_spelt = |id| self.backend.id_to_token(id).is_some_and(|token| text.contains(&token));
        ids.into_iter().filter(|&id| is_markup_token(self.backend, id) && is_spelt(id)).collect()
    }
}

/// Whether `id` is an added token. Runs of white space, which some tokenizers add, do not count.
pub(super) fn is_markup_token(backend: &tokenizers::Tokenizer, id: u32) -> bool {
    let added = backend.get_added_vocabulary().get_added_tokens_decoder();
    added.get(&id).is_some_and(|token| !token.content.trim().is_empty())
}

fn question() -> Message {
    Message::new(Role::User, PROBE_QUESTION)
}
