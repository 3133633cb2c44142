//! A stack in columns.

use super::Style;
use crate::model::{Frame, Stack, printable};

/// Longer names push their own line's columns out, and not those of the whole stack.
const MAX_NAME_WIDTH: usize = 40;

pub fn render_stack(stack: &Stack, indent: &str, style: Style) -> String {
    let width = |text: fn(&Frame) -> String| {
        stack
            .frames
            .iter()
            .map(|frame| text(frame).chars().count())
            .filter(|&len| len <= MAX_NAME_WIDTH)
            .max()
            .unwrap_or(0)
    };
    let (name_width, location_width, mut text) =
        (width(crate::model::Frame::name), width(crate::model::Frame::location), String::new());
    for (index, frame) in stack.frames.iter().enumerate() {
        let source =
            stack.source_line.as_ref().filter(|(at, _)| *at == index).map(|(_, line)| printable(line));
        let columns = [
            style.function(&format!("{:name_width$}", frame.name())),
            format!("{:location_width$}", printable(&frame.location())),
            [frame.inlined.then(|| style.faint("(inlined)")), source.map(Into::into)]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" "),
        ];
        text += &format!("{indent}{}\n", columns.join("  ").trim_end());
    }
    if stack.truncated {
        text += &format!("{indent}{}\n", style.faint("... (the outer frames could not be found)"));
    }
    text
}

/// One frame, with its number.
pub fn render_frame(stack: &Stack, number: usize, style: Style) -> String {
    let whole = render_stack(stack, "", style);
    format!("frame {number}: {}\n", whole.lines().nth(number).unwrap_or_default())
}

/// Its first few frames in one line, with the line of the first. It is not yet safe for a terminal.
pub fn stack_in_short(stack: &Stack, frames: usize) -> String {
    let Some(first) = stack.frames.first() else { return "(no stack)".into() };
    let callers = stack.frames.iter().take(frames).skip(1).map(|frame| format!(" < {}", frame.name()));
    format!("{} {}", first.name(), first.location()).trim_end().to_owned() + &callers.collect::<String>()
}
