//! Tells a secret from an ordinary value, by the name of its setting and by its form.

use std::ops::Range;
use std::sync::LazyLock;

use regex::{Captures, Regex};

/// What stands in place of a secret.
pub(crate) const MASK: &str = "<hidden-secret>";

const PASSWORD_ENDINGS: &str = "password passwd passphrase pwd";
const SECRET_ENDINGS: &str = "secret secrets credential credentials auth authorization cookie webhook webhookurl";
/// The setting says where a secret is kept, and holds none.
const LOCATION_ENDINGS: &str = "env file path";
/// Before "key" or "token", these words name a credential.
const SECRET_QUALIFIERS: &str = "api access secret private auth bearer refresh client subscription license signing \
                                 encryption hf github openai anthropic wandb";
/// Before "key" or "token", these words name a column or an entry of a vocabulary.
const HARMLESS_QUALIFIERS: &str = "answer solution truth prompt question response completion message messages text \
                                   input output label target reward score source data column group sort cache \
                                   bos eos eot pad unk sep cls mask stop start end think special";
/// How the keys of well-known services begin.
const KEY_PREFIXES: [&str; 6] = ["sk-", "hf_", "ghp_", "github_pat_", "xoxb-", "AIza"];
const MIN_PREFIXED_KEY_BYTES: usize = 20;
const MIN_KEY_BYTES: usize = 6;
const MAX_WORD_BYTES: usize = 15;

/// A URL's password. It may hold an unescaped `/`, but digits before a `/` are a port.
static URL_PASSWORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"://[^\s/:@\[]*:([^\s/]+|\d*[^\s@\d/][^\s@]*)@"));
/// A user name with no password is how many services take a token.
static URL_TOKEN: LazyLock<Regex> = LazyLock::new(|| pattern(r"https?://([^\s/:@]+):?@"));
/// A parameter of a URL's query or of a connection string, with the character before it.
static PARAMETER: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(^|[?&;\s])([\w-]+)=([^\s&;#"'`]+)"#));
/// A word of a name in snake case, camel case or capitals.
static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"[A-Z]?[a-z]+|[A-Z]+"));
/// The end of a name such as `answer_v2`.
static VERSION: LazyLock<Regex> = LazyLock::new(|| pattern(r"^v\d{1,2}$"));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// What the name of a setting says of its value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Secrecy {
    /// As with `max_tokens` or `answer_key`.
    Harmless,
    /// As with `judge_key`, which may be a credential or a column. The value decides.
    Ambiguous,
    /// As with `api_key`. Any text is a secret.
    Secret,
    /// A number is one too.
    Password,
}

impl Secrecy {
    /// The secrecy of the setting `name`, inside a setting whose secrecy is `self`.
    pub fn of_field(self, name: &str) -> Self {
        let letters = name.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphabetic(), "");
        if ends_with_any(&letters, LOCATION_ENDINGS) {
            return Self::Harmless;
        }
        if ends_with_any(&letters, PASSWORD_ENDINGS) {
            return Self::Password;
        }
        if matches!(self, Self::Secret | Self::Password)
            || letters == "token"
            || ends_with_any(&letters, SECRET_ENDINGS)
        {
            return Self::Secret;
        }
        let qualifier = ["key", "keys", "token", "tokens", "pass"].iter().find_map(|noun| letters.strip_suffix(noun));
        match qualifier {
            Some(qualifier) if ends_with_any(qualifier, SECRET_QUALIFIERS) => Self::Secret,
            Some(qualifier) if !is_harmless_qualifier(name, qualifier) && !letters.ends_with("tokens") => {
                Self::Ambiguous
            }
            _ => Self::Harmless,
        }
    }

    /// The parts of `text`, a value of such a setting, that are secret.
    pub fn secrets_in(self, text: &str) -> Vec<Range<usize>> {
        let is_markup = text.starts_with('<') && text.ends_with('>');
        let is_secret = match self {
            Self::Password => true,
            Self::Secret => !is_markup,
            Self::Ambiguous => looks_random(text) || has_key_prefix(text),
            Self::Harmless => has_key_prefix(text),
        };
        let whole = 0..text.len();
        if is_secret && !text.is_empty() { Vec::from([whole]) } else { embedded_secrets(text) }
    }
}

fn ends_with_any(text: &str, endings: &str) -> bool {
    endings.split_whitespace().any(|ending| text.ends_with(ending))
}

/// Whether `qualifier`, the letters of `name` before its noun, ends with a whole word that is harmless. The `end` of
/// `backend_token` is not one.
fn is_harmless_qualifier(name: &str, qualifier: &str) -> bool {
    let word_before_noun = WORD.find_iter(name).collect::<Vec<_>>().into_iter().nth_back(1);
    let is_it = |harmless: &str| {
        harmless == qualifier || word_before_noun.is_some_and(|word| word.as_str().eq_ignore_ascii_case(harmless))
    };
    HARMLESS_QUALIFIERS.split_whitespace().any(is_it)
}

/// Whether `text` is neither a phrase, nor markup, nor a name such as `reward_model.ground_truth`.
fn looks_random(text: &str) -> bool {
    let is_word = |word: &str| word.len() <= MAX_WORD_BYTES && word.chars().all(char::is_alphabetic);
    text.len() >= MIN_KEY_BYTES
        && !text.contains(char::is_whitespace)
        && !text.starts_with(['<', '['])
        && !text.split(['_', '.', '-']).all(|word| is_word(word) || VERSION.is_match(word))
}

fn has_key_prefix(text: &str) -> bool {
    let is_key = text.len() >= MIN_PREFIXED_KEY_BYTES
        && KEY_PREFIXES.iter().any(|prefix| text.starts_with(prefix))
        && !text.contains(['/', '.']);
    let key = text.strip_prefix("Bearer ").or(is_key.then_some(text));
    key.is_some_and(looks_random)
}

/// The passwords and keys in any URLs and connection strings of `text`.
pub(super) fn embedded_secrets(text: &str) -> Vec<Range<usize>> {
    let user_info = URL_PASSWORD.captures_iter(text).chain(URL_TOKEN.captures_iter(text));
    let parameters = PARAMETER.captures_iter(text).filter(is_secret_parameter);
    let secrets = user_info.filter_map(|found| found.get(1)).chain(parameters.filter_map(|found| found.get(3)));
    secrets.map(|secret| secret.range()).collect()
}

fn is_secret_parameter(found: &Captures<'_>) -> bool {
    let (_, [separator, name, value]) = found.extract();
    let secrecy = Secrecy::Harmless.of_field(name);
    if separator.trim().is_empty() {
        // Outside a URL this may be prose or a pattern, so only a name that leaves no doubt counts.
        return secrecy == Secrecy::Password || (secrecy == Secrecy::Secret && looks_random(value));
    }
    let name = name.to_ascii_lowercase();
    let is_usual_in_urls = ["key", "sig"].contains(&name.as_str()) || name.ends_with("signature");
    match secrecy {
        Secrecy::Secret | Secrecy::Password => true,
        Secrecy::Ambiguous => is_usual_in_urls || looks_random(value),
        Secrecy::Harmless => is_usual_in_urls,
    }
}

/// `text` with a mask in place of each of `secrets`, which may overlap.
pub(super) fn mask(text: &str, mut secrets: Vec<Range<usize>>) -> String {
    secrets.sort_by_key(|secret| secret.start);
    let mut masked = String::new();
    let mut copied = 0;
    for secret in secrets {
        if secret.start >= copied {
            masked += &text[copied..secret.start];
            masked += MASK;
        }
        copied = copied.max(secret.end);
    }
    masked + &text[copied..]
}

/// Whether `text`, a piece of a config that need not be valid, may hold a secret, so that no message should quote it.
pub(crate) fn mentions_secret(text: &str) -> bool {
    let mut words = text.split(|c: char| !c.is_alphanumeric() && !"_-".contains(c));
    let is_telling = |word| Secrecy::Harmless.of_field(word) != Secrecy::Harmless || has_key_prefix(word);
    words.any(is_telling) || !embedded_secrets(text).is_empty()
}
