//! Results stay right when there are very many mappings, libraries or stacks.

use crate::support::*;
use std::collections::HashSet;
use std::process::Command;

const GROWTH: Recipe = Recipe("growth.c", "-g -O1");
const FILLERS: usize = 200;

/// A way to run tripline, up to the watch's own arguments.
fn watcher(way: &str, scratch: &Scratch) -> Command {
    let mut command = match way {
        "without perf" => {
            let mut sandbox = Command::new(Recipe("sandbox.c", "-O1").build());
            sandbox.args([binary(), "watch"]);
            sandbox
        }
        method => tripline(&["watch", "--method", method]),
    };
    command.current_dir(&scratch.0);
    command
}

fn and_without_perf(methods: Vec<&'static str>) -> impl Iterator<Item = &'static str> {
    methods.into_iter().chain(["without perf"])
}

/// The fillers, `libwork.so.1`, a link to it, and a file that has `libinner.so` only as its soname.
fn libraries() -> Scratch {
    let scratch = Scratch::new();
    scratch.sh("gcc -g -O1 -shared -fPIC -DWORK=work $SRC/plugin.c -o libwork.so.1
                gcc -g -O1 -shared -fPIC -DWORK=work $SRC/plugin.c -Wl,-soname,libinner.so -o outer.so
                gcc -shared -fPIC -x c /dev/null -o filler
                ln -s libwork.so.1 link.so");
    for index in 0..FILLERS {
        std::fs::copy(scratch.path("filler"), scratch.path(&format!("libfiller{index}.so"))).unwrap();
    }
    scratch
}

fn sites(summary: &Json) -> &[Json] {
    summary["watches"][0]["sites"].as_array().unwrap()
}

#[test]
fn frames_are_named_after_many_mappings() {
    let (program, scratch) = (GROWTH.build(), Scratch::new());
    for way in and_without_perf(lossless_methods()) {
        let ran =
            launch(watcher(way, &scratch), &["counter", "--summary"], &[&program, "mappings", "500"]).clean();
        let [site] = sites(ran.one("summary")) else { panic!("{way}: {ran:#?}") };
        assert_eq!(
            (functions(site), &site["count"]),
            (vec!["note", "map_code", "main"], &json!(500)),
            "{way}"
        );
    }
}

#[test]
fn a_pending_watch_is_armed_and_dropped_among_many_libraries() {
    let (program, scratch, fillers) = (GROWTH.build(), libraries(), FILLERS.to_string());
    let (absolute, life) = (scratch.path("libwork.so.1"), ["armed", "hit", "hit", "disarmed"]);
    let command = [&program, "libraries", &fillers, "./libwork.so.1", "./outer.so", "./link.so", &absolute];
    for way in and_without_perf(holding_methods()) {
        for (spec, loads) in [("plugin_count@libwork", 3), ("plugin_count@libinner", 1)] {
            let ran = launch(watcher(way, &scratch), &[spec], &command).clean();
            assert_eq!(ran.accessors(), ["plugin_start", "work"].repeat(loads), "{spec}, {way}");
            let kinds: Vec<_> = ran.kinds().into_iter().filter(|kind| life.contains(kind)).collect();
            assert_eq!(kinds, life.repeat(loads), "{spec}, {way}");
        }
    }
}

#[test]
fn each_of_many_deep_stacks_is_a_place_with_all_its_frames() {
    let program = GROWTH.build();
    for method in holding_methods() {
        let ran = watch(method, &["counter", "--summary"], &[&program, "stacks", "300", "100"]).clean();
        let sites = sites(ran.one("summary"));
        let expected = [vec!["descend"; 99], vec!["main"]].concat();
        assert!(sites.iter().all(|site| site["count"] == 1 && functions(site) == expected), "{method}");
        let distinct: HashSet<String> = sites.iter().map(|site| site["stack"].to_string()).collect();
        assert_eq!((sites.len(), distinct.len()), (300, 300), "{method}");
    }
}

#[test]
fn places_past_the_limit_are_counted_and_called_so() {
    let (program, scratch) = (GROWTH.build(), Scratch::new());
    let (log, page, folded) = (scratch.path("log"), scratch.path("page"), scratch.path("folded"));
    let watch = |options: &[&str]| {
        run(&[&["watch", "counter", "--summary"], options, &["--", &program, "stacks", "10250", "16"]]
            .concat())
    };
    let rest = "from beyond the first 10000 places, counted without their stacks";
    let expected = ["10250 hits from more than 10000 places", &format!(" 250  {rest}")];
    assert_has(&watch(&[]).stderr, &expected);

    assert_eq!(watch(&["--json", "-o", &log]).status, 0);
    let summary = parse_records(&std::fs::read_to_string(&log).unwrap()).pop().unwrap();
    assert_eq!((sites(&summary).len(), &summary["watches"][0]["other_sites"]), (10_000, &json!(250)));
    assert_has(&run(&["report", &log, "--html", &page, "--folded", &folded]).stdout, &expected);
    assert_has(&std::fs::read_to_string(page).unwrap(), &[&format!("250 hits {rest}")]);
    assert_has(&std::fs::read_to_string(folded).unwrap(), &["counter;(other places) 250\n"]);
}

#[test]
fn each_of_many_watches_has_its_own_variable_and_its_own_block() {
    let (scratch, count) = (Scratch::new(), 100);
    let variables = String::from_iter((0..count).map(|index| format!("char v{index}[{}];\n", index + 1)));
    scratch.write("many.c", variables + "int main(void) { v0[0] = 1; return 0; }");
    scratch.sh("gcc -g many.c -o many");
    let watches = String::from_iter((0..count).map(|index| format!("watch v{index} {{ print {index} }}\n")));
    let ran = session("auto", &format!("{watches}run"), &[&scratch.path("many")]);
    for armed in ran.all("armed") {
        assert_eq!((&armed["len"], &armed["size_source"]), (&armed["watch"], &json!("dwarf")));
    }
    let counts = (ran.one("summary")["watches"].as_array().unwrap().len(), ran.all("done").len());
    assert_eq!((counts, &ran.one("value")["value"]), ((count, count + 1), &json!(0)), "{ran:#?}");
    let wrong = session("auto", &watches.replace("v40 ", "absent "), &[&scratch.path("many")]);
    wrong.refused(&["-e:41:", "absent"]);
    assert_eq!(wrong.all("done").len(), 40);
}
