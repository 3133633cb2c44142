//! Places past the debug registers, whatever backend takes them: specs, parts, limits, `scan` and reports.

use crate::support::*;

fn scanned(arguments: &[&str], scene: &[&str]) -> Run {
    watch("auto", &[arguments, &["--wide", "scan"]].concat(), &[&[&*WIDE.build()], scene].concat())
}

#[test]
fn a_plain_user_is_told_why_and_finds_the_changes() {
    let scratch = Scratch::new();
    scratch.sh(&format!("cp {} wide", WIDE.build()));
    // That option rules a replay out.
    let as_user = |arguments: &[&str], scene| {
        launch(as_nobody(&scratch, &["watch", "--no-follow-forks"]), arguments, &["./wide", scene])
    };
    let page = as_user(&["db.page"], "stray");
    if page.backends() == ["pages"] {
        return skip("this user may use userfaultfd");
    }
    assert_eq!(
        page.parts("change"),
        json!([["db.page[0]", 0, 104], ["db.page[2458]", 0, 7], ["db.page[8191]", 0, 104]])
    );
    assert_has(
        &page.one("armed")["notes"].to_string(),
        &["10 times a second", "may not use userfaultfd", "as root"],
    );
    let summary = page.one("summary");
    assert_eq!((&summary["complete"], &summary["gaps"][0]["kind"]), (&json!(false), &json!("scan")));

    let table = as_user(&["table[*].len if new < 0", "--error-exitcode", "9"], "table");
    assert_eq!((table.parts("change"), table.status), (json!([["table[70].len", 0, -1]]), 9));
    assert_eq!(table.one("summary")["watches"][0]["filtered"], 2);

    let six = as_user(&["a", "b", "c", "d", "e", "f"], "six");
    assert_eq!(
        (six.each("part"), six.parts("change")),
        (json!(["a", "b", "c"]), json!([["d", 0, 4], ["e", 0, 5], ["f", 0, 6]]))
    );
    as_user(&["db.page", "--wide", "pages"], "stray").refused(&["may not use userfaultfd", "--wide scan"]);
}

#[test]
fn a_writer_that_comes_again_is_named_by_every_method() {
    for method in methods() {
        let mut target = Live::gated(&[&WIDE.build(), "again"]);
        let mut watcher = target.watched(method, &["db.page", "--wide", "scan"]);
        for awaited in ["\"change\"", "\"hit\"", "\"hit\""] {
            target.send("");
            watcher.until(awaited);
        }
        target.finish();
        let ran = watcher.finish();
        assert_eq!(ran.parts("change"), json!([["db.page[2458]", 0, 1]]), "{method}");
        assert_eq!(ran.parts("hit"), json!([["db.page[2458]", 1, 2], ["db.page[2458]", 2, 3]]), "{method}");
        assert_eq!(ran.accessors(), ["stray", "stray"], "{method}");
    }
}

#[test]
fn a_scan_follows_pointers_children_and_files() {
    let heap = scanned(&["*block"], &["heap"]);
    assert_eq!(heap.parts("change"), json!([["block->words[10]", 0, 1], ["block->words[13]", 0, 4]]));
    let forked = scanned(&["initialized"], &["fork"]).parts("change");
    assert!(forked[0] == json!(["initialized[1]", 10, 20]) && forked[1][2] == 30, "{forked}");
    let file = watch("auto", &["*block"], &[&WIDE.build(), "file"]);
    assert_eq!((file.backends(), file.parts("change")), (vec!["scan"], json!([["block->words[10]", 0, 5]])));
    let long = scanned(&["big"], &["memset", "200000"]);
    let change = long.one("change");
    assert_eq!((&change["part"], &change["written_len"]), (&json!("big[100..164]"), &json!(200_000)));
}

#[test]
fn a_few_elements_keep_to_the_registers() {
    for method in methods() {
        let ran = watch(method, &["pair[*].len if new > 3"], &[&WIDE.build(), "table"]).clean();
        assert_eq!(
            (ran.backends(), ran.parts("hit")),
            (vec!["registers"], json!([["pair[1].len", 0, 4]])),
            "{method}"
        );
    }
    let ran = watch("auto", &["table[68..71].len", "a"], &[&WIDE.build(), "table"]).clean();
    assert_eq!((ran.backends(), ran.each("part")), (vec!["registers"; 2], json!(["table[70].len"])));
    // A small place keeps its whole value.
    let small = watch("auto", &["pair[1]"], &[&WIDE.build(), "table"]).clean();
    assert_eq!((small.each("part"), &small.each("new")[0]["len"]), (json!(["pair[1].len"]), &json!(4)));
}

#[test]
fn every_part_is_a_spec_for_its_own_address() {
    let program = Recipe("wide.c", "-g -O1 -no-pie").build();
    let addr = resolve(&["table", "--exe", &program])["addr"].as_str().unwrap().to_owned();
    let raw = format!("mem:{addr}/2000:w");
    for spec in
        ["table", "table[2..90]", "table[*].name[*]", "table[*].high", "table+8/1900", "table@wide.c", &raw]
    {
        let ran = watch("auto", &[spec], &[&program, "table"]);
        let records = [ran.all("hit"), ran.all("change")].concat();
        assert!(!records.is_empty(), "{spec}: {ran:#?}");
        for record in records {
            let resolved = resolve(&[record["part"].as_str().unwrap(), "--exe", &program]);
            let len = record["new_bytes"].as_str().unwrap().len() / 2;
            assert_eq!(
                (&resolved["addr"], &resolved["len"]),
                (&record["part_addr"], &json!(len)),
                "{spec}: {record}"
            );
        }
    }
}

#[test]
fn what_cannot_go_wide_is_refused_before_the_program_runs() {
    for (arguments, why) in [
        (&["db.page:rw", "--wide", "scan"][..], &["only a debug register sees a read", "db.page[0..32]"][..]),
        (&["db.page", "--wide", "off"], &["8192 bytes and needs"]),
        (&["a", "b", "c", "d", "e", "--wide", "off"], &["need 5 slots"]),
        (&["a:r", "b:r", "c:r", "d:r", "e:r", "f", "--wide", "scan"], &["slots"]),
        (&["big/1073741825"], &["at most 1 GiB"]),
        (&["big[*]"], &["67108864 places", "100000"]),
        (&["block[*].words"], &["length", "slice"]),
        (&["table[*].len/40"], &["reaches into the next"]),
        (&["a if table[*].len"], &["many elements"]),
        (&["table[*].nosuch"], &["no member `nosuch`"]),
    ] {
        watch("auto", arguments, &[&WIDE.build(), "race"]).refused(why);
    }
}

#[test]
fn the_summary_and_the_page_group_by_part_and_by_writer() {
    if !can_protect_pages() {
        return;
    }
    let scratch = Scratch::new();
    let [honest, stray] =
        ["honest", "stray"].map(|name| format!("{name} wide.c:{}", line_of("wide.c", name)));
    for flags in ["", "--summary"] {
        let program = WIDE.build();
        let text = scratch.sh(&format!(
            "$TRIPLINE watch db.page {flags} --json -o log -- {program} stray; $TRIPLINE report log --html page"
        ));
        let by_part = format!("2  db.page[2458]  {stray} (2)");
        assert_has(&text, &[&format!("2  {honest}  db.page[0], db.page[8191]"), &by_part]);
        let page = std::fs::read_to_string(scratch.path("page")).unwrap();
        assert_has(
            &page,
            &[&format!("{stray}, offsets 2458 to 2458"), &format!("{honest}, offsets 0 to 8191")],
        );
        assert_eq!(page.matches("class=written").count(), 3);
    }
    let text = run(&["watch", "db", "--", &WIDE.build(), "stray"]).stderr;
    assert_has(&text, &["db.page[2458]: 0 -> 7", "db.flags: 0 -> 1", "by pages"]);
    assert!(text.len() < 8000, "{text}");
}
