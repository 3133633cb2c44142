//! The text of errors and warnings: the message, the user's own line with carets under the fault, and the
//! hint.

use super::style::Style;
use crate::model::{Error, SourceText, Span, printable};

/// How many characters of a long line are shown on each side of the fault, and of the fault itself.
const CONTEXT: usize = 60;

/// The line of `source` that holds `span`, with carets under the span, and its position if it is from a file.
fn excerpt(source: &SourceText, span: Span, style: Style) -> String {
    let shown = |text: &str| printable(&text.replace('\t', " ")).into_owned();
    let before = shown(source.slice(Span::new(0, span.start)).rsplit('\n').next().unwrap_or_default());
    let rest = source.slice(Span::new(span.start, source.text.len())).lines().next().unwrap_or_default();
    let (fault, after) = rest.split_at_checked(span.end.saturating_sub(span.start)).unwrap_or((rest, ""));
    let skipped = before.chars().count().saturating_sub(CONTEXT);
    let before: String = before.chars().skip(skipped).collect();
    let [fault, after] = [fault, after].map(|text| shown(text).chars().take(CONTEXT).collect::<String>());
    let (line, column) = source.position(span);
    let header = source.file.as_ref().map(|file| format!("  --> {}:{line}:{column}\n", printable(file)));
    let (margin, carets) = (" ".repeat(before.chars().count()), "^".repeat(fault.chars().count().max(1)));
    header.unwrap_or_default() + &format!("    {before}{fault}{after}\n    {margin}{}\n", style.bad(&carets))
}

/// `label`, such as "error:", is already styled. A line of the hint that starts with a space continues the
/// one before.
pub(super) fn render(label: &str, error: &Error, style: Style) -> String {
    let mut text = format!("{label} {}\n", printable(error.message()));
    text.extend(error.location().map(|(source, span)| excerpt(source, span, style)));
    for line in error.hint().unwrap_or_default().lines() {
        let label = if line.starts_with(' ') { "     ".into() } else { style.strong("hint:") };
        text += &format!("  {label} {}\n", printable(line));
    }
    text
}
