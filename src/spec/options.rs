//! Parses the options that come before the spec in a script's `watch`, `break` and `trace`.
//!
//! They mean the same as the command-line flags with those names. No shell has split them up, so quotes are
//! handled here.

use super::lexer::Lexer;
use super::{Expression, ObjectOptions, did_you_mean};
use crate::model::{Error, Result, SourceText, Span};
use std::sync::Arc;

const OPTIONS: [&str; 4] = ["--pin", "--pick", "--until", "--after-free"];

#[derive(Default)]
pub(super) struct CommandOptions {
    pub pin: bool,
    pub objects: ObjectOptions,
}

/// Consumes an option's value, which is a quoted text, a group in parentheses, or else one word.
fn value(lexer: &mut Lexer, option: &str) -> Result<Span> {
    lexer.eat("=");
    let start = lexer.skip_space();
    match lexer.rest().chars().next() {
        Some(quote @ ('"' | '\'')) => {
            lexer.quoted(quote)?;
            return Ok(Span::new(start + 1, lexer.position - 1));
        }
        _ if let Some(group) = lexer.bracketed('(', ')') => lexer.position += group.len(),
        _ => _ = lexer.take_while(|c| !c.is_whitespace()),
    }
    if lexer.position == start {
        return Err(Error::new(format!("`{option}` needs a value")).at(lexer.since(start)));
    }
    Ok(lexer.since(start))
}

/// Parses the options at the start of `arguments`, and returns them with the span of what follows.
pub(super) fn parse_options(source: &Arc<SourceText>, arguments: Span) -> Result<(CommandOptions, Span)> {
    let (mut lexer, mut options) = (Lexer::new(&source.text, arguments), CommandOptions::default());
    while lexer.sees("--") {
        let start = lexer.skip_space();
        match lexer.take_while(|c| c == '-' || c.is_ascii_alphabetic()) {
            "--pin" => options.pin = true,
            "--after-free" => options.objects.after_free = true,
            name @ "--until" => options.objects.until.push(source.slice(value(&mut lexer, name)?).into()),
            name @ "--pick" => {
                options.objects.pick = Some(Expression::parse_in(source, value(&mut lexer, name)?)?);
                if lexer.rest().trim_start().starts_with(['=', '!', '<', '>', '&', '|', '%']) {
                    let error = Error::new("a condition with spaces must be in quotes after `--pick`");
                    return Err(error.with_hint("write `--pick 'nth == 3'`").at(lexer.since(start)));
                }
            }
            name => {
                let all = || format!("the options are {}", OPTIONS.join(", "));
                let error = Error::new(format!("there is no option `{name}`")).at(lexer.since(start));
                return Err(error.with_hint(did_you_mean(name, OPTIONS).unwrap_or_else(all)));
            }
        }
    }
    Ok((options, Span::new(lexer.position, arguments.end)))
}
