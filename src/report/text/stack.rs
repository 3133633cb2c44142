//! Lays a stack out as text: in aligned columns of function, location and source line, or in one short line.

use super::style::{INDENT, Style};
use crate::model::{Frame, Stack, printable};

/// A longer name or location pushes out the columns of its own line, and not those of the whole stack.
const MAX_COLUMN_WIDTH: usize = 40;

/// Gives one line for each frame, innermost first.
pub fn render_stack(stack: &Stack, indent: &str, style: Style) -> String {
    let [name_width, location_width] = [Frame::name, Frame::location].map(|column| {
        let widths = stack.frames.iter().map(|frame| column(frame).chars().count());
        widths.filter(|&width| width <= MAX_COLUMN_WIDTH).max().unwrap_or(0)
    });
    let mut text = String::new();
    for (index, frame) in stack.frames.iter().enumerate() {
        let name = style.function(&format!("{:name_width$}", frame.name()));
        let inlined = if frame.inlined { style.faint("(inlined)") + " " } else { String::new() };
        let source = stack.source_line.as_ref().filter(|(at, _)| *at == index);
        let source = source.map(|(_, line)| printable(line)).unwrap_or_default();
        let columns = format!("{name}  {:location_width$}  {inlined}{source}", printable(&frame.location()));
        text += &format!("{indent}{}\n", columns.trim_end());
    }
    if stack.truncated {
        text += &format!("{indent}{}\n", style.faint("... (the outer frames could not be found)"));
    }
    text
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
