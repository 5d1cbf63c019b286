//! The message for a name that is not among the known ones.

/// Says that `name` is no known `kind`, suggests the nearest if one is near, and lists them all.
pub fn unknown_name(kind: &str, name: &str, known: &[&str]) -> String {
    let list = known.iter().map(|known| format!("`{known}`")).collect::<Vec<_>>().join(", ");
    match nearest(name, known) {
        _ if known.is_empty() => format!("unknown {kind} `{name}`; there are none here, so remove it"),
        Some(nearest) => format!("unknown {kind} `{name}`; did you mean `{nearest}`? The choices are {list}"),
        None => format!("unknown {kind} `{name}`; the choices are {list}"),
    }
}

fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    let name = name.to_lowercase();
    let scored = known.iter().map(|&known| {
        let lowercase = known.to_lowercase();
        // Edits catch slips in short names; Jaro-Winkler catches names that were cut short or extended.
        let edits = strsim::damerau_levenshtein(&name, &lowercase);
        let likeness = strsim::jaro_winkler(&name, &lowercase);
        (known, edits, likeness)
    });
    let near = scored.filter(|&(_, edits, likeness)| edits <= 1 || likeness >= 0.8);
    near.max_by(|a, b| (a.1 <= 1).cmp(&(b.1 <= 1)).then(a.2.total_cmp(&b.2))).map(|(known, ..)| known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_only_what_is_near() {
        let known = ["lr", "F32", "temperature", "max_new_tokens", "top_p"];
        for (name, expected) in [
            ("rl", Some("lr")),
            ("fp32", Some("F32")),
            ("temp", Some("temperature")),
            ("max_tokens", Some("max_new_tokens")),
            ("topP", Some("top_p")),
            ("banana", None),
        ] {
            assert_eq!(nearest(name, &known), expected, "{name}");
        }
    }
}
