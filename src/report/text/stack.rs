//! Lays a stack out as text: in aligned columns of function, location and source line, or in one short line.

use super::style::{INDENT, Style};
use crate::model::runtime::is_runtime;
use crate::model::{Frame, Stack, plural, printable};

/// A longer name or location pushes out the columns of its own line, and not those of the whole stack.
const MAX_COLUMN_WIDTH: usize = 40;

/// A folded stack shows this many of the program's frames, and a short one this many.
const FOLDED_FRAMES: usize = 7;
const SHORT_FRAMES: usize = 4;

/// Gives one line for each frame, innermost first.
pub fn render_stack(stack: &Stack, indent: &str, style: Style) -> String {
    let mut text = render_frames(stack, |_| true, indent, style);
    if stack.truncated {
        text += &format!("{indent}{}\n", style.faint("... (the outer frames could not be found)"));
    }
    text
}

/// Gives one line for each frame whose index `is_shown`.
fn render_frames(stack: &Stack, is_shown: impl Fn(usize) -> bool, indent: &str, style: Style) -> String {
    let shown = || stack.frames.iter().enumerate().filter(|&(index, _)| is_shown(index));
    let [name_width, location_width] = [Frame::name, Frame::location].map(|column| {
        let widths = shown().map(|(_, frame)| column(frame).chars().count());
        widths.filter(|&width| width <= MAX_COLUMN_WIDTH).max().unwrap_or(0)
    });
    let mut text = String::new();
    for (index, frame) in shown() {
        let name = style.function(&format!("{:name_width$}", frame.name()));
        let inlined = if frame.inlined { style.faint("(inlined)") + " " } else { String::new() };
        let source = stack.source_line.as_ref().filter(|(at, _)| *at == index);
        let source = source.map(|(_, line)| printable(line)).unwrap_or_default();
        let columns = format!("{name}  {:location_width$}  {inlined}{source}", printable(&frame.location()));
        text += &format!("{indent}{}\n", columns.trim_end());
    }
    text
}

/// The indexes of the program's own frames, or of all frames if it has none.
fn own_frames(stack: &Stack) -> Vec<usize> {
    let own = Vec::from_iter(
        stack.frames.iter().enumerate().filter(|(_, frame)| !is_runtime(frame)).map(|(at, _)| at),
    );
    if own.is_empty() { (0..stack.frames.len()).collect() } else { own }
}

/// As [`render_code`], with only the innermost of the program's own frames.
pub fn render_folded_code(instruction: Option<&str>, stack: Option<&Stack>, style: Style) -> String {
    let mut text = render_code(instruction, None, style);
    let Some(stack) = stack else { return text };
    let own = own_frames(stack);
    let (shown, further) =
        own.split_at(if own.len() > FOLDED_FRAMES + 1 { FOLDED_FRAMES } else { own.len() });
    text += &render_frames(stack, |index| shown.contains(&index), INDENT, style);
    let rest = match (further.len() as u64, stack.truncated) {
        (0, false) => return text,
        (0, true) => "... (the outer frames could not be found)".into(),
        (count, is_truncated) => {
            format!("... ({}{})", if is_truncated { "over " } else { "" }, plural(count, "more frame"))
        }
    };
    text + &format!("{INDENT}{}\n", style.faint(&rest))
}

/// The innermost of the program's own frames in one line. The caller must make the result safe for a terminal.
pub fn own_frames_in_short(stack: &Stack) -> String {
    let frames = own_frames(stack).into_iter().take(SHORT_FRAMES).map(|index| &stack.frames.shared()[index]);
    Vec::from_iter(frames.map(|frame| format!("{} {}", frame.name(), frame.location()).trim_end().to_owned()))
        .join(" < ")
}

/// An instruction and its stack, as far as they are known, indented under a heading.
pub fn render_code(instruction: Option<&str>, stack: Option<&Stack>, style: Style) -> String {
    let instruction = instruction.map(|instruction| style.detail(instruction));
    instruction.into_iter().chain(stack.map(|stack| render_stack(stack, INDENT, style))).collect()
}

/// A frame with its number, in the columns that it has in the whole stack.
pub fn render_frame(stack: &Stack, number: usize, style: Style) -> String {
    format!("frame {number}: {}\n", render_stack(stack, "", style).lines().nth(number).unwrap_or_default())
}

/// The innermost `frames` frames in one line, such as `bump a.c:7 < main`. The caller must make the result
/// safe for a terminal.
pub fn stack_in_short(stack: &Stack, frames: usize) -> String {
    let Some(first) = stack.frames.first() else { return "(no stack)".into() };
    let callers = stack.frames.iter().take(frames).skip(1).map(|frame| format!(" < {}", frame.name()));
    format!("{} {}", first.name(), first.location()).trim_end().to_owned() + &callers.collect::<String>()
}
