//! Plain data that every other layer shares. Nothing here does I/O.

mod access;
mod activity;
mod addr;
mod bytes;
mod crash;
mod error;
mod event;
mod gap;
mod hit;
mod ids;
mod instance;
pub mod language;
mod lifecycle;
mod object;
mod overwrite;
mod path;
mod record;
mod remark;
mod shape;
mod stack;
mod stack_pool;
mod summary;
mod term;
mod text;
mod trap;
mod types;
mod value;
mod words;

pub use access::{Access, AddrRange, Bits, Modes, SizeSource};
pub use activity::Activity;
pub use addr::Addr;
pub use bytes::Bytes;
pub use crash::{Crash, Origin, Verdict};
pub use error::{Error, ErrorKind, Result, Source, Span};
pub use event::{Backend, Event, Move, Placed};
pub use gap::{Gap, GapKind};
pub use hit::{Change, Hit, Mode, Task, ValueSource};
pub use ids::{BreakpointId, Context, InstanceId, Pid, SpaceId, Tid, WatchId};
pub use instance::{
    Backing, Call, CallFrame, Coroutine, Cover, HEAD_BYTES, Hook, Instance, Lifetime, Purpose, ValueId,
};
pub use language::Language;
pub use lifecycle::{
    Block, Carrier, Census, Duty, Entrance, Exit, Hooked, Lifecycle, OwnCode, Rank, SizeGuess,
};
pub use object::{HeapObject, name_of_block, position_in_block};
pub use overwrite::{Contents, Patch, changed_runs};
pub use path::{Holder, Step};
pub use record::{Record, Symbol, ThreadRow, WatchRow};
pub use remark::Remark;
pub use shape::{Every, Extent, MAX_WHOLE_BYTES, Naming, Part, Shape, shows_parts, unit_of};
pub use stack::{Frame, Stack};
pub use stack_pool::StackPool;
pub use summary::{PartCount, PartCounts, Site, SiteCounts, Summary, WatchSummary};
pub use term::{BinaryOp, Caller, CallerDatum, Environment, Field, Input, Moment, Number, Term, WhichCall};
pub use text::{decode_text, is_invisible, plural, printable, until_nul, without_groups};
pub use trap::{Comm, Method, Paired, Registers, Returned, Trap, VectorRegisters};
pub use types::{
    Bounds, Descriptor, Dimension, Kind, Layout, Member, Pointee, Type, TypeHandle, Variant, VirtualBase,
};
pub use value::Value;
pub use words::Words;
