//! A cursor over part of a source, with the tokens that expressions are made of.

use crate::model::{Error, Result, Span};

pub struct Lexer<'a> {
    text: &'a str,
    pub position: usize,
}

pub fn is_name_start(c: char) -> bool {
    c.is_alphabetic() || c == '_'
}

pub fn is_name_part(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '$'
}

/// A decimal or `0x` number. A leading zero does not mean octal, as in perf.
pub fn parse_number(text: &str) -> Option<u64> {
    let hex = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
    let (digits, radix) = hex.map_or((text, 10), |digits| (digits, 16));
    digits.chars().all(|c| c.is_digit(radix)).then(|| u64::from_str_radix(digits, radix).ok())?
}

/// The characters of `text` that are outside quotes, with their offsets.
pub fn unquoted(text: &str) -> impl Iterator<Item = (usize, char)> {
    let (mut quote, mut escaped) = (None, false);
    text.char_indices().filter(move |&(_, c)| {
        let outside = quote.is_none();
        match quote {
            Some(_) if c == '\n' => quote = None,
            Some(_) if escaped => escaped = false,
            Some(_) if c == '\\' => escaped = true,
            Some(open) if c == open => quote = None,
            None if c == '"' || c == '\'' => quote = Some(c),
            _ => {}
        }
        c == '\n' || outside && quote.is_none()
    })
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str, span: Span) -> Self {
        Self { text: &text[..span.end], position: span.start }
    }

    pub fn rest(&self) -> &'a str {
        &self.text[self.position..]
    }

    pub fn skip_space(&mut self) -> usize {
        self.take_while(char::is_whitespace);
        self.position
    }

    pub fn at_end(&mut self) -> bool {
        self.skip_space() == self.text.len()
    }

    pub fn sees(&mut self, token: &str) -> bool {
        self.skip_space();
        self.rest().starts_with(token)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let seen = self.sees(token);
        self.position += if seen { token.len() } else { 0 };
        seen
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(&format!("`{token}`"))) }
    }

    pub fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let len = rest.find(|c| !wanted(c)).unwrap_or(rest.len());
        self.position += len;
        &rest[..len]
    }

    pub fn since(&self, start: usize) -> Span {
        Span::new(start, start + self.text[start..self.position].trim_end().len())
    }

    pub fn unexpected(&mut self, wanted: &str) -> Error {
        let start = self.skip_space();
        let word = self.rest().split(|c| !is_name_part(c)).next().unwrap_or_default();
        let found = if word.is_empty() { self.rest().chars().take(1).collect() } else { word.to_owned() };
        let message = match found.as_str() {
            "" => format!("expected {wanted} here"),
            _ => format!("expected {wanted}, found `{found}`"),
        };
        Error::new(message).at(Span::new(start, start + found.len()))
    }

    /// The text from the bracket at the cursor to its partner, without moving.
    pub fn bracketed(&self, open: char, close: char) -> Option<&'a str> {
        let rest = Some(self.rest()).filter(|rest| rest.starts_with(open))?;
        let mut depth = 0;
        let (end, _) = rest.char_indices().find(|&(_, c)| {
            depth += i32::from(c == open) - i32::from(c == close);
            depth == 0
        })?;
        Some(&rest[..=end])
    }

    /// The bytes between the quote at the cursor and its partner, with C's escapes undone.
    pub fn quoted(&mut self, quote: char) -> Result<Vec<u8>> {
        let start = self.position;
        self.position += 1;
        let mut bytes = Vec::new();
        loop {
            bytes.extend(self.take_while(|c| c != quote && c != '\\').bytes());
            let escape_start = self.position;
            let mut rest = self.rest().chars();
            let (byte, len) = match (rest.next(), rest.next()) {
                (Some('\\'), Some('n')) => (Some(b'\n'), 2),
                (Some('\\'), Some('t')) => (Some(b'\t'), 2),
                (Some('\\'), Some('r')) => (Some(b'\r'), 2),
                (Some('\\'), Some('0')) => (Some(0), 2),
                (Some('\\'), Some(c @ ('\\' | '"' | '\''))) => (Some(c as u8), 2),
                (Some('\\'), Some('x')) => {
                    (self.rest().get(2..4).and_then(|h| u8::from_str_radix(h, 16).ok()), 4)
                }
                (Some('\\'), _) => (None, 1),
                (Some(_), _) => {
                    self.position += 1;
                    return Ok(bytes);
                }
                (None, _) => {
                    let error = Error::new("this quote is never closed").at(self.since(start));
                    return Err(error.with_hint(format!("add a closing {quote}")));
                }
            };
            bytes.push(byte.ok_or_else(|| {
                Error::new("unknown escape")
                    .with_hint(r#"the escapes are \n, \t, \r, \0, \\, \", \' and \xNN"#)
                    .at(Span::new(escape_start, escape_start + 1))
            })?);
            self.position += len;
        }
    }
}
