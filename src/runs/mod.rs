//! Runs a command for real and without watching it, once or many times, as `record` and `why` do.
//!
//! | File | Job |
//! |---|---|
//! | `series` | Records one run after another, until one fails |
//! | `file` | The file that a recording goes to, which replaces another only once it is worth keeping |
//! | `streams` | Gives every run the same input |
//! | `family` | Follows the processes that a command has started, and ends them if the user asks |

mod family;
mod file;
mod series;
mod streams;

pub use family::Family;
pub use file::RecordingFile;
pub use series::{LastRun, OnSignal, RecordingSeries};
pub use streams::{RunStreams, Streams};
