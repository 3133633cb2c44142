//! The traps that are armed, and what each is for.

use super::space::{BindingId, SpaceId};
use crate::model::{AddrRange, BreakpointId};
use crate::plan::Breakpoint;
use rustc_hash::FxHashMap;
use std::rc::Rc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Watched {
    pub binding: BindingId,
    pub watch: u32,
    /// Tells a late hit on an object that the pointer has since left.
    pub addr: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Watch(Watched),
    Pointer(BindingId),
    Entry {
        watch: u32,
        site: usize,
    },
    Resolver(u32),
    ResolverReturn(u32),
    Loader,
    /// The kernel is about to free a module.
    ModuleUnload,
}

impl Purpose {
    pub fn watched(&self) -> Option<Watched> {
        if let Self::Watch(watched) = self { Some(*watched) } else { None }
    }
}

#[derive(Clone)]
pub struct Armed {
    pub breakpoint: Rc<Breakpoint>,
    pub purposes: Rc<[Purpose]>,
}

impl Armed {
    pub fn watches(&self) -> impl Iterator<Item = Watched> {
        self.purposes.iter().filter_map(Purpose::watched)
    }
}

/// Every trap that is armed or may still have a hit on its way. Threads share equal traps.
#[derive(Default)]
pub struct Traps {
    by_id: FxHashMap<BreakpointId, Armed>,
    by_content: FxHashMap<(SpaceId, Breakpoint, Vec<Purpose>), BreakpointId>,
    /// Those found unused at the last collection; their hits have been drained since.
    unused: Vec<BreakpointId>,
    made: u32,
}

impl Traps {
    pub fn get(&self, id: BreakpointId) -> Option<Armed> {
        self.by_id.get(&id).cloned()
    }

    pub fn cover(&self, bytes: AddrRange) -> bool {
        self.by_id.values().any(|armed| armed.breakpoint.slot.overlaps(bytes))
    }

    pub fn serving(&self, wanted: BindingId) -> impl Iterator<Item = &Rc<Breakpoint>> {
        let serves = move |armed: &&Armed| armed.watches().any(|watched| watched.binding == wanted);
        self.by_id.values().filter(serves).map(|armed| &armed.breakpoint)
    }

    pub fn intern(
        &mut self,
        space: SpaceId,
        breakpoint: Breakpoint,
        purposes: Vec<Purpose>,
    ) -> Rc<Breakpoint> {
        let id = *self.by_content.entry((space, breakpoint.clone(), purposes.clone())).or_insert_with(|| {
            self.made += 1;
            let id = BreakpointId(self.made);
            self.by_id.insert(
                id,
                Armed { breakpoint: Breakpoint { id, ..breakpoint }.into(), purposes: purposes.into() },
            );
            id
        });
        self.by_id[&id].breakpoint.clone()
    }

    pub fn collect_unused(&mut self) {
        let is_unused = |armed: &Armed| Rc::strong_count(&armed.breakpoint) == 1;
        self.unused.sort_unstable();
        self.by_id.retain(|id, armed| !is_unused(armed) || self.unused.binary_search(id).is_err());
        self.unused =
            self.by_id.values().filter(|armed| is_unused(armed)).map(|armed| armed.breakpoint.id).collect();
        self.by_content.retain(|_, id| self.by_id.get(id).is_some_and(|armed| !is_unused(armed)));
    }
}
