//! A program cannot tell from its own results that it is traced.

use crate::coverage::gaps;
use crate::support::*;
use nix::sys::signal::Signal;
use std::process::Command;

const INTERRUPTED: Recipe = Recipe("interrupted.c", "-g -O1");
const TRACERS: Recipe = Recipe("tracers.c", "-g -O1");
const DEBUGGER: Recipe = Recipe("tracers.c", "-g -O1 -DDEBUGGER");
const SANITIZED: Recipe = Recipe("tracers.c", "-g -O1 -fsanitize=address");
const TRANSFERS: usize = 9;

fn unwatched(program: &[&str]) -> Run {
    Run::of(Command::new(program[0]).args(&program[1..]))
}

fn without_perf(arguments: &[&str]) -> Command {
    behind(&[&Recipe("sandbox.c", "-O1").build()], arguments)
}

/// `tripline watch` under each method that traces, and where ptrace must set the debug registers.
fn tracing_watchers() -> Vec<Command> {
    let with_perf = holding_methods().into_iter().map(|method| tripline(&["watch", "--method", method]));
    with_perf.chain([without_perf(&["watch"])]).collect()
}

#[track_caller]
fn assert_same_results(watched: &Run, expected: &Run) {
    assert_eq!((watched.status, &watched.stdout), (expected.status, &expected.stdout), "{watched:#?}");
}

#[track_caller]
fn assert_whole(ran: &Run) {
    assert_eq!(ran.stdout.matches(": whole\n").count(), TRANSFERS, "{ran:#?}");
}

#[test]
fn an_ignored_signal_cuts_no_call_short() {
    for watcher in tracing_watchers() {
        assert_whole(&launch(watcher, &["mark"], &[&INTERRUPTED.build(), "ignored"]).clean());
    }
}

#[test]
fn a_call_that_is_short_untraced_stays_short() {
    for scene in ["handled", "short"] {
        let program = [&INTERRUPTED.build(), scene];
        let expected = unwatched(&program);
        assert!(!expected.stdout.contains("whole") && !expected.stdout.contains("wrong"), "{expected:#?}");
        assert_same_results(&watch("auto", &["mark"], &program).clean(), &expected);
    }
}

#[test]
fn a_call_is_finished_after_tripline_has_detached_or_was_killed() {
    for ending in [Signal::SIGINT, Signal::SIGKILL] {
        let target = Live::gated(&[&INTERRUPTED.build(), "ignored"]);
        // The second finds the threads where the first has left them.
        for _ in 0..2 {
            let watcher = target.watched("ptrace", &["mark"]);
            watcher.signal(ending);
            watcher.finish();
            eventually("the target is untraced", || target.proc_status("TracerPid") == "0");
        }
        assert_whole(&target.finish());
    }
}

#[test]
fn a_call_is_finished_only_if_the_programs_own_filter_allows_it() {
    let ran = watch("auto", &["mark"], &[&INTERRUPTED.build(), "exact_length"]).clean();
    assert_has(&ran.stdout, &["\nsend: short\n"]);
    if has_root("reading a seccomp filter") {
        assert_whole(&watch("auto", &["mark"], &[&INTERRUPTED.build(), "filtered"]).clean());
    }
}

#[test]
fn a_sleep_under_a_filter_that_forbids_restart_syscall_and_a_wait_for_io_end_in_spite_of_signals() {
    for scene in ["naps", "io"] {
        let program = [&INTERRUPTED.build(), scene];
        let expected = unwatched(&program);
        for watcher in tracing_watchers() {
            assert_same_results(&launch(watcher, &["mark"], &program).clean(), &expected);
        }
    }
}

#[test]
fn leak_sanitizer_gives_its_own_verdict_and_nothing_goes_unwatched() {
    if !has_limit(Resource::RLIMIT_AS, 1 << 45) {
        return;
    }
    for compiler in ["gcc", "clang"].into_iter().filter(|compiler| can_compile(compiler, SANITIZED.1)) {
        let program = SANITIZED.build_with(compiler);
        for watcher in tracing_watchers() {
            let ran = launch(watcher, &["mark"], &[&program, "leaks", "0"]).clean();
            assert_eq!(
                (ran.stdout.as_str(), ran.each("new")),
                ("leaks so far: 0\n", json!([1, 2])),
                "{ran:#?}"
            );
        }
        let leaky = [&program, "leaks", "1"];
        let ran = watch("auto", &["mark", "--no-follow-forks"], &leaky);
        assert_same_results(&ran, &unwatched(&leaky));
        assert_has(&ran.stderr, &["77 byte(s) leaked in 1 allocation"]);
        assert_eq!(ran.one("summary")["complete"], true);
    }
}

#[test]
fn a_process_is_handed_over_to_the_programs_own_tracer() {
    for (program, scene, seen) in [(DEBUGGER, "debug", json!([1, 2])), (TRACERS, "crash", json!([1]))] {
        let program = [&program.build(), scene];
        let expected = unwatched(&program);
        for watcher in tracing_watchers() {
            let ran = launch(watcher, &["mark"], &program);
            assert_same_results(&ran, &expected);
            assert_eq!((ran.each("new"), &ran.one("summary")["complete"]), (seen.clone(), &json!(false)));
            assert_has(&ran.one("summary")["gaps"].to_string(), &["another tracer"]);
        }
    }
}

#[test]
fn strace_and_gdb_work_under_tripline() {
    if !has_tools(&["strace", "gdb"]) {
        return;
    }
    let strace = ["strace", "-e", "trace=exit_group", "true"];
    let gdb = ["gdb", "-nx", "-batch", "-ex", "run", "-ex", "print $_exitcode", "false"];
    for (tool, said) in [(&strace[..], "exit_group(0)"), (&gdb, "$1 = 1")] {
        let ran = watch("auto", &["mark"], &[&[&TRACERS.build(), "run"], tool].concat());
        assert_has(&format!("{}{}", ran.stdout, ran.stderr), &[said]);
        assert_eq!((ran.status, ran.each("new")), (0, json!([1, 2])), "{ran:#?}");
    }
}

#[test]
fn a_privileged_program_that_a_users_process_runs_gets_its_privileges() {
    use std::os::unix::process::CommandExt;
    if !has_root("a setuid program") || !has_tools(&["setcap"]) {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh(&format!(
        "for name in plain user group capable; do cp {} $name; done
         chown 1:1 user group; chmod 4755 user; chmod 2755 group; setcap cap_net_raw+ep capable",
        TRACERS.build()
    ));
    let privileges = [("./user", "is 1:65534"), ("./group", "is 65534:1"), ("./capable", "0000000000002000")];
    for (name, privilege) in privileges {
        for (scene, seen) in [("run", json!([1, 2])), ("become", json!([1]))] {
            let program = ["./plain", scene, name, "identity", "", "two words"];
            let mut alone = Command::new(scratch.path("plain"));
            alone.args(&program[1..]).current_dir(&scratch.0).uid(65534).gid(65534).env("WORD", "kept");
            let mut watcher = as_nobody(&scratch, &["watch"]);
            watcher.env("WORD", "kept");
            let ran = launch(watcher, &["mark"], &program);
            assert_same_results(&ran, &Run::of(&mut alone));
            assert_has(&ran.stdout, &[privilege, "kept"]);
            assert_eq!((ran.each("new"), gaps(&ran)), (seen, json!([[1, "process"]])), "{ran:#?}");
        }
    }
}

#[test]
fn without_perf_a_hit_leaves_sigtrap_blocked_handled_or_ignored() {
    let program = [&TRACERS.build(), "sigtrap"];
    let ran = launch(without_perf(&["watch"]), &["mark"], &program);
    assert_eq!(ran.stdout, "blocked: 1\nblocked: 1\nblocked: 0\nhandled: 2, ignored: 1\n", "{ran:#?}");
    assert_eq!(ran.clean().all("hit").len(), 8);
}

#[test]
fn without_perf_a_hit_after_kill_9_does_not_kill_the_target() {
    let target = Live::gated(&[&TRACERS.build(), "late"]);
    let mut watcher = Live::start(&mut without_perf(&["watch", "mark", "--json", "-p", &target.pid()]));
    watcher.until("\"armed\"");
    let guardian = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", watcher.pid())).unwrap();
    watcher.signal(Signal::SIGKILL);
    watcher.finish();
    eventually("the guardian has ended", || matches!(state_of(guardian.trim()), 'X' | 'Z'));
    assert_eq!(target.finish().status, 0);
}

#[test]
fn without_perf_an_untraced_child_that_ends_at_once_is_a_gap() {
    let ran = launch(without_perf(&["watch"]), &["mark"], &[&TRACERS.build(), "unseen"]);
    assert_eq!(gaps(&ran), json!([[1, "process"]]), "{ran:#?}");
}

#[test]
fn a_child_that_ends_while_a_large_place_is_being_armed_is_no_gap() {
    if !can_protect_pages() {
        return;
    }
    for _ in 0..repeats("TRIPLINE_ATTACHES", 5) {
        let (ran, _) = attach("auto", &["table", "--children"], &[&TRACERS.build(), "workers"]);
        assert_eq!(ran.clean().each("new"), json!([1]));
    }
}
