//! The dialect of Jinja in which transformers renders chat templates.

mod limits;
mod source;
mod tojson;

use std::thread;

use jiff::ZonedDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::Regex;
use serde_json::Map;
use tidepool_quote::shorten_message;

pub(crate) use self::limits::is_over_limit;
use self::limits::{LimitedOutput, check_value, root_cause};

/// The template's name. It has no extension, so minijinja applies no HTML escaping.
const NAME: &str = "chat";
/// A stack on which the compiler can recurse through the longest chains that `source` allows.
const COMPILER_STACK_BYTES: usize = 64 << 20;

/// A compiled template.
pub struct Template(Environment<'static>);

impl Template {
    /// `strftime_now` gives `date`, or else the moment of rendering.
    pub fn compile(text: &str, date: Option<ZonedDateTime>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", move |format: &str| strftime(format, date.as_ref()));
        environment.add_filter("tojson", tojson::tojson);
        // These three follow Python where minijinja does not, in ways that published templates depend on.
        environment.add_filter("length", length);
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
        });
        environment.add_function(source::CHECKED, limits::checked);
        environment.add_function(source::CHECKED_ATTRIBUTE, limits::checked_attribute);
        environment.set_formatter(|output, state, value| {
            check_value(state, value)?;
            minijinja::escape_formatter(output, state, value)
        });

        // Jinja reads every line ending as `\n`.
        let text = without_generation_tags(&text.replace("\r\n", "\n"));
        let text = source::guarded(&text, environment.syntax().clone())?;
        with_large_stack(|| environment.add_template_owned(NAME, text))?;
        Ok(Self(environment))
    }

    /// A template in which a variable that is not there is an error, and whose last line ending stays.
    ///
    /// Its date is fixed, so that a row gives the same prompt each time that it is read.
    pub fn compile_strict(text: &str) -> Result<Self, Error> {
        let mut template = Self::compile(&format!("{text}{{{{ '' }}}}"), Some(ZonedDateTime::now()))?;
        template.0.set_undefined_behavior(minijinja::UndefinedBehavior::SemiStrict);
        Ok(template)
    }

    /// The text that it makes of `variables`, within the limits on work and size.
    pub fn render(&self, variables: &Map<String, serde_json::Value>) -> Result<String, Error> {
        let mut environment = self.0.clone();
        environment.set_fuel(Some(limits::fuel_for(variables)));
        let mut output = LimitedOutput::default();
        let outcome = environment.get_template(NAME)?.render_captured_to(Serde(variables), &mut output).map(drop);
        output.finish(outcome)
    }
}

fn with_large_stack(compile: impl FnOnce() -> Result<(), Error> + Send) -> Result<(), Error> {
    thread::scope(|scope| {
        let compiler = thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
        let compiler = compiler.map_err(|error| {
            Error::new(ErrorKind::InvalidOperation, format!("no thread could be started to compile it: {error}"))
        })?;
        compiler.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Whether `name` is a whole word in the `source` of a template.
pub fn mentions(source: &str, name: &str) -> bool {
    source.split(|character: char| !character.is_alphanumeric() && character != '_').any(|word| word == name)
}

/// The cause and line of `error`.
pub fn describe(error: &Error) -> String {
    let error = root_cause(error);
    let cause = match error.detail() {
        Some(detail) => shorten_message(detail),
        None if is_over_limit(error) => {
            "it is over the limit on work, as an endless loop or an ever longer text is".into()
        }
        None => error.kind().to_string(),
    };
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
    fn the_added_checks_change_no_output() {
        for (text, expected) in [
            ("a\n  {%- set x, y = 1, [2][0:] -%}\n {{ x }}{{ y }}{%set z=absent%}{{ z is defined }}", "a1[2]False"),
            ("{% set ns = namespace(a=[]) %}\n{% set ns.a = ns.a + [1] if true else 2 %}\n{{ ns.a }}", "[1]"),
            (
                "{% set x | replace('a', 'b') %}a{% endset %}{{ x }}{% raw %}{% set a = b %}{% endraw %}",
                "b{% set a = b %}",
            ),
            ("{% macro f(a, b=none if 1 else 2) %}\n {{ a }}\n{% endmacro %}\n{{ f(1) }}", " 1\n"),
            ("{% for x in [[1], 2] recursive -%} {{ loop(x) if x is sequence else x }}{% endfor %}", "12"),
            ("{% with a = 1 +%}\n{{ a }}{% endwith %}", "\n1"),
        ] {
            assert_eq!(render(text), expected, "{text}");
        }
    }

    #[test]
    fn the_longest_chains_that_are_allowed_compile() {
        let branches = "{% elif false %}".repeat(2000);
        for (expression, expected) in [
            ("-".repeat(1998) + "1", "1"),
            ("1 + ".repeat(1999) + "1", "2000"),
            ("1".to_owned() + &"|abs".repeat(999), "1"),
        ] {
            let text = format!("{{% if false %}}{branches}{{% else %}}{{{{ {expression} }}}}{{% endif %}}");
            assert_eq!(render(&text), expected);
        }
    }

    #[test]
    fn the_deepest_calls_and_values_fit_the_stack_of_any_thread() {
        let deep_value = "{% set ns = namespace(a=1) %}{% for _ in range(190) %}{% set ns.a = [ns.a] %}{% endfor %}";
        let endless_calls = "{% macro f(a) %}{{ a }}{{ a | tojson }}{{ f(a) }}{% endmacro %}{{ f(ns.a) }}";
        let error = Template::compile(&[deep_value, endless_calls].concat(), None).unwrap().render(&Map::new());
        assert_eq!(describe(&error.unwrap_err()), "recursion limit exceeded (line 1)");
    }

    #[test]
    fn a_template_may_go_over_a_long_conversation_once_for_each_message() {
        let text = "{% set ns = namespace(text='', later=0) %}{% for message in messages %}\
            {% for other in messages[loop.index:] if other.role == 'user' %}{% set ns.later = ns.later + 1 %}{% endfor %}\
            {% set ns.text = ns.text ~ message.content %}{% endfor %}{{ ns.later }} {{ ns.text | length }}";
        let variables = json!({"messages": vec![json!({"role": "user", "content": "word ".repeat(200)}); 500]});
        let rendered = Template::compile(text, None).unwrap().render(variables.as_object().unwrap());
        assert_eq!(rendered.unwrap(), "124750 500000");
    }

    #[test]
    fn knows_the_date() {
        let date = render("{{ strftime_now('%d %b %Y') }}");
        assert!(Regex::new(r"^\d\d [A-Z][a-z]{2} \d{4}$").unwrap().is_match(&date), "{date}");
    }
}
