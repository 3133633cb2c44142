//! The names of allocator functions, and which of their arguments give a block's size.

/// The standard functions that free the block in their first argument, each with the index of the argument that
/// gives the block's size, if there is one.
const FREEING: [(&str, Option<usize>); 11] = [
    ("free", None),
    ("__rust_dealloc", Some(1)),
    ("realloc", None),
    ("__rust_realloc", Some(1)),
    ("free_sized", Some(1)),
    ("free_aligned_sized", Some(2)),
    ("sdallocx", Some(1)),
    ("dallocx", None),
    ("rallocx", None),
    ("reallocarray", None),
    ("free_size", Some(1)),
];

/// The standard functions that allocate a block, each with the indexes of the arguments whose product is its size.
const ALLOCATING: [(&str, &[usize]); 14] = [
    ("malloc", &[0]),
    ("calloc", &[0, 1]),
    ("realloc", &[1]),
    ("reallocarray", &[1, 2]),
    ("aligned_alloc", &[1]),
    ("memalign", &[1]),
    ("posix_memalign", &[2]),
    ("valloc", &[0]),
    ("pvalloc", &[0]),
    ("mallocx", &[0]),
    ("rallocx", &[1]),
    ("__rust_alloc", &[0]),
    ("__rust_alloc_zeroed", &[0]),
    ("__rust_realloc", &[3]),
];

/// The prefixes that rustc, jemalloc, mimalloc and tcmalloc put before the standard names.
pub const FAMILY_PREFIXES: [&str; 5] = ["__rustc::", "_rjem_", "je_", "mi_", "tc_"];

/// Removes an allocator family's prefix, so that `mi_malloc` becomes `malloc`.
pub fn without_family_prefix(name: &str) -> &str {
    FAMILY_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
}

/// The indexes of the arguments whose product is the requested size. Empty unless `name` is a standard allocating
/// function or C++'s `operator new`.
pub fn size_arguments(name: &str) -> &'static [usize] {
    match ALLOCATING.iter().find(|(known, _)| *known == without_family_prefix(name)) {
        Some((_, arguments)) => arguments,
        None if ["_Znwm", "_Znam", "operator new"].iter().any(|new| name.starts_with(new)) => &[0],
        None => &[],
    }
}

/// Whether the symbol is C++'s placement `new`, which allocates nothing.
pub fn is_placement_new(name: &str) -> bool {
    name.starts_with("_Zn") && name.ends_with("Pv")
}

/// `None` unless `name` is a standard freeing function or C++'s `operator delete`. The inner value is the index of
/// the argument that gives the block's size, if there is one. `name` must have no family prefix.
pub fn freed_size_argument(name: &str) -> Option<Option<usize>> {
    match ["_ZdlPv", "_ZdaPv"].iter().find_map(|delete| name.strip_prefix(delete)) {
        // A second `void *` parameter makes it the placement `delete`, which frees nothing.
        Some(parameters) if parameters.starts_with("S_") => None,
        Some(parameters) => Some(parameters.starts_with('m').then_some(1)),
        None => FREEING.iter().find(|(known, _)| *known == name).map(|&(_, size)| size),
    }
}

/// What a call of an allocator's function does to the life of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AllocatorRole {
    Allocates {
        /// The indexes of the arguments whose product is the block's size.
        factors: &'static [usize],
        /// The block takes the place of the one in the first argument, as with `realloc`.
        resizes: bool,
        /// The block may be filled with zeros.
        clears: bool,
        /// The block's address is stored where the first argument points, and is not the result.
        by_store: bool,
    },
    /// The function frees its first argument.
    Frees,
    /// The function tells how many bytes of its first argument may be used.
    Measures,
    /// The function may make its first argument longer where it is.
    Extends,
    /// The function hands out a cell of a program's own pool, or takes one back.
    MakesCell,
    ReleasesCell,
}

/// The role of a standard function, by its symbol. Only Rust's allocator shims must have been demangled.
pub fn allocator_role(symbol: &str) -> Option<AllocatorRole> {
    let name = if symbol == "mi_expand" { symbol } else { without_family_prefix(symbol) };
    let (factors, frees) = (size_arguments(name), freed_size_argument(name).is_some());
    match name {
        "malloc_usable_size" | "usable_size" | "sallocx" | "malloc_size" => Some(AllocatorRole::Measures),
        "xallocx" | "mi_expand" => Some(AllocatorRole::Extends),
        // `pvalloc` gives more than it is asked for.
        _ if is_placement_new(name) || name == "pvalloc" => None,
        _ if factors.is_empty() => frees.then_some(AllocatorRole::Frees),
        _ => {
            let clears = ["calloc", "allocx", "_zeroed"].iter().any(|end| name.ends_with(end));
            Some(AllocatorRole::Allocates {
                factors,
                resizes: frees,
                clears,
                by_store: name == "posix_memalign",
            })
        }
    }
}
