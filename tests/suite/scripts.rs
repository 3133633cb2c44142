//! What a script needs for a whole hunt: returns, maps, loops, formats and searches.

use crate::support::*;
use nix::sys::signal::Signal;

fn echoes(ran: &Run) -> Vec<&str> {
    assert_eq!(ran.status, 0, "{ran:#?}");
    ran.all("echo").iter().map(|echo| echo["text"].as_str().unwrap()).collect()
}

fn script(text: &str, scene: &str) -> Run {
    session("auto", text, &[&HUNT.build(), scene])
}

#[test]
fn each_return_has_its_result_and_its_own_calls_parameters() {
    let text = r#"break square returns if n > 1 { silent; printf "%d: %d\n", n, $retval }; run"#;
    for method in holding_methods() {
        let ran = session(method, text, &[&HUNT.build(), "calls"]);
        assert_eq!((echoes(&ran), ran.all("hit").len()), (vec!["2: 4", "3: 9"], 0), "{method}");
    }
    let ran = script("break half returns if $retval > 2; run; print $retval", "calls");
    assert_eq!((&ran.one("hit")["retval"], &ran.one("value")["value"]), (&json!(2.5), &json!(2.5)));
    let void = script("break bump returns { print $retval }; run", "threads");
    assert_has(&void.stderr, &["`bump` returns nothing"]);
}

#[test]
fn a_map_counts_by_key_and_keeps_only_what_is_not_zero() {
    let text = r#"break bump { silent; set $net[tid] = $net[tid] + by; set $by[by] = $by[by] + 1 }
                  run
                  for $key in $by { printf "%+d x%d\n", $key, $by[$key] }
                  for $thread in $net { printf "left %d\n", $net[$thread] }"#;
    assert_eq!(echoes(&script(text, "threads")), ["-1 x2", "+1 x5", "left 1", "left 1", "left 1"]);
}

#[test]
fn loops_and_branches_walk_a_list() {
    let text = r#"break main; run; set $p = head
                  while $p { if $p->fd == 1 { echo one } else if $p->fd == 7 { echo seven } else { echo other }
                             set $p = $p->next }"#;
    assert_eq!(echoes(&script(text, "")), ["seven", "other"]);
}

#[test]
fn a_variable_or_an_entry_is_changed_in_place_and_a_star_takes_an_argument() {
    let text = r#"set $n = 10; set $n -= 2 + 1; set $n++; set $m["a"] += $n; set $m["a"] --
                  printf "%*d|%*d|%.*s|\n", 3, $n, -3, $m["a"], 2, second.name"#;
    assert_eq!(echoes(&script(text, "")), ["  8|7  |be|"]);
    script("set $n = 1; set $n++ 2", "").refused(&["the end of the command"]);
    script(r#"printf "%*d", 100000, 1"#, "").refused(&["up to 4096"]);
}

#[test]
fn a_block_deletes_its_own_watch() {
    let ran = script("watch secret; break bump { delete $watch }; run", "threads");
    assert_eq!(ran.each("watch"), json!([2]), "{ran:#?}");
}

#[test]
fn printf_has_cs_formats_and_keeps_the_targets_text_harmless() {
    let text = r#"break main; run
        printf "%5d|%-5d|%05x|%#o|%.2f|%c|%5.2s|%hhd|%lu|%%\n", 42, 42, 255, 8, 2.0 / 3, 'x', second.name, 257, -1L"#;
    assert_eq!(echoes(&script(text, "")), ["   42|42   |000ff|010|0.67|x|   be|1|18446744073709551615|%"]);
    let shown = run(&["session", "-e", r#"printf "<%s>\n", head->name"#, "--", &HUNT.build()]).stderr;
    assert!(shown.contains("pha>\n") && !shown.contains('\x1b'), "{shown:?}");
    for (wrong, why) in [(r#"printf "%d""#, "no argument"), (r#"printf "%n", 1"#, "no conversion")] {
        script(wrong, "").refused(&[why, "-e:1:"]);
    }
}

#[test]
fn memory_is_shown_in_hex_and_searched() {
    let ran =
        script("print/x second.fd + 247; hexdump second.name 5; find 0x5eec2e7; print $found == &secret", "");
    assert_eq!(
        Vec::from_iter(ran.all("value").iter().map(|it| &it["value"])),
        [&json!("0xff"), &json!(true)]
    );
    assert_eq!(
        (&ran.one("memory")["bytes"], &ran.one("found")["symbol"]),
        (&json!("6265746100"), &json!("secret"))
    );
    assert_eq!(script("find \"beta\"", "").one("found")["symbol"], "second+8");
}

#[test]
fn registers_are_known_in_conditions_and_at_stops() {
    let first = if cfg!(target_arch = "aarch64") { "$x0" } else { "$rdi" };
    for method in holding_methods() {
        let text = format!("break square if {first} == 2; run; print n; print $pc > square && $sp != 0");
        let ran = session(method, &text, &[&HUNT.build(), "calls"]);
        assert_eq!(
            Vec::from_iter(ran.all("value").iter().map(|it| &it["value"])),
            [&json!(2), &json!(true)],
            "{ran:#?}"
        );
    }
    // A script from before there were registers.
    assert_eq!(script("set $sp = 4; print $sp", "").one("value")["value"], 4);
}

#[test]
fn a_script_runs_the_same_however_it_was_saved() {
    let clean = "# Counts.\nbreak bump {\n    silent\n    set $n[by] = $n[by] + 1\n}\nrun\nprintf \"%d\\n\", $n[1]\necho the end\n";
    let (scratch, tabbed) = (Scratch::new(), clean.replace("    ", "\t").replace("break ", "break\t"));
    let of_windows = format!("\u{feff}{}", tabbed.replace('\n', " \r\n"));
    let run_file = |text: &str| {
        launch(tripline(&["session"]), &[&scratch.write("s", text)], &[&HUNT.build(), "threads"])
    };
    for text in [clean, &tabbed, &of_windows, clean.trim_end()] {
        assert_eq!(echoes(&run_file(text)), ["5", "the end"], "{text:?}");
    }
    let wrong = run_file(&of_windows.replace("+ 1", "+ )"));
    wrong.refused(&["s:4:24"]);
    assert_eq!(wrong.all("start").len(), 0);
}

#[test]
fn ctrl_c_ends_a_continue_or_a_loop_that_came_down_a_pipe() {
    let program = STORES.build();
    let mut live =
        Live::start(&mut tripline(&["session", "--json", "-o", "-", "--", &program, "ticking", "200000"]));
    for (command, sign) in [
        ("trace counter; continue", "\"hit\""),
        ("set $n = 1; while 1 { if $n { echo in }; set $n = 0 }", "\"in\""),
    ] {
        live.send(command);
        live.until(sign);
        live.signal(Signal::SIGINT);
        live.until("interrupted");
        live.send("print 6 * 7");
        live.until("\"value\":42");
    }
    assert_eq!(live.finish().status, 0);
}

#[test]
fn the_prompt_completes_members() {
    if !has_tools(&["tmux"]) {
        return;
    }
    let terminal = Terminal::start(&format!("$TRIPLINE session -- {}", HUNT.build()));
    for (keys, shown) in [
        ("'print head->ne' Tab '->r' Tab Enter", "head->next->refs = 2"),
        ("'print first.f' Tab Enter", "first.fd = 7"),
        ("'help while' Enter", "example: "),
    ] {
        terminal.expect_last("(tripline)");
        terminal.keys(keys);
        terminal.expect(shown);
    }
}
