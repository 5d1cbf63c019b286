//! Applies `--set PATH=VALUE` to a config's tree.

use anyhow::{bail, ensure};

use crate::setting_path::{Segment, segments};
use crate::tree::{Brackets, Entry, Group, MAX_DEPTH, Node, Origin, Value};

/// Applies one `PATH=VALUE`, creating what is missing on the way. All that it adds has the origin `origin`.
///
/// `PATH?=VALUE` leaves a setting that has a value as it is.
pub(crate) fn apply(root: &mut Node, assignment: &str, origin: Origin) -> anyhow::Result<()> {
    let Some((path, value)) = assignment.split_once('=') else {
        bail!("expected PATH=VALUE, such as `policy.optimizer.lr=1e-5`");
    };
    let keeps_value = path.ends_with('?');
    let path = segments(path.trim_end_matches('?').trim());
    let is_plain = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    ensure!(
        path.len() <= MAX_DEPTH && path.iter().all(|segment| is_plain(segment.as_str())),
        "expected a path such as `rollout.top_p` or `rewards[1].weight` before the `=`"
    );
    let mut node = root;
    for (depth, segment) in path.iter().enumerate() {
        if !matches!(node.value, Value::Group(_)) && !node.is_none() {
            spell_out(node, &path[..depth], segment);
        }
        node = child(node, segment, origin)?;
    }
    if !keeps_value || node.is_none() {
        *node = parse_value(value, origin, path.len());
    }
    Ok(())
}

/// Undoes the short ways to write data sources, so that `next` can be looked for in `node`.
fn spell_out(node: &mut Node, path: &[Segment], next: &Segment) {
    let (brackets, key) = match Vec::from_iter(path.iter().map(Segment::as_str))[..] {
        ["data", "train" | "eval" | "expert"] if node.bare.is_some() && next.index().is_some() => {
            (Brackets::Square, None)
        }
        ["data", "train" | "eval" | "expert", _] => {
            (Brackets::Round, Some(Node::new(Value::Text("path".into()), node.origin)))
        }
        _ => return,
    };
    let entries = vec![Entry { key, node: node.clone() }];
    *node = Node::new(Value::Group(Group { name: None, brackets, entries }), node.origin);
}

fn child<'a>(parent: &'a mut Node, segment: &Segment, origin: Origin) -> anyhow::Result<&'a mut Node> {
    let name = segment.as_str();
    if parent.is_none() {
        let brackets = if segment.index().is_some() { Brackets::Square } else { Brackets::Round };
        *parent = Node::new(Value::Group(Group { name: None, brackets, entries: Vec::new() }), origin);
    }
    let Value::Group(group) = &mut parent.value else {
        bail!("the setting before `{name}` is a single value, with nothing inside it");
    };
    let length = group.entries.len();
    let position = group.position(segment).unwrap_or(length);
    if position == length {
        let key = match segment.index() {
            _ if group.has_keys() => Some(Node::new(Value::Text(name.into()), origin)),
            Some(index) if index == length => None,
            Some(index) => {
                bail!("there is no item {index}: the config gives {length}, counted from 0; set the whole list")
            }
            None => bail!("the setting before `{name}` is a list; choose an item, as in `[0].{name}`"),
        };
        group.entries.push(Entry { key, node: Node::new(Value::Word("None".into()), origin) });
    }
    Ok(&mut group.entries[position].node)
}

/// Reads `text` as RON if it is RON, and otherwise as a string.
fn parse_value(text: &str, origin: Origin, depth: usize) -> Node {
    let value = match Node::parse(text, origin, depth).map(|node| node.value) {
        Ok(value) if text.starts_with("Some(") => return Node::new(value, origin),
        Ok(quoted @ Value::Text(_)) => return Node::new(quoted, origin),
        // What follows the word is no comment: `data//a.jsonl`.
        Ok(Value::Word(word)) if word != text.trim() => Value::Text(text.into()),
        Ok(value) => value,
        Err(_) => Value::Text(text.into()),
    };
    Node { value, origin, bare: Some(text.into()) }
}
