//! Parses a process's `maps` file. Each line has a range, permissions, an offset, a device, an inode and a
//! path:
//!
//! ```text
//! 7f2c8a400000-7f2c8a426000 r-xp 00026000 fe:01 1835049    /usr/lib/libc.so.6
//! ```

use crate::model::{Addr, AddrRange, Tid};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{self, BufRead};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileId {
    /// The major number in the high half, and the minor in the low.
    pub device: u64,
    /// The inode, or 0 for private anonymous memory.
    pub inode: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub range: AddrRange,
    /// The offset in the file of the mapping's first byte.
    pub offset: u64,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    /// No access at all is allowed.
    pub is_guard: bool,
    pub file: FileId,
    /// The file's path as the process sees it, or a name of the kernel's such as `[heap]`, or nothing.
    pub path: PathBuf,
}

impl Mapping {
    /// The name of the memfd behind [such a copy](Self::is_copy_of_data).
    pub const COPY_NAME: &str = "tripline copy of program data";

    /// Parses one line. Returns `None` for any other line, such as a field of `smaps`.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let ((start, end), permissions, offset) = (field()?.split_once('-')?, field()?, field()?);
        let ((major, minor), inode) = (field()?.split_once(':')?, field()?.parse().ok()?);
        Some(Self {
            range: AddrRange { addr: Addr::new(hex(start)?), len: hex(end)?.checked_sub(hex(start)?)? },
            offset: hex(offset)?,
            writable: permissions.contains('w'),
            executable: permissions.contains('x'),
            shared: permissions.contains('s'),
            is_guard: permissions.starts_with("---"),
            file: FileId { device: hex(major)? << 32 | hex(minor)?, inode },
            path: Self::path_from(fields.next().unwrap_or_default().trim_ascii_start()),
        })
    }

    /// The permissions as `mprotect` takes them. Whatever allows any access is taken to allow reading.
    pub fn protection(&self) -> i32 {
        let bits = [
            (!self.is_guard, libc::PROT_READ),
            (self.writable, libc::PROT_WRITE),
            (self.executable, libc::PROT_EXEC),
        ];
        bits.into_iter().filter(|&(is_set, _)| is_set).map(|(_, bit)| bit).sum()
    }

    /// A path as `/proc` shows it, without the mark of a deleted file.
    pub fn path_from(bytes: &[u8]) -> PathBuf {
        OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)).into()
    }

    /// Whether the memory starts as zeros. The kernel shows shared anonymous memory as a mapping of
    /// `/dev/zero`.
    pub fn is_anonymous(&self) -> bool {
        !self.has_backing() || self.is_named("/dev/zero")
    }

    /// Whether this is a copy that the `pages` backend of some tripline has put in the place of a program's
    /// data.
    pub fn is_copy_of_data(&self) -> bool {
        let name = self.path.to_str().and_then(|path| path.strip_prefix("/memfd:"));
        !self.shared && name == Some(Self::COPY_NAME)
    }

    /// Whether the path is exactly `name`, which is for the kernel's own names, such as `[stack]`.
    pub fn is_named(&self, name: &str) -> bool {
        self.path.as_os_str() == name
    }

    /// Whether a file or shared memory lies behind the mapping.
    pub fn has_backing(&self) -> bool {
        self.has_file() || self.shared
    }

    /// The parts of the mapping before and after `hole`, each with its own offset.
    pub fn parts_outside(&self, hole: AddrRange) -> impl Iterator<Item = Self> {
        let (start, end) = (self.range.addr, self.range.end());
        let sides =
            [AddrRange::between(start, hole.addr.min(end)), AddrRange::between(hole.end().max(start), end)];
        let part = move |range: AddrRange| Self {
            range,
            offset: self.offset + (range.addr - start),
            ..self.clone()
        };
        sides.into_iter().filter(|side| side.len > 0).map(part)
    }

    pub fn has_file(&self) -> bool {
        self.file.inode != 0
    }
}

/// The thread's mappings in address order. A thread that is exiting has none.
pub fn mappings(tid: Tid) -> io::Result<Vec<Mapping>> {
    parse_all(&std::fs::read(format!("/proc/{tid}/maps"))?)
}

/// The attributes that `smaps` shows for the mapping at `addr`: each of its `VmFlags`, such as `lo` for
/// `mlock`, and its protection key unless that is the default.
pub fn mapping_attributes(tid: Tid, addr: Addr) -> io::Result<BTreeSet<String>> {
    let (mut is_wanted, mut attributes) = (false, BTreeSet::new());
    for line in io::BufReader::new(std::fs::File::open(format!("/proc/{tid}/smaps"))?).split(b'\n') {
        let line = line?;
        if let Some(mapping) = Mapping::parse(&line) {
            is_wanted = mapping.range.contains(addr);
        } else if is_wanted {
            match String::from_utf8_lossy(&line).split_once(':') {
                Some(("ProtectionKey", key)) if key.trim() != "0" => {
                    attributes.insert(format!("protection key {}", key.trim()));
                }
                // This is the last line about a mapping.
                Some(("VmFlags", flags)) => {
                    attributes.extend(flags.split_whitespace().map(String::from));
                    return Ok(attributes);
                }
                _ => {}
            }
        }
    }
    Err(io::ErrorKind::NotFound.into())
}

fn parse_all(text: &[u8]) -> io::Result<Vec<Mapping>> {
    let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    lines.map(|line| Mapping::parse(line).ok_or_else(|| super::malformed("maps", line))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_shared_memory_and_anonymous_memory_are_told_apart() {
        let text = b"1000-3000 r-xp 00002000 fe:01 77      /a b/lib.so (deleted)\n\
                     3000-4000 rw-s 00000000 00:01 5       /dev/zero (deleted)\n\
                     4000-5000 rw-p 00000000 00:00 0 \n";
        let [code, shared, anonymous] = parse_all(text).unwrap().try_into().unwrap();
        let expected = Mapping {
            is_guard: false,
            range: AddrRange { addr: Addr::new(0x1000), len: 0x2000 },
            offset: 0x2000,
            writable: false,
            executable: true,
            shared: false,
            file: FileId { device: 0xfe << 32 | 1, inode: 77 },
            path: "/a b/lib.so".into(),
        };
        assert_eq!(code, expected);
        assert!(shared.shared && shared.has_file() && !anonymous.shared && !anonymous.has_file());
    }

    #[test]
    fn a_bad_line_is_an_error_and_not_a_shorter_list() {
        assert!(parse_all(b"1000-3000 r-xp 0 fe:01 77 /a\n3000 nonsense\n").is_err());
    }
}
