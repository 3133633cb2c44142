//! Runs the whole engine against a made-up operating system, with events in any order.
//!
//! Every source has a fake: the debug registers, write protection, and uprobes. `scan` needs only the fake memory.
//! A run depends on nothing but its seed, and looks at no real process.
//!
//! | Part | Job |
//! |---|---|
//! | `world` | The made-up threads, memory and kernel, and the true record of every write |
//! | `fakes` | The world behind the engine's interfaces |
//! | `request` | What the user can ask for |
//! | `driver` | One session, from its start to its end |
//! | `check` | The property that every run must have |
//! | `tests` | The random scripts, and some that are written by hand |

mod check;
mod driver;
mod fakes;
mod request;
mod tests;
mod world;
