//! Fuzzes the parsers of outside input: specs, scripts, kallsyms, BTF and logs.
//!
//! Each test mutates a valid sample, and checks that the parser either succeeds with a sane result or returns an
//! error that can be printed. It must never panic. The seed is fixed, and `PROPTEST_CASES` makes the tests run
//! longer.

use crate::model::{Error, Record, SourceText};
use crate::report::{Log, Piece, TextWriter, TraceWriter, folded_stacks, page};
use crate::spec::{Spec, parse_script};
use crate::symbols::{Btf, Kallsyms};
use crate::testing::seeded;
use proptest::prelude::*;

/// Generates one of `samples` with a few short runs replaced: by awkward text, by a repeated byte, or by another
/// part of the sample.
fn mutated(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    const AWKWARD: [&str; 16] = [
        "",
        "(",
        ")",
        "[",
        "{",
        "}",
        "\"",
        "'",
        "\\x",
        "::",
        "é",
        "\u{2003}",
        "\n",
        "-",
        "\0",
        "18446744073709551615",
    ];
    let edit = (
        any::<prop::sample::Index>(),
        0..6usize,
        0..AWKWARD.len() + 8,
        any::<prop::sample::Index>(),
        any::<u8>(),
    );
    (prop::sample::select(samples), prop::collection::vec(edit, 0..6)).prop_map(|(mut bytes, edits)| {
        for (at, len, choice, from, byte) in edits {
            let (at, from) = (at.index(bytes.len() + 1), from.index(bytes.len() + 1));
            let piece = match AWKWARD.get(choice) {
                Some(text) => text.as_bytes().to_vec(),
                None if choice % 2 == 0 => vec![byte; len],
                None => bytes[from..bytes.len().min(from + 4 * len)].to_vec(),
            };
            bytes.splice(at..bytes.len().min(at + len), piece);
        }
        bytes
    })
}

/// As [`mutated`], for text.
fn texts(samples: &[&str]) -> impl Strategy<Value = String> + use<> {
    mutated(samples.iter().map(|text| text.as_bytes().to_vec()).collect())
        .prop_map(|bytes| String::from_utf8_lossy(&bytes).into())
}

/// Checks that an error can be printed, including the caret under its span.
fn assert_explained(error: Error) {
    let mut text = Vec::new();
    TextWriter::default().write(&Record::Error(error), &mut text);
    assert!(text.len() > "error: \n".len());
}

/// A BTF blob with `int`, a struct with a bit-field and a pointer to itself, an array, an enum, and a variable.
fn sample_btf() -> Vec<u8> {
    let types: [&[u32]; 6] = [
        &[1, 1 << 24, 4, 1 << 24 | 32],
        &[5, 1 << 31 | 4 << 24 | 2, 16, 1, 1, 3 << 24 | 5, 5, 3, 64],
        &[0, 2 << 24, 2],
        &[0, 3 << 24, 0, 2, 1, 3],
        &[0, 6 << 24 | 1, 4, 7, 9],
        &[7, 14 << 24, 4, 1],
    ];
    let (types, strings) = (types.concat(), b"\0int\0s\0v\0");
    let len = 4 * types.len() as u32;
    let words = [0x1_eb9f, 24, 0, len, len, strings.len() as u32].into_iter().chain(types);
    words.flat_map(u32::to_le_bytes).chain(*strings).collect()
}

#[test]
fn the_samples_are_valid() {
    let variable = Btf::parse(&sample_btf(), None).unwrap().variable("v").unwrap();
    assert_eq!((variable.name.as_str(), variable.size), ("struct s[3]", 48));
}

const SPECS: [&str; 4] = [
    "mem:0x1000/4:rw:u",
    "((struct conn*)0x7f00)->rows[2..4]@src/a.c/8:w if new.len >= -1.5e-3 && comm != \"a\\x41\"",
    "ns::Box<int>::f(int)::x+8/4 if (u8)old % 'a' == ::limit@libc",
    "parse.c:120 if $n < hits(1)",
];
const SCRIPTS: [&str; 2] =
    [include_str!("../tests/fixtures/schema-1.trip"), include_str!("../examples/use_after_free.trip")];
const KALLSYMS: &str = "0 A __per_cpu_start\n10 A x\n20 A __per_cpu_end\n\
                        ffffffff81000000 T _stext\nffffffffffffffff d y\t[m]\n";
const LOG: &[u8] = include_bytes!("../tests/fixtures/schema-1.jsonl");

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn fuzz_specs(text in texts(&SPECS)) {
        match Spec::parse(&text) {
            Ok(spec) => {
                let again = Spec::parse(&spec.to_string()).unwrap();
                prop_assert_eq!(again.label(), spec.label());
            }
            Err(error) => assert_explained(error),
        }
    }

    #[test]
    fn fuzz_scripts(text in texts(&SCRIPTS)) {
        parse_script(&SourceText::unnamed(text)).map_or_else(assert_explained, drop);
    }

    #[test]
    fn fuzz_kallsyms(text in texts(&[KALLSYMS])) {
        match Kallsyms::parse(&text, "sample") {
            Ok(kallsyms) => {
                let mut entries = kallsyms.parts.iter().flat_map(|(_, table)| table.entries());
                prop_assert!(entries.all(|entry| entry.addr.checked_add(entry.size).is_some()));
            }
            Err(error) => assert_explained(error),
        }
    }

    #[test]
    fn fuzz_btf(bytes in mutated(vec![sample_btf()])) {
        match Btf::parse(&bytes, None) {
            Ok(btf) => {
                let mut types = (0..9).filter_map(|id| btf.type_of(id));
                prop_assert!(types.all(|ty| ty.visible_members().len() < 1000));
            }
            Err(error) => assert_explained(error),
        }
    }

    #[test]
    fn fuzz_logs(bytes in mutated(vec![LOG.to_vec()])) {
        let mut trace = Vec::new();
        let mut writer = TraceWriter::new(&mut trace).unwrap();
        let read = Log::read(vec![Piece::Present(Box::new(&bytes[..]))], "sample", |line, time_ns, stack| {
            writer.write(line, time_ns, stack).unwrap();
            Ok(())
        });
        writer.finish().unwrap();
        prop_assert!(serde_json::from_slice::<serde_json::Value>(&trace).is_ok());
        match read {
            Ok(log) => {
                prop_assert!(!page(&log, "sample").contains("<script"));
                prop_assert!(!folded_stacks(&log.summary).contains('\x1b'));
            }
            Err(error) => assert_explained(error),
        }
    }
}
