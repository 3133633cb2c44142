//! Gets a userfaultfd for a process. Only the process itself can make one, so it is made to, and tripline
//! takes the descriptor over.

use crate::model::{Addr, Error, Pid, Result, SpaceId};
use crate::sys::copy_descriptor;
use crate::sys::userfault::{self, Features, Userfault};
use crate::target::{Memory, Remote, Tasks};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use std::io::{self, IoSlice};
use std::mem::offset_of;
use std::os::fd::AsRawFd;

/// Holds every thread of `space`, and has one of them make the system calls that `work` asks for.
pub fn remotely<T>(
    space: SpaceId,
    tasks: &mut Tasks,
    work: impl FnOnce(&mut Remote, Pid, &Memory) -> io::Result<T>,
) -> Result<T> {
    let threads = tasks.threads_of(space);
    let (contents, tracer) =
        tasks.space_and_tracer(space).ok_or_else(|| Error::new("the process has ended"))?;
    tracer.remotely(&threads, |remote, pid| work(remote, pid, contents.memory())).map_err(|error| {
        Error::new(format!("the process could not set write protection up: {error}")).or_limit(&error)
    })
}

/// A descriptor for the memory of `space`, of which the process keeps no copy.
pub fn open(space: SpaceId, features: Features, tasks: &mut Tasks) -> Result<Userfault> {
    remotely(space, tasks, |remote, pid, memory| {
        let own = remote.call(libc::SYS_userfaultfd, &[userfault::FLAGS]);
        let by_device = |remote: &mut Remote, scratch| open_by_device(remote, pid, scratch, memory);
        let theirs = own.or_else(|_| remote.with_scratch_page(by_device))?;
        let copy = copy_descriptor(pid.0, theirs as i32);
        remote.call(libc::SYS_close, &[theirs])?;
        Ok(Userfault::new(copy?, features)?)
    })
}

/// A process without privilege can make one from the device, if it is handed that.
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
        remote.call(libc::SYS_socketpair, &[libc::AF_UNIX as u64, kind, 0, scratch.get()])?;
        let [sender, receiver] = [number(scratch)?, number(scratch + 4)?];
        opened.extend([sender, receiver]);
        let rights = [ControlMessage::ScmRights(&[device.as_raw_fd()])];
        let sender = copy_descriptor(pid.0, sender as i32)?;
        sendmsg::<()>(sender.as_raw_fd(), &[IoSlice::new(&[])], &rights, MsgFlags::empty(), None)?;
        let (header, control) = (scratch + 64, scratch + 256);
        remote.write(header + offset_of!(libc::msghdr, msg_control) as u64, &control.get().to_ne_bytes())?;
        remote.write(header + offset_of!(libc::msghdr, msg_controllen) as u64, &64u64.to_ne_bytes())?;
        let flags = (libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC) as u64;
        remote.call(libc::SYS_recvmsg, &[receiver, header.get(), flags])?;
        // Without room for one more descriptor, the message comes with none.
        if number(control)? == 0 {
            return Err(io::Error::from(nix::Error::EMFILE));
        }
        let device = number(control + size_of::<libc::cmsghdr>() as u64)?;
        opened.push(device);
        Ok(remote.call(libc::SYS_ioctl, &[device, userfault::NEW_FROM_DEVICE, userfault::FLAGS])?)
    };
    let result = hand_over();
    for fd in opened {
        remote.call(libc::SYS_close, &[fd])?;
    }
    result
}
