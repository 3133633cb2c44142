//! The hooks that tell when a place begins and ends: they harm nothing, they fire, and they are not misled.

mod forms;

use crate::support::*;

pub const HOOKS: Recipe = Recipe("hooks.c", "-g -O2");
pub const UPROBE_FORMS: Recipe = Recipe("uprobe_forms.c", "-O1");

fn as_user(arguments: &[&str], program: &[&str]) -> Run {
    let scratch = Scratch::new();
    std::fs::copy(program[0], scratch.path("program")).unwrap();
    let wide: &[&str] = if arguments.contains(&"--wide") { &[] } else { &["--wide", "scan"] };
    launch(
        as_nobody(&scratch, &[&["watch"], wide].concat()),
        arguments,
        &[&["./program"], &program[1..]].concat(),
    )
}

/// One run with uprobes as hooks, and one with debug registers.
fn both_ways(arguments: &[&str], program: &[&str]) -> Vec<Run> {
    let probed = has_uprobes().then(|| watch("auto", arguments, program));
    probed.into_iter().chain([as_user(arguments, program)]).collect()
}

/// The run is complete, and its hits have stored 1, 2 and so on up to `last`.
#[track_caller]
fn assert_counts_to(last: i64, ran: Run) -> Run {
    assert_eq!(ran.each("new"), Json::from_iter(1..=last), "{ran:#?}");
    ran.clean()
}

#[track_caller]
fn assert_has_gap(ran: &Run, parts: &[&str]) {
    assert_eq!(ran.one("summary")["complete"], false, "{ran:#?}");
    assert_has(&ran.one("summary")["gaps"].to_string(), parts);
}

/// The guests run these too, on each supported kernel.
mod uprobes {
    use super::*;

    /// When the kernel steps over a uprobe, an emulated x86-64 reports its last trap again. Hence `--changed`.
    const POOL: [&str; 4] = ["take()->state", "--until", "give_back", "--changed"];

    /// Closing hundreds of uprobes one by one is slow, unless the whole kernel is told to hurry.
    #[test]
    #[ignore = "runs in a guest"]
    fn every_allowed_instruction_does_the_same_under_one() {
        const ROUNDS: usize = 16;
        const EXPEDITED: &str = "/sys/kernel/rcu_expedited";
        let hurry = |on| in_guest().then(|| std::fs::write(EXPEDITED, on).unwrap());
        let mut all = forms::allowed();
        assert!(all.len() > 80 && all.iter().all(|form| forms::is_safe_under_uprobe(form)), "{all:02x?}");
        all.push(forms::CONTROL.into());
        let scratch = Scratch::new();
        let slots = all.iter().enumerate().flat_map(|(index, form)| forms::slot(index, form));
        let file = scratch.write("forms", Vec::from_iter(slots));
        hurry("1");
        let ran = Run::of(std::process::Command::new(UPROBE_FORMS.build()).arg(file));
        hurry("0");
        let (differing, fired) = ran.stdout.split_once("fired ").unwrap_or_else(|| panic!("{ran:#?}"));
        let differing =
            Vec::from_iter(differing.split_whitespace().map(|it| &*all[it.parse::<usize>().unwrap()]));
        assert!(differing == [forms::CONTROL], "these differ: {differing:02x?}");
        assert_eq!(fired.trim(), (ROUNDS * all.len()).to_string());
        eprintln!("{} forms do the same under a uprobe", all.len() - 1);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn none_goes_on_a_vector_instruction_or_a_call() {
        if !has_uprobes() {
            return;
        }
        let vector = ["take()->state", "--until", "vector_give_back", "--changed"];
        assert_eq!(assert_counts_to(1, watch("auto", &vector, &[&HOOKS.build(), "vector"])).stdout, "42\n");
        let calls = ["((struct item*)calling_take())->state", "--until", "calling_give_back", "--changed"];
        assert_eq!(assert_counts_to(1, watch("auto", &calls, &[&HOOKS.build(), "calls"])).stdout, "e8 e8\n");
    }

    #[test]
    fn debug_registers_take_over_in_code_that_is_writable_shared_or_patched() {
        if !has_uprobes() {
            return;
        }
        let program = HOOKS.build();
        for (scene, last, output) in
            [("writable", 2, ""), ("shared", 2, ""), ("patched", 2, "0\n"), ("child", 3, "")]
        {
            let ran = assert_counts_to(last, watch("auto", &POOL, &[&program, scene]));
            assert_eq!((ran.accessors(), &*ran.stdout), (vec!["set"; last as usize], output));
        }
        let (attached, _) = attach("auto", &POOL, &[&program, "writable"]);
        assert_eq!(attached.each("new"), json!([1, 2]), "{attached:#?}");
    }

    #[test]
    fn a_child_gets_its_own_though_its_parent_has_no_object() {
        if has_uprobes() {
            assert_counts_to(1, watch("auto", &POOL, &[&HOOKS.build(), "only_child"]));
        }
    }

    #[test]
    fn one_that_the_program_takes_away_is_a_gap() {
        if !has_uprobes() {
            return;
        }
        let ender = watch("auto", &POOL, &[&HOOKS.build(), "dropped_ender"]);
        assert_eq!(ender.each("new"), json!([1, 2]), "{ender:#?}");
        assert_has_gap(&watch("auto", &POOL, &[&HOOKS.build(), "dropped_maker"]), &["the code of `take`"]);
    }
}

#[test]
fn a_realloc_that_fails_or_stays_in_place_ends_no_life() {
    let mut programs = vec![HOOKS.build()];
    if has_library("jemalloc (libjemalloc-dev)", "-ljemalloc") && has_tools(&["musl-gcc"]) {
        programs.extend([Recipe("hooks.c", "-g -O0 -ljemalloc").build(), HOOKS.build_with("musl-gcc")]);
    }
    for program in programs {
        for ran in both_ways(&["item_new()->state", "--pick", "nth == 1"], &[&program, "stays"]) {
            assert_counts_to(5, ran);
        }
        if has_uprobes() {
            let freed = watch("auto", &["item_new()->state", "--after-free"], &[&program, "stays", "stray"]);
            assert_eq!(freed.clean().each("new"), json!([6]));
        }
    }
}

#[test]
fn a_realloc_that_moves_cuts_or_frees_an_object_ends_its_life() {
    if has_uprobes() {
        assert_counts_to(3, watch("auto", &["item_new()->state"], &[&HOOKS.build(), "goes"]));
    }
}

#[test]
fn an_object_behind_a_header_ends_with_its_block_or_else_is_a_gap() {
    if !has_library("jemalloc (libjemalloc-dev)", "-ljemalloc") {
        return;
    }
    for flags in ["-g -O0 -ljemalloc", "-g -O2 -ljemalloc"] {
        let program = Recipe("hooks.c", flags).build();
        for ran in both_ways(&["behind_header()->state"], &[&program, "header"]) {
            assert_counts_to(1, ran);
        }
        for ran in both_ways(&["behind_any_header()->state"], &[&program, "any_header"]) {
            assert_has_gap(&ran, &["where in its block"]);
        }
    }
}

#[test]
fn a_pointer_in_an_object_is_followed_or_else_is_a_gap() {
    let (program, spec) = (HOOKS.build(), "owner_new()->item->state");
    for ran in both_ways(&[spec, "--pick", "nth == 1"], &[&program, "pointer"]) {
        assert_counts_to(3, ran);
    }
    for ran in both_ways(&[spec], &[&program, "pointers"]) {
        assert_has_gap(&ran, &[r#""kind":"object""#]);
    }
}

/// Each scene comes with what it must print. The first object goes to a cache for its thread, and the tenth past it.
fn assert_only_the_stray_read_is_a_hit(program: &str, scenes: &[(&str, &str)]) {
    let spec = "item_new()->words[0]:rw";
    for (scene, output) in scenes {
        let ran =
            watch("auto", &[spec, "--after-free", "--pick", "nth % 9 == 1"], &[program, scene, "stray"]);
        assert_eq!(ran.accessors(), ["stray"], "{scene}: {ran:#?}");
        assert_has(&ran.clean().stdout, &[output]);
    }
}

#[test]
fn glibcs_walks_over_freed_blocks_are_no_hits_but_its_other_functions_are() {
    if !has_uprobes() || !can_compile("gcc", "-static") {
        return;
    }
    let scenes = ["mallinfo", "trim", "mallopt", "info", "thread"].map(|scene| (scene, ""));
    for (flags, scenes) in [("-g -O2", &scenes[..]), ("-g -O2 -static", &scenes[..1])] {
        let (program, spec) = (Recipe("allocators.c", flags).build(), "item_new()->words[0]:r");
        assert_only_the_stray_read_is_a_hit(&program, scenes);
        let library = watch("auto", &[spec, "--after-free", "--pick", "nth == 1"], &[&program, "library"]);
        assert!(!library.clean().all("hit").is_empty());
    }
}

#[test]
fn an_allocators_own_functions_hand_memory_out_too() {
    let reused = |scene| (scene, "reused");
    let mimalloc = ["zalloc", "aligned", "heap", "strdup"].map(reused);
    for (package, flags, scenes) in [
        ("libmimalloc-dev", "-g -O2 -DMIMALLOC -lmimalloc", &mimalloc[..]),
        (
            "libtcmalloc-minimal4",
            "-g -O2 -DTCMALLOC -l:libtcmalloc_minimal.so.4",
            &["new", "unhandled"].map(reused),
        ),
        ("libjemalloc-dev", "-g -O2 -DJEMALLOC -ljemalloc", &[reused("mallocx")]),
    ] {
        if has_uprobes() && has_library(package, flags) {
            let (program, scenes) =
                (Recipe("allocators.c", flags).build(), [scenes, &[("collect", "")]].concat());
            assert_only_the_stray_read_is_a_hit(&program, &scenes);
        }
    }
}

#[test]
fn a_later_library_that_calls_the_allocator_past_its_hooks_is_a_gap() {
    if has_uprobes() && has_library("libmimalloc-dev", "-lmimalloc") {
        let (scratch, program) =
            (Scratch::new(), Recipe("allocators.c", "-g -O2 -DMIMALLOC -lmimalloc").build());
        scratch.write("plugin.c", "#include <mimalloc.h>\nvoid *get(void) { return mi_zalloc_small(8); }");
        scratch.sh("gcc -shared -fPIC plugin.c -o plugin.so");
        let arguments = ["item_new()->words[0]", "--after-free", "--pick", "nth == 1"];
        let ran = watch("auto", &arguments, &[&program, "plugin", &scratch.path("plugin.so")]);
        assert_has_gap(&ran, &["mi_zalloc_small"]);
    }
}

#[test]
fn memory_that_went_back_to_the_kernel_is_no_freed_object_any_more() {
    if has_uprobes() && has_tools(&["musl-gcc"]) {
        let program = Recipe("allocators.c", "-g -O2").build_with("musl-gcc");
        let ran = watch("auto", &["item_new()->words[1]", "--after-free"], &[&program, "mapped"]);
        assert_eq!(assert_counts_to(0, ran).stdout, "reused\n");
    }
}

#[test]
fn a_signal_at_a_calls_first_instruction_neither_ends_nor_writes_its_local() {
    let (program, calls) = (HOOKS.build(), 30);
    let mut specs =
        Vec::from_iter(holding_methods().into_iter().map(|method| (method, "small::local.bytes")));
    specs.extend(can_protect_pages().then_some(("auto", "large::bytes")));
    for (method, spec) in specs {
        let ran = watch(method, &[spec], &[&program, &spec[..5], &calls.to_string()]).clean();
        assert_eq!(ran.accessors(), vec!["fill"; 2 * calls], "{method} {spec}");
    }
    let unprivileged = as_user(&["small::local.bytes"], &[&program, "small", &calls.to_string()]).clean();
    assert_eq!(unprivileged.accessors(), vec!["fill"; 2 * calls]);
}

#[test]
fn a_syscall_of_any_thread_that_writes_a_local_is_a_hit_or_a_change() {
    let program = Recipe("local_read.c", "-g -O1").build();
    for scene in ["returns", "exits", "new_thread", "old_thread"] {
        let ran = as_user(&["owner::local.guard"], &[&program, scene]);
        let records = [ran.all("hit"), ran.all("change")].concat();
        let values = Json::from_iter(records.iter().map(|record| record["new"].clone()));
        assert_eq!((ran.status, values), (0, json!([1, 2])), "{scene}: {ran:#?}");
    }
}

#[test]
fn a_function_that_gcc_split_and_joined_again_has_no_gap_but_inlined_recursion_has() {
    let program = [&HOOKS.build(), "inlined"];
    if !has_tools(&["llvm-dwarfdump"]) {
        return;
    }
    let inlined = Scratch::new()
        .sh(&format!("llvm-dwarfdump --debug-info {} | grep -A1 inlined_subroutine", program[0]));
    assert_has(&inlined, &["\"split\"", "\"recursive\""]);
    for spec in ["split returns", "split"] {
        assert_eq!(watch("auto", &[spec], &program).clean().all("hit").len(), 8);
    }
    assert_has_gap(&watch("auto", &["recursive returns"], &program), &["is inlined in"]);
}

#[test]
fn what_other_threads_may_have_done_unseen_is_a_gap() {
    let program = HOOKS.build();
    assert_counts_to(1, watch("auto", &["current->state"], &[&program, "moves_alone"]));
    assert_has_gap(&watch("auto", &["current->state"], &[&program, "moves"]), &[r#""kind":"moved""#]);
    assert_eq!(watch("auto", &["meet::local"], &[&program, "meet", "2"]).clean().each("new"), json!([1, 1]));
    assert_has_gap(&watch("auto", &["meet::local"], &[&program, "meet", "6"]), &["by other threads"]);
}
