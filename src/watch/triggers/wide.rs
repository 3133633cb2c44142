//! Places without slots: which instances must go wide, and the probes on bytes that were found changed.

use super::Scene;
use crate::model::{AddrRange, Bytes, Context, Cover, Instance, InstanceId, SpaceId};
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
        true => overflow(&table.instances(space).map(|instance| instance.owner).collect()),
        false => overflow(owners),
    };
    misfits.into_iter().flat_map(widen).collect()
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
        backing: scene.around.tasks.space(whole.space).backing(bytes.addr),
        cover: Cover::Probe { whole: whole.clone(), held },
        ..Instance::clone(&whole)
    };
    vec![Change::Probe { probe, most: scene.can().rules.data_slots as usize }]
}
