//! Plain data that every other layer shares. Nothing here does I/O.

mod access;
mod activity;
mod bytes;
mod error;
mod event;
mod gap;
mod hit;
mod ids;
mod instance;
mod record;
mod remark;
mod stack;
mod summary;
mod term;
mod text;
mod trap;
mod types;
mod value;

pub use access::{Access, AddrRange, Bits, Modes, SizeSource};
pub use activity::Activity;
pub use bytes::Bytes;
pub use error::{Error, ErrorKind, Result, Source, Span};
pub use event::{Event, Placed};
pub use gap::{Gap, GapKind};
pub use hit::{Change, Hit, Mode, ValueSource};
pub use ids::{BreakpointId, Context, InstanceId, Pid, SpaceId, Tid, WatchId};
pub use instance::{Backing, Call, CallFrame, Hook, Instance, Purpose, ValueId};
pub use record::{Record, Symbol, ThreadRow, WatchRow};
pub use remark::Remark;
pub use stack::{Frame, Stack};
pub use summary::{Site, SiteCounts, Summary, WatchSummary};
pub use term::{BinaryOp, Environment, Field, Input, Moment, Number, Term};
pub use text::{decode_text, plural, printable, until_nul};
pub use trap::{Comm, Method, Registers, Trap, VectorRegisters};
pub use types::{Kind, Layout, Member, Pointee, Type, TypeHandle, Variant, VirtualBase};
pub use value::Value;
