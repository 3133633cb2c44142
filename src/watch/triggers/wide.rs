//! Places without slots: which instances must go wide, and the probes on bytes that were found changed.

use super::Scene;
use crate::model::{AddrRange, Bytes, Context, Cover, HEAD_BYTES, Instance, InstanceId, SpaceId};
use crate::watch::{Change, Ending, demand};
use std::collections::BTreeSet;
use std::rc::Rc;

/// Makes wide what the slots cannot hold, now that `owners` have new instances. `None` is everyone.
pub(super) fn make_room(scene: &Scene, space: SpaceId, owners: &BTreeSet<Option<Context>>) -> Vec<Change> {
    let (table, planner) = (scene.table, scene.around.planner);
    let overflow = |owners: &BTreeSet<Option<Context>>| {
        let of_owner = |&owner| planner.overflow(&demand(table, space, owner, false, planner));
        let mut all: Vec<Rc<Instance>> = owners.iter().flat_map(of_owner).collect();
        all.sort_by_key(|instance| instance.id);
        all.dedup();
        all
    };
    let widen = |old: Rc<Instance>| {
        let instance = Instance { id: InstanceId::fresh(), cover: Cover::Wide, ..Instance::clone(&old) };
        [Change::End(old, Ending::Released), Change::Begin { instance, heir_of: None }]
    };
    let misfits = match owners.contains(&None) {
        true => overflow(&table.instances(space).map(|instance| instance.owner()).collect()),
        false => overflow(owners),
    };
    let mut changes: Vec<Change> = misfits.into_iter().flat_map(widen).collect();
    if scene.can().watches_kernel() && !scene.can().counts_only {
        changes.extend(table.owned_by(space, None).iter().flat_map(|whole| probe_head(scene, whole)));
    }
    changes
}

/// Puts probes on the first bytes of a wide instance that has none there.
fn probe_head(scene: &Scene, whole: &Rc<Instance>) -> Vec<Change> {
    let is_own = |probe: &Rc<Instance>| probe.whole() == Some(whole) && probe.offset_in_head().is_some();
    let is_bare = whole.is_wide() && !scene.table.probes(whole.space).iter().any(is_own);
    let Some(range) = whole.range.filter(|_| is_bare) else { return Vec::new() };
    let head = AddrRange { len: whole.placed.layout.byte_len().min(HEAD_BYTES), ..range };
    let (memory, rules) = (scene.around.target.space(whole.space).memory(), scene.can().rules);
    let slots = rules.cover(head).take(rules.data_slots as usize - 1);
    slots.flat_map(|bytes| probe(scene, whole.clone(), bytes, memory.bytes(bytes))).collect()
}

/// `bytes` of `whole` were found changed, and now hold `held`.
pub(super) fn probe(scene: &Scene, whole: Rc<Instance>, bytes: AddrRange, held: Bytes) -> Vec<Change> {
    if !scene.table.is_live(&whole) {
        return Vec::new();
    }
    let probe = Instance {
        id: InstanceId::fresh(),
        term: bytes.addr.into(),
        range: Some(bytes),
        pointers: Vec::new(),
        backing: scene.around.target.space(whole.space).backing(bytes.addr),
        cover: Cover::Probe { whole: whole.clone(), held },
        ..Instance::clone(&whole)
    };
    vec![Change::Probe { probe, most: scene.can().rules.data_slots as usize }]
}
