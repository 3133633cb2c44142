//! Names for things in the running kernel that have no symbol: `task(1234)`, `vm.swappiness`, `current` and so on.
//!
//! A *finder* is one of the built-in functions such as `task(...)` and `netdev(...)`. It walks the kernel's lists
//! once, when the expression is evaluated, and returns a constant pointer. It also records the object in the
//! scope's findings, so that the caller can end the watch when the object is freed.

mod live;
mod objects;
mod sysctl;

pub use live::release_of;
pub use sysctl::is_sysctl_folder;

use super::object::{Object, with_input};
use super::scope::Scope;
use crate::model::{BinaryOp, Error, Input, Number, Result, SizeSource, Term, Type};
use crate::spec::Finder;
use crate::target::Cursor;
use live::{LiveKernel, unexpected};

/// The value of one argument of a finder.
pub enum FinderArgument {
    Number(u64),
    Text(String),
}

/// Evaluates a finder, such as `task(1234)`.
pub fn find(
    scope: &Scope,
    finder: Finder,
    arguments: impl Iterator<Item = Result<FinderArgument>>,
) -> Result<Object> {
    use FinderArgument::{Number, Text};
    let live = LiveKernel::of(scope)?;
    let (found, name) = match (finder, &arguments.collect::<Result<Vec<_>>>()?[..]) {
        (Finder::Sysctl, [Text(name)]) => return sysctl::find(live, name, None),
        (Finder::Sysctl, [Text(name), Number(pid)]) => return sysctl::find(live, name, Some(*pid)),
        (Finder::Task, [Number(pid)]) => (live.task(*pid)?, format!("task {pid}")),
        (Finder::File, [Number(pid), Number(fd)]) => {
            (live.file(*pid, *fd)?, format!("file {fd} of task {pid}"))
        }
        (Finder::Inode, [Text(path)]) => (live.inode(path)?, format!("the inode of {path}")),
        (Finder::Netdev, [Text(name)]) => (live.netdev(name)?, format!("the device {name}")),
        (Finder::Pci, [Text(name)]) => (live.pci(name)?, format!("the device {name}")),
        (Finder::Module, [Text(name)]) => return live.module(name).map(|module| pointer_to(&module)),
        _ => {
            let hint = r#"write task(PID), file(PID, FD), inode("/path"), netdev("eth0"), module("name"), pci("0000:00:01.0") or sysctl("vm.swappiness"[, PID])"#;
            let cause = format!("`{}` does not take these arguments", finder.name());
            return Err(Error::new(cause).with_hint(hint));
        }
    };
    live.lasts_as_long_as(&found, name);
    Ok(pointer_to(&found))
}

fn pointer_to(found: &Cursor) -> Object {
    Object::computed(found.addr.into(), Type::pointer_to(found.ty.clone())).sized_by(SizeSource::Btf)
}

/// Evaluates `current`, `uid` or `ppid` in a condition on the kernel. `current_task` means the same as `current`,
/// since only some kernels have that variable.
pub fn of_current(scope: &Scope, name: &str) -> Option<Result<Object>> {
    let is_known = matches!(name, "current" | "current_task" | "uid" | "ppid");
    if !is_known || scope.program.kernel.is_none() || !scope.has_thread {
        return None;
    }
    let object = |live: LiveKernel| {
        let (identity, task) = live.kernel.identity().zip(live.structures.named("task_struct"))?;
        Some(match name {
            "uid" => Object::number(identity.uid.clone(), Number::Int { bits: 32, signed: false }),
            "ppid" => Object::number(identity.ppid.clone(), Number::INT),
            _ => Object::computed(Term::Input(Input::Current), Type::pointer_to(task)),
        })
    };
    Some(LiveKernel::of(scope).and_then(|live| object(live).ok_or_else(|| unexpected("task_struct"))))
}

/// Rewrites `condition` so that each per-CPU variable means the copy of the CPU that traps.
pub fn on_own_cpu(scope: &Scope, condition: Term) -> Term {
    let offsets = scope.program.kernel.as_ref().and_then(|kernel| kernel.symbol("__per_cpu_offset"));
    let Some(offsets) = offsets else { return condition };
    let index = Term::of_words(BinaryOp::Multiply, Term::Input(Input::Cpu), Term::Const(8));
    with_input(&condition, Input::CpuOffset, &Term::from(offsets).plus_term(index).load_word())
}
