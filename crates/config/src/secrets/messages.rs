//! Takes secrets out of messages. A traceback or a server's reply can repeat one with nothing around it to go by.

use std::collections::BTreeSet;
use std::sync::{PoisonError, RwLock};

use super::recognize::{embedded_secrets, mask};

/// A shorter value would be found all over a message.
const MIN_BYTES: usize = 4;
/// A shorter value, such as `test`, counts only where it is a whole word.
const MIN_BYTES_WITHIN_WORDS: usize = 8;

/// Every secret that this process has been given. Like the log, it belongs to the process and not to one run.
static KNOWN: RwLock<BTreeSet<String>> = RwLock::new(BTreeSet::new());

/// Has [`redact`] hide `secret` from now on.
pub(super) fn remember(secret: &str) {
    // A server that refuses an `Authorization` header may repeat only its token.
    let secret = secret.strip_prefix("Bearer ").unwrap_or(secret);
    if secret.len() >= MIN_BYTES {
        let escaped = secret.escape_debug().to_string();
        KNOWN.write().unwrap_or_else(PoisonError::into_inner).extend([secret.to_owned(), escaped]);
    }
}

/// `text` without the passwords and keys of its URLs, and without any secret that a part has been built with.
pub fn redact(text: &str) -> String {
    let mut secrets = embedded_secrets(text);
    for secret in KNOWN.read().unwrap_or_else(PoisonError::into_inner).iter() {
        for (start, _) in text.match_indices(secret) {
            let end = start + secret.len();
            let is_within_word =
                text[..start].ends_with(char::is_alphanumeric) || text[end..].starts_with(char::is_alphanumeric);
            if secret.len() >= MIN_BYTES_WITHIN_WORDS || !is_within_word {
                secrets.push(start..end);
            }
        }
    }
    mask(text, secrets)
}
