//! A cursor over part of a source text, which all of the parsers share.
//!
//! There is no token stream, because what a character means depends on its context: `/` may be a division, a
//! length or part of a path. The parsers ask for what they expect instead. Positions are byte offsets in the whole
//! source, so that they can be used in spans.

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

/// Parses a decimal or `0x` number. As in perf, a leading zero does not mean octal.
pub fn parse_number(text: &str) -> Option<u64> {
    let hex = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
    let (digits, radix) = hex.map_or((text, 10), |digits| (digits, 16));
    // `from_str_radix` would accept a leading `+`.
    if digits.starts_with('+') { None } else { u64::from_str_radix(digits, radix).ok() }
}

/// The characters of `text` that are outside quotes, with their offsets. A line break always ends a quote.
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

    /// Skips whitespace, and returns the new position.
    pub fn skip_space(&mut self) -> usize {
        self.take_while(char::is_whitespace);
        self.position
    }

    pub fn at_end(&mut self) -> bool {
        self.skip_space() == self.text.len()
    }

    /// Skips whitespace, and tells whether `token` comes next.
    pub fn sees(&mut self, token: &str) -> bool {
        self.skip_space();
        self.rest().starts_with(token)
    }

    /// Skips whitespace, and consumes `token` if it comes next.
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

    /// The span from `start` to the cursor, without trailing whitespace.
    pub fn since(&self, start: usize) -> Span {
        Span::new(start, start + self.text[start..self.position].trim_end().len())
    }

    /// The error for finding something other than `wanted` at the cursor.
    pub fn unexpected(&mut self, wanted: &str) -> Error {
        let start = self.skip_space();
        let word = self.rest().split(|c| !is_name_part(c)).next().unwrap_or_default();
        let found = if word.is_empty() { self.rest().chars().take(1).collect() } else { word.to_owned() };
        let place = if found.is_empty() { " here".into() } else { format!(", found `{found}`") };
        Error::new(format!("expected {wanted}{place}")).at(Span::new(start, start + found.len()))
    }

    /// The text from the bracket at the cursor to its partner, including both. The cursor does not move.
    pub fn bracketed(&self, open: char, close: char) -> Option<&'a str> {
        let rest = Some(self.rest()).filter(|rest| rest.starts_with(open))?;
        let mut depth = 0;
        let (end, _) = rest.char_indices().find(|&(_, c)| {
            depth += i32::from(c == open) - i32::from(c == close);
            depth == 0
        })?;
        Some(&rest[..=end])
    }

    /// Consumes the quoted text at the cursor, and returns its bytes with C's escapes undone.
    pub fn quoted(&mut self, quote: char) -> Result<Vec<u8>> {
        let start = self.position;
        self.position += 1;
        let mut bytes = Vec::new();
        loop {
            bytes.extend(self.take_while(|c| c != quote && c != '\\').bytes());
            if self.rest().is_empty() {
                let error = Error::new("this quote is never closed").at(self.since(start));
                return Err(error.with_hint(format!("add a closing {quote}")));
            }
            let Some(escape) = self.rest().strip_prefix('\\') else {
                self.position += 1;
                return Ok(bytes);
            };
            let (byte, len) = match escape.bytes().next() {
                Some(b'n') => (Some(b'\n'), 2),
                Some(b't') => (Some(b'\t'), 2),
                Some(b'r') => (Some(b'\r'), 2),
                Some(b'0') => (Some(0), 2),
                Some(b'x') => (escape.get(1..3).and_then(|hex| u8::from_str_radix(hex, 16).ok()), 4),
                other => (other.filter(|byte| br#"\"'"#.contains(byte)), 2),
            };
            let unknown = || Error::new("unknown escape").at(Span::new(self.position, self.position + 1));
            bytes.push(byte.ok_or_else(|| {
                unknown().with_hint(r#"the escapes are \n, \t, \r, \0, \\, \", \' and \xNN"#)
            })?);
            self.position += len;
        }
    }
}
