//! What is watched, and where: the table, the triggers that change it, and what the user is told of it.

mod announcer;
mod change;
mod demand;
mod map;
mod population;
mod request;
mod table;
mod triggers;
mod variables;
mod watches;

pub use announcer::Announcement;
pub use change::{Change, Ending, Entry};
pub use demand::demand;
pub use request::{Fixed, Watch};
pub use table::Table;
pub use triggers::{
    CallState, Return, Surroundings, Trigger, call_frame, call_state, follow, has_left_frame, in_call,
    is_lent,
};
pub use variables::Variables;
pub use watches::{Reaction, Watches};
