//! The files that tripline reads and writes: none is destroyed or exposed, and none is misread.

use crate::support::*;
use nix::sys::signal::Signal;
use std::os::unix::fs::PermissionsExt;

const OLD: &str = "yesterday's results\n";

/// A folder with the program `app`, and the file `old` with mode 0644.
fn folder() -> Scratch {
    let scratch = Scratch::new();
    std::fs::copy(HUNT.build(), scratch.path("app")).unwrap();
    scratch.write("old", OLD);
    scratch.sh("chmod 644 old");
    scratch
}

fn text_of(scratch: &Scratch, name: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(scratch.path(name)).unwrap()).into()
}

fn mode_of(scratch: &Scratch, name: &str) -> u32 {
    std::fs::metadata(scratch.path(name)).unwrap().permissions().mode() & 0o777
}

/// Runs a shell command that must fail, and gives all that it has said.
#[track_caller]
fn failure(scratch: &Scratch, command: &str) -> String {
    let said = scratch.sh(&format!("({command}) 2>&1 || echo status $?"));
    assert!(said.ends_with("status 125\n") || said.ends_with("status 127\n"), "{command}\n{said}");
    said
}

#[test]
fn an_error_before_the_run_leaves_an_old_report_whole() {
    let scratch = folder();
    for arguments in [
        "watch 'counter[' -o old -- ./app",
        "watch nothing --json -o old -- ./app",
        "watch counter nothing -o old -- ./app",
        "watch counter -o old -- ./absent",
        "watch counter -o old",
        "session -e wach -o old -- ./app",
        "session -e 'echo hello; watch counter; watch nothing; run' -o old -- ./app",
        "session absent -o old -- ./app",
        "why 'counter[' -o old -- ./app",
        "why -o old -- ./absent",
        "resolve nothing --exe app -o old",
        "symbols --exe absent -o old",
        "report absent -o old",
        "report /dev/null --html old",
    ] {
        assert_has(&failure(&scratch, &format!("$TRIPLINE {arguments}")), &["error:"]);
        assert_eq!(text_of(&scratch, "old"), OLD, "{arguments}");
    }
}

#[test]
fn a_run_replaces_an_old_report_and_keeps_its_mode() {
    let scratch = folder();
    for (arguments, first) in [
        ("watch counter --json -o old -- ./app threads", "start"),
        ("session -e 'print secret' --json -o old -- ./app", "start"),
        ("session -e 'assert 0' --json -o old -- ./app", "start"),
        ("session -e 'run; print nothing' --json -o old -- ./app", "start"),
        ("resolve nothing counter --exe app --json -o old", "error"),
        ("symbols counter --exe app --json -o old", "symbol"),
    ] {
        scratch.write("old", OLD.repeat(10_000));
        scratch.sh(&format!("$TRIPLINE {arguments} || :"));
        let report = text_of(&scratch, "old");
        assert!(
            report.starts_with(&format!("{{\"type\":\"{first}\"")) && !report.contains(OLD),
            "{arguments}"
        );
        assert_eq!(mode_of(&scratch, "old"), 0o644);
    }
}

#[test]
fn no_output_replaces_what_the_command_or_tripline_reads() {
    let scratch = folder();
    scratch.sh("ln old hard; ln -s old soft; objcopy --only-keep-debug app app.debug; cp app.debug copy");
    for arguments in [
        "watch counter -o old -- ./app old",
        "watch counter --append -o hard -- ./app soft",
        "watch counter -o soft -- ./app --input=old",
        "watch counter -o old -- ./app -iold",
        "watch counter -o old -- sh -c './app <old'",
        "watch counter -o old -- ./app <hard",
        "watch counter -o old -- ./app 5<old",
        "watch counter -o new -- ./app ./new",
        "watch counter --core-file old -- ./app old",
        "watch counter -o app.debug -- ./app",
        "why -o old -- ./app old",
        "session -o old -- ./app <old",
        "session -e 'if 1 { core hard }' -- ./app old",
        "session -e 'core old' -o old -- ./app",
        "resolve jiffies -k --kallsyms old -o hard",
        "report old --folded soft",
    ] {
        assert_has(&failure(&scratch, &format!("$TRIPLINE {arguments}")), &["would destroy"]);
        assert_eq!(text_of(&scratch, "old"), OLD, "{arguments}");
    }
    for (script, command) in [
        ("core script\n", "$TRIPLINE session script -- ./app"),
        ("core script\n", "$TRIPLINE session -- ./app <script"),
        ("core app\n", "cat script | $TRIPLINE session -- ./app"),
    ] {
        scratch.write("script", script);
        assert_has(&failure(&scratch, command), &["would destroy"]);
        assert_eq!(text_of(&scratch, "script"), script);
    }
    scratch.write("log", "{\"type\":\"start\"}\n");
    assert_has(&failure(&scratch, "$TRIPLINE report log --trace app"), &["would destroy"]);
    scratch.sh(&format!("cmp app.debug copy; cmp app {}; [ ! -e new ]", HUNT.build()));
}

#[test]
fn no_output_replaces_a_file_of_an_attached_process() {
    let scratch = folder();
    let target = Live::gated(&["sh", "-c", &format!("cd {}; exec ./app lines 7>>old", scratch.path(""))]);
    for arguments in ["watch counter -o old", "symbols -o old", "session -e 'core old'"] {
        let said = failure(&scratch, &format!("$TRIPLINE {arguments} -p {}", target.pid()));
        assert_has(&said, &["would destroy", "has open"]);
        assert_eq!(text_of(&scratch, "old"), OLD);
    }
    assert_eq!(target.finish().status, 0);
}

#[test]
fn what_holds_the_targets_memory_is_the_owners_alone() {
    let scratch = folder();
    scratch.sh("umask 0; ln old link
        $TRIPLINE watch counter --json -o log --core-file old -- ./app threads
        $TRIPLINE report log --html page --folded folded --trace trace -o table
        $TRIPLINE session -e 'core saved' --append -o appended -- ./app");
    for name in ["log", "old", "page", "folded", "trace", "table", "saved", "appended"] {
        assert_eq!(mode_of(&scratch, name), 0o600, "{name}");
    }
    // Whoever had the old file open, or has a link to it, does not get the core.
    assert!(text_of(&scratch, "old").starts_with("\x7fELF") && text_of(&scratch, "link") == OLD);

    let (log, target) = (scratch.path("rotated"), Live::gated(&[&HUNT.build(), "lines"]));
    let watcher =
        Live::start(&mut tripline(&["watch", "counter", "--json", "-o", &log, "-p", &target.pid()]));
    eventually("the watch is armed", || std::fs::read_to_string(&log).is_ok_and(|it| it.contains("armed")));
    std::fs::remove_file(&log).unwrap();
    watcher.signal(Signal::SIGUSR1);
    eventually("the log is made again", || std::fs::exists(&log).unwrap());
    assert_eq!(mode_of(&scratch, "rotated"), 0o600);
    target.finish();
    assert_eq!(watcher.finish().status, 0);
}

#[test]
fn a_core_or_a_picture_that_fails_leaves_the_old_one_whole() {
    let scratch = folder();
    scratch.sh("$TRIPLINE watch counter --json -o log -- ./app threads; mkfifo pipe; ln -s old soft");
    for arguments in [
        "session -e 'core old' -- ./app",
        "report log --html old",
        "report log --folded old --html absent/page",
    ] {
        assert_has(&failure(&scratch, &format!("ulimit -f 2; $TRIPLINE {arguments}")), &["cannot write"]);
        assert_eq!(text_of(&scratch, "old"), OLD, "{arguments}");
    }
    assert_has(&failure(&scratch, "$TRIPLINE session -e 'core pipe' -- ./app"), &["not a regular file"]);
    assert_has(&failure(&scratch, "$TRIPLINE session -e 'core soft' -- ./app"), &["symbolic link"]);
    scratch.sh("$TRIPLINE report log --folded soft; [ -L soft -a -p pipe ]");
    assert!(text_of(&scratch, "old").starts_with("counter;") && mode_of(&scratch, "old") == 0o644);
    assert_eq!(scratch.sh("ls -A"), "app\nlog\nold\npipe\nsoft\n");
}

#[test]
fn a_core_that_was_not_given_a_files_name_replaces_none() {
    let (scratch, target) = (folder(), Live::gated(&[&HUNT.build(), "lines"]));
    let name = format!("core.{}", target.pid());
    scratch.write(&name, OLD);
    let mut watcher = Live::start(
        tripline(&["watch", "counter", "--on-hit", "core", "-p", &target.pid()]).current_dir(&scratch.0),
    );
    watcher.until("watch 1");
    target.finish();
    assert_has(&watcher.finish().stdout, &[&format!("wrote the core file {name}.1")]);
    assert_eq!(text_of(&scratch, &name), OLD);

    let both = "watch counter --on-hit core --on-crash core --core-file dump";
    scratch.sh(&format!("$TRIPLINE {both} -- {} crash || :; [ -s dump -a -s dump.1 ]", STORES.build()));
}

#[test]
fn devices_pipes_and_inherited_descriptors_take_a_report() {
    let scratch = folder();
    scratch.sh("watch() { $TRIPLINE watch counter --json -o $1 -- ./app threads; }
        watch /dev/null </dev/null
        mkfifo pipe; cat pipe >piped & watch pipe; wait
        watch /dev/stdout >>old; watch /dev/fd/4 4>>old
        $TRIPLINE report piped --html /dev/null --trace /dev/null --folded /dev/stdout >>old");
    let all = text_of(&scratch, "old");
    assert!(all.starts_with(OLD) && all.lines().last().unwrap().starts_with("counter;"), "{all}");
    assert_eq!(all.matches("{\"type\":\"summary\"").count(), 2);
}

/// The lines of a real log with 7 hits, as this release writes them and as 0.1.0 did.
fn logs(scratch: &Scratch, flags: &str) -> [Vec<String>; 2] {
    scratch.sh(&format!("$TRIPLINE watch counter {flags} --json -o whole -- ./app threads"));
    let records = parse_records(&text_of(scratch, "whole"));
    let mut older = records.clone();
    older
        .last_mut()
        .unwrap()
        .as_object_mut()
        .unwrap()
        .retain(|key, _| !key.ends_with("records") && key != "start_time");
    [records, older].map(|records| records.iter().map(|record| format!("{record}\n")).collect())
}

/// The last line of a report on `files`.
fn verdict(scratch: &Scratch, files: &str) -> String {
    scratch.sh(&format!("$TRIPLINE report {files} | tail -n 1"))
}

#[test]
fn a_log_that_lacks_any_piece_is_incomplete() {
    let scratch = folder();
    for lines in logs(&scratch, "") {
        let (first, rest) = lines.split_at(lines.len() - 6);
        let (middle, last) = rest.split_at(3);
        for (names, piece) in [(["r.2", "a"], first), (["r.1", "b"], middle), (["r", "c"], last)] {
            names.iter().for_each(|name| drop(scratch.write(name, piece.concat())));
        }
        for whole in ["r r.1 r.2", "r.1 r r.2", "a b c"] {
            assert_has(&verdict(&scratch, whole), &["7 hits", "none lost"]);
        }
        scratch.sh("cat a c >joined");
        for lacking in ["r r.2", "r r.1", "r", "a c", "b c", "joined", "whole c"] {
            assert_eq!(
                verdict(&scratch, lacking),
                "incomplete: a piece of the log is missing\n",
                "{lacking}"
            );
        }
        assert_eq!(verdict(&scratch, "a b"), "incomplete: the log is cut off\n");
        assert_eq!(verdict(&scratch, "a b b c"), "incomplete: a piece of the log is there twice\n");
        assert_has(&verdict(&scratch, "a c --json | $TRIPLINE report -"), &["a piece of the log is missing"]);

        // Only the names tell of a file that held whole runs.
        scratch.sh("cat a b c >runs; cp runs runs.2; gzip -f runs.2");
        let said = scratch.sh("$TRIPLINE report runs* 2>&1");
        assert_has(&said, &["runs.1 is not among", "incomplete: a piece of the log is missing"]);
    }
}

#[test]
fn a_summary_tells_what_its_log_should_hold() {
    let scratch = folder();
    for flags in ["", "--summary", "--last 2"] {
        let ([one, _], [another, _]) = (logs(&scratch, flags), logs(&scratch, flags));
        assert_has(&verdict(&scratch, "whole"), &["7 hits", "none lost"]);
        for lost in 0..one.len() {
            scratch.write("log", one[..lost].concat() + &one[lost + 1..].concat());
            assert_has(&verdict(&scratch, "log"), &["incomplete"]);
        }
        // The end of one run and the start of the next are lost, and the counts happen to fit.
        scratch.write("log", one[..2].concat() + &another[2..].concat());
        assert_has(&verdict(&scratch, "log"), &["a piece of the log is missing"]);
        // The file between these two held nothing.
        scratch.write("log.2", one[..2].concat());
        scratch.write("log", one[2..].concat());
        assert_has(&verdict(&scratch, "log log.2"), &["none lost"]);
    }
}

#[test]
fn endless_input_is_refused_in_bounded_memory() {
    let scratch = folder();
    for (command, cause) in [
        ("$TRIPLINE symbols -k --kallsyms /dev/zero", "line of more than"),
        ("yes 'ffffffff81000000 T _stext' | $TRIPLINE symbols -k --kallsyms /dev/stdin", "larger than"),
        ("$TRIPLINE symbols -k --vmlinux /dev/zero", "not a regular file"),
        ("$TRIPLINE symbols --exe /dev/zero", "not a regular file"),
        ("$TRIPLINE report /dev/zero", "no tripline records"),
        ("yes 'a line of some other program, over and over' | $TRIPLINE report -", "no tripline records"),
        ("echo '{\"type\":\"start\"}' | cat - /dev/zero | $TRIPLINE report -", "line 2 is longer"),
        ("$TRIPLINE session /dev/zero -- ./app", "1 MiB"),
        ("$TRIPLINE session -- ./app </dev/zero", "1 MiB"),
        ("$TRIPLINE session -- ./app </dev/urandom", "zero bytes"),
    ] {
        assert_has(&failure(&scratch, &format!("ulimit -d 800000; {command}")), &[cause]);
    }
}

#[test]
fn invisible_characters_are_escaped_in_every_format_and_keep_their_value() {
    let hidden = "\u{7f}\u{85}\u{9b}\u{61c}\u{200b}\u{2028}\u{202e}\u{2066}\u{feff}\u{e0041}";
    let (scratch, name) = (folder(), format!("é{hidden}日"));
    let ran = launch(tripline(&["session"]), &["-e", &format!("print \"{name}\"")], &[&HUNT.build()]);
    assert_eq!(ran.one("value")["value"], name);

    let log = logs(&scratch, "")[0].concat().replace("bump", &name).replace("counter", &name);
    scratch.write("log", log.replace("\"app\"", &format!("\"{name}\"")));
    scratch.write("script", format!("print \"{name}\"; printf \"%s\\n\", \"{name}\"; print \"{name}\".x"));
    for arguments in [
        "session script -- ./app",
        "session script --json -- ./app",
        "report log",
        "report log --json",
        "report log --html -",
        "report log --folded -",
        "report log --trace -",
    ] {
        let shown = scratch.sh(&format!("$TRIPLINE {arguments} 2>&1 || :"));
        assert!(shown.contains('日') && !shown.contains(|c| hidden.contains(c)), "{arguments}: {shown:?}");
    }
    let summary = parse_records(&scratch.sh("$TRIPLINE report log --json")).pop().unwrap();
    assert_eq!(summary["watches"][0]["spec"], name);
}

#[test]
fn a_file_is_decoded_by_its_byte_order_mark_and_never_by_a_guess() {
    let scratch = folder();
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let run_script =
        |bytes: &[u8]| launch(tripline(&["session"]), &[&scratch.write("script", bytes)], &[&HUNT.build()]);
    for bytes in [utf16("\u{feff}# a\r\necho é\r\n"), "# a\recho é\n".into(), b"# \xe9\necho \xc3\xa9".into()]
    {
        assert_eq!(run_script(&bytes).one("echo")["text"], "é", "{bytes:?}");
    }
    run_script(&utf16("echo a\n")).refused(&["zero bytes", "byte-order mark"]);
    run_script(b"\nprint \"caf\xe9\"").refused(&["script:2:11", "not valid UTF-8"]);

    scratch.write("log", "{\"type\":\"hit\",\"watch\":\"1\"}\n");
    run(&["report", &scratch.path("log")]).refused(&["line 1 is damaged: invalid type: string"]);
    scratch.write("log", utf16(&format!("\u{feff}{}", logs(&scratch, "")[0].concat())));
    assert_has(&verdict(&scratch, "log"), &["7 hits", "none lost"]);
}

#[test]
fn a_long_block_comes_down_a_pipe_and_many_variables_keep_their_values() {
    let scratch = folder();
    let sets = (0..10_000).map(|index| format!("if 1 {{ set $v{index} = {index} }} # {{\n"));
    let ending = "if 0 {\n}\nelse {\necho \"}\"\n}\n}\nprint $v17 + $v9999\n";
    scratch.write("script", format!("if 1 {{\n{}{ending}", String::from_iter(sets)));
    let records = parse_records(&scratch.sh("$TRIPLINE session --json -o - -- ./app <script"));
    let answers = Vec::from_iter(records.iter().filter_map(|it| it.get("value").or(it.get("text"))));
    assert_eq!(answers, [&json!("}"), &json!(10_016)]);
}

#[test]
fn a_loop_sees_each_new_stop_and_each_chosen_frame() {
    let script = "break square; set $i = 0
        while $i < 3 { continue; set $seen[$i] = n; set $i++ }
        print $seen; print n; up; print n; down; print n";
    let ran = session("auto", script, &[&HUNT.build(), "calls"]);
    let values: Json = ran.all("value").iter().map(|it| it["value"].clone()).collect();
    assert_eq!(values, json!([{"0": 3, "1": 2, "2": 1}, 1, 2, 1]), "{ran:#?}");
}

#[test]
fn a_threaded_cgroup_has_the_processes_of_its_threads() {
    let (scratch, target) = (folder(), Live::gated(&[&HUNT.build(), "lines"]));
    // A folder can be opened and not read, like a threaded cgroup's list of processes.
    scratch.sh("mkdir -p group/cgroup.procs");
    let group = scratch.path("group");
    run(&["watch", "counter", "--cgroup", &group]).refused(&["cannot list the members"]);

    scratch.write("group/cgroup.threads", format!("0\n{}\n", target.pid()));
    let mut watcher = Live::start(&mut tripline(&["watch", "counter", "--json", "--cgroup", &group]));
    watcher.until("\"armed\"");
    let pid = target.pid();
    target.finish();
    assert_has(&watcher.until("\"hit\""), &[&format!("\"pid\":{pid}")]);
    watcher.signal(Signal::SIGINT);
    watcher.finish().clean();
}

#[test]
fn a_cgroup_that_cannot_be_listed_later_is_a_gap() {
    let scratch = Scratch::new();
    scratch.sh("mkdir -p group spare/cgroup.procs; : >group/cgroup.procs");
    let arguments = ["watch", "counter", "--json", "--heartbeat", "50ms", "--cgroup", &scratch.path("group")];
    let mut watcher = Live::start(&mut tripline(&arguments));
    watcher.until("\"heartbeat\"");
    scratch.sh("mv spare group/below");
    watcher.until("cannot list the members");
    watcher.signal(Signal::SIGINT);
    assert_eq!(watcher.finish().one("summary")["complete"], false);
}

#[test]
fn a_variable_that_is_watched_only_in_part_is_a_gap() {
    let scratch = Scratch::new();
    scratch.write("main.c", "extern volatile char bare[]; int main(void) { bare[100] = 1; return 0; }");
    scratch.write("bare.s", ".data\n.balign 8\n.globl bare, next\nbare: .zero 200\nnext: .zero 8\n");
    scratch.sh("gcc main.c bare.s -Wl,-z,noexecstack -o app");
    let cut = watch("auto", &["bare", "--strict"], &[&scratch.path("app")]);
    let summary = cut.one("summary");
    assert_eq!((cut.status, &summary["hits"], &summary["complete"]), (125, &json!(0), &json!(false)));
    assert_has(summary["gaps"][0]["detail"].as_str().unwrap(), &["first 8 bytes of `bare`", "up to 200"]);
    assert_eq!(watch("auto", &["bare+100/1"], &[&scratch.path("app")]).clean().each("new"), json!([1]));
}

#[test]
fn an_element_past_a_containers_length_has_no_value() {
    let program = Recipe("containers.cc", "-g -O0").build_with("g++");
    let at_look = |commands: &str| session("auto", &format!("break look; run; {commands}"), &[&program]);
    let inside = at_look("print numbers[1]; print numbers[0..2]; print word[1] + word[2]");
    let values: Json = inside.all("value").iter().map(|it| it["value"].clone()).collect();
    assert_eq!(values, json!([20, [10, 20], 98]), "{inside:#?}");
    for outside in ["print numbers[2]", "print numbers[-1]", "print numbers[1..3]", "assert word[3] == 0"] {
        let ran = at_look(outside);
        assert!(ran.status == 125 && ran.stderr.contains("past the end"), "{outside}: {ran:#?}");
    }
    for method in holding_methods() {
        let ran = watch(method, &["step if numbers[2] == 31", "step if numbers[1] == 20"], &[&program]);
        assert_eq!(ran.each("undecided"), json!([true, false]), "{method}: {ran:#?}");
    }
    // `push_back` writes the element before the length takes it in.
    assert_eq!(watch("auto", &["numbers[2] if new == 50"], &[&program]).each("new"), json!([50]));
}

#[test]
fn a_suggested_command_is_escaped_and_still_means_the_same() {
    let (scratch, word) = (Scratch::new(), "two\nlines, it's \\ \u{202e}7");
    let command = shlex::try_join(["printf", "%s", word]).unwrap();
    scratch.write("log", format!("{}\n", json!({"type": "verdict", "found": true, "command": command})));
    let shown = scratch.sh("$TRIPLINE report log | tail -n 1 | tee command");
    assert!(shown.is_ascii(), "{shown:?}");
    assert_eq!(scratch.sh("bash command"), word);
}
