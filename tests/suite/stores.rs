//! The main job in its variety: kinds of build, of value and of store, and the options of `watch`.

use crate::support::*;
use nix::sys::signal::Signal;
use std::process::Command;

#[test]
fn every_kind_of_executable_gives_the_same_hits() {
    let builds = [
        ("gcc", "-g -gdwarf-4 -O2", "dwarf"),
        ("gcc", "-g -O2 -static", "dwarf"),
        ("gcc", "-g -O2 -static-pie", "dwarf"),
        ("clang", "-g -gdwarf-4 -O2", "dwarf"),
        ("clang", "-g -gdwarf-5 -O0 -no-pie", "dwarf"),
        ("musl-gcc", "-g -O2", "dwarf"),
        ("gcc", "-O2", "elf"),
        ("gcc", "-O2 -rdynamic -s", "elf"),
    ];
    for (compiler, flags, size_source) in builds {
        if !can_compile(compiler, flags) {
            continue;
        }
        let program = Recipe("stores.c", flags).build_with(compiler);
        for method in methods() {
            let ran = watch(method, &["counter"], &[&program, "count"]).clean();
            assert_eq!(
                (ran.each("old"), ran.each("new")),
                (json!([7, 1, 2]), json!([1, 2, 3])),
                "{compiler} {flags} {method}"
            );
            assert_eq!((ran.accessors()[0], &ran.one("armed")["size_source"]), ("main", &json!(size_source)));
        }
        if size_source == "dwarf" {
            assert_eq!(
                watch("ptrace", &["flags.level"], &[&program, "bits"]).each("new"),
                json!([-3, 2]),
                "{compiler} {flags}"
            );
        }
    }
}

#[test]
fn values_follow_their_types() {
    let expected = [
        ("color", json!(["BLUE"])),
        ("ready", json!([true])),
        ("ratio", json!([-1.5, "nan"])),
        ("single", json!([0.1])),
        ("huge", json!([u64::MAX])),
        ("tiny", json!([-3])),
        ("cursor", json!(["0x1234"])),
        ("label", json!(["hi\u{1b}["])),
    ];
    for method in holding_methods() {
        for (spec, values) in &expected {
            assert_eq!(
                &watch(method, &[spec], &[&STORES.build(), "types"]).clean().each("new"),
                values,
                "{spec} {method}"
            );
        }
    }
}

#[test]
fn text_shows_the_changed_members_the_source_line_and_no_escape() {
    let ran = run(&["watch", "state", "--", &STORES.build(), "members"]);
    assert_has(
        &ran.stderr,
        &[
            "state.rows[1].len: 0 -> 3 ",
            "state.as_int: 0 -> 2, state.half: 0 -> 2",
            "SCENE(\"members\")",
            "4 hits from 4 places, none lost",
        ],
    );
    assert_eq!(ran.stderr.matches("state.id:").count(), 1);
    let ran = run(&["watch", "label", "--", &STORES.build(), "types"]);
    assert!(ran.stderr.contains(r#""" -> "hi\x1b[""#) && !ran.stderr.contains('\x1b'), "{}", ran.stderr);
    assert!(
        run(&["watch", "counter", "--color", "always", "--", &STORES.build(), "count"])
            .stderr
            .contains("\x1b[1m")
    );
}

#[test]
fn parts_of_a_variable_resolve_to_their_bytes() {
    let program = STORES.build();
    let base = address(&resolve(&["state", "--exe", &program])["addr"]);
    let parts = [
        ("state.half", 4, 2, "dwarf"),
        ("state.rows[2].len", 16, 4, "dwarf"),
        ("state.rows[1..3]", 12, 8, "dwarf"),
        ("state+6/2", 6, 2, "explicit"),
    ];
    for (spec, offset, len, source) in parts {
        let place = resolve(&[spec, "--exe", &program]);
        assert_eq!(
            (address(&place["addr"]) - base, &place["len"], &place["size_source"]),
            (offset, &json!(len), &json!(source)),
            "{spec}"
        );
    }
    let [whole, item] =
        ["flexible", "flexible.items[1]"].map(|spec| resolve(&[spec, "--exe", &program])["len"].clone());
    assert_eq!((whole, item), (json!(12), json!(4)));
    let raw = resolve(&["mem:4096", "--exe", &program]);
    assert_eq!(
        (&raw["len"], &raw["access"], &raw["size_source"]),
        (&json!(4), &json!("rw"), &json!("default"))
    );
    assert_eq!(resolve(&["buffer", "--exe", &program])["fits"], false);
    let listed = run(&["symbols", "count*", "--exe", &program, "--json"]);
    assert_eq!((&listed.one("symbol")["name"], &listed.one("symbol")["len"]), (&json!("counter"), &json!(4)));
}

#[test]
fn a_symbol_without_a_size_gets_the_gap() {
    let scratch = Scratch::new();
    scratch.write("gap.s", ".data\n.balign 8\n.globl bare, next\nbare: .zero 24\nnext: .zero 8\n.text\n.globl _start\n_start: ret\n");
    scratch.sh("gcc -nostdlib -static gap.s -o gap");
    let place = resolve(&["bare", "--exe", &scratch.path("gap")]);
    assert_eq!((&place["len"], &place["size_source"]), (&json!(24), &json!("gap")));
}

#[test]
fn a_raw_address_in_anonymous_bss_is_named() {
    let recipes = [STORES, Recipe("stores.c", "-g -O2 -static")];
    for program in recipes.into_iter().filter(|recipe| can_compile("gcc", recipe.1)).map(Recipe::build) {
        let addr = address(&resolve(&["far_in_bss[60000]", "--exe", &program])["addr"]);
        for method in methods() {
            let ran = watch(method, &[&format!("mem:{addr:#x}/8:w")], &[&program, "bss"]).clean();
            assert_eq!(
                (&ran.one("hit")["symbol"], &ran.one("hit")["new"]),
                (&json!("far_in_bss+480000"), &json!(3))
            );
        }
    }
}

#[test]
fn a_repeated_instruction_is_one_hit() {
    for method in methods() {
        let ran = watch(method, &["buffer[64..80]"], &[&STORES.build(), "rep"]).clean();
        assert_eq!(ran.accessors(), ["clear", "main", "clear"], "{method}");
        assert_has(ran.each("insn")[0].as_str().unwrap(), &["rep stosb"]);
        if method != "sample" {
            assert_eq!(ran.each("old"), json!(["", "xxxxxxxxxxxxxxxx", "yxxxxxxxxxxxxxxx"]));
        }
        let in_libc = watch(method, &["buffer[2048..2052]"], &[&STORES.build(), "memset", "4096"]).clean();
        assert_eq!(functions(in_libc.one("hit")).last(), Some(&"main"));
    }
}

#[test]
fn a_deep_stack_is_whole_or_says_that_it_is_not() {
    for method in methods() {
        assert_eq!(functions(watch(method, &["counter"], &[&STORES.build(), "deep"]).one("hit")).len(), 32);
        let ran = watch(method, &["counter"], &[&STORES.build(), "roomy"]);
        let hit = ran.one("hit");
        let expected = if method == "sample" { (2, json!(true)) } else { (3, json!(null)) };
        assert_eq!((functions(hit).len(), hit["stack_truncated"].clone()), expected, "{method}");
    }
}

#[test]
fn skip_and_max_hits_choose_a_window_and_the_target_runs_on() {
    for method in methods() {
        let ran = watch(
            method,
            &["counter", "--skip", "2", "-n", "3", "--error-exitcode", "9"],
            &[&STORES.build(), "needle"],
        );
        assert_eq!(
            (ran.each("new"), ran.status, ran.stdout.trim()),
            (json!([3, 4, 5]), 9, "survived"),
            "{method}"
        );
        assert_eq!(ran.one("summary")["watches"][0]["filtered"], 2);
    }
    assert_eq!(watch("auto", &["counter", "--error-exitcode", "9"], &[&STORES.build(), "call"]).status, 0);
}

#[test]
fn summary_and_count_give_totals_only() {
    for (method, option) in
        lossless_methods().into_iter().flat_map(|method| [(method, "--summary"), (method, "--count")])
    {
        let ran = watch(method, &["owner", option], &[&THREADS.build(), "race"]).clean();
        assert_eq!(
            (ran.all("hit").len(), &ran.one("summary")["hits"]),
            (0, &json!(640)),
            "{method} {option}"
        );
    }
}

#[test]
fn an_attach_ends_at_its_duration_or_at_ctrl_c() {
    for method in methods() {
        let target = Live::gated(&[&STORES.build(), "idle"]);
        target.watched(method, &["counter", "--duration", "50ms"]).finish().clean();
        let watcher = target.watched(method, &["counter"]);
        watcher.signal(Signal::SIGINT);
        watcher.finish().clean();
        assert_eq!(target.finish().status, 0);
    }
}

#[test]
fn the_systems_bash_gives_as_many_hits_as_perf_counts() {
    if !has_tools(&["bash", "perf", "setarch"]) || !has_perf("perf stat") {
        return;
    }
    // Without address randomization, perf can be given the address that tripline reports.
    let bash = ["bash", "-c", "false; true"];
    for method in methods() {
        let mut fixed = Command::new("setarch");
        fixed.args(["-R", binary(), "watch", "--method", method]);
        let ran = launch(fixed, &["last_command_exit_value:w:u"], &bash).clean();
        let event = format!("mem:{}/4:w:u", ran.one("armed")["addr"].as_str().unwrap());
        let perf = Run::of(
            Command::new("setarch").args(["-R", "perf", "stat", "-x,", "-e", &event, "--"]).args(bash),
        );
        assert_eq!(
            perf.stderr.split(',').next().unwrap().trim(),
            ran.all("hit").len().to_string(),
            "{perf:?}"
        );
        assert_eq!(ran.each("new")[0], 1);
    }
}

#[test]
fn a_million_writes_are_all_reported_under_bpf() {
    use std::io::BufRead;
    if !has_root("--method bpf") {
        return;
    }
    let scratch = Scratch::new();
    let ran = run(&[
        "watch",
        "counter",
        "--method",
        "bpf",
        "--json",
        "-o",
        &scratch.path("log"),
        "--",
        &STORES.build(),
        "count",
        "1000000",
    ]);
    let lines = std::io::BufReader::new(std::fs::File::open(scratch.path("log")).unwrap())
        .lines()
        .map(Result::unwrap);
    let mut hits = 0;
    for line in lines.filter(|line| line.starts_with("{\"type\":\"hit\"")) {
        hits += 1;
        assert!(
            line.contains(&format!("\"new\":{hits},")) && line.contains("\"function\":\"main\""),
            "{line}"
        );
    }
    assert_eq!((ran.status, hits), (0, 1_000_000));
}

#[test]
fn another_processs_write_to_shared_memory_is_a_change() {
    for method in methods() {
        let ran = watch(method, &["shared[0]", "--no-follow-forks"], &[&STORES.build(), "shared"]);
        assert_eq!(
            (&ran.one("change")["old"], &ran.one("change")["new"]),
            (&json!(1), &json!(2)),
            "{method}"
        );
        assert_eq!((ran.each("old"), &ran.one("summary")["complete"]), (json!([0, 2]), &json!(false)));
    }
}

#[test]
fn the_text_does_not_hide_what_it_cannot_name() {
    let text = |spec, scene| run(&["watch", spec, "--", &STORES.build(), scene]).stderr;
    assert_has(&text("label", "hidden"), &["label+5: bytes 00 -> 01"]);
    assert_has(&text("handler:r", "jump"), &["the instruction is unknown", "where it led"]);
}
