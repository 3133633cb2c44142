//! Kernel names from saved files, with nothing armed.

use crate::guests::{cache, has_guests};
use crate::support::*;

const LISTING: &str = "\
ffffffff81000000 T _stext
ffffffff81000000 T startup
ffffffff81000030 T __pfx_helper.llvm.123
ffffffff81000040 t helper.llvm.123
ffffffff81000080 T _etext

ffffffff82000000 D jiffies
ffffffff82000000 D jiffies_64
ffffffff82000008 d $d.7
ffffffff82000010 d .L42
ffffffff82000040 d beta
ffffffff82000044 d twice
ffffffff82000048 d twice
ffffffff82000050 B last
ffffffffc0002010 d gamma\t[tcp_bic]
ffffffffc0002000 d beta\t[tcp_bic]
ffffffffc0002018 d edge\t[tcp_bic]
ffffffffc0009000 d other\t[dummy]
";

#[test]
fn sizes_are_gaps_within_a_module_across_aliases_and_markers() {
    let scratch = Scratch::new();
    for text in [LISTING.to_owned(), format!("\u{feff}{}", LISTING.replace('\n', "\r\n").trim_end())] {
        let file = scratch.write("kallsyms", text);
        let sizes = [
            ("jiffies", 64, "gap"),
            ("beta@vmlinux", 4, "gap"),
            ("beta@tcp-bic", 16, "gap"),
            ("edge", 8, "default"),
            ("last", 8, "default"),
        ];
        for (spec, len, source) in sizes {
            let place = resolve(&[spec, "-k", "--kallsyms", &file]);
            assert_eq!((&place["len"], &place["size_source"]), (&json!(len), &json!(source)), "{spec}");
        }
        assert_eq!(resolve(&["helper", "-k", "--kallsyms", &file])["addr"], "0xffffffff81000040");
        run(&["resolve", "beta", "-k", "--kallsyms", &file]).refused(&["beta@vmlinux", "beta@tcp_bic"]);
        run(&["resolve", "twice", "-k", "--kallsyms", &file]).refused(&["mem:0xffffffff82000044/4:w"]);
        assert!(!run(&["symbols", "-k", "--kallsyms", &file]).stdout.contains(['$', '.']));
    }
}

#[test]
fn a_32_bit_map_a_zeroed_one_and_a_damaged_one() {
    let scratch = Scratch::new();
    let ask =
        |text: &str| run(&["resolve", "table", "--json", "-k", "--kallsyms", &scratch.write("map", text)]);
    assert_eq!(ask("c0800000 D table\nc0800004 d $d\nc080000c D next\n").one("resolved")["len"], 12);
    ask("0000000000000000 D table\n0000000000000000 T _stext\n").refused(&["zero", "kptr_restrict"]);
    ask("hello\n").refused(&["no kernel symbols"]);
    assert_has(&ask("c0800000 D table\nc08000\nc080000c D next\n").stderr, &["line 2"]);
}

#[test]
fn dwarf_sizes_in_debians_vmlinux_equal_the_symbols() {
    if !has_guests() {
        return;
    }
    let scratch = Scratch::new();
    let vmlinux =
        scratch.sh(&format!("ls {}/amd64-6.1-dbg/usr/lib/debug/boot/vmlinux-*", cache())).trim().to_owned();
    // An even sample of the variables whose names are unique and plain.
    let listed = scratch.sh(&format!(
        "readelf -sW {vmlinux} | awk '$4 == \"OBJECT\" && $3 > 0 && $8 ~ /^[a-z][a-z0-9_]*$/ {{ print $8, $3 }}' | sort >all
         readelf -sW {vmlinux} | awk '{{ sub(/[.].*/, \"\", $8); print $8 }}' | sort | uniq -u | join - all | awk 'NR % 12 == 0' | head -n 1000"
    ));
    let (names, sizes): (Vec<&str>, Vec<&str>) =
        listed.lines().map(|line| line.split_once(' ').unwrap()).unzip();
    let ran = run(&[&["resolve", "--json", "-k", "--vmlinux", &vmlinux], &names[..]].concat());
    let places = ran.all("resolved");
    assert_eq!(places.len(), 1000, "{}", ran.stderr);
    let size = |text: &str| {
        text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16)).unwrap()
    };
    let differing: Vec<_> =
        places.iter().zip(&sizes).filter(|(place, text)| place["len"] != size(text)).collect();
    assert!(differing.is_empty(), "{differing:#?}");
    let untyped: Vec<_> =
        places.iter().filter(|place| place["size_source"] != "dwarf").map(|place| &place["spec"]).collect();
    println!("without DWARF: {untyped:?}");
    assert!(untyped.len() < 20);
}
