//! Every refusal names its cause and its fix, before the program runs.

use crate::support::*;
use std::process::Command;

fn refusal(arguments: &[&str]) -> Run {
    let ran = watch("auto", arguments, &[&STORES.build(), "needle"]);
    assert_eq!(ran.stdout, "", "the program ran");
    ran
}

#[test]
fn a_mistake_gets_a_caret_and_a_suggestion() {
    refusal(&["countr"]).refused(&[
        "no symbol `countr`",
        "    countr\n    ^^^^^^",
        "did you mean `counter`",
        "countr@lib",
    ]);
    refusal(&["state.rows[1].lem"]).refused(&["    state.rows[1].lem\n                  ^^^", "`len`"]);
    refusal(&["stat0.id"]).refused(&["`stat0.id@PROGRAM`"]);
    refusal(&["state.rows[3]"]).refused(&["index 3 is outside", "[2]"]);
    refusal(&["counter:q"]).refused(&["            ^\n", "r, w, rw or x"]);
    refusal(&["state+4"]).refused(&["needs a length"]);
    refusal(&["counter:x"]).refused(&["never executed"]);
    refusal(&["counter if new = 1"]).refused(&["`==`"]);
    refusal(&["pair if new > 1"]).refused(&["cannot be used as a number", "new.len"]);
    refusal(&["color if new == GREN"]).refused(&["`GREEN`"]);
    refusal(&["mem:0xffffffff81000000"]).refused(&["-k"]);
    assert_has(refusal(&["countr"]).one("error")["hint"].as_str().unwrap(), &["counter"]);
}

#[test]
fn a_name_written_as_for_another_tool_gets_the_spec_that_means_it() {
    let cases = [
        ("writes", "`deep::writes`"),
        ("len", "`VARIABLE.len`"),
        ("tv_nsec", "`timespec` has such a member"),
        ("deep:depth", "`deep::depth`"),
        ("stores.c:began", "`began@stores.c`"),
        ("&counter", "leave the `&` out"),
        ("*0x404000", "`*(int*)0x404000`"),
    ];
    for (spec, fix) in cases {
        refusal(&[spec]).refused(&[fix]);
    }
    watch("auto", &["stdout->_flags"], &["ls"]).refused(&["`stdout` has no type", "@libNAME"]);
}

#[test]
fn a_command_line_in_the_wrong_shape_gets_the_right_one() {
    let stores = STORES.build();
    run(&["watch", "counter", &stores, "count"]).refused(&[&format!("if {stores} is the command, put `--`")]);
    run(&["session", &stores]).refused(&["put `--` before it"]);
    run(&["session", &stores, "--", &stores]).refused(&["a program, not a script"]);
    refusal(&["counter", "if", "new", ">", "1"]).refused(&["one argument", "'counter if new"]);
    run(&["watch", "counter", "-p", "stores"]).refused(&["pidof"]);
    run(&["resolve", "counter", &stores]).refused(&["--exe FILE"]);
    run(&["symbols", "--exe", "sh"]).refused(&["/sh`?"]);
}

#[test]
fn no_output_is_written_over_an_input() {
    let scratch = Scratch::new();
    scratch.sh(&format!("cp {} app; cp app copy; ln -s app link; echo run >script", STORES.build()));
    let commands = [
        "watch counter -o app -- ./app",
        "watch counter --core-file link -- app",
        "resolve counter --exe app -o link",
        "session script -o script -- ./app",
        "report - --trace script <script",
    ];
    for command in commands {
        let said = scratch.sh(&format!("PATH=.:$PATH $TRIPLINE {command} 2>&1 || echo status $?"));
        assert_has(&said, &["would destroy", "status 125"]);
    }
    assert_has(&scratch.sh("$TRIPLINE report script --html a --folded ./a 2>&1 || :"), &["two outputs"]);
    assert_has(&scratch.sh("$TRIPLINE report script --trace app 2>&1 || :"), &["no tripline records"]);
    assert_eq!(scratch.sh("cmp app copy; cat script"), "run\n");
}

#[test]
fn an_address_where_nothing_is_mapped_is_pointed_out() {
    let linked = resolve(&["counter", "--exe", &STORES_PIE.build()])["addr"].as_str().unwrap().to_owned();
    let notes = |spec: &str| watch("auto", &[spec], &[&STORES_PIE.build()]).one("armed")["notes"].to_string();
    assert_has(&notes(&format!("mem:{linked}")), &["nothing is mapped", "`counter`", "by name"]);
    assert_has(&notes("*(int*)0x10000000"), &["nothing readable is mapped"]);
    assert_eq!(notes("counter"), "[]");
}

#[test]
fn what_does_not_fit_is_refused_with_specs_that_do() {
    let ran = refusal(&["buffer", "--wide", "off"]);
    ran.refused(&["4096 bytes", "512 slots"]);
    let hint = ran.one("error")["hint"].as_str().unwrap();
    for spec in hint.split(": ").nth(1).unwrap().split("  or  ") {
        assert_eq!(resolve(&[spec, "--exe", &STORES.build()])["fits"], true, "{spec}");
    }
    refusal(&["pair", "counter:rw", "ratio:rw", "touched", "--wide", "off"]).refused(&[
        "need 5 slots",
        "there are 4",
        "pair (16 bytes) takes 2",
    ]);
}

#[test]
fn slots_held_by_another_are_counted_and_nothing_stays_half_armed() {
    if !can_sample() {
        return;
    }
    let target = Live::gated(&[&STORES.build(), "count"]);
    let first = target.watched("sample", &["buffer[0..24]"]);
    for method in methods() {
        run(&["watch", "pair", "--method", method, "-p", &target.pid()]).refused(&[
            "need 2 slots",
            "1 free",
            &first.pid(),
        ]);
    }
    let second = target.watched("ptrace", &["counter"]);
    assert_eq!((target.finish().status, second.finish().clean().all("hit").len()), (0, 3));
}

#[test]
fn exit_statuses_tell_failures_apart() {
    assert_eq!(watch("auto", &["x"], &["./no-such-program"]).status, 127);
    assert_eq!(watch("auto", &["x"], &[&source("common.h")]).status, 126);
    for arguments in [
        &["watch", "x"][..],
        &["watch", "--bogus"],
        &["watch", "x", "-p", "4194000"],
        &["resolve", "x", "--exe", "/etc/passwd"],
    ] {
        assert_eq!(run(arguments).status, 125, "{arguments:?}");
    }
    watch("auto", &["x@libnever"], &["true"]).refused(&["never armed"]);
}

#[test]
fn hardware_that_never_fires_fails_the_self_test() {
    if !has_perf("a deaf perf event") {
        return;
    }
    let deaf = Recipe("deaf.c", "-shared -fPIC").build();
    let mut watching = tripline(&["watch"]);
    watching.env("LD_PRELOAD", &deaf);
    launch(watching, &["counter"], &[&STORES.build(), "count"]).refused(&["do not work on this machine"]);
    assert_eq!(Run::of(tripline(&["doctor"]).env("LD_PRELOAD", &deaf)).status, 125);
}

#[test]
fn doctor_proves_each_method() {
    let ran = run(&["doctor", "--json"]);
    for method in methods().into_iter().chain(can_protect_pages().then_some("pages")).chain(["scan"]) {
        assert!(
            ran.all("check").iter().any(|check| check["name"] == method && check["ok"] == true),
            "{ran:#?}"
        );
    }
    assert_eq!(ran.status, 0);
}

#[test]
fn without_perf_ptrace_sets_the_debug_registers() {
    let sandboxed = |arguments: &[&str]| {
        let mut command = Command::new(Recipe("sandbox.c", "-O1").build());
        command.arg(binary()).args(arguments);
        command
    };
    let ran = launch(sandboxed(&["watch"]), &["owner"], &[&THREADS.build(), "race"]).clean();
    assert_eq!(
        (ran.all("hit").len(), ran.each("new"), &ran.one("start")["method"]),
        (640, ran.each("tid"), &json!("ptrace"))
    );
    assert_has(&ran.stderr, &["seccomp", "kill -9"]);
    assert_eq!(
        launch(sandboxed(&["watch"]), &["cfg.limit"], &[&PLACES.build(), "pointer"]).clean().each("new"),
        json!([2, 4])
    );
    assert_eq!(
        launch(sandboxed(&["watch", "-n", "1"]), &["counter"], &[&STORES.build(), "needle"]).clean().stdout,
        "survived\n"
    );
    launch(sandboxed(&["watch", "--method", "sample"]), &["owner"], &["true"])
        .refused(&["seccomp", "PERFMON"]);
}

#[test]
fn a_plain_user_can_watch_and_is_told_what_is_missing() {
    if !users_can_sample() {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh(&format!("cp {} stores", STORES.build()));
    for method in ["auto", "sample"] {
        let ran =
            launch(as_nobody(&scratch, &["watch", "--method", method]), &["counter"], &["./stores", "count"])
                .clean();
        assert_eq!(ran.each("new"), json!([1, 2, 3]));
        let unseen = launch(
            as_nobody(&scratch, &["watch", "--method", method]),
            &["buffer[0..4]"],
            &["./stores", "syscall", "300000"],
        );
        assert_eq!(unseen.one("change")["new"], "ABCD");
        assert_has(&unseen.one("summary")["blind_spots"].to_string(), &["read(2)", "CAP_PERFMON"]);
    }
    launch(as_nobody(&scratch, &["watch", "--method", "bpf"]), &["counter"], &["./stores"])
        .refused(&["CAP_BPF"]);
    if has_root("another user's process") {
        let target = Live::gated(&[&STORES.build(), "idle"]);
        Run::of(&mut as_nobody(&scratch, &["watch", "counter", "-p", &target.pid()]))
            .refused(&["another user"]);
        scratch.sh("cp stores privileged; chmod 4755 privileged");
        launch(as_nobody(&scratch, &["watch"]), &["counter"], &["./privileged", "count"])
            .refused(&["setuid"]);
        if !has_tools(&["setcap"]) {
            return;
        }
        scratch.sh("cp stores capable; setcap cap_net_raw+ep capable");
        launch(as_nobody(&scratch, &["watch"]), &["counter"], &["./capable", "count"])
            .refused(&["file capabilities"]);
    }
}

#[test]
fn an_exhausted_limit_is_named() {
    if !has_perf("a descriptor for each thread") {
        return;
    }
    let (scratch, target) = (Scratch::new(), Live::gated(&[&THREADS.build(), "many", "200"]));
    let limited = scratch
        .sh(&format!("ulimit -n 64; $TRIPLINE watch owner -p {} 2>&1 || echo status $?", target.pid()));
    assert_has(&limited, &["ulimit -n", "status 125"]);
    assert_eq!(target.finish().status, 0);
}

#[test]
fn sample_says_in_advance_what_it_cannot_follow() {
    if !can_sample() {
        return;
    }
    for spec in ["cfg.limit", "mine", "parse::len", "x@libm"] {
        watch("sample", &[spec], &[&PLACES.build(), "pointer"])
            .refused(&["--method sample", "bpf or ptrace"]);
    }
}
