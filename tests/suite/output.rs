//! What keeps the answer in sight when there are many hits.

use crate::support::*;

#[test]
fn the_summary_alone_shows_which_caller_leaks() {
    for method in holding_methods() {
        let ran = watch(method, &["counter", "--summary"], &[&HUNT.build(), "threads"]).clean();
        let sites = ran.one("summary")["watches"][0]["sites"].as_array().unwrap();
        let mut seen: Vec<_> = sites
            .iter()
            .map(|it| (functions(it)[1], it["delta"].as_i64().unwrap(), &it["threads"]))
            .collect();
        seen.sort_by_key(|&(_, delta, _)| delta);
        let net = |name| seen.iter().filter(|it| it.0 == name).map(|it| it.1).sum::<i64>();
        assert_eq!((net("usual"), seen.last()), (0, Some(&("leaky", 3, &json!(3)))), "{method}");
    }
}

#[test]
fn stacks_are_cut_hits_kept_for_last_and_callers_allowed() {
    let program = [&HUNT.build(), "threads"];
    for method in lossless_methods() {
        let cut = watch(method, &["counter", "--depth", "1"], &program).clean();
        assert!(cut.all("hit").iter().all(|hit| functions(hit) == ["bump"]), "{cut:#?}");
        let last = watch(method, &["counter", "--last", "2"], &program).clean();
        assert_eq!(
            (last.kinds(), &last.one("summary")["hits"]),
            (vec!["start", "armed", "hit", "hit", "summary"], &json!(7))
        );
        assert_eq!(functions(last.all("hit")[0])[1], "leaky");
        // The frame that allows a hit counts though it is not shown.
        let others = watch(method, &["counter", "--allow-caller", "tw*", "--depth", "1"], &program).clean();
        assert_eq!(
            (others.all("hit").len(), &others.one("summary")["watches"][0]["filtered"]),
            (3, &json!(4))
        );
    }
}

#[test]
fn a_flood_leaves_the_rare_writer_on_a_terminal_and_all_hits_in_a_file() {
    if !has_tools(&["tmux"]) {
        return;
    }
    let command = format!("$TRIPLINE watch counter -- {} flood", HUNT.build());
    let terminal = Terminal::start(&command);
    terminal.expect("5001 hits from 4 places");
    let screen = terminal.screen();
    assert_has(&screen, &["tripline: watching", "counter = 1000;", "more hits from stack 1"]);
    assert_has(screen.split_once("rarest:").unwrap().1, &["rogue"]);
    assert_eq!(Scratch::new().sh(&format!("{command} 2>log; grep -c '^#' log")), "5001\n");
}
