//! A watched program gives the results of an unwatched one, and tripline always ends.

use crate::support::*;
use nix::sys::signal::Signal;
use std::process::Command;

const BYSTANDER: Recipe = Recipe("bystander.c", "-g -O1");

fn plain(program: &[&str]) -> Run {
    let ran = Run::of(Command::new(program[0]).args(&program[1..]));
    assert_eq!(ran.status, 0, "{ran:#?}");
    ran
}

fn record(ran: &Run) -> Vec<&str> {
    ran.stdout.lines().filter(|&line| line != "ready").collect()
}

fn tracer_of(target: &Live) -> String {
    target.proc_status("TracerPid")
}

fn untraced_methods() -> Vec<&'static str> {
    methods().into_iter().filter(|&method| method != "ptrace").collect()
}

#[test]
fn calls_timeouts_signals_and_jobs_give_the_same_results_launched_and_attached() {
    let program = [&BYSTANDER.build(), "busy"];
    let expected = plain(&program);
    assert_has(&expected.stdout, &["outlasted the signals: 0", "long_write: 1048576", "pending: 1"]);
    for (method, trace) in methods().into_iter().flat_map(|m| ["auto", "always", "never"].map(|t| (m, t))) {
        if (method, trace) == ("ptrace", "never") {
            run(&["watch", "mark", "--method", method, "--trace", trace, "--", program[0]])
                .refused(&["--trace"]);
            continue;
        }
        let arguments = ["mark", "--trace", trace];
        let (launched, (attached, target)) =
            (watch(method, &arguments, &program), attach(method, &arguments, &program));
        let must_trace = method == "ptrace" || trace == "always";
        let traces_launched = must_trace || (method, trace) == ("bpf", "auto");
        for (watcher, target, is_traced) in
            [(&launched, &launched, traces_launched), (&attached, &target, must_trace)]
        {
            assert_eq!(watcher.one("start")["traced"], is_traced, "{method} {trace}");
            assert_eq!(record(target), record(&expected), "{method} {trace}");
            assert_eq!(watcher.all("hit").len(), 24, "{method} {trace}: {watcher:#?}");
        }
    }
}

#[test]
fn a_blocked_sigcont_outlasts_hits_and_other_threads_reads_until_a_signalfd_takes_it() {
    let ran = watch("ptrace", &["mark", "--summary"], &[&BYSTANDER.build(), "continued"]).clean();
    assert_eq!(ran.stdout, "lost: 0, left: 0\n");
}

#[test]
fn attaching_and_detaching_leaves_blocked_calls_alone() {
    let program = [&BYSTANDER.build(), "blocked", "1500"];
    let expected = plain(&program);
    for method in methods() {
        let (target, is_traced) = (Live::gated(&program), method == "ptrace");
        let watcher = target.watched(method, &["mark"]);
        assert_eq!(tracer_of(&target) != "0", is_traced, "{method}");
        watcher.signal(Signal::SIGINT);
        watcher.finish().clean();
        assert_eq!(record(&target.finish()), record(&expected), "{method}");
    }
}

#[test]
fn an_untraced_program_never_restarts_a_call_that_its_sandbox_forbids() {
    let program = [&BYSTANDER.build(), "sandboxed"];
    for method in untraced_methods() {
        assert_has(&attach(method, &["mark"], &program).1.stdout, &["slept: 0"]);
        assert_has(&watch(method, &["mark", "--trace", "never"], &program).clean().stdout, &["slept: 0"]);
    }
}

#[test]
fn a_system_call_that_writes_the_place_runs_to_its_end() {
    for method in methods() {
        let ran = watch(method, &["bulk[96..104]"], &[&BYSTANDER.build(), "random"]);
        assert_eq!(ran.stdout, "1048576\n", "{method}");
        assert!(ran.all("hit").len() + ran.all("change").len() > 0, "{ran:#?}");
    }
}

#[test]
fn an_untraced_process_is_followed_into_threads_children_and_a_new_program() {
    for method in untraced_methods() {
        let mut target = Live::gated(&[&BYSTANDER.build(), "family"]);
        let mut watcher = target.watched(method, &["mark"]);
        target.send("");
        watcher.until("\"armed\"");
        assert_eq!(tracer_of(&target), "0");
        let (_, ran) = (target.finish(), watcher.finish());
        assert_eq!(ran.each("new"), json!([1, 2, 3, 40]), "{ran:#?}");
        assert_eq!(crate::coverage::gaps(&ran), json!([[1, "process"]]), "{method}");
    }
}

#[test]
fn tracing_starts_for_a_library_that_is_loaded_later_unless_it_is_forbidden() {
    if !methods().contains(&"bpf") {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh("gcc -g -O1 -shared -fPIC -DWORK=work $SRC/plugin.c -o libwork.so");
    let program = [&BYSTANDER.build(), "plugin", &scratch.path("libwork.so")];
    let target = Live::gated(&program);
    let arguments = ["watch", "work@libwork:x", "--json", "-p", &target.pid()];
    run(&[&arguments[..], &["--trace", "never"]].concat()).refused(&["--trace never"]);
    let mut watcher = Live::start(&mut tripline(&arguments));
    watcher.until("\"pending\"");
    assert_eq!(tracer_of(&target), watcher.pid());
    let (_, ran) = (target.finish(), watcher.finish().clean());
    assert_eq!((ran.accessors(), &ran.one("start")["traced"]), (vec!["work"], &json!(true)));
}

#[test]
fn detaching_from_threads_that_never_stop_hitting_ends() {
    for method in methods() {
        let mut target = Live::gated(&[&BYSTANDER.build(), "spin"]);
        target.send("");
        for _ in 0..8 {
            let ran = run(&[
                "watch",
                "mark",
                "--summary",
                "--method",
                method,
                "--duration",
                "30ms",
                "-p",
                &target.pid(),
            ]);
            // On a busy machine the watch lasts long enough for the true warning that it slows the target.
            let is_slow =
                ran.stderr.starts_with("warning: the target is slow") && ran.stderr.lines().count() == 2;
            assert!(ran.status == 0 && (ran.stderr.is_empty() || is_slow), "{ran:#?}");
            assert!(tracer_of(&target) == "0" && target.state() != 'T');
        }
    }
}

#[test]
fn a_process_that_keeps_calling_exec_can_be_attached_to() {
    let target = Live::start(Command::new(BYSTANDER.build()).arg("execs"));
    for method in methods() {
        for _ in 0..20 {
            let ran = run(&[
                "watch",
                "mark",
                "--summary",
                "--method",
                method,
                "--duration",
                "20ms",
                "-p",
                &target.pid(),
            ]);
            assert_eq!(ran.status, 0, "{method}: {ran:#?}");
        }
    }
}

#[test]
fn a_reader_that_never_reads_does_not_outlast_the_second_signal() {
    for method in methods() {
        let mut target = Live::gated(&[&BYSTANDER.build(), "spin"]);
        let watcher = target.watched(method, &["mark"]);
        target.send("");
        let is_writing = |task: std::fs::DirEntry| {
            std::fs::read_to_string(task.path().join("wchan")).is_ok_and(|wait| wait.contains("pipe_write"))
        };
        eventually("a full pipe", || {
            std::fs::read_dir(format!("/proc/{}/task", watcher.pid())).unwrap().flatten().any(is_writing)
        });
        watcher.signal(Signal::SIGINT);
        watcher.signal(Signal::SIGTERM);
        eventually("the end", || watcher.state() == 'Z');
        assert!(tracer_of(&target) == "0" && target.state() != 'T');
    }
}

#[test]
fn a_limit_that_is_used_up_is_named() {
    if !has_tools(&["prlimit"]) {
        return;
    }
    let program = [&STORES.build(), "count", "1000"];
    for (limit, fix) in
        [("--nofile=14", "ulimit -n"), ("--fsize=2000", "ulimit -f"), ("--data=3000000", "ulimit -")]
    {
        let scratch = Scratch::new();
        let arguments = ["watch", "counter", "-o", &scratch.path("log"), "--"];
        Run::of(behind(&["prlimit", limit], &arguments).args(program)).refused(&[fix]);
    }
}

#[test]
fn a_summary_has_one_line_for_all_moves_of_a_pointer() {
    for method in holding_methods() {
        let program = [&Recipe("growth.c", "-g -O1").build(), "moves", "200"];
        let ran = watch(method, &["current->value", "--summary"], &program).clean();
        assert!(ran.records.len() < 7, "{ran:#?}");
        assert_has(ran.one("note")["message"].as_str().unwrap(), &["moves of its pointer"]);
    }
}
