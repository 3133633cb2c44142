//! Access to the running kernel's structures, and the functions that free them.
//!
//! The structures are walked by BTF, with a [`Cursor`] that takes members by name, so no offset is fixed in
//! tripline. Where a kernel lacks an expected member, the walk fails with [`unexpected`].

use crate::model::{Addr, Error, ErrorKind, Result};
use crate::sizer::evaluator::scope::{KernelOwner, Scope};
use crate::target::{Cursor, Kernel, Structures};

/// For each type of object, the functions that get it as their first argument just before it is freed, in order of
/// preference. They are large, or lie in other source files than their callers, and so are not inlined.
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

/// The name and address of the function to hook, to see an object of this type being freed.
pub fn release_of(kernel: &Kernel, type_name: &str) -> Option<(&'static str, Addr)> {
    if !kernel.can_be_hooked() {
        return None;
    }
    let (_, functions) = RELEASES.iter().find(|(known, _)| *known == type_name)?;
    functions.iter().find_map(|&function| Some((function, kernel.symbol(function)?)))
}

/// The running kernel, with the means to read its structures.
#[derive(Clone, Copy)]
pub struct LiveKernel<'a> {
    pub scope: &'a Scope<'a>,
    pub kernel: &'a Kernel,
    pub structures: &'a Structures,
}

impl<'a> LiveKernel<'a> {
    pub fn of(scope: &'a Scope<'a>) -> Result<Self> {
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

    /// A cursor at the global variable `symbol`, which is a `struct name`.
    pub fn variable(&self, symbol: &str, name: &'static str) -> Result<Cursor<'a>> {
        let addr =
            self.kernel.symbol(symbol).ok_or_else(|| self.scope.lookup().unknown_name(symbol, None))?;
        self.structures.at(addr, name).ok_or_else(|| unexpected(name))
    }

    /// Makes the watch end when `object` is freed, or records a blind spot if that cannot be seen.
    pub fn lasts_as_long_as(&self, object: &Cursor, name: String) {
        let Some((_, release)) = release_of(self.kernel, &object.ty.name) else {
            return self
                .scope
                .blind_spot(format!("If {name} is freed, that is not seen, and the watch stays."));
        };
        self.scope.findings.borrow_mut().owner.get_or_insert(KernelOwner {
            name,
            addr: object.addr,
            release,
        });
    }
}

/// The error for a walk through `struct what` that has failed.
pub fn unexpected(what: &str) -> Error {
    let cause = format!(
        "this kernel keeps its `{what}` in a way that tripline does not know, or it has just changed"
    );
    Error::new(cause)
        .with_kind(ErrorKind::Unsupported)
        .with_hint("try again, or give the address with a cast")
}
