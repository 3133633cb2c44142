//! The core cases, which hold on every processor and kernel. The guests run these too.

use crate::support::*;

#[test]
fn an_overflow_from_an_inlined_function_is_one_hit_on_its_line() {
    for (recipe, method) in
        [OVERFLOW_O0, OVERFLOW_O2].into_iter().flat_map(|r| methods().into_iter().map(move |m| (r, m)))
    {
        let ran = watch(method, &["below", "above"], &[&recipe.build()]).clean();
        let hit = ran.one("hit");
        assert_eq!(
            (&hit["spec"], &hit["old"], &hit["new"]),
            (&json!(ran.stdout.trim()), &json!(100), &json!(1064))
        );
        assert_eq!((&hit["value_source"], &hit["new_bytes"]), (&json!("operand"), &json!("28040000")));
        assert_eq!(functions(hit), ["remember", "load_config", "main"]);
        for (index, marker) in ["store", "call", "main"].into_iter().enumerate() {
            let frame = &hit["stack"][index];
            assert_eq!(
                (&frame["line"], &frame["inlined"]),
                (&json!(line_of("overflow.c", marker)), &json!(index == 0))
            );
        }
        assert_eq!(hit["ip"], hit["stack"][0]["addr"]);
        assert_has(hit["note"].as_str().unwrap(), &["names[8]"]);
    }
}

#[test]
fn racing_threads_each_get_their_own_value_launched_and_attached() {
    let program = [&THREADS.build(), "race", "10"];
    for method in lossless_methods() {
        for ran in [watch(method, &["owner"], &program), attach(method, &["owner"], &program).0] {
            let ran = ran.clean();
            assert_eq!(ran.all("hit").len(), 640, "{method}");
            assert_eq!(ran.each("new"), ran.each("tid"), "{method}");
            assert!(
                ran.all("hit").iter().all(|hit| hit["comm"].as_str().unwrap().contains("threads")),
                "{method}"
            );
            assert_eq!(ran.one("summary")["watches"][0]["sites"][0]["count"], 640);
        }
    }
}

#[test]
fn a_wide_store_over_two_slots_is_one_hit() {
    for method in methods() {
        let ran = watch(method, &["pair"], &[&STORES.build(), "pair"]);
        // A vector register is in no sample.
        let last = if method == "sample" && cfg!(target_arch = "x86_64") {
            json!(null)
        } else {
            json!({"low": -1, "high": -1})
        };
        assert_eq!(ran.each("new"), json!([{"low": 1, "high": 0}, {"low": 1, "high": 2}, last]), "{method}");
        let upper = watch(method, &["pair.high"], &[&STORES.build(), "pair"]).clean();
        assert_eq!(
            upper.each("old"),
            json!([0, 2]),
            "a store that starts below the place counts, under {method}"
        );
    }
}

#[test]
fn a_packed_member_is_covered_exactly() {
    for method in methods() {
        let ran = watch(method, &["packed.middle"], &[&STORES.build(), "packed"]).clean();
        assert_eq!(ran.each("new"), json!([0x0102_0304]), "{method}");
        let slots = ran.one("armed")["slots"].as_array().unwrap();
        assert_eq!(slots.iter().map(|slot| slot["len"].as_u64().unwrap()).sum::<u64>(), 4);
    }
}

#[test]
fn five_adjacent_bytes_share_slots_and_are_told_apart() {
    for method in methods() {
        let ran =
            watch(method, &["five.a", "five.b", "five.c", "five.d", "five.e"], &[&STORES.build(), "five"])
                .clean();
        assert_eq!(ran.each("watch"), json!([3, 1, 5, 5, 2, 4]), "{method}");
        assert_eq!(ran.each("new"), ran.each("watch"));
    }
}

#[test]
fn a_bit_field_fires_only_for_its_own_bits() {
    for method in methods() {
        let ran = watch(method, &["flags.level"], &[&STORES.build(), "bits"]).clean();
        assert_eq!((ran.each("old"), ran.each("new")), (json!([0, -3]), json!([-3, 2])), "{method}");
    }
}

#[test]
fn reads_are_told_from_writes_that_change_nothing() {
    for method in methods() {
        let reads = watch(method, &["counter:r"], &[&STORES.build(), "read"]).clean();
        assert_eq!(reads.each("access"), json!(["r", "r", "r"]), "{method}");
        if method != "sample" {
            assert_eq!(reads.each("new"), json!([7, 7, 9]), "{method}");
        }
        let both = watch(method, &["counter:rw"], &[&STORES.build(), "read"]).clean();
        assert_eq!(both.each("access"), json!(["r", "w", "r", "w", "r"]), "{method}");
    }
}

#[test]
fn atomics_show_the_value_that_they_wrote() {
    for method in holding_methods() {
        let ran = watch(method, &["atomic"], &[&STORES.build(), "atomic"]).clean();
        assert_eq!(
            (ran.each("old"), ran.each("new")),
            (json!([0, 4, 7, 20]), json!([4, 7, 20, 30])),
            "{method}"
        );
    }
}

#[test]
fn a_function_is_watched_for_execution() {
    for method in methods() {
        let ran = watch(method, &["touched"], &[&STORES.build(), "call"]).clean();
        assert_eq!(ran.each("access"), json!(["x", "x", "x"]), "{method}");
        let (hit, armed) = (ran.all("hit")[0], ran.one("armed"));
        assert_eq!(
            (functions(hit), &hit["ip"], &armed["len"]),
            (vec!["touched", "main"], &armed["addr"], &json!(1))
        );
    }
}

#[test]
fn a_stack_goes_through_a_signal_frame_and_libc() {
    for method in methods() {
        let ran = watch(method, &["counter"], &[&STORES_PIE.build(), "signal"]).clean();
        let stack = functions(ran.one("hit"));
        assert_eq!((stack[0], stack[stack.len() - 1]), ("on_signal", "main"), "{method}");
        assert!(stack.iter().any(|name| name.contains("raise") || name.contains("gsignal")), "{stack:?}");
    }
}

#[test]
fn a_condition_finds_the_one_bad_write() {
    for method in methods() {
        let ran = watch(method, &["counter if new < 0"], &[&STORES.build(), "needle", "100"]).clean();
        let hit = ran.one("hit");
        assert_eq!(
            (&hit["old"], &hit["new"], functions(hit)[0]),
            (&json!(100), &json!(-5), "rogue"),
            "{method}"
        );
        assert_eq!(ran.one("summary")["watches"][0]["filtered"], 101);
    }
}

#[test]
fn a_block_sees_the_value_after_the_access() {
    for method in holding_methods() {
        let ran = session(
            method,
            "watch counter if new < 0 { print counter; print old }; continue",
            &[&STORES.build(), "needle"],
        );
        let values: Vec<_> = ran.all("value").iter().map(|record| record["value"].clone()).collect();
        assert_eq!((values, ran.stdout.trim()), (vec![json!(-5), json!(100)], "survived"), "{method}");
    }
}

#[test]
fn a_pointer_is_followed_and_its_old_object_left() {
    for method in holding_methods() {
        let ran = watch(method, &["cfg.limit"], &[&PLACES.build(), "pointer"]).clean();
        assert_eq!((ran.each("old"), ran.each("new")), (json!([1, 0]), json!([2, 4])), "{method}");
        assert_eq!(ran.each("symbol"), json!(["first+8", "second+8"]));
        assert_eq!(ran.kinds(), ["start", "pending", "armed", "hit", "armed", "hit", "pending", "summary"]);
    }
}

#[test]
fn each_thread_has_its_own_copy_of_a_thread_local() {
    for method in holding_methods() {
        let ran = watch(method, &["mine", "errno"], &[&PLACES.build(), "tls"]).clean();
        let values = |watch: u32| {
            let hits = ran.all("hit").into_iter().filter(|hit| hit["watch"] == watch);
            let mut values: Vec<_> =
                hits.map(|hit| (hit["old"].as_i64().unwrap(), hit["new"].as_i64().unwrap())).collect();
            values.sort_unstable();
            values
        };
        assert_eq!(values(1), [(5, 6), (5, 100), (5, 101), (5, 102)], "{method}");
        assert_eq!(values(2).iter().filter(|&&(_, new)| new == i64::from(libc::EBADF)).count(), 3);
    }
}

#[test]
fn a_local_is_watched_in_every_call_and_never_after() {
    for method in holding_methods() {
        let ran = watch(method, &["parse::len"], &[&PLACES.build(), "locals"]).clean();
        assert_eq!(ran.each("new"), json!([1, 11, 2, 12, 3, 13]), "{method}");
    }
}

#[test]
fn an_ifunc_goes_to_its_implementation() {
    for method in holding_methods() {
        let ran = watch(method, &["strlen"], &[&PLACES.build(), "strlen"]).clean();
        assert_eq!(
            ran.all("hit").iter().filter(|hit| functions(hit).get(1) == Some(&"main")).count(),
            3,
            "{method}"
        );
        assert_has(&ran.one("armed")["notes"].to_string(), &["IFUNC", "strlen::resolver"]);
    }
}

#[test]
fn a_forked_child_is_followed_with_its_own_values() {
    for method in methods() {
        let ran = watch(method, &["first.limit"], &[&PLACES.build(), "fork"]).clean();
        assert_eq!((ran.each("old"), ran.each("new")), (json!([0, 1, 1]), json!([1, 2, 3])), "{method}");
        assert_ne!(ran.each("pid")[0], ran.each("pid")[1]);
        let alone = watch(method, &["first.limit", "--no-follow-forks"], &[&PLACES.build(), "fork"]).clean();
        assert_eq!(alone.each("new"), json!([1, 3]), "{method}");
    }
}

#[test]
fn a_system_call_is_a_hit_with_both_stacks_or_else_a_change() {
    for method in methods() {
        let ran = watch(method, &["buffer[0..16]"], &[&STORES.build(), "syscall", "400000"]);
        let summary = ran.one("summary");
        if !is_root() || cfg!(target_arch = "aarch64") {
            assert_eq!(
                (&ran.one("change")["new"], &summary["complete"]),
                (&json!("ABCDEFGHIJKLMNOP"), &json!(false))
            );
            assert_has(&summary["blind_spots"].to_string(), &["read(2)"]);
            continue;
        }
        assert_eq!(
            (ran.each("mode"), &summary["complete"]),
            (json!(["kernel", "kernel"]), &json!(true)),
            "{method}"
        );
        if method != "sample" {
            assert_eq!(ran.each("old"), json!(["", "abcdefghijklmnop"]), "{method}");
            assert_eq!(ran.each("new"), json!(["abcdefghijklmnop", "ABCDEFGHIJKLMNOP"]), "{method}");
        }
        let stack = ran.all("hit")[0]["stack"].as_array().unwrap();
        assert_eq!(
            (&stack[0]["module"], &stack[stack.len() - 1]["line"]),
            (&json!("vmlinux"), &json!(line_of("stores.c", "read")))
        );
        assert!(functions(ran.all("hit")[0]).iter().any(|name| name.contains("pipe_read")));
    }
}

#[test]
fn the_targets_input_signals_and_status_are_its_own() {
    for method in methods() {
        let script = "read line; echo got $line; trap 'echo caught' USR1; kill -USR1 $$; exit 7";
        let mut live = Live::start(&mut tripline(&[
            "watch",
            "--method",
            method,
            "mem:0x10000/4:w",
            "--",
            "sh",
            "-c",
            script,
        ]));
        live.send("hello");
        let ran = live.finish();
        assert_eq!((ran.status, ran.stdout.as_str()), (7, "got hello\ncaught\n"), "{method}");
        assert_eq!(watch(method, &["counter"], &[&STORES.build(), "crash"]).status, 128 + libc::SIGSEGV);
    }
}

#[test]
fn large_and_many_places_are_watched_by_pages_or_else_by_scan() {
    let program = WIDE.build();
    let page = watch("auto", &["db.page"], &[&program, "stray"]);
    let table = watch("auto", &["table[*].len if new < 0"], &[&program, "table"]);
    let six = watch("auto", &["a", "b", "c", "d", "e", "f"], &[&program, "six"]);
    assert_eq!(six.all("hit").len() + six.all("change").len(), 6, "{six:#?}");
    if !is_root() {
        assert_eq!(table.parts("change"), json!([["table[70].len", 0, -1]]));
        return assert_eq!((page.backends(), page.all("change").len()), (vec!["scan"], 3));
    }
    let (page, six) = (page.clean(), six.clean());
    let stray = |old| json!(["db.page[2458]", old, 7]);
    assert_eq!(
        page.parts("hit"),
        json!([["db.page[0]", 0, 104], stray(0), stray(7), ["db.page[8191]", 0, 104]])
    );
    assert_eq!(page.accessors(), ["honest", "stray", "stray", "honest"]);
    assert_eq!(address(&page.each("part_addr")[1]), address(&page.one("armed")["addr"]) + 2458);
    assert_eq!(table.clean().parts("hit"), json!([["table[70].len", 0, -1]]));
    assert_eq!(
        (six.each("new"), six.backends()[0], six.backends()[5]),
        (json!([1, 2, 3, 4, 5, 6]), "registers", "pages")
    );
}

#[test]
fn protected_pages_are_exact_for_racing_threads_system_calls_and_copies() {
    if in_guest() && !is_root() || !can_protect_pages() {
        return;
    }
    let (program, rounds) = (WIDE.build(), if in_guest() { 10 } else { 300 });
    let raced = watch("auto", &["slots"], &[&program, "race", &rounds.to_string()]).clean();
    assert_eq!(
        (raced.each("old"), raced.each("new")),
        ((0..6 * rounds).collect(), (1..=6 * rounds).collect())
    );
    let read = watch("auto", &["db.page"], &[&program, "read", "2"]).clean();
    assert_eq!(
        read.parts("hit"),
        json!([["db.page[40..44]", "", "same"], ["db.page[40..44]", "same", "same"]])
    );
    let data = watch("auto", &["initialized"], &[&program, "fork"]).clean();
    assert_eq!(data.each("new"), json!([10, 20, 30]));
    let copied = watch("auto", &["big[0..9000]"], &[&program, "memset", "1000"]).clean();
    assert!(copied.all("hit").len() <= 2 && functions(copied.all("hit")[0])[1] == "wipe", "{copied:#?}");
}

#[test]
fn why_goes_from_a_fault_a_smashed_canary_and_a_value_to_their_writers() {
    let program = FAILURES.build();
    let fault = why(&[], &[&program, "crash"]);
    assert_eq!(fault.culprit()["symbol"], "cache.head");
    assert!(functions(fault.culprit()).contains(&"set_name"), "{fault:#?}");
    assert_eq!(functions(why(&[], &[&program, "canary", "26"]).culprit())[0], "fill");
    assert_eq!(functions(why(&["config.limit"], &[&program, "value"]).culprit())[0], "set_limit");
}

#[test]
fn an_object_is_watched_from_its_makers_return_to_its_free_and_after() {
    let program = OBJECTS.build();
    // When the kernel steps over a uprobe, an emulated x86-64 reports its last trap again.
    let changes = |arguments: &[&str], scene: &[&str]| {
        watch("auto", &[arguments, &["--changed"]].concat(), &[&[program.as_str()], scene].concat()).clean()
    };
    let chosen = changes(&["conn_new()->refs", "--pick", "nth == 7"], &["chosen", "9"]);
    assert_eq!((chosen.accessors(), &chosen.one("hit")["object"]["nth"]), (vec!["stray"], &json!(7)));
    assert_eq!(changes(&["conn_new()->bytes"], &["reuse"]).each("new"), json!([1]));
    assert_eq!(changes(&["through()->bytes"], &["tail"]).each("new"), json!([3]));
    if is_root() {
        assert_eq!(
            changes(&["conn_new()->refs", "--after-free"], &["after_free", "2"]).accessors(),
            ["stray"]
        );
    }
}
