//! One file for each subcommand, or pair of them. Each turns its flags into a request for a lower layer, runs
//! that as a job (`cli::job`), and returns the exit status. An `Err` is a failure from before there was a
//! printer.

pub mod doctor;
pub mod lookup;
pub mod record;
pub mod report;
pub mod watch;
pub mod why;
