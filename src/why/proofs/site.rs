//! What is known by name of the C library, the allocator, and the runtimes of C++ and Rust.

use crate::explain::is_string_routine;
pub use crate::explain::{is_allocator, plain_name};
use crate::model::{Frame, Stack};

const MAKERS: &str = "malloc calloc realloc memalign aligned_alloc strdup strndup mmap _Znwm _Znam";
const ENDERS: &str = "abort exit _exit _Exit __assert_fail __stack_chk_fail __chk_fail __fortify_fail err errx \
    longjmp __longjmp_chk siglongjmp pthread_exit __cxa_throw __cxa_rethrow _Unwind_Resume _ZSt9terminatev";
/// What a program goes through on its way to SIGABRT, where no file name tells.
const ABORTERS: &str = "raise gsignal abort pthread_kill assert_fail libc_message malloc_printerr \
    stack_chk_fail fortify_fail chk_fail rust_ ";
const NAMESPACES: [&str; 8] =
    ["std::", "core::", "alloc::", "<std::", "<core::", "<alloc::", "__gnu_cxx::", "__cxxabiv1::"];

/// A function of the C library that writes to the buffer that is its first argument. Any other, such as sscanf
/// or strtol, may write anywhere, so that the distance from its first argument means nothing.
#[derive(Clone, Copy)]
pub struct Filler {
    /// Which argument is the number of bytes that it writes. `None` if it writes a string.
    pub length_argument: Option<usize>,
    /// It returns the buffer, which glibc's versions keep in the result register while they store.
    pub returns_buffer: bool,
}

impl Filler {
    /// `name` may have the suffix of a tuned version, as in `memmove_avx_unaligned`.
    pub fn named(name: &str) -> Option<Self> {
        let (length_argument, returns_buffer) = match name.split('_').next()? {
            "strcpy" | "strcat" | "strncat" => (None, true),
            "stpcpy" | "strlcpy" | "strlcat" | "gets" | "fgets" => (None, false),
            "sprintf" | "vsprintf" | "snprintf" | "vsnprintf" => (None, false),
            "memcpy" | "memmove" | "memset" | "strncpy" => (Some(2), true),
            "mempcpy" | "stpncpy" => (Some(2), false),
            "bzero" => (Some(1), false),
            _ => return None,
        };
        Some(Self { length_argument, returns_buffer })
    }
}

fn is_among(name: &str, list: &str) -> bool {
    list.split_ascii_whitespace().any(|known| known == name)
}

/// Whether it returns memory that nobody had a pointer to.
pub fn makes_blocks(name: &str) -> bool {
    is_among(name, MAKERS) || name.starts_with("operator new") || name.contains("__rust_alloc")
}

pub fn never_returns(name: &str) -> bool {
    is_among(name, ENDERS) || name.starts_with("_ZSt") && name.contains("__throw_")
}

/// Whether the frame is in a sanitizer's runtime, which gcc links as a library and clang into the program.
pub fn is_sanitizer(frame: &Frame) -> bool {
    let has_prefix = |name: &Option<String>, prefixes: &[&str]| {
        name.as_ref().is_some_and(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
    };
    has_prefix(&frame.module, &["libasan", "libtsan", "libubsan", "liblsan"])
        || has_prefix(&frame.function, &["__asan", "__tsan", "__ubsan", "__sanitizer", "__interceptor_"])
}

/// Whether the frame only works for the program, and is not where its author would look.
pub fn is_runtime(frame: &Frame) -> bool {
    let libraries = ["libstdc++", "libc++", "libgcc_s", "libstd-", "ld-linux"];
    let by_name = |name: &str| {
        NAMESPACES.iter().any(|it| name.starts_with(it))
            || is_allocator(name)
            || ABORTERS.split_ascii_whitespace().any(|it| {
                name.trim_start_matches('_').starts_with(it) && (name.starts_with('_') || name == it)
            })
    };
    frame.is_in_libc()
        || is_string_routine(frame)
        || is_sanitizer(frame)
        || frame.module.as_ref().is_some_and(|module| libraries.iter().any(|it| module.starts_with(it)))
        || frame.function.as_deref().is_some_and(|name| {
            by_name(name) || name.contains("rust_panic") || name.contains("rust_begin_unwind")
        })
}

/// The innermost frame of the program's own, if there is one, and the frames before it.
pub fn split(stack: &Stack) -> (Option<&Frame>, Vec<&Frame>) {
    let helpers: Vec<&Frame> = stack.frames.iter().take_while(|frame| is_runtime(frame)).collect();
    (stack.frames.iter().nth(helpers.len()), helpers)
}

/// The allocator's function that the program has called, if the innermost frame works for one.
pub fn allocator_in(stack: &Stack) -> Option<String> {
    let names = split(stack).1.into_iter().rev().filter_map(|frame| frame.function.as_deref());
    names.filter(|name| is_allocator(name)).map(|name| plain_name(name).replace("cfree", "free")).next()
}

/// The function and line of the program's own that answer for the innermost frame.
pub fn site(stack: &Stack) -> String {
    let Some(frame) = split(stack).0.or(stack.frames.first()) else { return "unknown code".into() };
    match frame.location() {
        location if location.is_empty() => frame.name(),
        location => format!("{} ({})", frame.name(), location.trim_matches(['[', ']'])),
    }
}
