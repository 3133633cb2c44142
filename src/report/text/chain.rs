//! The chain of writes that `why` has found, and its verdict.

use super::stack::render_stack;
use super::{INDENT, Style};
use crate::model::{Origin, Verdict, is_invisible, plural, printable};

/// A link is one line. Only the culprit has its values and its stack too.
pub fn origin(origin: &Origin, style: Style) -> String {
    let note = printable(&origin.note);
    if !origin.culprit {
        return format!("{}  {note}\n", if origin.depth == 1 { "\n" } else { "" });
    }
    let mut text = format!("\n{} {note}\n", style.bad("culprit:"));
    let (range, (old, _), (new, _)) = (origin.range, &origin.old, &origin.new);
    let place = origin.symbol.clone().unwrap_or_else(|| format!("{:#x}/{}", range.addr, range.len));
    text += &format!("{INDENT}{}: {old} -> {}\n", style.strong(&place), style.value(&new.to_string()));
    text.extend(origin.instruction.as_ref().map(|it| format!("{INDENT}{}\n", style.faint(it))));
    text.extend(origin.stack.as_ref().map(|stack| render_stack(stack, INDENT, style)));
    text
}

pub fn verdict(verdict: &Verdict, style: Style) -> String {
    let runs = plural(verdict.runs.into(), "run");
    let mut text = match verdict.found {
        true => format!("\nFound in {runs}.\n"),
        false => format!(
            "\n{} {}\n",
            style.doubtful(&format!("no culprit after {runs}:")),
            printable(&verdict.reason)
        ),
    };
    text.extend(verdict.hint.as_ref().map(|hint| format!("hint: {}\n", printable(hint))));
    text.extend(
        verdict.command.as_ref().map(|it| format!("To stop there:\n{INDENT}{}\n", printable_command(it))),
    );
    text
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

fn escaped_for_shell(c: char) -> String {
    if is_invisible(c) || c == '\\' || c == '\'' {
        c.encode_utf8(&mut [0; 4]).bytes().map(|byte| format!("\\{byte:03o}")).collect()
    } else {
        c.into()
    }
}
