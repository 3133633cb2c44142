//! What any part of the engine may have to tell the user, besides hits.
//!
//! Code that leaves something unwatched returns a [`Remark::Gap`], and needs no access to the output. `hits`
//! collects the remarks for the summary.

use crate::model::{Error, GapKind, WatchId};

/// A warning, a blind spot or a gap.
#[derive(Clone, Debug)]
pub enum Remark {
    /// Something that the user should know at once. Watching goes on.
    Warning(Error),
    /// A sentence on something that lies outside the request, and so is never seen.
    BlindSpot(String),
    /// Something inside the request that went unwatched. Gaps with the same `cause` are reported as one.
    Gap {
        /// The watch that has the gap. `None` stands for every watch.
        watch: Option<WatchId>,
        kind: GapKind,
        /// A sentence without its full stop.
        cause: String,
        /// Which thread, process or CPU it was.
        example: Option<String>,
    },
}

impl Remark {
    pub fn gap(watch: Option<WatchId>, kind: GapKind, cause: impl Into<String>) -> Self {
        Self::Gap { watch, kind, cause: cause.into(), example: None }
    }

    /// Names the thread, process or object that a gap is about, as its example.
    pub fn about(mut self, whom: impl ToString) -> Self {
        if let Self::Gap { example, .. } = &mut self {
            *example = Some(whom.to_string());
        }
        self
    }
}
