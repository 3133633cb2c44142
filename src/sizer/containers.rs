//! Sees through the standard libraries' wrappers of a pointer, as their languages' operators do.

use super::{Object, Scope};
use crate::model::{Kind, Term, Type};

/// For each kind of sequence: the members that lead to its elements' pointer, and one more that
/// tells it from a struct which merely has such a member.
const SEQUENCES: [(&[&str], &str); 7] = [
    // libstdc++'s vector, string and span, and libc++'s vector.
    (&["_M_impl", "_M_start"], "_M_impl"),
    (&["_M_dataplus", "_M_p"], "_M_dataplus"),
    (&["_M_ptr"], "_M_extent"),
    (&["__begin_"], "__end_"),
    // Rust's slices and `str`.
    (&["data_ptr"], "length"),
    // Go's slices and strings.
    (&["array"], "cap"),
    (&["str"], "len"),
];

fn first_pointer(object: &Object) -> Option<Object> {
    match &object.ty().kind {
        Kind::Record { members, .. } => {
            members.iter().find_map(|member| first_pointer(&object.member(member).ok()?))
        }
        Kind::Variants { variants, .. } => {
            variants.iter().find_map(|variant| first_pointer(&object.member(&variant.member).ok()?))
        }
        Kind::Pointer(_) => Some(object.clone()),
        _ => None,
    }
}

/// The raw pointer that is all there is of a Rust `NonNull`, `Rc`, `Arc`, or an `Option` of a pointer.
pub(super) fn rust_pointer(object: &Object) -> Option<Object> {
    let is_standard = ["core::", "alloc::"].iter().any(|name| object.ty().name.starts_with(name));
    (is_standard && object.ty().size == 8).then(|| first_pointer(object))?
}

/// The raw pointer inside `std::unique_ptr` or `std::shared_ptr`.
pub(super) fn smart_pointer(object: &Object) -> Option<Object> {
    let name = object.ty().name.strip_prefix("std::")?.trim_start_matches("__1::");
    (name.starts_with("unique_ptr<") || name.starts_with("shared_ptr<")).then(|| first_pointer(object))?
}

/// Whether this is what a Go map or channel points to.
pub(super) fn is_go_table(ty: &Type) -> bool {
    ["hash<", "map<", "hchan<"].iter().any(|prefix| ty.name.starts_with(prefix))
}

/// Go's pointers, and Rust's references and boxes, have no arithmetic: `p[1]` is `(*p)[1]`.
pub(super) fn indexes_its_pointee(pointer: &Type) -> bool {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| pointer.name.starts_with(prefix));
    starts(&["*", "&", "alloc::boxed::Box<"]) && !starts(&["*const ", "*mut "])
}

/// Whether its one member is an array with the same indexes. Those of `std::bitset` are bits.
pub(super) fn wraps_array(ty: &Type) -> bool {
    let Kind::Record { members, .. } = &ty.kind else { return false };
    let is_standard = ty.name.starts_with("std::");
    matches!(&members[..], [only] if matches!(only.layout.ty.kind, Kind::Array { .. }))
        && (!is_standard || ty.name.split('<').next().is_some_and(|name| name.ends_with("::array")))
}

impl Scope<'_> {
    /// The pointer to the first element of a vector, a slice or a string.
    pub(super) fn sequence_start(&self, object: &Object) -> Option<Object> {
        let by_layout = |(path, sign): (&[&str], &str)| {
            object.named_member(sign)?;
            let pointer = path.iter().try_fold(object.clone(), |outer, name| outer.named_member(name))?;
            matches!(pointer.ty().kind, Kind::Pointer(_)).then_some(pointer)
        };
        // A C struct may have any members, and has no operator that would give them this meaning.
        let is_c = object.ty().name.starts_with("struct ");
        SEQUENCES.into_iter().filter(|_| !is_c).find_map(by_layout).or_else(|| self.rust_vector_start(object))
    }

    /// Its pointer is to bytes, so the elements' type comes from its name.
    fn rust_vector_start(&self, object: &Object) -> Option<Object> {
        if object.ty().name == "alloc::string::String" {
            return self.rust_vector_start(&object.named_member("vec")?);
        }
        let name =
            object.ty().name.strip_prefix("alloc::vec::Vec<")?.strip_suffix(", alloc::alloc::Global>")?;
        let (element, _) = self.type_called(None, name)?;
        first_pointer(object)?.part(Term::Const(0), Type::pointer_to(element).into()).ok()
    }
}
