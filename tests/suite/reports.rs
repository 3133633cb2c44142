//! Saved logs: their schema, the table and pictures made from them, and those of earlier releases.

use crate::support::*;
use std::process::Command;

fn fixture(name: &str) -> String {
    format!("{ROOT}/tests/fixtures/{name}")
}

#[test]
fn a_log_and_a_script_of_schema_1_are_still_understood() {
    let ran = run(&["report", "--json", &fixture("schema-1.jsonl")]);
    let summary = ran.one("summary");
    assert_eq!((&summary["hits"], &summary["complete"], ran.stderr.as_str()), (&json!(2), &json!(true), ""));
    assert_eq!(functions(&summary["watches"][1]["sites"][0]), ["rogue", "main"]);
    assert_eq!(
        launch(tripline(&["session"]), &[&fixture("schema-1.trip")], &[&STORES.build(), "needle"]).status,
        41
    );
}

#[test]
fn real_output_fits_the_schema_with_no_field_left_out() {
    let (scratch, stores) = (Scratch::new(), STORES.build());
    let runs = [
        launch(tripline(&["session"]), &[&fixture("schema-1.trip")], &[&stores, "needle"]),
        watch("sample", &["shared[0]", "counter", "--no-follow-forks"], &[&stores, "shared"]),
        watch("auto", &["counter"], &[&stores, "crash"]),
        watch("auto", &["cfg.limit", "x@libnever"], &[&PLACES.build(), "pointer"]),
        watch("auto", &["above", "below"], &[&OVERFLOW_O2.build()]),
        watch("sample", &["counter"], &[&stores, "roomy"]),
        run(&["resolve", "--json", "buffer", "nothing", "--exe", &stores]),
        run(&["symbols", "--json", "--exe", &stores]),
        run(&["doctor", "--json"]),
    ];
    let lines: String =
        runs.iter().flat_map(|ran| &ran.records).map(|record| format!("{record}\n")).collect();
    let check = "import json, sys, jsonschema
schema = json.load(open(sys.argv[1]))
known = {kind: rule['then']['$ref'].split('/')[-1] for rule in schema['allOf'] for kind in rule['if']['properties']['type']['enum']}
validator = jsonschema.Draft202012Validator(schema)
for record in map(json.loads, open(sys.argv[2])):
    validator.validate(record)
    assert set(record) - {'type'} <= set(schema['$defs'][known[record['type']]]['properties']), record
assert not validator.is_valid({'type': 'hit', 'watch': 1})";
    let ran = Run::of(Command::new("/usr/bin/python3").args([
        "-c",
        check,
        &format!("{ROOT}/docs/log.schema.json"),
        &scratch.write("log", lines),
    ]));
    assert_eq!(ran.status, 0, "{}", ran.stderr);
}

#[test]
fn a_log_that_is_cut_off_or_mixed_with_other_output_is_read_with_a_warning() {
    let (scratch, whole) = (Scratch::new(), std::fs::read_to_string(fixture("schema-1.jsonl")).unwrap());
    let report = |text: &str| run(&["report", "--json", &scratch.write("log", text)]);
    let cut = report(&whole[..whole.rfind("{\"type\":\"hit\"").unwrap() + 30]);
    assert_eq!(
        (cut.status, &cut.one("summary")["hits"], &cut.one("summary")["complete"]),
        (0, &json!(1), &json!(false))
    );
    assert_has(&cut.stderr, &["cut off"]);
    let mixed =
        report(&format!("\u{feff}{}hello\n{{\"type\":\"from the future\"}}\n", whole.replace('\n', "\r\n")));
    assert_eq!(mixed.one("summary")["hits"], 2);
    assert_has(&mixed.stderr, &["skipped 1 line"]);
    assert_eq!(report(&whole.replacen("\"tid\":", "\"tid\"", 1)).one("summary")["complete"], false);
    report("hello\n").refused(&["no tripline records"]);
    run(&["report", &scratch.path("log"), "--html", &scratch.path("log")]).refused(&["destroy"]);
    assert_eq!(std::fs::read_to_string(scratch.path("log")).unwrap(), "hello\n");
}

#[test]
fn a_long_log_gives_a_small_page_stacks_and_a_trace() {
    let scratch = Scratch::new();
    scratch.sh(&format!("$TRIPLINE watch counter --json -o log -- {} needle 30000; $TRIPLINE report log --html page --folded folded --trace trace", STORES.build()));
    assert_eq!(
        std::fs::read_to_string(scratch.path("folded")).unwrap(),
        "counter;main;rogue 1\ncounter;main;trusted 30001\n"
    );
    assert!(std::fs::metadata(scratch.path("page")).unwrap().len() < 100_000);
    let trace: Json = serde_json::from_slice(&std::fs::read(scratch.path("trace")).unwrap()).unwrap();
    let count = |phase: &str| {
        trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == phase).count()
    };
    assert_eq!((count("i"), count("C"), count("M")), (30_002, 30_002, 1));
}

#[test]
fn in_a_browser_the_page_shows_its_parts_and_the_targets_text_stays_text() {
    let (scratch, attack) = (Scratch::new(), "</title></b><img src=x onerror=document.write(1)>");
    let log = std::fs::read_to_string(fixture("schema-1.jsonl")).unwrap();
    scratch.write("log", log.replace("rogue", attack).replace("counter", attack).replace("stores", attack));
    let document = scratch.sh("$TRIPLINE report log --html page.html >/dev/null
         HOME=$PWD chromium --headless --no-sandbox --disable-gpu --disable-background-networking \
             --host-resolver-rules='MAP * ~NOTFOUND' --dump-dom file://$PWD/page.html");
    assert_has(
        &document,
        &["<svg", "<circle", "<details", "<td>-5</td>", "Nothing was lost", "&lt;img src=x"],
    );
    assert!(!document.contains("<img"));
}
