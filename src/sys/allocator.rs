//! The global allocator of the `tripline` binary.
//!
//! Every request goes to the system's allocator. When one fails, Rust would abort with no advice. This
//! allocator instead prints an error that names the limit that was reached, and exits with status 125.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::alloc::{GlobalAlloc, Layout, System};

/// The system's allocator, except that running out of memory prints an error and exits. It is meant for
/// `#[global_allocator]` in the binary alone. A program that uses the library keeps its own allocator.
pub struct CommandLineAllocator;

/// Returns `memory`, or ends the process if it is null.
fn checked(memory: *mut u8) -> *mut u8 {
    if !memory.is_null() {
        return memory;
    }
    let is_set = |resource| getrlimit(resource).is_ok_and(|(soft, _)| soft != RLIM_INFINITY);
    let message = if is_set(Resource::RLIMIT_AS) {
        "error: the limit on address space is used up\n  hint: raise it with `ulimit -v`\n"
    } else if is_set(Resource::RLIMIT_DATA) {
        "error: the limit on data size is used up\n  hint: raise it with `ulimit -d`\n"
    } else {
        "error: the machine is out of memory\n  hint: free some, or watch with --count\n"
    };
    // SAFETY: the message is as long as stated, and neither function allocates. No clean-up runs, so the
    // target is released in the same way as if tripline had been killed.
    unsafe {
        libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
        libc::_exit(125)
    }
}

// SAFETY: every request is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for CommandLineAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds this method's contract, which is the same for `System`.
        checked(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds this method's contract, which is the same for `System`.
        checked(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller upholds this method's contract, which is the same for `System`.
        checked(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds this method's contract, which is the same for `System`.
        unsafe { System.dealloc(memory, layout) }
    }
}
