//! What users run: `watch`, scripts, and job control. All of it goes through [`Session`]'s methods.
//!
//! [`Session`]: crate::session::Session

mod conversation;
mod driver;
mod interpreter;
mod relay;
mod watch;

pub use conversation::{Input, Script, run_session};
pub use relay::wait_for_child;
pub use watch::{OnHit, WatchRequest, run_watch};
