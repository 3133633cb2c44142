//! Crashes in `watch` and in sessions, and the commands that look around at a stop.

use crate::support::*;

fn values(ran: &Run) -> Json {
    ran.all("value").iter().map(|it| it["value"].clone()).collect()
}

#[test]
fn the_crash_record_has_the_instruction_and_address_in_any_traced_process() {
    let program = FAILURES.build();
    for method in holding_methods() {
        let launched = |scene| watch(method, &["cache.head"], &[&program, scene]);
        let attached = attach(method, &["cache.head", "--trace", "always"], &[&program, "crash"]).0;
        for ran in [launched("crash"), launched("thread"), launched("child"), launched("reraises"), attached]
        {
            let (crash, writer) = (ran.one("crash"), *ran.all("hit").last().unwrap());
            assert_eq!(
                (&crash["fault_addr"], &crash["pid"], &crash["tid"]),
                (&json!("0x4141414141"), &writer["pid"], &writer["tid"])
            );
            let frame =
                crash["stack"].as_array().unwrap().iter().find(|it| it["function"] == "key_of").unwrap();
            assert!(crash["ip"] == frame["addr"] && crash["insn"].as_str().unwrap().contains('['), "{crash}");
        }
        assert!(launched("survives").clean().all("crash").is_empty());
    }
}

#[test]
fn a_crash_can_leave_a_core_file_or_a_stopped_process() {
    let (scratch, program) = (Scratch::new(), FAILURES.build());
    let cored = watch(
        "auto",
        &["result", "--on-crash", "core", "--core-file", &scratch.path("core")],
        &[&program, "crash"],
    );
    assert_eq!(cored.status, 139);
    if has_tools(&["gdb"]) {
        assert_has(
            &scratch.sh(&format!("gdb -nx -batch -ex bt {program} core")),
            &["SIGSEGV", "key_of", "lookup"],
        );
    }
    let target = Live::gated(&[&program, "crash"]);
    let (watcher, mut target) = (target.watched("auto", &["result", "--on-crash", "stop"]), target);
    target.send("go");
    assert_eq!(watcher.finish().one("crash")["signal"], "SIGSEGV");
    eventually("it is stopped", || target.state() == 'T');
    target.signal(nix::sys::signal::Signal::SIGCONT);
    assert_eq!(target.finish().status, -libc::SIGSEGV);
}

#[test]
fn without_randomization_addresses_repeat() {
    let addr = || watch("auto", &["result", "--no-aslr"], &[&FAILURES.build()]).one("armed")["addr"].clone();
    assert_eq!(addr(), addr());
}

#[test]
fn a_caught_crash_can_be_looked_at_frame_by_frame() {
    let program = FAILURES.build();
    for method in holding_methods() {
        let ran = session(
            method,
            "catch crash; run; print entry; up; print found; down; frame 1; print found; frame 99",
            &[&program, "crash"],
        );
        assert_eq!(values(&ran), json!(["0x4141414141", 3, 3]), "{ran:#?}");
        assert_has(&ran.stderr, &["no such frame"]);
        let block =
            session(method, "catch crash { print cache.head }; run; print $exit", &[&program, "crash"]);
        assert_eq!(values(&block), json!(["0x4141414141", 139]));
        assert_eq!(values(&session(method, "run; print $exit", &[&program, "crash"])), json!([139]));
        assert_eq!(
            values(&session(method, "catch crash; run; print $exit", &[&program, "survives"])),
            json!([0])
        );
    }
}

#[test]
fn finish_runs_to_the_return_and_restart_keeps_the_watches() {
    let program = FAILURES.build();
    for method in holding_methods() {
        let script = "break serve if round == 2; run; print result; finish; print result; backtrace";
        let ran = session(method, script, &[&program, "value"]);
        assert_eq!((values(&ran), functions(ran.one("backtrace"))[0]), (json!([4, 12]), "main"));
        let script = "watch config.limit if new < 0; set $x = 4; run; print result; restart; print result; run; print result + $x";
        let ran = session(method, script, &[&program, "value"]);
        assert_eq!((values(&ran), ran.each("watch")), (json!([12, 0, 16]), json!([1, 1])), "{ran:#?}");
        assert_ne!(ran.each("pid")[0], ran.each("pid")[1]);
    }
}

#[test]
fn a_canary_is_watched_in_every_call_without_its_own_set_up() {
    for (compiler, level) in
        [("gcc", "-g -O0 -fstack-protector-strong"), ("gcc", FAILURES.1), ("clang", FAILURES.1)]
    {
        if !has_tools(&[compiler]) {
            continue;
        }
        let program = Recipe("failures.c", level).build_with(compiler);
        for method in holding_methods() {
            assert!(
                watch(method, &["protected::canary"], &[&program, "canary", "24"])
                    .clean()
                    .all("hit")
                    .is_empty()
            );
            let smashed = watch(method, &["protected::canary"], &[&program, "canary", "40"]);
            assert_eq!(
                (smashed.accessors(), &smashed.one("crash")["signal"]),
                (vec!["fill"; 8], &json!("SIGABRT"))
            );
        }
        watch("auto", &["serve::canary"], &[&program]).refused(&["-fstack-protector"]);
    }
}
