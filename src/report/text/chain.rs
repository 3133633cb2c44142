//! The text of what `why` has found: the chain of writes from the symptom back to the culprit, and the
//! verdict.

use super::stack::render_code;
use super::style::{INDENT, Style};
use crate::model::{Origin, Verdict, is_invisible, plural, printable};

/// A link of the chain, as one line. Only the culprit is shown with its values and its stack too.
pub fn origin(origin: &Origin, style: Style) -> String {
    let note = printable(&origin.note);
    if !origin.culprit {
        return format!("{}  {note}\n", if origin.depth == 1 { "\n" } else { "" });
    }
    let (range, (old, _), (new, _)) = (origin.range, &origin.old, &origin.new);
    let place = origin.symbol.clone().unwrap_or_else(|| format!("{:#x}/{}", range.addr, range.len));
    let values = format!("{}: {old} -> {}", style.strong(&place), style.value(&new.to_string()));
    let code = render_code(origin.instruction.as_deref(), origin.stack.as_deref(), style);
    format!("\n{} {note}\n{INDENT}{values}\n{code}", style.bad("culprit:"))
}

/// The last lines of `why`: whether it found a culprit, and what to do next.
pub fn verdict(verdict: &Verdict, style: Style) -> String {
    let counts =
        [(verdict.runs, "run"), (verdict.replays, "replay")].into_iter().filter(|&(count, _)| count > 0);
    let runs = Vec::from_iter(counts.map(|(count, what)| plural(count.into(), what))).join(" and ");
    let failure = style.doubtful(&format!("no culprit after {runs}:")) + " " + &printable(&verdict.reason);
    let mut text = if verdict.found { format!("\nFound in {runs}.\n") } else { format!("\n{failure}\n") };
    text.extend(verdict.hint.as_ref().map(|hint| format!("hint: {}\n", printable(hint))));
    let command = verdict.command.as_deref().map(printable_command);
    let purpose = if verdict.found { "To stop there" } else { "To run the command again for each question" };
    text + &command.map(|command| format!("{purpose}:\n{INDENT}{command}\n")).unwrap_or_default()
}

/// A shell command that is safe to show, and still means the same when it is pasted. A word with an
/// invisible character is quoted as `$'...'`, in which the shell undoes the escapes.
fn printable_command(command: &str) -> String {
    let words = if command.contains(is_invisible) { shlex::split(command) } else { None };
    let Some(words) = words else { return printable(command).into() };
    let quote = |word: &String| match shlex::try_quote(word) {
        Ok(quoted) if !word.contains(is_invisible) => quoted.into_owned(),
        _ => format!("$'{}'", word.chars().map(escaped_for_shell).collect::<String>()),
    };
    words.iter().map(quote).collect::<Vec<_>>().join(" ")
}

/// A character as it is written inside `$'...'`, with an octal escape for each byte where one is needed.
fn escaped_for_shell(c: char) -> String {
    if is_invisible(c) || c == '\\' || c == '\'' {
        c.encode_utf8(&mut [0; 4]).bytes().map(|byte| format!("\\{byte:03o}")).collect()
    } else {
        c.into()
    }
}
