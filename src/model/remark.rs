//! What any part of the engine may have to tell the user, beside hits.

use super::{Error, GapKind, WatchId};

#[derive(Clone, Debug)]
pub enum Remark {
    Warning(Error),
    /// A sentence on something that lies outside the request, and so is never seen.
    BlindSpot(String),
    /// Something inside the request that went unwatched. Gaps with one `cause` are told as one.
    Gap {
        /// `None` for every watch.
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

    /// Says whom a gap was about.
    pub fn about(mut self, whom: impl ToString) -> Self {
        if let Self::Gap { example, .. } = &mut self {
            *example = Some(whom.to_string());
        }
        self
    }
}
