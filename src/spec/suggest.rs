//! Suggests what a misspelt name was meant to be.

use std::collections::BTreeSet;

/// A hint such as "did you mean `a` or `b`?", with up to three of the `known` names, the most similar first.
///
/// This is a heuristic. It allows about one edit for every three characters, and three at most, where swapping two
/// neighbours is one edit. A qualified name also matches by its last part.
pub fn did_you_mean<S: AsRef<str>>(wanted: &str, known: impl IntoIterator<Item = S>) -> Option<String> {
    let allowed = (wanted.len() / 3).clamp(1, 3).min(wanted.len().saturating_sub(1));
    let distance = |form: &str| match form {
        _ if form.len().abs_diff(wanted.len()) > allowed => usize::MAX,
        _ if form.eq_ignore_ascii_case(wanted) => 0,
        _ => strsim::osa_distance(form, wanted),
    };
    let mut near = BTreeSet::new();
    for name in known {
        let name = name.as_ref();
        let edits = distance(name).min(name.rsplit("::").next().map_or(usize::MAX, distance));
        if edits <= allowed && name != wanted {
            near.insert((edits, name.to_owned()));
        }
    }
    let best: Vec<String> = near.into_iter().take(3).map(|(_, name)| name).collect();
    if best.is_empty() { None } else { Some(format!("did you mean `{}`?", best.join("` or `"))) }
}
