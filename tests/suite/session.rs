//! The session language, from a file, `-e` and a pipe.

use crate::support::*;

fn values(ran: &Run) -> Json {
    ran.all("value").iter().map(|record| record["value"].clone()).collect()
}

#[test]
fn watches_stop_and_can_be_managed() {
    let script = "watch counter; continue; print counter; continue; print counter; disable 1; list
                  trace counter if new == 5; watch counter if new == 7; continue; delete 3; enable 1; continue; print new
                  delete 1; continue; print $exit; print hits(2)";
    for method in holding_methods() {
        let ran = session(method, script, &[&STORES.build(), "count", "10"]).clean();
        assert_eq!(
            (values(&ran), ran.each("new")),
            (json!([1, 2, 8, 0, 1]), json!([1, 2, 5, 7, 8])),
            "{method}"
        );
        assert_eq!(
            ran.one("watches")["watches"],
            json!([{"watch": 1, "spec": "counter", "enabled": false, "hits": 2}])
        );
    }
}

#[test]
fn a_breakpoints_block_arms_a_watch_that_outlives_its_scope() {
    let script = "set $n = 0\nbreak configure {\n set $n = $n + limit\n if limit == 2 { trace target->limit } else { echo other }\n}\nrun\nprint $n";
    for method in holding_methods() {
        for program in [PLACES.build(), Recipe("places.c", "-g -O1").build()] {
            let ran = session(method, script, &[&program, "parameter"]).clean();
            assert_eq!(
                (ran.each("new"), values(&ran), ran.all("echo").len()),
                (json!([null, null, 2, 8]), json!([3]), 1),
                "{method}"
            );
        }
    }
}

#[test]
fn a_local_named_at_a_stop_lasts_for_its_call() {
    let ran =
        session("auto", "break parse; run; delete 1; trace len; run", &[&PLACES.build(), "locals"]).clean();
    assert_eq!((ran.each("new"), &ran.all("disarmed")[1]["watch"]), (json!([null, 1, 11]), &json!(2)));
}

#[test]
fn a_stop_can_be_looked_at() {
    let ran = session(
        "auto",
        "break touched; run; backtrace; registers; threads; print argument * 2; print state.rows",
        &[&STORES.build(), "call"],
    );
    assert_eq!(
        (functions(ran.one("backtrace")), values(&ran)),
        (vec!["touched", "main"], json!([2, [{"len": 0}, {"len": 0}, {"len": 0}]]))
    );
    assert_eq!(
        (&ran.one("registers")["registers"]["rdi"], &ran.one("threads")["threads"][0]["current"]),
        (&json!("0x1"), &json!(true))
    );
}

#[test]
fn print_shows_a_function_as_its_address_and_a_char_pointer_with_its_text() {
    let script = "break main; run; print main; print &main; print argv[1]; print argv[2]; print argv[3]";
    let long = "y".repeat(300);
    let ran = session("auto", script, &[&STORES.build(), "a\x1b", &long]);
    assert_eq!(values(&ran)[0], values(&ran)[1]);
    let text = run(&["session", "-e", script, "--", &STORES.build(), "a\x1b", &long]).stderr;
    assert_has(&text, &[" \"a\\x1b\"\n", "yyy\"...\n", "argv[3] = 0x0\n"]);
}

#[test]
fn the_exit_status_tells_exit_assert_and_error_apart() {
    let cases = [
        ("watch counter if new < 0 { exit 3 }; run", 3),
        ("trace counter; run; assert hits(1) == 0", 1),
        ("print nothing", 125),
        ("echo hi", 0),
    ];
    for (script, status) in cases {
        let ran = session("auto", script, &[&STORES.build(), "needle"]);
        assert_eq!((ran.status, ran.stdout.contains("survived")), (status, status == 1), "{script}");
    }
    if !can_sample() {
        return;
    }
    assert_eq!(
        session("sample", "trace counter; run; assert hits(1) == 3", &[&STORES.build(), "count"]).status,
        0
    );
}

#[test]
fn scripts_are_read_as_editors_save_them() {
    let scratch = Scratch::new();
    let text = "# a comment\r\n\twatch counter {\r\n\t\tprint new # another\r\n\t}\r\ncontinue";
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [format!("\u{feff}{text}").into_bytes(), utf16] {
        let ran =
            launch(tripline(&["session"]), &[&scratch.write("script", bytes)], &[&STORES.build(), "count"]);
        assert_eq!(values(&ran), json!([1, 2, 3]));
    }
    scratch.write("hunt", format!("#!{} session\ntrace counter\nrun\nexit hits(1)\n", binary()));
    assert_eq!(
        scratch.sh(&format!(
            "cp hunt run; chmod +x run; ./run -- {} count 2>/dev/null || echo $?",
            STORES.build()
        )),
        "3\n"
    );
}

#[test]
fn a_script_error_is_located_before_the_target_starts() {
    let scratch = Scratch::new();
    let cases = [
        ("continue\nwach counter\n".to_owned(), &["script:2:1", "^^^^", "`watch`"][..]),
        ("run\nwatch counter {\n print (1 +\n}".into(), &["script:3:12"]),
        ("step".into(), &["`gdb` hands"]),
        ("delete".into(), &["write `delete N`"]),
        ("if 1 {".repeat(10_000), &["at most 32 deep"]),
        (format!("print {}", "(".repeat(100_000)), &["at most 48 deep"]),
        ("list\n".repeat(300_000), &["1 MiB"]),
    ];
    for (text, parts) in cases {
        let ran =
            launch(tripline(&["session"]), &[&scratch.write("script", text)], &[&STORES.build(), "needle"]);
        ran.refused(parts);
        assert_eq!(ran.kinds(), ["error"]);
    }
}

#[test]
fn a_pipe_gets_done_after_each_command_and_hits_while_it_waits() {
    let mut target = Live::gated(&[&STORES.build(), "ticking"]);
    let mut driver = Live::start(&mut tripline(&["session", "--json", "-p", &target.pid()]));
    for (command, ok) in
        [("print nothing", false), ("bogus", false), ("trace counter", true), ("if 1 {\nlist\n}", true)]
    {
        driver.send(command);
        assert_has(&driver.until("\"done\""), &[&format!("\"ok\":{ok}")]);
    }
    target.send("");
    driver.until("\"new\":3,");
    driver.send("exit");
    assert_eq!(driver.finish().status, 0);
    assert!("RS".contains(target.state()));
}
