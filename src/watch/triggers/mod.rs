//! What can change the table, with one file for each kind. A trigger looks at the table and the
//! target, and returns changes: it applies none, and arms nothing.

mod at_hook;
mod coroutine;
mod frame;
mod ifunc;
mod loader;
mod module;
mod object;
mod open_calls;
mod owner;
mod placement;
mod pointer;
mod process;
mod wide;

pub use frame::{CallState, call_frame, call_state, has_left_frame, in_call, is_lent};
pub use placement::{check_room, place};
pub use pointer::follow;

use super::population::Life;
use super::{Change, Table, Variables};
use crate::explain::TargetView;
use crate::model::{
    Activity, Addr, AddrRange, Bytes, Context, Error, Hook, Instance, Purpose, Remark, Returned, SpaceId,
    Trap, WatchId,
};
use crate::plan::{Capabilities, Planner};
use crate::target::Fork;
use std::collections::BTreeSet;
use std::rc::Rc;

pub enum Trigger {
    /// A breakpoint that is there for tripline's own sake has fired in this space.
    Fired {
        space: SpaceId,
        purpose: Purpose,
        trap: Rc<Trap>,
    },
    /// The call that an instance lasts for has been found to be over.
    CallOver(Rc<Instance>),
    /// A call that is at its entry hook, and whose thread has no finished calls any more.
    CallBegins {
        space: SpaceId,
        watch: WatchId,
        site: usize,
        trap: Rc<Trap>,
    },
    /// An object has come to the part of its life that is watched, and its hooks are planned for that.
    ArmObject {
        space: SpaceId,
        watch: WatchId,
        life: Life,
    },
    /// The uprobes of a lifecycle's `function` do not fire in this space. The kernel had counted `made` objects.
    UprobeFailed {
        space: SpaceId,
        watch: WatchId,
        function: usize,
        made: u64,
    },
    /// A file has been mapped at this address.
    FileMapped(SpaceId, Addr),
    /// Resolves a watch that is not new: for another program, or another set of libraries.
    PlaceAgain {
        space: SpaceId,
        watch: WatchId,
    },
    /// Takes back that placement if it does not fit beside the others.
    CheckRoom {
        space: SpaceId,
        watch: WatchId,
    },
    /// A thread or CPU may lack its copies of thread-local or per-CPU places.
    NewOwner(SpaceId, Context),
    Forked(Fork),
    ProgramReplaced {
        old: SpaceId,
        new: Option<SpaceId>,
        name: String,
    },
    /// A process that already runs has come to be watched.
    Joined(SpaceId),
    ModulesChanged {
        unloaded: Vec<String>,
        at_ns: u64,
    },
    /// These owners have new instances, which may be more than the slots hold. `None` is everyone.
    MakeRoom(SpaceId, BTreeSet<Option<Context>>),
    /// Comparing has found these bytes of a wide instance changed, to `held`.
    Changed {
        whole: Rc<Instance>,
        bytes: AddrRange,
        held: Bytes,
    },
    /// A change that needs no looking.
    Direct(Change),
}

/// What triggers need of the rest of the engine.
pub struct Surroundings<'a> {
    pub target: TargetView<'a>,
    pub planner: &'a Planner,
    pub activity: &'a Activity,
    /// How many hits each watch has had.
    pub hits: &'a dyn Fn(WatchId) -> u64,
    /// Until the first program's libraries are loaded, a watch that cannot be placed is a failure.
    pub starting: bool,
}

/// All that a trigger can see.
pub struct Scene<'a, 'b> {
    pub table: &'a Table,
    pub variables: &'a Variables,
    pub around: &'a mut Surroundings<'b>,
}

impl Scene<'_, '_> {
    fn can(&self) -> &Capabilities {
        self.around.planner.capabilities()
    }
}

/// A return that is to be a hit, with an instance at the address that it has led to.
pub type Return = (Instance, Trap, Returned);

#[derive(Default)]
pub struct Effects {
    pub changes: Vec<Change>,
    pub remarks: Vec<Remark>,
    /// Triggers to run once the changes are applied.
    pub then: Vec<Trigger>,
    pub returns: Vec<Return>,
    /// The session cannot begin.
    pub failure: Option<Error>,
}

impl From<Vec<Change>> for Effects {
    fn from(changes: Vec<Change>) -> Self {
        Self { changes, ..Self::default() }
    }
}

impl Trigger {
    pub(super) fn run(self, scene: &mut Scene) -> Effects {
        match self {
            Self::Fired { space, purpose, trap } => match purpose {
                Purpose::Watch(_) | Purpose::Hook(Hook::Waypoint) => Effects::default(),
                Purpose::Pointer(instance) => pointer::written(scene, &instance, &trap),
                Purpose::Hook(Hook::Loader) => loader::reports(scene, space, &trap),
                Purpose::Hook(Hook::Entry { watch, site }) => {
                    frame::entered(scene, space, (watch, site), trap)
                }
                Purpose::Hook(Hook::Object { watch, function, at_return }) => {
                    object::fired(scene, (space, watch), function, at_return, &trap)
                }
                Purpose::Hook(Hook::Initializer(watch)) => loader::initializes(scene, space, watch),
                Purpose::Hook(Hook::Resolver(watch)) => ifunc::resolver_called(scene, space, watch, &trap),
                Purpose::Hook(Hook::ResolverReturn(watch)) => {
                    ifunc::resolver_returned(scene, space, watch, &trap)
                }
                Purpose::Hook(Hook::Release(watch)) => module::releasing(scene, space, watch, &trap).into(),
                Purpose::Hook(Hook::ModuleUnload) => module::unloading(scene, &trap),
            },
            Self::CallOver(instance) => frame::end_call(scene, &instance).into(),
            Self::CallBegins { space, watch, site, trap } => {
                frame::begin_call(scene, space, (watch, site), &trap)
            }
            Self::ArmObject { space, watch, life } => object::arm(scene, (space, watch), &life),
            Self::UprobeFailed { space, watch, function, made } => {
                object::hook_by_register(scene, (space, watch), function, made)
            }
            Self::FileMapped(space, addr) => loader::check_imports(scene, space, addr),
            Self::PlaceAgain { space, watch } => placement::place_again(scene, space, watch),
            Self::CheckRoom { space, watch } => placement::keep_if_it_fits(scene, space, watch),
            Self::NewOwner(space, context) => owner::give_copies(scene, space, context).into(),
            Self::Forked(Fork { parent, child, from, to }) => {
                process::forked(scene, (parent, from), (child, to)).into()
            }
            Self::ProgramReplaced { old, new, name } => process::program_replaced(scene, old, new, &name),
            Self::Joined(space) => {
                process::joined(scene, space, |watch| scene.table.watch(watch).fixed.is_none())
            }
            Self::ModulesChanged { unloaded, at_ns } => module::changed(scene, &unloaded, at_ns),
            Self::MakeRoom(space, owners) => wide::make_room(scene, space, &owners).into(),
            Self::Changed { whole, bytes, held } => wide::probe(scene, whole, bytes, held).into(),
            Self::Direct(change) => vec![change].into(),
        }
    }
}
