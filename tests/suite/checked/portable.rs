//! What the backend `replay` gives on every processor. On x86-64 each scene is watched in both its ways.

use super::*;

#[test]
fn reads_writes_syscalls_children_and_atomics_are_exact() {
    for ran in in_both_ways(&["table:rw"], "plain") {
        assert!(ran.status == 3 && ran.one("summary")["complete"] == true, "{ran:#?}");
        let told = |hit: &&Json| {
            json!([hit["part"], hit["new"], hit["mode"], hit["pid"] == ran.one("start")["pid"]])
        };
        let expected = json!([
            ["table[700]", 7, "user", true],
            ["table[700]", 7, "user", true],
            ["table[3]", 0, "user", true],
            ["table[700]", 7, "kernel", true],
            ["table[9]", 7, "kernel", true],
            ["table[5]", 50, "user", false],
        ]);
        let hits = ran.all("hit");
        assert_eq!(hits.iter().take(6).map(told).collect::<Json>(), expected, "{ran:#?}");
        assert_eq!(ran.each("access").as_array().unwrap()[..6], ["w", "r", "r", "r", "w", "w"]);
        assert_eq!(hits.last().map(|hit| (&hit["old"], &hit["new"])), Some((&json!(7), &json!(8))));
        assert!(hits.iter().all(|hit| functions(hit).contains(&"main")), "{ran:#?}");
    }
}

#[test]
fn threads_that_spin_take_their_turns() {
    for ran in in_both_ways(&["table"], "turns") {
        assert_eq!(ran.clean().each("new"), json!([1, 2, 3, 4, 5, 6]));
    }
}

#[test]
fn locals_and_thread_locals_are_wide_places_too() {
    for (spec, scene, new) in
        [("with_buffer::buffer", "locals", json!([30, 60, 90])), ("slots", "slots", json!([5, 5]))]
    {
        for ran in in_both_ways(&[spec], scene) {
            assert_eq!(ran.clean().each("new"), new);
        }
    }
}

#[test]
fn every_object_of_a_function_is_watched() {
    for ran in in_both_ways(&["node_new()->magic"], "nodes") {
        let ran = ran.clean();
        assert_eq!((ran.accessors(), &ran.one("hit")["object"]["nth"]), (vec!["spoil"], &json!(151)));
    }
}

#[test]
fn every_freed_block_is_watched_until_it_is_handed_out_again() {
    for ran in in_both_ways(&["*malloc():rw", "--after-free"], "freed") {
        let ran = ran.clean();
        assert_eq!(
            (ran.accessors(), ran.each("access")),
            (vec!["peek", "spoil"], json!(["r", "w"])),
            "{ran:#?}"
        );
    }
}
