//! A watch as the user asked for it.

use crate::model::{CallFrame, Tid};
use crate::sizer::Place;
use crate::spec::Spec;
use std::rc::Rc;

#[derive(Clone)]
pub struct Watch {
    pub spec: Spec,
    /// A place behind a pointer keeps its first address.
    pub pin: bool,
    /// A reported hit holds its thread, and is handed to the session's caller.
    pub stops: bool,
    /// Its hits are counted, and are no records.
    pub is_silent: bool,
    /// A function is stopped in where its parameters can be read.
    pub reads_parameters: bool,
    pub fixed: Option<Fixed>,
    /// It is for the processes that run this file, and no others.
    pub program: Option<std::path::PathBuf>,
}

/// A place that was made from what was in scope at a stop, so that it cannot be resolved again.
#[derive(Clone)]
pub struct Fixed {
    pub place: Rc<Place>,
    /// For a local variable: the thread and the frame of the one call that it lasts for.
    pub call: Option<(Tid, CallFrame)>,
}

impl Watch {
    pub fn new(spec: Spec) -> Self {
        Self {
            spec,
            pin: false,
            stops: false,
            is_silent: false,
            reads_parameters: false,
            fixed: None,
            program: None,
        }
    }

    pub fn lasts_one_call(&self) -> bool {
        self.fixed.as_ref().is_some_and(|fixed| fixed.call.is_some())
    }
}
