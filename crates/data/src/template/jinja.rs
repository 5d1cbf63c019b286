//! The dialect of Jinja in which transformers renders chat templates.

use jiff::ZonedDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::Regex;
use serde_json::Map;

use crate::python_json;
use crate::quote::shorten_message;

/// With no extension, the name selects no HTML escaping.
const NAME: &str = "chat";

pub(crate) struct Template(Environment<'static>);

impl Template {
    /// `strftime_now` gives `date`, or else the moment of rendering.
    pub fn compile(text: &str, date: Option<ZonedDateTime>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", move |format: &str| strftime(format, date.as_ref()));
        environment.add_filter("tojson", python_json::tojson);
        // These three follow Python where minijinja does not, in ways that published templates depend on.
        environment.add_filter("length", length);
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
        });
        // Jinja reads every line ending as `\n`.
        environment.add_template_owned(NAME, without_generation_tags(&text.replace("\r\n", "\n")))?;
        Ok(Self(environment))
    }

    /// A template in which a variable that is not there is an error, and whose last line ending stays.
    pub fn compile_strict(text: &str) -> Result<Self, Error> {
        let mut template = Self::compile(&format!("{text}{{{{ '' }}}}"), None)?;
        template.0.set_undefined_behavior(minijinja::UndefinedBehavior::SemiStrict);
        Ok(template)
    }

    pub fn render(&self, variables: &Map<String, serde_json::Value>) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(Serde(variables))
    }
}

/// Whether `name` is a whole word in the `source` of a template.
pub(crate) fn mentions(source: &str, name: &str) -> bool {
    source.split(|character: char| !character.is_alphanumeric() && character != '_').any(|word| word == name)
}

/// The cause and line of `error`.
pub(crate) fn describe(error: &Error) -> String {
    let cause = shorten_message(&error.detail().map_or_else(|| error.kind().to_string(), str::to_owned));
    match error.line() {
        Some(line) => format!("{cause} (line {line})"),
        None => cause,
    }
}

/// `{% generation %}` only marks the assistant's text. It becomes a block that is always taken, so that the whitespace
/// around it is trimmed in the same way.
fn without_generation_tags(text: &str) -> String {
    let tag = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("the pattern is valid");
    let replacement = |found: &regex::Captures| {
        format!("{}{}{}", &found[1], if found.get(2).is_some() { "endif" } else { "if true" }, &found[3])
    };
    tag.replace_all(text, replacement).into_owned()
}

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message.to_string()))
}

fn strftime(format: &str, date: Option<&ZonedDateTime>) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, date.unwrap_or(&ZonedDateTime::now()))
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

fn length(value: &Value) -> Result<usize, Error> {
    if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(text: &str) -> String {
        let variables =
            json!({"text": " <a>|b ", "tools": null, "call": {"z": [1, 2.0, 1e-7], "a": "<é😀\n", "e": {}}});
        Template::compile(text, None).unwrap().render(variables.as_object().unwrap()).unwrap()
    }

    #[test]
    fn renders_as_python_does() {
        for (text, expected) in [
            ("  {% if true %}\r\n{{ text }}\r\n  {% endif %}\r\nend\r\n", " <a>|b \nend"),
            ("a {%- generation -%} b\n  {% endgeneration %}\nc", "ab\nc"),
            ("{{ text.strip().split('|')[-1] }} {{ text.startswith(' <') }}", "b True"),
            ("{% for n in [1, 2, 3][::-1] %}{% if n == 1 %}{% break %}{% endif %}{{ n }}{% endfor %}", "32"),
            ("{{ tools is iterable }} {{ text is sequence }} {{ absent | length }}", "False True 0"),
            ("{{ call | tojson }}", r#"{"z": [1, 2.0, 1e-07], "a": "<é😀\n", "e": {}}"#),
            (
                "{{ call | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
                r#"{"a":"<\u00e9\ud83d\ude00\n","e":{},"z":[1,2.0,1e-07]}"#,
            ),
            (
                "{{ {'a': [true, none], 'b': []} | tojson(indent=1) }}",
                "{\n \"a\": [\n  true,\n  null\n ],\n \"b\": []\n}",
            ),
        ] {
            assert_eq!(render(text), expected, "{text}");
        }
    }

    #[test]
    fn knows_the_date() {
        let date = render("{{ strftime_now('%d %b %Y') }}");
        assert!(Regex::new(r"^\d\d [A-Z][a-z]{2} \d{4}$").unwrap().is_match(&date), "{date}");
    }
}
