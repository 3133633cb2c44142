//! Records as text for people and as JSON Lines for programs, and pictures from a saved log.

mod coverage;
mod folded;
mod json;
mod log;
mod page;
mod stacks;
mod text;
mod trace;

pub use folded::folded_stacks;
pub use json::JsonWriter;
pub use log::{Log, Piece};
pub use page::page;
pub use text::{Style, TextWriter, live_table};
pub use trace::TraceWriter;

/// By RFC 3339, in UTC.
fn wall_time(time: std::time::SystemTime) -> String {
    humantime::format_rfc3339_micros(time).to_string()
}
