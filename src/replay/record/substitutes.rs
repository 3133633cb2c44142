//! The few syscalls that a recorded program does not get as they are, and those that end its recording.
//!
//! A substitute is always something that the kernel itself might do, and that programs must be ready for. The
//! functions here only decide. Changing the thread's registers is left to `syscalls`.

use super::parts::thread::Substitute;
use super::recorder::RunRecorder;
use crate::model::{Addr, Tid};
use crate::target::{Footprint, Syscall, SyscallEffect};
use nix::sched::CpuSet;

const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;

fn failure(errno: i32) -> Option<Substitute> {
    Some(Substitute::Result(-i64::from(errno)))
}

/// Why a process cannot be recorded past a syscall that it is about to make.
pub fn reason_to_leave(footprint: &Footprint, hides_io_uring: bool) -> Option<&'static str> {
    const SECCOMP: &str = "it installed a seccomp filter, which might refuse what the recorder has it do";
    let Syscall { number, arguments: [a, b, c, ..], is_native } = footprint.syscall;
    // libseccomp asks what the kernel supports with calls that are bound to fail.
    let installs_filter = |mode, strict| if mode == strict { true } else { mode == strict + 1 && c != 0 };
    Some(match number {
        _ if !is_native => "it made a syscall through the 32-bit interface",
        _ if matches!(footprint.effect, SyscallEffect::RegistersUserfault(_)) => {
            "it handles its own page faults with a userfaultfd"
        }
        _ if footprint.clone.0 & libc::CLONE_UNTRACED as u64 != 0 => {
            "it made a child that cannot be traced, as LeakSanitizer does"
        }
        libc::SYS_io_uring_setup if !hides_io_uring => {
            "it uses io_uring, through which the kernel writes memory unseen"
        }
        libc::SYS_io_submit => "it uses asynchronous I/O, through which the kernel writes memory unseen",
        libc::SYS_ptrace if a == libc::PTRACE_TRACEME as u64 => "it asked its parent to trace it",
        libc::SYS_seccomp if installs_filter(a, 0) && (a == 1 || b == 0) => SECCOMP,
        libc::SYS_prctl => match a as i32 {
            libc::PR_SET_SECCOMP if installs_filter(b, 1) => SECCOMP,
            PR_SET_SYSCALL_USER_DISPATCH if b != 0 => "it dispatches its own syscalls",
            libc::PR_SET_TSC => "it sets for itself whether the cycle counter can be read",
            _ => return None,
        },
        _ => return None,
    })
}

impl RunRecorder<'_> {
    /// The thread that a syscall of the scheduler's names, if it is recorded.
    fn named_thread(&self, caller: Tid, id: u64) -> Option<Tid> {
        let tid = if id as i32 == 0 { caller } else { Tid(id as i32) };
        self.threads.contains_key(&tid).then_some(tid)
    }

    /// What to do in the place of a syscall that `tid` is entering.
    pub fn substitute(
        &mut self,
        tid: Tid,
        Syscall { number, arguments: [a, b, c, ..], .. }: Syscall,
    ) -> Option<Substitute> {
        match number {
            // The kernel writes a thread's rseq area, and may move the thread, whenever it is preempted.
            libc::SYS_rseq => failure(libc::ENOSYS),
            libc::SYS_io_uring_setup => {
                let note = "the program asked for io_uring, which cannot be recorded, \
                            and was told that the kernel lacks it";
                self.log.note(note.into());
                failure(libc::ENOSYS)
            }
            // This is the answer on a processor without protection keys, which a replay may well run on.
            libc::SYS_pkey_alloc => failure(libc::ENOSPC),
            // The kernel would drop the pages at a moment of its choosing. Now is one such moment.
            libc::SYS_madvise if c as i32 == libc::MADV_FREE => {
                Some(Substitute::Argument(2, libc::MADV_DONTNEED as u64))
            }
            // The thread stays pinned, and gets these CPUs if it is let go.
            libc::SYS_sched_setaffinity => {
                let (named, len) = (self.named_thread(tid, a)?, (b as usize).min(CpuSet::count() / 8));
                let (mask, mut cpus) = (self.space_of(tid)?.memory.bytes(Addr::new(c), len), CpuSet::new());
                let online = crate::target::procfs::online_cpus().into_iter().map(|cpu| cpu as usize);
                for cpu in
                    online.filter(|cpu| mask.get(cpu / 8).is_some_and(|byte| byte >> (cpu % 8) & 1 == 1))
                {
                    cpus.set(cpu).ok()?;
                }
                // The kernel refuses an empty set in its own words.
                if cpus == CpuSet::new() {
                    return None;
                }
                self.threads.get_mut(&named)?.cpus = cpus;
                Some(Substitute::Result(0))
            }
            _ => None,
        }
    }

    /// Rewrites the output of a syscall that would show that the thread is pinned. A program that counted one CPU
    /// would start fewer threads, and its races would not show.
    pub fn hide_pinning(
        &self,
        tid: Tid,
        Syscall { number, arguments: [a, _, c, ..], .. }: Syscall,
        result: i64,
    ) -> Option<()> {
        let has = |cpus: &CpuSet, cpu| cpus.is_set(cpu) == Ok(true);
        let (addr, bytes) = match number {
            libc::SYS_sched_getaffinity if result > 0 => {
                let cpus = &self.threads[&self.named_thread(tid, a)?].cpus;
                let byte = |index| (0..8).map(|bit| u8::from(has(cpus, 8 * index + bit)) << bit).sum();
                (c, (0..result as usize).map(byte).collect())
            }
            libc::SYS_getcpu if result == 0 && a != 0 => {
                let cpus = &self.threads.get(&tid)?.cpus;
                let cpu =
                    [self.cpu as usize].into_iter().chain(0..CpuSet::count()).find(|&cpu| has(cpus, cpu))?;
                (a, (cpu as u32).to_le_bytes().to_vec())
            }
            _ => return None,
        };
        self.space_of(tid)?.memory.write(Addr::new(addr), &bytes).ok()
    }
}
