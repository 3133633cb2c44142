//! What the command line reads: a session's commands, from a script or the prompt, and the files of a saved
//! log.

pub mod log_files;
pub mod prompt;
pub mod script;
