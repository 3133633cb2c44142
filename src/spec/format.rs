//! Parses the arguments of the `printf` command: a C format string, and an expression for each conversion.
//!
//! A format that does not match its arguments is refused here, before the target runs. Formatting the values is
//! left to `front/printf.rs`.

use super::Expression;
use super::lexer::Lexer;
use super::parser::Separator;
use crate::model::{Error, Result, SourceText, Span};
use std::sync::Arc;

/// The largest width or precision.
pub const MAX_WIDTH: usize = 4096;
const LETTERS: &str = "diuoxXcspfFeEgGaA";

#[derive(Clone, Debug)]
pub struct Format {
    /// Each conversion, with the literal text before it and with its argument.
    pub conversions: Vec<(String, Conversion, Expression)>,
    /// The literal text after the last conversion.
    pub last_text: String,
}

/// A conversion, such as `%-8.3lx`.
#[derive(Clone, Debug)]
pub struct Conversion {
    pub flags: String,
    pub width: FormatCount,
    pub precision: Option<FormatCount>,
    /// The bits to which a length modifier (`hh`, `h`, `l`...) cuts a whole number. Without one, the value's type
    /// decides.
    pub bits: Option<u8>,
    pub letter: char,
}

/// A width or a precision.
#[derive(Clone, Debug)]
pub enum FormatCount {
    Written(usize),
    /// `*`, which takes the number from an argument.
    Argument(Expression),
}

/// Parses a conversion after its `%`. Each `*` takes one of the `arguments`. `None` if it is malformed.
fn conversion(format: &mut Lexer, arguments: &mut impl Iterator<Item = Expression>) -> Option<Conversion> {
    let mut number = |format: &mut Lexer| match format.take_while(|c| c.is_ascii_digit() || c == '*') {
        "" => Some(FormatCount::Written(0)),
        "*" => arguments.next().map(FormatCount::Argument),
        digits => digits.parse().ok().filter(|&number| number <= MAX_WIDTH).map(FormatCount::Written),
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
    pub(super) fn parse(source: &Arc<SourceText>, span: Span) -> Result<Self> {
        let mut lexer = Lexer::new(&source.text, span);
        if !lexer.sees("\"") {
            return Err(lexer.unexpected("a format in double quotes"));
        }
        let text = String::from_utf8_lossy(&lexer.quoted('"')?).into_owned();
        let (written, mut arguments) = (lexer.since(span.start), Vec::new());
        if !lexer.at_end() {
            lexer.expect(",")?;
            arguments =
                Expression::parse_list(source, Span::new(lexer.position, span.end), Separator::Comma)?;
        }
        let (mut format, mut arguments) =
            (Lexer::new(&text, Span::new(0, text.len())), arguments.into_iter());
        let (mut conversions, mut before) = (Vec::new(), String::new());
        loop {
            before += format.take_while(|c| c != '%');
            if format.eat("%%") {
                before.push('%');
                continue;
            }
            if !format.eat("%") {
                break;
            }
            let rest = format.rest();
            let conversion = conversion(&mut format, &mut arguments).ok_or_else(|| {
                let shown: String = rest.chars().take_while(|c| !c.is_whitespace()).take(8).collect();
                let hint = format!(
                    "the letters are {LETTERS}, a width is a number up to {MAX_WIDTH} or a * with an argument, and %% is a %"
                );
                Error::new(format!("`%{shown}` is no conversion")).with_hint(hint).at(written)
            })?;
            let missing = || Error::new(format!("`%{}` has no argument", conversion.letter)).at(written);
            let argument = arguments.next().ok_or_else(|| missing().with_hint("add one"))?;
            conversions.push((std::mem::take(&mut before), conversion, argument));
        }
        let Some(spare) = arguments.next() else { return Ok(Self { conversions, last_text: before }) };
        Err(spare.blame(Error::new("the format has no conversion for this argument").with_hint("add one")))
    }
}
