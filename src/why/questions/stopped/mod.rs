//! Looks at a thread that is held at the failure or just after a write, and turns what it finds into the facts of
//! `proofs`.
//!
//! `thread` and `code` give the raw state. `inspector` adds variables, heap blocks and, through `rewind`, the path
//! by which the thread has come. `symptom` and `write_facts` ask their questions of the inspector.

pub mod code;
pub mod inspector;
mod rewind;
pub mod symptom;
pub mod thread;
pub mod write_facts;
