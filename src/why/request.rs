//! What the user has asked `tripline why` to explain, and the limits on its runs.

use crate::session::SymbolOptions;
use crate::spec::{Expression, Spec};
use std::ffi::OsString;
use std::time::Duration;

pub struct WhyRequest {
    pub command: Vec<OsString>,
    /// The value to explain. Without one, the crash is explained.
    pub expr: Option<Expression>,
    /// The place in the code where `expr` is evaluated. Without one, it is evaluated at the crash or the exit.
    pub at: Option<Spec>,
    pub max_runs: u32,
    /// A run that takes longer is ended. Without a timeout, every run goes on to its own end.
    pub timeout: Option<Duration>,
    pub symbols: SymbolOptions,
}
