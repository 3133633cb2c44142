//! Page protection changes nothing for the program, and notices when it has missed a write.

use crate::support::*;
use std::process::Command;

pub const PROTECTION: Recipe = Recipe("protection.c", "-g -O1");

/// Watches a scene, and asserts that the program prints what it prints unwatched.
#[track_caller]
fn unharmed(arguments: &[&str], scene: &[&str]) -> Run {
    let program = PROTECTION.build();
    let alone = Run::of(Command::new(&program).args(scene));
    let ran = watch("auto", arguments, &[&[&*program], scene].concat());
    assert_eq!((ran.status, &ran.stdout), (0, &alone.stdout), "{scene:?}: {ran:#?}");
    ran
}

/// The same for a program that is attached to.
#[track_caller]
fn unharmed_attached(arguments: &[&str], scene: &str) -> Run {
    let program = PROTECTION.build();
    let alone = Live::gated(&[&program, scene]).finish();
    let (ran, target) = attach("auto", arguments, &[&program, scene]);
    assert_eq!((target.status, &target.stdout), (0, &alone.stdout), "{scene}: {ran:#?}");
    ran
}

#[track_caller]
fn assert_gap(ran: &Run, parts: &[&str]) {
    assert_eq!(ran.one("summary")["complete"], false, "{ran:#?}");
    assert_has(&ran.one("summary")["gaps"].to_string(), parts);
}

fn has_io_uring() -> bool {
    has_feature("io_uring", "! grep -q '[12]' /proc/sys/kernel/io_uring_disabled")
}

#[test]
fn a_write_through_proc_mem_succeeds_and_is_a_hit() {
    if !can_protect_pages() {
        return;
    }
    let own = unharmed(&["zeroed"], &["memory_file"]).clean();
    assert_eq!(own.parts("hit"), json!([["zeroed[10..12]", "", "ab"], ["zeroed[4095..4097]", "", ""]]));
    let childs = unharmed(&["zeroed"], &["childs_memory"]);
    assert_eq!(childs.parts("change"), json!([["zeroed[5]", 0, 4]]));
}

#[test]
fn a_futex_that_the_kernel_writes_sends_its_page_to_scan() {
    if !can_protect_pages() {
        return;
    }
    for (spec, scene) in
        [("zeroed", "wake_op"), ("guarded", "lock_and_signals"), ("item_new()->refs", "object_by_lock")]
    {
        assert_gap(&unharmed(&[spec], &[scene]), &["futex"]);
    }
}

#[test]
fn the_kernels_writes_at_exec_and_at_a_threads_exit_are_made() {
    if can_protect_pages() {
        assert_eq!(unharmed(&["region->data"], &["robust_exec"]).backends().last(), Some(&"pages"));
        let cleared = unharmed(&["huge"], &["tid_word"]);
        assert_eq!(cleared.parts("change"), json!([["huge[9437184]", 1, 0]]));
    }
}

#[test]
fn a_call_that_the_table_does_not_know_runs_unprotected_and_is_compared() {
    if can_protect_pages() {
        let ran = unharmed(&["zeroed"], &["unknown_call"]).clean();
        assert_eq!(ran.each("mode"), json!(["kernel", "user"]));
        assert_has(&ran.one("summary")["blind_spots"].to_string(), &["does not know"]);
    }
}

#[test]
fn a_call_keeps_its_own_eintr() {
    if can_protect_pages() {
        assert_has(&unharmed(&["zeroed"], &["own_eintr"]).clean().stdout, &["errno 4\n"]);
    }
}

#[test]
fn the_program_can_have_a_userfaultfd_of_its_own() {
    if can_protect_pages() {
        assert_gap(&unharmed(&["zeroed"], &["own_userfault"]), &["userfaultfd of its own"]);
    }
}

#[test]
fn initialized_data_behaves_as_its_file_does() {
    if !can_protect_pages() {
        return;
    }
    let discarded = unharmed(&["initialized"], &["discard_data"]);
    assert_eq!(discarded.parts("hit"), json!([["initialized[0]", 7, 1], ["initialized[1]", 0, 2]]));
    assert_eq!(discarded.parts("change"), json!([["initialized[0]", 1, 7]]));
    let locked = unharmed_attached(&["initialized"], "attributes").clean();
    assert_eq!(locked.parts("hit"), json!([["initialized[9]", 0, 1]]));
}

#[test]
fn data_that_may_be_pinned_is_not_replaced() {
    if can_protect_pages() && has_io_uring() {
        let ran = unharmed_attached(&["initialized"], "pinned_data");
        assert_eq!(ran.parts("change"), json!([["initialized[100..106]", "", "pinned"]]));
        assert_gap(&ran, &["may write the original directly"]);
    }
}

#[test]
fn mappings_are_joined_as_they_are_unwatched() {
    if can_protect_pages() {
        unharmed(&["region->data"], &["join_and_move"]);
    }
}

#[test]
fn several_mappings_are_moved_at_once_as_they_are_unwatched() {
    if can_protect_pages() {
        assert_gap(&unharmed(&["region->data"], &["move_several"]), &["several mappings"]);
    }
}

#[test]
fn writes_are_hits_after_the_program_has_replaced_a_page() {
    if !can_protect_pages() {
        return;
    }
    for way in ["0", "1", "2"] {
        let ran = unharmed(&["zeroed if new == 42"], &["lose_protection", way]);
        assert_eq!(ran.each("part"), json!(["zeroed[1]", "zeroed[2]", "zeroed[3]"]), "{way}: {ran:#?}");
    }
}

#[test]
fn protection_that_the_kernel_takes_off_is_a_gap() {
    if !can_protect_pages() {
        return;
    }
    let program = PROTECTION.build();
    let mut target = Live::gated(&[&program, "reclaim"]);
    let watcher = target.watched("auto", &["zeroed if new == 42"]);
    target.send("");
    let page = target.until("page ");
    let paged_out =
        Run::of(Command::new(&program).args(["page_out", &target.pid(), page["page ".len()..].trim()]));
    let target = target.finish();
    assert_eq!((paged_out.status, target.status), (0, 0));
    assert_has(&target.stdout, &["reclaimed"]);
    let ran = watcher.finish();
    // The write is a hit if the self-check came before it, and otherwise a change.
    assert_eq!(ran.all("hit").len() + ran.all("change").len(), 1, "{ran:#?}");
    assert_gap(&ran, &["took the protection off"]);
}

#[test]
fn a_write_that_gets_past_the_protection_is_a_change_and_a_gap() {
    if !can_protect_pages() || !has_io_uring() {
        return;
    }
    let small = unharmed_attached(&["zeroed"], "pinned");
    assert_eq!(small.parts("change"), json!([["zeroed[100..106]", "", "pinned"]]));
    assert_gap(&small, &["io_uring"]);
    // Of this page there is only a hash.
    let large = unharmed_attached(&["huge"], "pinned_huge");
    let change = large.one("change");
    assert_eq!(
        (&change["old"], address(&change["part_addr"]) - address(&change["addr"])),
        (&Json::Null, 12 << 20)
    );
    assert_gap(&large, &["io_uring"]);
}

#[test]
fn a_fault_that_writes_nothing_is_no_hit() {
    if can_protect_pages() {
        assert_eq!(unharmed(&["zeroed[0..200]"], &["no_write"]).clean().parts("hit"), json!([]));
    }
}

#[test]
fn a_calls_outputs_are_hits_though_they_change_nothing() {
    if !can_protect_pages() {
        return;
    }
    let ran = unharmed(&["zeroed[100..300]"], &["same_values"]).clean();
    assert_eq!(ran.each("part"), json!(["zeroed[110..118]", "zeroed[206..208]"]));
    let busy = unharmed(&["mail.inbox", "--summary"], &["busy_neighbour"]).clean();
    assert_eq!(busy.one("summary")["hits"], 100);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_masked_or_backward_store_is_a_hit_only_where_it_writes() {
    if !can_protect_pages() || !has_feature("AVX2", "grep -q avx2 /proc/cpuinfo") {
        return;
    }
    assert_eq!(
        unharmed(&["numbers[1..64]"], &["masked"]).clean().parts("hit"),
        json!([["numbers[3]", 0, 0]])
    );
    assert_eq!(unharmed(&["zeroed[0..110]"], &["backwards"]).clean().parts("hit"), json!([]));
    assert_eq!(unharmed(&["zeroed"], &["backwards"]).clean().each("part"), json!(["zeroed[110..120]"]));
}

#[test]
fn no_call_is_made_that_a_seccomp_filter_might_kill_for() {
    if !can_protect_pages() {
        return;
    }
    // A tripline with a filter of its own cannot suspend the target's.
    let program = PROTECTION.build();
    let target = Live::gated(&[&program, "sandboxed"]);
    let mut watcher = Live::start(&mut behind(
        &[&program, "allow_all"],
        &["watch", "zeroed", "--json", "-p", &target.pid()],
    ));
    assert_has(&watcher.until("\"armed\""), &["\"scan\"", "seccomp filter"]);
    assert_has(&target.finish().stdout, &["alive"]);
    // A launched program has the same filter, which tripline can test on itself.
    for (filter, backend) in [("allow_all", "pages"), ("forbid_mremap", "scan")] {
        let mut command = behind(&[&program, filter], &["watch"]);
        // The C library's `realloc` would use the forbidden call.
        command.env("GLIBC_TUNABLES", "glibc.malloc.mmap_max=0");
        let ran = launch(command, &["initialized"], &[&program, "store"]);
        assert_eq!((ran.status, ran.backends()), (0, vec![backend]), "{ran:#?}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn no_call_is_made_in_a_process_with_syscall_user_dispatch() {
    if can_protect_pages() {
        assert_gap(&unharmed_attached(&["zeroed"], "dispatch"), &["syscall user dispatch"]);
    }
}

#[test]
fn a_slow_target_gets_one_warning_with_the_cause_and_a_cheaper_way() {
    if !can_protect_pages() {
        return;
    }
    for (method, spec, scene, words) in [
        ("auto", "zeroed", "calls", ["system calls a second", "--wide scan"]),
        ("auto", "numbers if new < 0", "stores", ["protected pages are written", "--wide scan"]),
        ("bpf", "numbers[0] if new < 0", "stores", ["`numbers[0] if new < 0`, traps", "--duration"]),
        ("ptrace", "numbers[0] if new < 0", "stores", ["holds a thread", "--method bpf"]),
    ] {
        let arguments =
            ["watch", spec, "--method", method, "--json", "-o", "-", "--", &PROTECTION.build(), scene];
        let mut watcher = Live::start(&mut tripline(&arguments));
        assert_has(&watcher.until("\"warning\""), &words);
        let ran = watcher.finish().clean();
        let overhead = ran.one("summary")["overhead"].as_f64().unwrap();
        assert!(ran.all("warning").len() == 1 && overhead > 0.0 && overhead <= 1.0, "{ran:#?}");
    }
}
