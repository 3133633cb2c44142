//! Filters, and what is done at the hit that passes them.

use crate::support::*;
use nix::sys::signal::Signal;
use std::process::Command;

#[test]
fn one_bad_write_after_many_is_caught_and_gdb_sees_it_in_the_core() {
    if !has_tools(&["gdb"]) {
        return;
    }
    for method in holding_methods() {
        let (scratch, program) = (Scratch::new(), STORES.build());
        let options =
            ["counter", "--if", "new < 0", "--on-hit", "core", "--core-file", &scratch.path("core")];
        let ran = watch(method, &options, &[&program, "needle", "100000"]).clean();
        assert_eq!(
            (ran.each("old"), ran.each("new"), ran.stdout.trim()),
            (json!([100_000]), json!([-5]), "survived"),
            "{method}"
        );
        let gdb = Run::of(Command::new("gdb").args([
            "-nx",
            "-batch",
            "-ex",
            "print counter",
            "-ex",
            "bt",
            &program,
            &scratch.path("core"),
        ]));
        assert_has(&gdb.stdout, &["$1 = -5", "rogue (", "in main ("]);
    }
}

#[test]
fn a_core_has_every_thread() {
    if !has_tools(&["gdb"]) {
        return;
    }
    let (scratch, program) = (Scratch::new(), THREADS.build());
    watch("auto", &["owner", "--core-file", &scratch.path("core")], &[&program, "many", "5"]).clean();
    let gdb = Run::of(Command::new("gdb").args([
        "-nx",
        "-batch",
        "-ex",
        "info threads",
        &program,
        &scratch.path("core"),
    ]));
    assert_eq!(
        gdb.stdout.lines().filter(|line| line.contains("LWP") && !line.starts_with('[')).count(),
        6,
        "{gdb:#?}"
    );
}

#[test]
fn changed_and_allow_drop_what_is_expected() {
    for method in methods() {
        assert_eq!(
            watch(method, &["counter", "--changed"], &[&STORES.build(), "same"]).clean().each("new"),
            json!([8, 9]),
            "{method}"
        );
        let ran =
            watch(method, &["counter", "--allow", "trust*"], &[&STORES.build(), "needle", "200"]).clean();
        assert_eq!((ran.accessors(), ran.each("old")), (vec!["rogue"], json!([200])), "{method}");
        for (spec, scene) in [("buffer[2048..2052]", "memset"), ("buffer[0..4]", "syscall")]
            .into_iter()
            .take(1 + usize::from(is_root()))
        {
            assert!(
                watch(method, &[spec, "--allow", "main"], &[&STORES.build(), scene]).all("hit").is_empty(),
                "{scene} {method}"
            );
            assert!(
                !watch(method, &[spec, "--allow", "other"], &[&STORES.build(), scene]).all("hit").is_empty()
            );
        }
    }
}

#[test]
fn racing_stores_are_judged_by_their_own_operand() {
    for method in holding_methods() {
        let ran = watch(method, &["owner if new != tid"], &[&THREADS.build(), "race", "500"]).clean();
        assert_eq!(
            (ran.all("hit").len(), &ran.one("summary")["watches"][0]["filtered"]),
            (0, &json!(32_000)),
            "{method}"
        );
    }
}

#[test]
fn conditions_see_members_text_and_other_variables() {
    let cases = [
        ("pair if new.high == 2 && old.high == 0", "pair", 1),
        ("counter if new == sink + 2", "count", 1),
        ("counter if comm == \"nobody\"", "count", 0),
        ("counter if comm != \"nobody\" && pid == tid && cpu >= 0", "count", 3),
        ("label if new == \"hi\\x1b[\"", "types", 1),
        ("ratio if new < -1", "types", 1),
        ("huge if new > 0", "types", 1),
    ];
    for (method, (spec, scene, hits)) in
        holding_methods().into_iter().flat_map(|method| cases.map(|case| (method, case)))
    {
        assert_eq!(
            watch(method, &[spec], &[&STORES.build(), scene]).each("undecided"),
            json!(vec![false; hits]),
            "{spec} {method}"
        );
    }
    if !can_sample() {
        return;
    }
    assert_eq!(
        watch("sample", &["counter if sink == 5"], &[&STORES.build(), "count"]).each("undecided"),
        json!([true, true, true])
    );
}

fn random_term(random: &mut Random, depth: u32, is_float: bool) -> String {
    if depth == 0 {
        let literals: &[&str] = if is_float {
            &["0.0", "1.5", "-2", "1e30", "0.1f"]
        } else {
            &["0", "1", "-1", "7", "255u", "0x80000000", "-129L"]
        };
        return if random.below(3) == 0 {
            random.pick(literals)
        } else {
            random.pick(&["new", "new", "old", "other"])
        }
        .into();
    }
    let (left, right) =
        (random_term(random, depth - 1, is_float), random_term(random, random.0 as u32 % depth, is_float));
    match random.below(6) {
        _ if is_float => format!("-({left})"),
        0 => format!(
            "{}({left})",
            random.pick(&["-", "~", "!", "(short)", "(unsigned char)", "(unsigned long)"])
        ),
        1 => format!("({left} {} ({right} | 1))", random.pick(&["/", "%"])),
        _ => format!("({left} {} {right})", random.pick(&["+", "-", "*", "&", "|", "^", "<<", ">>"])),
    }
}

/// Under `ptrace` tripline judges every hit itself; under `bpf` the kernel drops what it can.
#[test]
fn the_kernels_filter_agrees_with_triplines_evaluator() {
    if !has_root("--method bpf") {
        return;
    }
    let (program, mut random) = (Recipe("values.c", "-g -O1").build(), Random(5));
    let edges = [
        0,
        1,
        2,
        u64::MAX,
        0x7f,
        0x80,
        0x8000,
        0x8000_0000,
        1 << 63,
        0x7fc0_0000,
        0x3fc0_0000,
        0x7ff8 << 48,
        0x3ff8 << 48,
    ];
    let types =
        ["i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f32", "f64", "flag", "level", "pointer"];
    for round in 0..26 {
        let values: Vec<String> = (0..40)
            .map(|_| {
                if random.below(2) == 0 { random.pick(&edges) } else { random.next() >> random.below(64) }
                    .to_string()
            })
            .collect();
        let spec = |index: usize| {
            let ty = types[(round * 4 + index) % types.len()];
            let mut comparison = || {
                let [left, right] =
                    [2, 1].map(|depth| random_term(&mut random, depth, ty.starts_with('f') && ty != "flag"));
                let text = format!("{left} {} {right}", random.pick(&["<", "<=", "==", "!=", ">", ">="]));
                if ty == "pointer" {
                    text.replace("new", "(long)new").replace("old", "(long)old")
                } else {
                    text
                }
            };
            format!("v_{ty} if {} {} {}", comparison(), ["&&", "||"][index % 2], comparison())
        };
        let specs: Vec<String> = (0..4).map(spec).collect();
        let (specs, command): (Vec<&str>, Vec<&str>) = (
            specs.iter().map(|s| &**s).collect(),
            [&program].into_iter().chain(&values).map(|s| &**s).collect(),
        );
        let [kernel, own] = ["bpf", "ptrace"].map(|method| watch(method, &specs, &command).clean());
        for field in ["watch", "old_bytes", "new_bytes", "undecided"] {
            assert_eq!(kernel.each(field), own.each(field), "{specs:#?}");
        }
    }
}

#[test]
fn on_hit_kill_ends_the_target_at_the_hit() {
    for method in holding_methods() {
        let ran = watch(method, &["counter if new < 0", "--on-hit", "kill"], &[&STORES.build(), "needle"]);
        assert_eq!((ran.status, ran.stdout.as_str(), ran.all("hit").len()), (137, "", 1), "{method}");
    }
}

#[test]
fn on_hit_stop_leaves_the_target_stopped_right_after_the_access() {
    if !has_tools(&["gdb"]) {
        return;
    }
    for method in holding_methods() {
        let mut target = Live::gated(&[&STORES.build(), "needle", "1000"]);
        let watcher = target.watched(method, &["counter if new < 0", "--on-hit", "stop"]);
        target.send("");
        assert_eq!(watcher.finish().clean().all("hit").len(), 1);
        eventually("the target is stopped", || target.state() == 'T');
        let gdb = Run::of(Command::new("gdb").args([
            "-nx",
            "-batch",
            "-p",
            &target.pid(),
            "-ex",
            "print counter",
            "-ex",
            "bt 1",
        ]));
        assert_has(&gdb.stdout, &["$1 = -5", "rogue ("]);
        target.signal(Signal::SIGCONT);
        assert_has(&target.finish().stdout, &["survived"]);
    }
}

#[test]
fn a_crash_is_shown_with_the_last_writes() {
    for method in holding_methods() {
        let ran = watch(method, &["counter", "--summary"], &[&STORES.build(), "crash"]);
        let crash = ran.one("crash");
        assert_eq!(
            (&crash["signal"], functions(crash), &crash["last_writes"][1]["new"]),
            (&json!("SIGSEGV"), vec!["main"], &json!(2))
        );
    }
}
