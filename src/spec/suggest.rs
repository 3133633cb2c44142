//! Finds what a misspelt name was meant to be.

/// The known names that `wanted` is most likely a misspelling of, best first.
fn near_names<S: AsRef<str>>(wanted: &str, known: impl IntoIterator<Item = S>) -> Vec<String> {
    let allowed = (wanted.len() / 3).clamp(1, 3).min(wanted.len().saturating_sub(1));
    let mut near: Vec<(usize, String)> = Vec::new();
    for name in known {
        let name = name.as_ref();
        let last = name.rsplit("::").next().unwrap_or(name);
        let distance = [name, last]
            .into_iter()
            .filter(|form| form.len().abs_diff(wanted.len()) <= allowed)
            .map(
                |form| if form.eq_ignore_ascii_case(wanted) { 0 } else { strsim::osa_distance(form, wanted) },
            )
            .min();
        near.extend(distance.filter(|&d| d <= allowed && name != wanted).map(|d| (d, name.to_owned())));
    }
    near.sort();
    near.dedup();
    near.into_iter().take(3).map(|(_, name)| name).collect()
}

/// "did you mean `a` or `b`?", if anything is near.
pub fn did_you_mean<S: AsRef<str>>(wanted: &str, known: impl IntoIterator<Item = S>) -> Option<String> {
    let near = near_names(wanted, known);
    (!near.is_empty()).then(|| format!("did you mean `{}`?", near.join("` or `")))
}
