//! Spells the name of a DWARF type for display.
//!
//! A named type has its name from the DWARF. Pointers, arrays and functions mostly have none, so their names
//! are composed in C's style. This module reads entries only and builds no types, so it can follow pointers
//! cheaply.

use super::die::Die;
use crate::model::Type;
use gimli::constants::*;

/// The name of the type `die`. `depth` is 0 for the outermost type, whose `const` is left out. Deeply nested
/// types are cut short.
#[allow(non_upper_case_globals)]
pub fn type_name(die: &Die, depth: u32) -> String {
    let inner = || match die.follow(DW_AT_type) {
        Some(inner) if depth < 16 => type_name(&inner, depth + 1),
        _ => "void".to_owned(),
    };
    let keyword = match die.tag() {
        DW_TAG_structure_type => "struct",
        DW_TAG_class_type => "class",
        DW_TAG_union_type => "union",
        DW_TAG_enumeration_type => "enum",
        _ => "",
    };
    match (die.own_name(), die.tag()) {
        (Some(name), DW_TAG_base_type) => plain_integer_name(&name).to_owned(),
        (Some(name), _) if !keyword.is_empty() && die.language().has_tags() => format!("{keyword} {name}"),
        (Some(name), _) => die.qualified_name().unwrap_or(name),
        (None, DW_TAG_pointer_type) => match die.follow(DW_AT_type) {
            Some(function) if function.tag() == DW_TAG_subroutine_type && depth < 4 => {
                function_name(&function, "(*)", depth)
            }
            _ => Type::pointer_name(&inner()),
        },
        (None, DW_TAG_reference_type | DW_TAG_rvalue_reference_type) => inner() + " &",
        (None, DW_TAG_const_type) if depth > 0 => format!("const {}", inner()),
        (None, DW_TAG_array_type) => inner() + "[]",
        (None, DW_TAG_subroutine_type) if depth < 4 => function_name(die, "", depth),
        (None, DW_TAG_subroutine_type) => "function".into(),
        (None, _) if keyword.is_empty() => inner(),
        (None, _) => format!("{keyword} {{...}}"),
    }
}

/// The name of a function type. `declarator` goes between the result and the parameters, as `(*)` does.
fn function_name(die: &Die, declarator: &str, depth: u32) -> String {
    let type_of = |die: &Die| die.follow(DW_AT_type).map(|ty| type_name(&ty, depth + 1));
    let parameters = die.children().into_iter().take(12).map(|child| type_of(&child).unwrap_or("...".into()));
    let result = type_of(die).unwrap_or("void".into());
    format!("{result} {declarator}({})", parameters.collect::<Vec<_>>().join(", "))
}

/// Translates gcc's names for integer types, such as `long unsigned int`, to the usual ones.
fn plain_integer_name(name: &str) -> &str {
    match name {
        "short int" => "short",
        "long int" => "long",
        "long long int" => "long long",
        "short unsigned int" => "unsigned short",
        "long unsigned int" => "unsigned long",
        "long long unsigned int" => "unsigned long long",
        other => other,
    }
}
