//! Tests of the spec parser, including that a spec prints as it was written.

use super::*;
use crate::testing::seeded;
use proptest::prelude::*;

fn parts(text: &str) -> (String, Option<String>, Option<u64>, Option<Access>) {
    let spec = Spec::parse(text).unwrap();
    (spec.label().to_owned(), spec.origin.map(|(origin, _)| origin), spec.len, spec.access)
}

#[test]
fn suffixes_come_off_from_the_right() {
    assert_eq!(parts("x@src/a.c/4:w"), ("x".into(), Some("src/a.c".into()), Some(4), Some(Access::Write)));
    assert_eq!(parts("parse::x"), ("parse::x".into(), None, None, None));
    assert_eq!(parts("mem::w:r"), ("mem::w".into(), None, None, Some(Access::Read)));
    assert_eq!(parts("t[8/2]"), ("t[8/2]".into(), None, None, None));
    assert_eq!(parts("src/1a.c:12@libx"), ("src/1a.c:12".into(), Some("libx".into()), None, None));
}

#[test]
fn perfs_form_keeps_perfs_meaning() {
    let spec = Spec::parse("mem:010/0:wr:upp").unwrap();
    assert!(matches!(spec.subject, Subject::Address(addr) if addr.get() == 10));
    assert_eq!((spec.len, spec.access, spec.modes), (None, Some(Access::ReadWrite), Some(Modes::USER)));
    assert_eq!(Spec::parse("mem:0:k").unwrap().modes, Some(Modes { user: false, kernel: true }));
    for wrong in
        ["mem:", "mem:0x", "mem:1/x:ww", "mem:1:rx", "mem:99999999999999999999", "x/0", "x/ :u", "x@", "x if"]
    {
        assert!(Spec::parse(wrong).is_err(), "{wrong}");
    }
}

#[test]
fn a_variable_called_mem_survives_the_round_trip() {
    assert_eq!(
        parts(&Spec::parse("mem :rw").unwrap().to_string()),
        ("mem".into(), None, None, Some(Access::ReadWrite))
    );
}

#[test]
fn a_stray_quote_survives_the_round_trip() {
    assert_eq!(parts(&Spec::parse("f(\"int)\n/4 if 'a'").unwrap().to_string()).2, Some(4));
}

const PLACES: &str = concat!(
    r"\*?v[a-z]{0,5}(::v[a-z]{1,4})?",
    r"(\.[a-z]{1,4}|->[a-z]{1,4}|\[[0-9]\]|\[[0-3]\.\.[4-9]\]){0,3}",
    r"(\+[0-9]{1,3})?",
);
const ACCESSES: &[Access] = &[Access::Read, Access::Write, Access::ReadWrite, Access::Execute];

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_spec_survives_the_round_trip(
        place in PLACES,
        origin in prop::option::of("(lib[a-z]{1,5}|src/[a-z]{1,5}\\.c)"),
        len in prop::option::of(1..4096u64),
        access in prop::option::of(prop::sample::select(ACCESSES)),
        rest in "(:u|:k|:uk)?( if (new|old) (<|==|&) [0-9]{1,5})?",
    ) {
        let suffixes = [
            origin.as_ref().map(|origin| format!("@{origin}")),
            len.map(|len| format!("/{len}")),
            access.map(|access| format!(":{}", access.letters())),
        ];
        let text = format!("{place}{}{rest}", suffixes.into_iter().flatten().collect::<String>());
        prop_assert_eq!(parts(&text), (place, origin, len, access));
        prop_assert_eq!(Spec::parse(&text).unwrap().to_string(), text);
    }
}
