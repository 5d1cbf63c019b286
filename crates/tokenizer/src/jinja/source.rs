//! Makes the source of a template safe to compile, and adds the checks that keep its values small while it runs.

use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Error, ErrorKind};

/// The names under which an environment has the checks of `limits`.
pub(super) const CHECKED: &str = "tidepool_checked";
pub(super) const CHECKED_ATTRIBUTE: &str = "tidepool_checked_attribute";

/// The longest published templates have about 20 KiB.
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// minijinja limits nested brackets and blocks, but it also recurses for each link of a chain, as in `a + b + c`.
const MAX_CHAIN: usize = 2000;
/// The words in a tag that cannot be the name of a variable.
const KEYWORDS: [&str; 8] = ["and", "or", "not", "in", "is", "if", "else", "recursive"];

/// The tokens between `{%` and `%}`, or between `{{` and `}}`.
struct Tag<'a> {
    is_statement: bool,
    tokens: Vec<(Token<'a>, Span)>,
}

/// `source`, with a check wherever a value can be fed back into itself. Lines and white space stay as they are.
pub(super) fn guarded(source: &str, syntax: SyntaxConfig) -> Result<String, Error> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(invalid(format!("it is over the limit of {} MiB", MAX_SOURCE_BYTES >> 20)));
    }
    let tags = tags(source, syntax);
    check_chains(&tags)?;
    tags.iter().try_for_each(Tag::refuse_filtered_attribute)?;
    let mut guarded = String::new();
    let mut copied = 0;
    for (offset, insertion) in tags.iter().flat_map(Tag::insertions) {
        guarded += &source[copied..offset];
        guarded += &insertion;
        copied = offset;
    }
    Ok(guarded + &source[copied..])
}

/// The tags up to the first mistake, which the parser then reports.
fn tags(source: &str, syntax: SyntaxConfig) -> Vec<Tag<'_>> {
    let mut tags = Vec::new();
    for (token, span) in tokenize(source, false, syntax).map_while(Result::ok) {
        match (token, tags.last_mut()) {
            (Token::BlockStart, _) => tags.push(Tag { is_statement: true, tokens: Vec::new() }),
            (Token::VariableStart, _) => tags.push(Tag { is_statement: false, tokens: Vec::new() }),
            (Token::TemplateData(_) | Token::BlockEnd | Token::VariableEnd, _) | (_, None) => {}
            (token, Some(tag)) => tag.tokens.push((token, span)),
        }
    }
    tags
}

fn check_chains(tags: &[Tag<'_>]) -> Result<(), Error> {
    if tags.iter().filter(|tag| tag.keyword() == Some("elif")).count() > MAX_CHAIN {
        return Err(invalid(format!("it is over the limit of {MAX_CHAIN} `elif` branches")));
    }
    for tag in tags {
        // A long table of constants nests nothing.
        let is_constant = |token: &Token<'_>| {
            matches!(token, Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Comma | Token::Colon)
        };
        if let Some((_, span)) = tag.tokens.iter().filter(|(token, _)| !is_constant(token)).nth(MAX_CHAIN) {
            let line = span.start_line;
            return Err(invalid(format!("a tag on line {line} is over the limit of {MAX_CHAIN} names and operators")));
        }
    }
    Ok(())
}

fn invalid(problem: String) -> Error {
    Error::new(ErrorKind::SyntaxError, problem)
}

impl<'a> Tag<'a> {
    /// The word that starts a statement.
    fn keyword(&self) -> Option<&'a str> {
        match self.tokens.first() {
            Some(&(Token::Ident(word), _)) if self.is_statement => Some(word),
            _ => None,
        }
    }

    /// The texts to add to this tag, each with its offset in the source.
    fn insertions(&self) -> Vec<(usize, String)> {
        let Some((_, last_span)) = self.tokens.last() else { return Vec::new() };
        let end = last_span.end_offset as usize;
        match self.keyword() {
            Some("set") => self.check_of_assignment(end).into_iter().flatten().collect(),
            Some("macro" | "with" | "call") => vec![(end, check_of_names(&self.tokens[1..]))],
            Some("for") => {
                let ends_target = |(token, _): &(Token<'_>, Span)| matches!(token, Token::Ident("in"));
                let target = self.tokens[1..].split(ends_target).next().unwrap_or_default();
                vec![(end, check_of_names(target))]
            }
            _ => Vec::new(),
        }
    }

    /// Makes `set a = b` into `set a = checked((b))`. A `set` block has no `=` after its target, and is left as it is.
    fn check_of_assignment(&self, end: usize) -> Option<[(usize, String); 2]> {
        let ends_target = |(token, _): &(Token<'_>, Span)| matches!(token, Token::Assign | Token::Pipe);
        let (target, rest) = self.tokens.split_at(self.tokens.iter().position(ends_target)?);
        let [(Token::Assign, equals_sign), _, ..] = rest else { return None };
        let sets_attribute = target.iter().any(|(token, _)| matches!(token, Token::Dot));
        let check = if sets_attribute { CHECKED_ATTRIBUTE } else { CHECKED };
        Some([(equals_sign.end_offset as usize, format!(" {check}((")), (end, "))".into())])
    }

    /// The filter of a `set` block can give any value, and no check can be put between it and the attribute.
    fn refuse_filtered_attribute(&self) -> Result<(), Error> {
        let mut marks =
            self.tokens.iter().filter(|(token, _)| matches!(token, Token::Dot | Token::Pipe | Token::Assign));
        match (self.keyword(), marks.next(), marks.find(|(token, _)| !matches!(token, Token::Dot))) {
            (Some("set"), Some((Token::Dot, _)), Some((Token::Pipe, span))) => Err(invalid(format!(
                "line {} sets an attribute from a filtered block, by which a namespace could hold itself",
                span.start_line
            ))),
            _ => Ok(()),
        }
    }
}

/// A statement to follow that of `tokens`, which checks the variables that they may have set.
fn check_of_names(tokens: &[(Token<'_>, Span)]) -> String {
    let names = tokens.iter().filter_map(|(token, _)| match token {
        Token::Ident(name) if !KEYWORDS.contains(name) => Some(*name),
        _ => None,
    });
    format!(" %}}{{% do {CHECKED}([{}])", Vec::from_iter(names).join(", "))
}
