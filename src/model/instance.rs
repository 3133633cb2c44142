//! A watch as it stands in one address space, and the reasons that a breakpoint can have.

use super::language::MovingStack;
use super::{
    Access, Addr, AddrRange, BinaryOp, Bytes, Context, Error, HeapObject, InstanceId, Modes, Placed, Remark,
    SpaceId, Term, Tid, WatchId,
};
use std::hash::{Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;

/// So many bytes at the start of a large place in the kernel keep slots. A string is changed from there on.
pub const HEAD_BYTES: u64 = 24;

/// A watch's bytes in one address space: for everyone, or for one thread, CPU or call.
///
/// It never changes. When its place moves it ends and another begins, so a trap that is read late
/// still knows what it was for.
#[derive(Clone, Debug)]
pub struct Instance {
    pub id: InstanceId,
    pub watch: WatchId,
    pub space: SpaceId,
    /// Which copy of a function it is in.
    pub site: usize,
    pub lifetime: Lifetime,
    /// Its address, with the owner's inputs filled in, so that only pointers are left to read.
    pub term: Term,
    pub condition: Option<Term>,
    pub modes: Modes,
    /// `None` while a pointer on the way is null.
    pub range: Option<AddrRange>,
    pub pointers: Vec<AddrRange>,
    pub backing: Option<Backing>,
    pub placed: Arc<Placed>,
    pub cover: Cover,
}

/// What an instance's bytes belong to, and so how long the instance lasts.
#[derive(Clone, Debug)]
pub enum Lifetime {
    /// The address space, as a global variable does.
    Space,
    /// One thread or CPU, as its copy of a thread-local or per-CPU variable does.
    Context(Context),
    /// One function call of this thread, as a local variable does.
    Call(Tid, CallFrame),
    /// One object that a function has made.
    Object(Arc<HeapObject>),
}

/// How an instance's own bytes are watched. The pointers on the way to it always have slots.
#[derive(Clone, Debug)]
pub enum Cover {
    Slots,
    /// By protecting its pages, or by comparing it.
    Wide,
    /// It is a *probe*: a few bytes of `whole` that were found changed, and get a slot if one is free.
    /// They were last seen to hold `held`.
    Probe {
        whole: Rc<Instance>,
        held: Bytes,
    },
}

impl Instance {
    /// The thread or CPU that the bytes belong to. It is `None` if they are everyone's.
    pub fn owner(&self) -> Option<Context> {
        match self.lifetime {
            Lifetime::Context(context) => Some(context),
            Lifetime::Call(tid, _) => Some(Context::Thread(tid)),
            Lifetime::Space | Lifetime::Object(_) => None,
        }
    }

    pub fn frame(&self) -> Option<&CallFrame> {
        if let Lifetime::Call(_, frame) = &self.lifetime { Some(frame) } else { None }
    }

    pub fn object(&self) -> Option<&Arc<HeapObject>> {
        if let Lifetime::Object(object) = &self.lifetime { Some(object) } else { None }
    }

    pub fn is_wide(&self) -> bool {
        matches!(self.cover, Cover::Wide)
    }

    /// Whether it lies in an object whose life has ended.
    pub fn is_freed(&self) -> bool {
        self.object().is_some_and(|object| object.freed.is_some())
    }

    /// The instance that this is a probe of.
    pub fn whole(&self) -> Option<&Rc<Self>> {
        if let Cover::Probe { whole, .. } = &self.cover { Some(whole) } else { None }
    }

    /// For a probe that stays on the first bytes of a place in the kernel: its offset there.
    pub fn offset_in_head(&self) -> Option<u64> {
        let offset = self.range?.addr.checked_offset_from(self.whole()?.range?.addr)?;
        (self.modes == Modes::KERNEL && self.object().is_none() && offset < HEAD_BYTES).then_some(offset)
    }

    /// Whether any of `bytes` is watched. A place such as `table[*].len` leaves out most of its range.
    pub fn watches_any(&self, bytes: AddrRange) -> bool {
        self.range.is_some_and(|range| self.placed.at(range.addr).watched_in(bytes).next().is_some())
    }

    /// The warning that the instance's memory was `what`, such as "unmapped". There is none for a freed object, whose
    /// allocator may do as it likes with the memory.
    pub fn memory_warning(&self, what: &str) -> Option<Remark> {
        if self.is_freed() {
            return None;
        }
        let warning =
            Error::new(format!("the memory of watch {}, `{}`, was {what}", self.watch, self.placed.label));
        Some(Remark::Warning(
            warning.with_hint("the watch stays at that address, whatever comes to lie there"),
        ))
    }

    pub fn access(&self) -> Access {
        self.placed.access
    }

    /// `None` without an address.
    pub fn value_id(&self) -> Option<ValueId> {
        Some(ValueId::of(self.watch, self.space, self.range?.addr, self.backing))
    }
}

impl PartialEq for Instance {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Instance {}

impl Hash for Instance {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

/// The calls in which a place exists.
#[derive(Clone, Debug)]
pub struct Call {
    /// Where a call's registers give the place's address.
    pub hook: Addr,
    pub entry: Addr,
    pub code: Vec<AddrRange>,
    /// The place is reached through a local pointer, which holds rubbish until it is assigned.
    pub starts_unset: bool,
    /// The place is the saved return address, which the call reads as its last act.
    pub is_return_address: bool,
    /// The place lies in the call's own frame, and not behind a pointer.
    pub is_in_frame: bool,
    /// It lies there, and the function takes no address in its frame, so no other thread can be given a pointer to it.
    pub is_private: bool,
    /// The place is reached through a parameter.
    pub is_of_argument: bool,
    /// The code in which other variables have its bytes.
    pub rivals: Vec<AddrRange>,
    pub moving_stack: Option<&'static MovingStack>,
}

/// One such call.
#[derive(Clone, Debug)]
pub struct CallFrame {
    /// The canonical frame address, as it was at first.
    pub address: Addr,
    pub call: Rc<Call>,
    pub coroutine: Option<Coroutine>,
}

/// What runs a call on a stack that can move, in one thread after another.
#[derive(Clone, Copy, Debug)]
pub struct Coroutine {
    pub layout: &'static MovingStack,
    /// The address of its control block.
    pub block: Addr,
    /// From the top of its stack down to the call's frame address.
    pub depth: u64,
}

impl CallFrame {
    /// The frame address at any time.
    pub fn address_term(&self) -> Term {
        self.coroutine.map_or(self.address.into(), |Coroutine { layout, block, depth }| {
            Term::of_words(BinaryOp::Subtract, Term::from(block + layout.top).load_word(), Term::Const(depth))
        })
    }
}

/// The file, or the shared memory, behind an address. Private anonymous memory has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Backing {
    pub device: u64,
    pub inode: u64,
    /// Of that address.
    pub offset: u64,
    pub shared: bool,
}

/// A watch's bytes, wherever they are mapped. Instances with equal ones have one history of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ValueId {
    Private { watch: WatchId, space: SpaceId, addr: Addr },
    Shared { watch: WatchId, backing: Backing },
}

impl ValueId {
    pub fn of(watch: WatchId, space: SpaceId, addr: Addr, backing: Option<Backing>) -> Self {
        match backing {
            Some(backing) if backing.shared => Self::Shared { watch, backing },
            _ => Self::Private { watch, space, addr },
        }
    }
}

/// A breakpoint of tripline's own, which tells when a place comes to be or goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hook {
    /// The dynamic loader is changing its list of libraries.
    Loader,
    /// A call of the function whose variable is watched.
    Entry {
        watch: WatchId,
        site: usize,
    },
    /// A call of the function with this index in the watch's [`Lifecycle`](super::Lifecycle), or its return.
    Object {
        watch: WatchId,
        function: usize,
        at_return: bool,
    },
    /// A library is relocated, and about to be initialized.
    Initializer(WatchId),
    /// A call of an IFUNC resolver, and its return.
    Resolver(WatchId),
    ResolverReturn(WatchId),
    /// The session's caller wants to know of each thread that gets there.
    Waypoint,
    /// The kernel is about to free a module.
    ModuleUnload,
    /// It is about to free an object of the kind that the watch lies in.
    Release(WatchId),
}

/// What a breakpoint is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Watch(Rc<Instance>),
    /// A pointer on the way to the instance.
    Pointer(Rc<Instance>),
    Hook(Hook),
}

impl Purpose {
    pub fn watched(&self) -> Option<&Rc<Instance>> {
        if let Self::Watch(instance) = self { Some(instance) } else { None }
    }

    /// The watch that it serves, unless it serves several.
    pub fn watch(&self) -> Option<WatchId> {
        match self {
            Self::Watch(instance) | Self::Pointer(instance) => Some(instance.watch),
            Self::Hook(
                Hook::Entry { watch, .. }
                | Hook::Object { watch, .. }
                | Hook::Initializer(watch)
                | Hook::Release(watch)
                | Hook::Resolver(watch)
                | Hook::ResolverReturn(watch),
            ) => Some(*watch),
            Self::Hook(Hook::Loader | Hook::Waypoint | Hook::ModuleUnload) => None,
        }
    }
}
