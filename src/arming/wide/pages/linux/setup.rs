//! Gets a userfaultfd for a process.
//!
//! A userfaultfd belongs to the address space that creates it. So one of the target's threads is made to
//! create it, tripline takes a copy with `pidfd_getfd`, and the thread closes its own. The threads are left
//! held, with their stops queued.

use crate::model::{Addr, Error, Pid, Result, SpaceId};
use crate::sys::copy_descriptor;
use crate::sys::userfault::{self, Features, Userfault};
use crate::target::{Memory, Remote, Tasks};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use std::io::{self, IoSlice};
use std::mem::offset_of;
use std::os::fd::AsRawFd;

/// Holds every thread of `space`, and has one of them make the syscalls that `work` asks for.
pub fn remotely<T>(
    space: SpaceId,
    tasks: &mut Tasks,
    mut work: impl FnMut(&mut Remote, Pid, &Memory) -> io::Result<T>,
) -> Result<T> {
    let memory = tasks.find_space(space).ok_or_else(|| Error::new("the process has ended"))?.memory().clone();
    let (threads, mut result) = (tasks.threads_of(space), None);
    let mut keep = |remote: &mut Remote, pid| work(remote, pid, &memory).map(|value| result = Some(value));
    let outcome = tasks.threads().run_remotely(&threads, &mut keep);
    outcome.and_then(|()| Ok(result.ok_or(nix::Error::ESRCH)?)).map_err(|error| {
        Error::new(format!("the process could not set write protection up: {error}")).or_limit(&error)
    })
}

/// Returns a userfaultfd for the memory of `space`, of which the process keeps no copy.
pub fn open(space: SpaceId, features: Features, tasks: &mut Tasks) -> Result<Userfault> {
    remotely(space, tasks, |remote, pid, memory| {
        let own = remote.syscall(libc::SYS_userfaultfd, &[userfault::FLAGS]);
        let by_device = |remote: &mut Remote, scratch| open_by_device(remote, pid, scratch, memory);
        let theirs = own.or_else(|_| remote.with_scratch_page(by_device))?;
        let copy = copy_descriptor(pid.0, theirs as i32);
        remote.syscall(libc::SYS_close, &[theirs])?;
        Ok(Userfault::new(copy?, features)?)
    })
}

/// Has a process that may not call `userfaultfd` create one from `/dev/userfaultfd`. tripline opens the
/// device, and passes it in through a socket pair. `scratch` is a page of zeros. Returns the descriptor's
/// number in the process.
fn open_by_device(remote: &mut Remote, pid: Pid, scratch: Addr, memory: &Memory) -> io::Result<u64> {
    let device =
        std::fs::File::options().read(true).write(true).open(userfault::DEVICE).map_err(|error| {
            io::Error::other(format!(
                "it has no privilege, and {} cannot be opened: {error}",
                userfault::DEVICE
            ))
        })?;
    let mut opened = Vec::new();
    let mut hand_over = || {
        let number = |addr| memory.number(addr, 4).map(|fd| fd as u64).ok_or(nix::Error::EFAULT);
        let kind = (libc::SOCK_DGRAM | libc::SOCK_CLOEXEC) as u64;
        remote.syscall(libc::SYS_socketpair, &[libc::AF_UNIX as u64, kind, 0, scratch.get()])?;
        let [sender, receiver] = [number(scratch)?, number(scratch + 4)?];
        opened.extend([sender, receiver]);
        let rights = [ControlMessage::ScmRights(&[device.as_raw_fd()])];
        let sender = copy_descriptor(pid.0, sender as i32)?;
        sendmsg::<()>(sender.as_raw_fd(), &[IoSlice::new(&[])], &rights, MsgFlags::empty(), None)?;
        let (header, control) = (scratch + 64, scratch + 256);
        remote.write(header + offset_of!(libc::msghdr, msg_control) as u64, &control.get().to_ne_bytes())?;
        remote.write(header + offset_of!(libc::msghdr, msg_controllen) as u64, &64u64.to_ne_bytes())?;
        let flags = (libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC) as u64;
        remote.syscall(libc::SYS_recvmsg, &[receiver, header.get(), flags])?;
        // Without room for one more descriptor, the message comes with none.
        if number(control)? == 0 {
            return Err(io::Error::from(nix::Error::EMFILE));
        }
        let device = number(control + size_of::<libc::cmsghdr>() as u64)?;
        opened.push(device);
        Ok(remote.syscall(libc::SYS_ioctl, &[device, userfault::NEW_FROM_DEVICE, userfault::FLAGS])?)
    };
    let result = hand_over();
    for fd in opened {
        remote.syscall(libc::SYS_close, &[fd])?;
    }
    result
}
