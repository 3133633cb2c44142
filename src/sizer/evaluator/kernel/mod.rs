//! The running kernel's things by the names that people know.

mod calls;
mod objects;
mod sysctl;

pub(super) use calls::KernelCall;
pub(super) use sysctl::is_sysctl_folder;

use super::object::Storage;
use super::{Object, Scope, advice, expression};
use crate::model::{Addr, BinaryOp, Error, ErrorKind, Input, Number, Result, SizeSource, Term, Type};
use crate::spec::{Expr, Finder};
use crate::target::{Cursor, Kernel, Structures};
use objects::Objects;

/// For each kind of object, functions that get it as their first argument just before it goes. They are
/// large, or lie in other source files than their callers, and so are not inlined.
const RELEASES: [(&str, &[&str]); 8] = [
    ("struct task_struct", &["security_task_free", "release_task"]),
    ("struct file", &["security_file_free", "__fput"]),
    ("struct inode", &["security_inode_free", "__destroy_inode"]),
    ("struct dentry", &["__dentry_kill"]),
    ("struct net_device", &["netdev_unregister_kobject"]),
    ("struct pci_dev", &["pci_remove_sysfs_dev_files"]),
    ("struct ctl_table_header", &["unregister_sysctl_table"]),
    ("struct uts_namespace", &["free_uts_ns"]),
];

/// An object that a place lies in or is reached from, and that the kernel can free.
#[derive(Clone)]
pub struct Owner {
    /// Such as "task 1234".
    pub name: String,
    pub addr: Addr,
    /// The function that is called with it then.
    pub release: Addr,
}

fn release_of(kernel: &Kernel, type_name: &str) -> Option<(&'static str, Addr)> {
    let (_, functions) =
        RELEASES.iter().find(|(known, _)| *known == type_name).filter(|_| kernel.can_be_hooked())?;
    functions.iter().find_map(|&function| Some((function, kernel.symbol(function)?)))
}

/// The running kernel, with the means to read its structures.
#[derive(Clone, Copy)]
struct Live<'a> {
    scope: &'a Scope<'a>,
    kernel: &'a Kernel,
    structures: &'a Structures,
}

impl<'a> Live<'a> {
    fn of(scope: &'a Scope<'a>) -> Result<Self> {
        let unsupported = |why: &str, fix| Error::new(why).with_kind(ErrorKind::Unsupported).with_hint(fix);
        let kernel = scope.program.kernel.as_deref().filter(|kernel| kernel.live).ok_or_else(|| {
            unsupported("this names something in the running kernel", "use -k, with no saved files")
        })?;
        let structures = kernel.structures().ok_or_else(|| match kernel.memory.is_readable() {
            true => unsupported("this kernel has no BTF, so its structures are not known", "use a C symbol"),
            false => unsupported("the kernel's memory cannot be read", "run as root, without lockdown"),
        })?;
        Ok(Self { scope, kernel, structures })
    }

    /// The variable `symbol`, which is a `struct name`.
    fn variable(&self, symbol: &str, name: &'static str) -> Result<Cursor<'a>> {
        let addr =
            self.kernel.symbol(symbol).ok_or_else(|| advice::unknown_name(self.scope, symbol, None))?;
        self.structures.at(addr, name).ok_or_else(|| unexpected(name))
    }

    /// Has the watch end when `object` is freed, or says that this cannot be seen.
    fn lasts_as_long_as(&self, object: &Cursor, name: String) {
        match release_of(self.kernel, &object.ty.name) {
            Some((_, release)) => {
                self.scope.findings.borrow_mut().owner.get_or_insert(Owner {
                    name,
                    addr: object.addr,
                    release,
                });
            }
            None => {
                self.scope.blind_spot(format!("If {name} is freed, that is not seen, and the watch stays."))
            }
        }
    }
}

fn unexpected(what: &str) -> Error {
    Error::new(format!(
        "this kernel keeps its `{what}` in a way that tripline does not know, or it has just changed"
    ))
    .with_kind(ErrorKind::Unsupported)
    .with_hint("try again, or give the address with a cast")
}

enum Argument {
    Number(u64),
    Text(String),
}

fn argument(scope: &Scope, expr: &Expr) -> Result<Argument> {
    match scope.object(expr)?.storage {
        Storage::Text(text) => Ok(Argument::Text(String::from_utf8_lossy(&text).into())),
        _ => expression::constant(scope, expr).map(Argument::Number),
    }
}

/// What `task(1234)` and its like stand for.
pub(super) fn find(scope: &Scope, finder: Finder, arguments: &[Expr]) -> Result<Object> {
    use Argument::{Number, Text};
    let (live, arguments) = (Live::of(scope)?, arguments.iter().map(|it| argument(scope, it)));
    let objects = Objects(live);
    let (found, name) = match (finder, &arguments.collect::<Result<Vec<_>>>()?[..]) {
        (Finder::Sysctl, [Text(name)]) => return sysctl::find(live, name, None),
        (Finder::Sysctl, [Text(name), Number(pid)]) => return sysctl::find(live, name, Some(*pid)),
        (Finder::Task, [Number(pid)]) => (objects.task(*pid)?, format!("task {pid}")),
        (Finder::File, [Number(pid), Number(fd)]) => {
            (objects.file(*pid, *fd)?, format!("file {fd} of task {pid}"))
        }
        (Finder::Inode, [Text(path)]) => (objects.inode(path)?, format!("the inode of {path}")),
        (Finder::Netdev, [Text(name)]) => (objects.netdev(name)?, format!("the device {name}")),
        (Finder::Pci, [Text(name)]) => (objects.pci(name)?, format!("the device {name}")),
        (Finder::Module, [Text(name)]) => return objects.module(name).map(|module| pointer_to(&module)),
        _ => {
            let hint = r#"write task(PID), file(PID, FD), inode("/path"), netdev("eth0"), module("name"), pci("0000:00:01.0") or sysctl("vm.swappiness"[, PID])"#;
            return Err(Error::new("these are not the arguments that it takes").with_hint(hint));
        }
    };
    live.lasts_as_long_as(&found, name);
    Ok(pointer_to(&found))
}

fn pointer_to(found: &Cursor) -> Object {
    Object {
        size_source: SizeSource::Btf,
        ..Object::computed(found.addr.into(), Type::pointer_to(found.ty.clone()))
    }
}

/// `current`, `uid` or `ppid` in a condition. Only some kernels keep the first in `current_task`.
pub(super) fn of_current(scope: &Scope, name: &str) -> Option<Result<Object>> {
    if scope.program.kernel.is_none()
        || !scope.has_thread
        || !["current", "current_task", "uid", "ppid"].contains(&name)
    {
        return None;
    }
    let object = |live: Live| {
        let (identity, task) = live.kernel.identity().zip(live.structures.named("task_struct"))?;
        Some(match name {
            "uid" => Object::number(identity.uid.clone(), Number::Int { bits: 32, signed: false }),
            "ppid" => Object::number(identity.ppid.clone(), Number::INT),
            _ => Object::computed(Term::Input(Input::Current), Type::pointer_to(task)),
        })
    };
    Some(Live::of(scope).and_then(|live| object(live).ok_or_else(|| unexpected("task_struct"))))
}

/// `condition` with each per-CPU variable meaning the copy of the CPU that traps.
pub(super) fn on_own_cpu(scope: &Scope, condition: Term) -> Term {
    let offsets = scope.program.kernel.as_ref().and_then(|kernel| kernel.symbol("__per_cpu_offset"));
    let Some(offsets) = offsets else { return condition };
    let index = Term::binary(BinaryOp::Multiply, Number::ADDRESS, Term::Input(Input::Cpu), Term::Const(8));
    let own = Term::from(offsets).plus_term(index).load_word();
    condition.replaced(&|term| (*term == Term::Input(Input::CpuOffset)).then(|| own.clone()))
}
