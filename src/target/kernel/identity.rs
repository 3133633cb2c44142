//! Who a task is, as terms that are read at its trap: by the time that tripline looks, it may have gone.

use super::Structures;
use crate::model::{Addr, Comm, Environment, Input, Task, Term, Trap};
use rustc_hash::FxHashMap;
use std::cell::RefCell;

const MAX_CGROUP_DEPTH: usize = 256;
const REMEMBERED_CGROUPS: usize = 10_000;

pub struct Identity {
    pub uid: Term,
    pub ppid: Term,
    parent: [Term; 2],
    /// The cgroup's `kernfs_node`, and the number by which that is told from a later one at its address.
    cgroup: Option<[Term; 2]>,
    paths: RefCell<FxHashMap<u64, String>>,
}

struct AtTrap<'a>(&'a Trap);

impl Environment for AtTrap<'_> {
    fn input(&self, input: Input) -> Option<u64> {
        self.0.current.filter(|_| input == Input::Current).map(Addr::get)
    }

    fn load(&self, addr: Addr, _: u8) -> Option<u128> {
        self.0.loaded(addr)
    }
}

fn cgroup_path(structures: &Structures, node: Addr, id: u64) -> Option<String> {
    let node = structures.at(node, "kernfs_node")?;
    let parent = |node: &super::Cursor<'_>| node.get("parent").or_else(|| node.get("__parent"))?.pointer();
    let upwards =
        std::iter::successors(Some(node.clone()), |node| structures.at(parent(node)?, "kernfs_node"));
    let below_root = upwards.take(MAX_CGROUP_DEPTH).filter(|node| parent(node).is_some());
    let mut names = below_root.map(|node| node.get("name")?.text()).collect::<Option<Vec<_>>>()?;
    names.reverse();
    (node.get("id")?.number()? == id).then(|| format!("/{}", names.join("/")))
}

impl Identity {
    pub fn find(structures: &Structures) -> Option<Self> {
        let current = || Term::Input(Input::Current);
        let value = |path| structures.value(current(), "task_struct", path);
        let (name, _) = structures.locate(current(), "task_struct", "real_parent.comm")?;
        Some(Self {
            uid: value("real_cred.uid.val")?,
            ppid: value("real_parent.tgid")?,
            parent: [0, 8].map(|offset| name.clone().plus(offset).load_word()),
            cgroup: value("cgroups.dfl_cgrp.kn").zip(value("cgroups.dfl_cgrp.kn.id")).map(Into::into),
            paths: RefCell::default(),
        })
    }

    /// What must be read at a trap.
    pub fn terms(&self) -> Vec<Term> {
        [&self.uid, &self.ppid]
            .into_iter()
            .chain(&self.parent)
            .chain(self.cgroup.iter().flatten())
            .cloned()
            .collect()
    }

    /// `None` if that was not read.
    pub fn of(&self, trap: &Trap, structures: &Structures) -> Option<Task> {
        let value = |term: &Term| term.evaluate(&AtTrap(trap));
        let name = [value(&self.parent[0])?, value(&self.parent[1])?].map(u64::to_le_bytes);
        let cgroup = self.cgroup.as_ref().and_then(|[node, id]| {
            let (id, mut paths) = (value(id)?, self.paths.borrow_mut());
            if paths.len() >= REMEMBERED_CGROUPS {
                paths.clear();
            }
            let path =
                paths.get(&id).cloned().or_else(|| cgroup_path(structures, Addr::new(value(node)?), id))?;
            Some(paths.entry(id).or_insert(path).clone())
        });
        let parent = Comm::new(name.as_flattened()).text();
        Some(Task { uid: value(&self.uid)? as u32, ppid: value(&self.ppid)? as i32, parent, cgroup })
    }
}
