//! Runs a command for real and without watching it, once or many times, as `record` and `why` do.
//!
//! | File | Job |
//! |---|---|
//! | `series` | Records one run after another, until one fails |
//! | `file` | The file that a recording goes to, which replaces another only once it is worth keeping |
//! | `streams` | Gives every run the same input |
//! | `process_tree` | Follows the processes that a command has started, and ends them if the user asks |

mod file;
mod process_tree;
mod series;
mod streams;

pub use file::RecordingFile;
pub use process_tree::ProcessTree;
pub use series::{LastRun, OnSignal, RecordingSeries};
pub use streams::{RunStreams, Streams};
