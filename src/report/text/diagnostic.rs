//! Errors and warnings, with a caret under the fault.

use super::Style;
use crate::model::{Error, Source, Span, printable};

/// How much of a long line is shown on each side of the fault.
const CONTEXT: usize = 60;

fn excerpt(source: &Source, span: Span, style: Style) -> String {
    let shown = |text: &str| printable(&text.replace('\t', " ")).into_owned();
    let before = shown(source.slice(Span::new(0, span.start)).rsplit('\n').next().unwrap_or_default());
    let rest = source.slice(Span::new(span.start, source.text.len())).lines().next().unwrap_or_default();
    let (fault, after) = rest.split_at_checked(span.end.saturating_sub(span.start)).unwrap_or((rest, ""));
    let skipped = before.chars().count().saturating_sub(CONTEXT);
    let before: String = before.chars().skip(skipped).collect();
    let [fault, after] = [fault, after].map(|text| shown(text).chars().take(CONTEXT).collect::<String>());
    let (line, column) = source.position(span);
    let header = source.file.as_ref().map(|file| format!("  --> {}:{line}:{column}\n", printable(file)));
    let carets = style.bad(&"^".repeat(fault.chars().count().max(1)));
    format!(
        "{}    {before}{fault}{after}\n    {}{carets}\n",
        header.unwrap_or_default(),
        " ".repeat(before.chars().count())
    )
}

/// `label` is already styled.
pub(super) fn render(label: &str, error: &Error, style: Style) -> String {
    let mut text = format!("{label} {}\n", printable(error.message()));
    text.extend(error.location().map(|(source, span)| excerpt(source, span, style)));
    for line in error.hint().unwrap_or_default().lines() {
        let label = if line.starts_with(' ') { "     ".into() } else { style.strong("hint:") };
        text += &format!("  {label} {}\n", printable(line));
    }
    text
}
