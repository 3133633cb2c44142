//! The [`World`] behind each of the engine's interfaces to the outside, one fake to a file.
//!
//! A fake only translates. What happens, and what is true, is left to the world.

mod backend;
mod hooks;
mod protection;
mod target;
mod thread_control;

pub use backend::FakeBackend;
pub use hooks::FakeHooks;
pub use protection::FakeProtection;
pub use target::FakeTarget;

use super::world::World;
use std::cell::RefCell;
use std::rc::Rc;

pub type Shared = Rc<RefCell<World>>;
