//! What users run: `watch`, scripts, and job control. All of it goes through [`Session`]'s methods.
//!
//! [`Session`]: crate::session::Session

mod conversation;
mod cores;
mod driver;
mod files_in_use;
mod interpreter;
mod position;
mod printf;
mod relay;
mod watch;

pub use conversation::{Input, Script, run_session};
pub use files_in_use::{FilesInUse, is_same_file, link_chain};
pub use relay::{
    catch_reopen_requests, insistent_ending, survive_file_size_limit, take_reopen_request, wait_for_child,
};
pub use watch::{Action, WatchRequest, run_watch};
