//! What the config says about a file, which helps a reader where the file is ambiguous.

use encoding_rs::Encoding;

use super::columns::folded;

/// What a reader knows of a file before it reads it.
pub(crate) struct Hints<'a> {
    /// The encoding of a text file that has no byte-order mark.
    pub encoding: Option<&'static Encoding>,
    /// The columns that hold prompts or responses, in lower case.
    pub text_columns: &'a [String],
    /// The columns that hold answers, in lower case.
    pub answer_columns: &'a [String],
}

impl Hints<'_> {
    /// Whether `column` holds a prompt, a response or an answer.
    pub fn knows(&self, column: &str) -> bool {
        self.text_columns.iter().chain(self.answer_columns).any(|known| *known == folded(column))
    }
}
