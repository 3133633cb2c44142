//! Hardware watchpoints by name for Linux: who touched this memory?
//!
//! Parse a [`Spec`], start a [`Watcher`], and iterate over its [`Event`]s:
//!
//! ```no_run
//! use tripline::{Event, Spec, Target, Watcher};
//!
//! let spec = Spec::parse("limit if new > 100")?;
//! for event in Watcher::start(Target::Launch(vec!["./server".into()]), [spec], None) {
//!     if let Event::Hit(hit) = event? {
//!         println!("{} -> {} in {:?}", hit.old_value(), hit.new_value(), hit.frames().first());
//!     }
//! }
//! # Ok::<(), tripline::Error>(())
//! ```
//!
//! The manual page `tripline(1)` has the grammar of specs.

mod arch;
mod arming;
mod cli;
mod explain;
#[cfg(test)]
mod fuzz;
mod model;
mod plan;
mod report;
mod session;
mod sizer;
mod spec;
mod symbols;
mod sys;
mod target;
#[cfg(test)]
mod testing;
mod watcher;

#[doc(hidden)]
pub use cli::main as run_command_line;
pub use model::{Access, Change, Error, Event, Frame, Gap, GapKind, Hit, Method, Placed, Summary, Value};
pub use session::Target;
pub use spec::Spec;
pub use watcher::Watcher;
