//! Finds the variable behind a sysctl, through the kernel's own red-black trees of `ctl_table`s.
//!
//! A table entry gives a data pointer, a length and a handler. Its pointer and length are trusted only for the
//! kernel's stock handlers, such as `proc_dointvec`. Any other handler may keep the value elsewhere or in another
//! form, so there the bytes must be what the file in /proc/sys shows, or the sysctl is refused.

use super::live::{LiveKernel, unexpected};
use super::objects::no_such;
use crate::model::{Addr, AddrRange, Error, ErrorKind, Kind, Number, Result, SizeSource, Type, until_nul};
use crate::sizer::evaluator::object::Object;
use crate::symbols::VMLINUX;
use crate::target::Cursor;
use nix::sched::{CloneFlags, setns};
use std::cmp::Ordering;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const ROOT: &str = "/proc/sys";
/// The paths from a `task_struct` to the `ctl_table_set`s of its namespaces. A kernel has only some of them.
const SETS: [&str; 5] = [
    "nsproxy.net_ns.sysctls",
    "nsproxy.ipc_ns.ipc_set",
    "nsproxy.ipc_ns.mq_set",
    "nsproxy.pid_ns_for_children.set",
    "real_cred.user_ns.set",
];
/// Bounds the walk of a tree, which may be changing while it is read.
const MAX_NODES: usize = 100_000;
const MAX_VALUE_BYTES: u64 = 1 << 20;

/// The name prefixes of the handlers that keep a plain array, each with the size and signedness of its elements.
const STOCK_HANDLERS: [(&str, u64, bool); 4] = [
    ("proc_dointvec", 4, true),
    ("proc_douintvec", 4, false),
    ("proc_dou8vec", 1, false),
    ("proc_doulongvec", 8, false),
];

/// Whether a dotted name that begins with `first` may be a sysctl's.
pub fn is_sysctl_folder(first: &str) -> bool {
    Path::new(ROOT).join(first).is_dir()
}

/// Splits a sysctl's name or path into its components. As for sysctl(8), the first separator decides which it is,
/// and a slash in a dotted name stands for a dot, as in a VLAN's `eth0/100`.
fn steps_of(name: &str) -> Vec<String> {
    let is_path = name.split('.').next().is_some_and(|first| first.contains('/'));
    if !is_path {
        return name.split('.').map(|step| step.replace('/', ".")).collect();
    }
    let path = name.strip_prefix(ROOT).unwrap_or(name);
    path.split('/').filter(|step| !step.is_empty()).map(str::to_owned).collect()
}

fn dotted(steps: &[String]) -> String {
    steps.iter().map(|step| step.replace('.', "/")).collect::<Vec<_>>().join(".")
}

/// A name in a sysctl directory: a `struct ctl_table`, and the `ctl_table_header` that it was registered with.
struct SysctlEntry<'a> {
    name: String,
    table: Cursor<'a>,
    header: Cursor<'a>,
}

impl<'a> SysctlEntry<'a> {
    /// The entry for a node of a directory's tree. A header has one node for each entry of its table, in the same
    /// order.
    fn of(node: &Cursor<'a>) -> Option<Self> {
        let node = node.container("ctl_node", "node")?;
        let header = node.get("header")?.follow()?;
        let index = node.addr.checked_offset_from(header.get("node")?.pointer()?)? / node.ty.size;
        let table = header.get("ctl_table")?.element(index)?;
        Some(Self { name: table.get("procname")?.text()?, table, header })
    }

    /// The file type in the entry's mode, such as `S_IFDIR`.
    fn kind(&self) -> Option<u32> {
        Some(self.table.get("mode")?.number()? as u32 & libc::S_IFMT)
    }

    fn as_folder(&self) -> Option<Cursor<'a>> {
        if self.kind()? == libc::S_IFDIR { self.header.container("ctl_dir", "header") } else { None }
    }
}

fn entry_in<'a>(folder: &Cursor<'a>, name: &str) -> Option<SysctlEntry<'a>> {
    let mut node = folder.get("root.rb_node")?.follow()?;
    for _ in 0..MAX_NODES {
        let entry = SysctlEntry::of(&node)?;
        node = match name.cmp(&entry.name) {
            Ordering::Equal => return Some(entry),
            Ordering::Less => node.get("rb_left")?.follow()?,
            Ordering::Greater => node.get("rb_right")?.follow()?,
        };
    }
    None
}

fn names_in(folder: &Cursor) -> Vec<String> {
    let (mut waiting, mut names) = (Vec::from_iter(folder.get("root.rb_node")), Vec::new());
    while names.len() < MAX_NODES
        && let Some(link) = waiting.pop()
    {
        if let Some((entry, node)) = link.follow().and_then(|node| Some((SysctlEntry::of(&node)?, node))) {
            names.push(entry.name);
            waiting.extend(["rb_left", "rb_right"].into_iter().filter_map(|side| node.get(side)));
        }
    }
    names
}

/// Follows `steps` from the root `folders` of all the sets at once. One set has the entry, and the others have a
/// link there or nothing.
fn walk<'a>(mut folders: Vec<Cursor<'a>>, steps: &[String]) -> Result<SysctlEntry<'a>> {
    for (depth, step) in steps.iter().enumerate() {
        let mut found: Vec<SysctlEntry> =
            folders.iter().filter_map(|folder| entry_in(folder, step)).collect();
        found.retain(|entry| entry.kind() != Some(libc::S_IFLNK));
        if found.is_empty() {
            let in_full = |name| dotted(&[&steps[..depth], &[name]].concat());
            let known = folders.iter().flat_map(names_in).map(in_full).collect();
            return Err(no_such("sysctl", &dotted(&steps[..=depth]), known));
        }
        folders = found.iter().filter_map(SysctlEntry::as_folder).collect();
        if folders.is_empty() && depth + 1 == steps.len() {
            return Ok(found.swap_remove(0));
        }
    }
    let inside = no_such("sysctl", "", folders.iter().flat_map(names_in).collect());
    Err(Error::new(format!("`{}` is a folder of sysctls", dotted(steps)))
        .with_hint(inside.hint().unwrap_or_default()))
}

/// The contents of the sysctl's file, as seen in the namespaces of `pid`.
fn shown(steps: &[String], pid: Option<u64>) -> Option<String> {
    let path: PathBuf = std::iter::once(ROOT).chain(steps.iter().map(String::as_str)).collect();
    let read = move || {
        for (pid, kind) in pid.into_iter().flat_map(|pid| ["net", "ipc", "uts"].map(|kind| (pid, kind))) {
            setns(std::fs::File::open(format!("/proc/{pid}/ns/{kind}")).ok()?, CloneFlags::empty()).ok()?;
        }
        std::fs::read_to_string(path).ok()
    };
    // `setns` changes the calling thread for good, so it is done in a thread that then ends.
    std::thread::Builder::new().spawn(read).ok()?.join().ok()?
}

/// An integer type of `size` bytes, or an array of them if `len` has room for several.
fn numbers(size: u64, signed: bool, len: u64) -> Option<Arc<Type>> {
    let element = match size {
        1 | 2 => {
            Type::new(format!("{}{}", if signed { 's' } else { 'u' }, 8 * size), size, Kind::Int { signed })
        }
        4 | 8 => Type::of_number(Number::Int { bits: 8 * size as u8, signed }),
        _ => return None,
    };
    match len / size {
        0 => None,
        1 => Some(element),
        count => Some(Type::array_of(element, Some(count))),
    }
}

fn characters(len: u64) -> Arc<Type> {
    Type::array_of(Type::new("char", 1, Kind::Char { signed: true }), Some(len))
}

/// A heuristic for a handler that is not a stock one: the type under which `bytes` read as what the file shows. It
/// tries equally sized integers, then a string, and can be fooled by bytes that match by chance.
fn matching_type(bytes: &[u8], shown: &str) -> Option<Arc<Type>> {
    let (len, text) = (bytes.len() as u64, until_nul(bytes));
    let as_numbers = || {
        let values: Vec<i128> =
            shown.split_whitespace().map(|word| word.parse().ok()).collect::<Option<_>>()?;
        let size = bytes.len().checked_div(values.len())?;
        let holds = |(stored, value): (&[u8], &i128)| *stored == value.to_le_bytes()[..size];
        let fits = (1..=8).contains(&size) && size * values.len() == bytes.len();
        let signed = size == 4 || values.iter().any(|&value| value < 0);
        if fits && bytes.chunks(size).zip(&values).all(holds) {
            numbers(size as u64, signed, len)
        } else {
            None
        }
    };
    let is_text = len > 8 && !text.is_empty() && text == shown.trim_end_matches('\n').as_bytes();
    as_numbers().or_else(|| is_text.then(|| characters(len)))
}

/// Moves `data` into the UTS namespace of `task`. The tables for `kernel.hostname` and its like always point into
/// the initial namespace.
fn in_own_uts(live: LiveKernel, task: &Cursor, data: Addr, name: &str) -> Result<Addr> {
    let first = live.variable("init_uts_ns", "uts_namespace")?;
    let own = task
        .get("nsproxy.uts_ns")
        .and_then(|pointer| pointer.follow())
        .ok_or_else(|| unexpected("nsproxy"))?;
    if own.addr != first.addr {
        live.lasts_as_long_as(&own, format!("the namespace of {name}"));
    }
    Ok(own.addr.wrapping_add(data.wrapping_offset_from(first.addr)))
}

/// The variable behind the sysctl `name`, in tripline's namespaces or in those of `pid`.
pub fn find(live: LiveKernel, name: &str, pid: Option<u64>) -> Result<Object> {
    let task = pid.map_or_else(|| live.own_task(), |pid| live.task(pid))?;
    let common = live.variable("sysctl_table_root", "ctl_table_root")?.get("default_set");
    let sets = SETS.iter().filter_map(|set| task.get(set)).chain(common);
    let steps = steps_of(name);
    let (SysctlEntry { table, header, .. }, name) =
        (walk(sets.filter_map(|set| set.get("dir")).collect(), &steps)?, dotted(&steps));
    let pointer = |member| table.get(member)?.pointer();
    let handler = pointer("proc_handler")
        .and_then(|code| Some(live.kernel.holding(code, false)?.symbol_at(code)?.name.to_string()));
    let (handler, len) =
        (handler.unwrap_or_default(), table.get("maxlen").and_then(|maxlen| maxlen.number()).unwrap_or(0));
    let refusal = |why: &str| {
        Error::new(format!("`{name}` has no plain variable: its handler, `{handler}`, {why}"))
            .with_kind(ErrorKind::Unsupported)
            .with_hint(format!("to see who uses it, watch the handler: `{handler}`"))
    };
    let (Some(mut data), 1..MAX_VALUE_BYTES) = (pointer("data"), len) else {
        return Err(refusal("keeps the value in a way of its own"));
    };
    let plain =
        STOCK_HANDLERS.iter().find(|(prefix, ..)| handler.starts_with(prefix) && !handler.contains("_bpf_"));
    let ty = match (handler.as_str(), plain) {
        ("proc_do_uts_string", _) => {
            data = in_own_uts(live, &task, data, &name)?;
            Some(characters(len))
        }
        (string, _) if string.starts_with("proc_dostring") => Some(characters(len)),
        ("proc_dobool", _) => Some(Type::new("bool", 1, Kind::Bool)),
        (_, Some(&(_, size, signed))) => numbers(size, signed, len),
        _ => {
            let shown = shown(&steps, pid).ok_or_else(|| refusal("shows no value to check its table by"))?;
            let bytes = live.kernel.memory.vector(AddrRange { addr: data, len });
            bytes.and_then(|bytes| matching_type(&bytes, &shown))
        }
    };
    let ty = ty.ok_or_else(|| refusal("shows something other than the bytes in its table"))?;
    if handler.contains("jiffies") {
        live.scope.note(format!("`{name}` is kept in jiffies, and not in the unit that its file has"));
    }
    match live.kernel.holding(data, false) {
        Some(module) if module.image.name != VMLINUX => live.scope.found_in(&module),
        None if handler != "proc_do_uts_string" => live.lasts_as_long_as(&header, name),
        _ => {}
    }
    Ok(Object::at(data.into(), ty, SizeSource::Sysctl))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_and_a_path_have_the_same_steps() {
        let steps = ["net", "ipv4", "conf", "eth0.7", "rp_filter"];
        for name in
            ["net.ipv4.conf.eth0/7.rp_filter", "/proc/sys/net/ipv4/conf/eth0.7/rp_filter", &steps.join("/")]
        {
            assert_eq!(steps_of(name), steps, "{name}");
        }
    }

    #[test]
    fn bytes_have_a_type_only_if_they_are_what_the_file_shows() {
        let name = |bytes: &[u8], shown| matching_type(bytes, shown).map(|ty| ty.name.clone());
        assert_eq!(name(&[1, 0, 0, 0, 255, 255, 255, 255], "1\t-1\n").unwrap(), "int[2]");
        assert_eq!(name(&[7], "7\n").unwrap(), "u8");
        assert_eq!(name(b"cubic\0\0\0\0\0", "cubic\n").unwrap(), "char[10]");
        assert_eq!(
            [name(&[250, 0, 0, 0], "1\n"), name(&[0; 16], "0\n"), name(&[0; 16], "\n")],
            [None, None, None]
        );
    }
}
