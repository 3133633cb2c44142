//! The format of `printf`, with its arguments.

use super::Expression;
use super::lexer::Lexer;
use crate::model::{Error, Result, Source, Span};
use std::sync::Arc;

pub const MAX_WIDTH: usize = 4096;
const LETTERS: &str = "diuoxXcspfFeEgGaA";

#[derive(Clone, Debug)]
pub struct Format {
    /// Each with the text before it.
    pub conversions: Vec<(String, Conversion, Expression)>,
    pub last_text: String,
}

#[derive(Clone, Debug)]
pub struct Conversion {
    pub flags: String,
    pub width: Count,
    pub precision: Option<Count>,
    /// What `h` or `hh` cuts a whole number to. Without them its own type decides.
    pub bits: Option<u8>,
    pub letter: char,
}

#[derive(Clone, Debug)]
pub enum Count {
    Written(usize),
    /// For `*`.
    Argument(Expression),
}

/// After `%`. Each `*` takes one of the `arguments`.
fn conversion(format: &mut Lexer, arguments: &mut impl Iterator<Item = Expression>) -> Option<Conversion> {
    let mut number = |format: &mut Lexer| match format.take_while(|c| c.is_ascii_digit() || c == '*') {
        "" => Some(Count::Written(0)),
        "*" => arguments.next().map(Count::Argument),
        digits => digits.parse().ok().filter(|&number| number <= MAX_WIDTH).map(Count::Written),
    };
    let (flags, width) = (format.take_while(|c| "-+ #0".contains(c)).to_owned(), number(format)?);
    let precision = match format.take_while(|c| c == '.') {
        "" => None,
        _ => Some(number(format)?),
    };
    let bits = match format.take_while(|c| "hlzjtL".contains(c)) {
        "hh" => Some(8),
        "h" => Some(16),
        "" => None,
        _ => Some(64),
    };
    let letter = format.rest().chars().next().filter(|&letter| LETTERS.contains(letter))?;
    format.position += 1;
    Some(Conversion { flags, width, precision, bits, letter })
}

impl Format {
    pub(super) fn parse(source: &Arc<Source>, span: Span) -> Result<Self> {
        let mut lexer = Lexer::new(&source.text, span);
        if !lexer.sees("\"") {
            return Err(lexer.unexpected("a format in double quotes"));
        }
        let text = String::from_utf8_lossy(&lexer.quoted('"')?).into_owned();
        let (written, mut arguments) = (lexer.since(span.start), Vec::new());
        if !lexer.at_end() {
            lexer.expect(",")?;
            arguments = Expression::parse_list(source, Span::new(lexer.position, span.end), true)?;
        }
        let (mut format, mut arguments) =
            (Lexer::new(&text, Span::new(0, text.len())), arguments.into_iter());
        let (mut conversions, mut before) = (Vec::new(), String::new());
        loop {
            before += format.take_while(|c| c != '%');
            let Some(rest) = format.rest().strip_prefix('%') else { break };
            format.position += 1;
            if rest.starts_with('%') {
                format.position += 1;
                before.push('%');
                continue;
            }
            let conversion = conversion(&mut format, &mut arguments).ok_or_else(|| {
                let shown: String = rest.chars().take_while(|c| !c.is_whitespace()).take(8).collect();
                let hint = format!(
                    "the letters are {LETTERS}, a width is a number up to {MAX_WIDTH} or a * with an argument, and %% is a %"
                );
                Error::new(format!("`%{shown}` is no conversion")).with_hint(hint).at(written)
            })?;
            let argument = arguments.next().ok_or_else(|| {
                Error::new(format!("`%{}` has no argument", conversion.letter))
                    .with_hint("add one")
                    .at(written)
            })?;
            conversions.push((std::mem::take(&mut before), conversion, argument));
        }
        match arguments.next() {
            Some(spare) => {
                Err(spare.blame(Error::new("the format has no conversion for this").with_hint("add one")))
            }
            None => Ok(Self { conversions, last_text: before }),
        }
    }
}
