//! The one error type: a cause, a fix, and where in the user's text it happened.
//!
//! An error is built where the cause is known, and gains its span and source text on the way out. Printing it, with
//! a caret under the span, is left to `report`.

use std::fmt;
use std::sync::Arc;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A byte range of a [`SourceText`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn new(start: usize, end: usize) -> Self {
        Self { start, end }
    }

    /// The span from the start of this one to the end of `last`.
    pub fn to(self, last: Self) -> Self {
        Self { start: self.start, end: last.end }
    }
}

/// Text that the user wrote: an argument, a line at the prompt or a script file.
#[derive(Debug, PartialEq, Eq)]
pub struct SourceText {
    pub file: Option<String>,
    pub text: String,
}

impl SourceText {
    pub fn unnamed(text: impl Into<String>) -> Arc<Self> {
        Arc::new(Self { file: None, text: text.into() })
    }

    /// The line and column of a span's start, both from 1.
    pub fn position(&self, span: Span) -> (usize, usize) {
        let before = self.slice(Span::new(0, span.start));
        (before.matches('\n').count() + 1, before.rsplit('\n').next().unwrap_or_default().chars().count() + 1)
    }

    /// The text of `span`, or the empty string if the span does not fit this text.
    pub fn slice(&self, span: Span) -> &str {
        self.text.get(span.start..span.end).unwrap_or_default()
    }
}

/// The failures that callers treat differently from the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// None of the others. A later version may give such an error a kind of its own.
    Other,
    /// A spec, condition or glob that is not well formed.
    Syntax,
    /// A name that no loaded file defines. A library or an exec may still bring it.
    UnknownName,
    /// The file named after `@` is not loaded.
    UnknownOrigin,
    /// Input that ends inside a block.
    Unfinished,
    /// The program to launch does not exist.
    CommandNotFound,
    /// The program to launch exists, and cannot be run.
    CommandNotRunnable,
    /// The process does not exist, or has ended.
    NoSuchProcess,
    /// This user may not watch that target, or not by that method.
    PermissionDenied,
    /// The watches need more debug registers than are free.
    TooFewSlots,
    /// The method or the target cannot do what was asked.
    Unsupported,
    /// A limit on open files or locked memory is used up.
    LimitReached,
    /// A replay has done something else than its recording says.
    ReplayDiffers,
}

/// Why something failed, and how to mend it.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    hint: Option<String>,
    span: Option<Span>,
    source: Option<Arc<SourceText>>,
}

impl Error {
    /// If `cause` comes from a resource limit, replaces the hint by one that names the limit.
    pub(crate) fn or_limit(self, cause: &std::io::Error) -> Self {
        let hint = match cause.raw_os_error() {
            Some(libc::EMFILE) => "the limit on open files is used up; raise it with `ulimit -n`",
            Some(libc::EFBIG) => "the limit on file size is used up; raise it with `ulimit -f`",
            Some(libc::ENOMEM) => "the limit on address space may be used up; raise it with `ulimit -v`",
            _ => return self,
        };
        self.with_kind(ErrorKind::LimitReached).with_hint(hint)
    }

    /// The error for a thread or process, called `what`, that could not be started.
    pub(crate) fn no_task(what: &str, cause: &std::io::Error) -> Self {
        Self::new(format!("cannot start {what}: {cause}"))
            .with_kind(ErrorKind::LimitReached)
            .with_hint("raise the limit on processes with `ulimit -u`, or on address space with `ulimit -v`")
            .or_limit(cause)
    }

    pub(crate) fn new(message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details { kind: ErrorKind::Other, message, hint: None, span: None, source: None }))
    }

    pub(crate) fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }

    /// Puts a likelier fix before the hints that the error already has.
    pub(crate) fn with_first_hint(self, hint: &str) -> Self {
        let hints = self.hint().map_or(hint.into(), |others| format!("{hint}\n{others}"));
        self.with_hint(hints)
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Points at `span`, unless the error points somewhere already.
    pub(crate) fn at(mut self, span: Span) -> Self {
        self.0.span.get_or_insert(span);
        self
    }

    /// Points at `span`, in place of any earlier span.
    pub(crate) fn repointed(mut self, span: Span) -> Self {
        self.0.span = Some(span);
        self
    }

    /// Names the text that the span refers to, unless the error has one already.
    pub(crate) fn within(mut self, source: &Arc<SourceText>) -> Self {
        self.0.source.get_or_insert_with(|| source.clone());
        self
    }

    pub(crate) fn location(&self) -> Option<(&SourceText, Span)> {
        Some((self.0.source.as_deref()?, self.0.span?))
    }

    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The cause.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The fix, when there is one to suggest.
    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl std::error::Error for Error {}
