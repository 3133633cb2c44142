//! Places that move or come and go: pointers, locals, thread-locals, lines, and new programs.

use crate::support::*;

fn new_values(specs: &[&str], scene: &str) -> Json {
    let runs: Vec<Json> = holding_methods()
        .into_iter()
        .map(|method| watch(method, specs, &[&PLACES.build(), scene]).clean().each("new"))
        .collect();
    assert!(runs.iter().all(|run| *run == runs[0]), "the methods disagree: {runs:?}");
    runs[0].clone()
}

#[test]
fn every_pointer_of_a_chain_is_followed_and_takes_a_slot() {
    assert_eq!(new_values(&["cfg->next->limit"], "chain"), json!([1, 3]));
    let plan = resolve(&["cfg.next.limit", "--exe", &PLACES.build()]);
    assert_eq!((&plan["slots_needed"], plan["pointer_slots"].as_array().unwrap().len()), (&json!(3), 2));
}

#[test]
fn a_pin_keeps_the_first_address() {
    assert_eq!(new_values(&["cfg.limit", "--pin"], "pointer"), json!([2, 3]));
    for method in methods() {
        assert_eq!(
            attach(method, &["cfg.limit", "--pin"], &[&PLACES.build(), "pinned"]).0.clean().each("new"),
            json!([1, 2])
        );
    }
}

#[test]
fn a_cast_gives_an_address_a_type() {
    assert_eq!(new_values(&["((struct config*)&second)->limit"], "pointer"), json!([4, 5]));
    let program = Recipe("places.c", "-g -no-pie").build();
    let addr = resolve(&["second.limit", "--exe", &program])["addr"].clone();
    let ran = watch("auto", &[&format!("*(int*){}", addr.as_str().unwrap())], &[&program, "pointer"]).clean();
    assert_eq!((ran.each("new"), &ran.one("armed")["type_name"]), (json!([4, 5]), &json!("int")));
}

#[test]
fn thread_locals_and_errno_work_with_every_c_library() {
    for (compiler, flags) in
        [("gcc", "-g -static"), ("musl-gcc", "-g"), ("musl-gcc", "-g -static"), ("clang", "-g -O2")]
    {
        if !can_compile(compiler, flags) {
            continue;
        }
        let program = Recipe("places.c", flags).build_with(compiler);
        for method in holding_methods() {
            let ran = watch(method, &["mine", "errno if new == 9"], &[&program, "tls"]).clean();
            let totals = &ran.one("summary")["watches"];
            assert_eq!(
                (&totals[0]["hits"], &totals[1]["hits"]),
                (&json!(4), &json!(3)),
                "{compiler} {flags} {method}"
            );
        }
    }
    assert_eq!(attach("auto", &["mine"], &[&PLACES.build(), "tls"]).0.clean().all("hit").len(), 4);
}

#[test]
fn locals_work_at_every_optimization_level() {
    for (compiler, flags) in [("gcc", "-g -O2"), ("clang", "-g -O0"), ("clang", "-g -O2")] {
        if !can_compile(compiler, flags) {
            continue;
        }
        let ran =
            watch("auto", &["parse::len"], &[&Recipe("places.c", flags).build_with(compiler), "locals"])
                .clean();
        assert_eq!(ran.each("new"), json!([1, 11, 2, 12, 3, 13]), "{compiler} {flags}");
    }
}

#[test]
fn parameters_statics_and_lent_locals_are_found() {
    assert_eq!(new_values(&["parse::given"], "locals"), json!([1, 2, 3]));
    assert_eq!(new_values(&["parse::calls"], "locals"), json!([1, 2, 3]));
    assert_eq!(new_values(&["other::calls"], "locals"), json!([100, 200, 300]));
    assert_eq!(new_values(&["parse::return"], "locals"), json!([]));
    assert_eq!(new_values(&["lend::lent"], "lend"), json!([1, 42]));
    assert_eq!(new_values(&["configure::target->limit"], "parameter"), json!([1, 2]));
    if has_tools(&["clang"]) {
        let clang = Recipe("places.c", "-g -O0").build_with("clang");
        assert_eq!(watch("auto", &["other::calls"], &[&clang, "locals"]).each("new"), json!([100, 200, 300]));
    }
    watch("auto", &["calls"], &[&PLACES.build()]).refused(&["ambiguous", "parse::calls", "other::calls"]);
}

#[test]
fn deep_recursion_is_a_stated_blind_spot() {
    let ran = watch("auto", &["recurse::level", "--wide", "off"], &[&PLACES.build(), "recurse"]);
    assert_eq!(ran.each("new"), json!([6, 5, 4]));
    assert_has(&ran.one("summary")["blind_spots"].to_string(), &["Recursion"]);
}

#[test]
fn a_local_in_a_register_is_explained() {
    watch("auto", &["in_register::total"], &[&Recipe("places.c", "-g -O2").build(), "register"])
        .refused(&["register", "volatile"]);
}

#[test]
fn lines_and_inlined_copies_are_watched_for_execution() {
    let line = line_of("places.c", "configure");
    for method in methods() {
        let ran = watch(method, &[&format!("places.c:{line}")], &[&PLACES.build(), "parameter"]).clean();
        assert_eq!((ran.all("hit").len(), &ran.all("hit")[0]["stack"][0]["line"]), (2, &json!(line)));
        for program in [PLACES.build(), Recipe("places.c", "-g -O2").build()] {
            assert_eq!(watch(method, &["twice_inlined"], &[&program, "inlined"]).clean().all("hit").len(), 2);
        }
    }
}

#[test]
fn a_functions_condition_sees_its_arguments() {
    for (method, program) in holding_methods()
        .into_iter()
        .flat_map(|m| [(m, PLACES.build()), (m, Recipe("places.c", "-g -O1").build())])
    {
        let ran =
            watch(method, &["configure if limit == 2 && target->id == 0"], &[&program, "parameter"]).clean();
        assert_eq!(
            (ran.each("undecided"), &ran.one("summary")["watches"][0]["filtered"]),
            (json!([false]), &json!(1))
        );
    }
}

#[test]
fn a_program_behind_a_wrapper_script_is_waited_for() {
    let scratch = Scratch::new();
    scratch.sh(&format!("cp {} server; printf '#!/bin/sh\\n./server count 2\\nexec ./server count 1\\n' >wrapper; chmod +x wrapper", STORES_PIE.build()));
    for method in holding_methods() {
        let mut command = tripline(&["watch", "--method", method]);
        command.current_dir(&scratch.0);
        let ran = launch(command, &["counter@server"], &["./wrapper"]).clean();
        assert_eq!((ran.each("old"), ran.kinds()[1]), (json!([7, 1, 7]), "pending"), "{method}");
    }
}

#[test]
fn equal_names_in_two_files_are_listed_ready_to_paste() {
    let scratch = Scratch::new();
    for flags in ["-g", "", "-g -O2 -flto"] {
        scratch.sh(&format!("gcc {flags} $SRC/twin_a.c $SRC/twin_b.c -o twins"));
        watch("auto", &["count"], &[&scratch.path("twins")]).refused(&["count@twin_a.c", "count@twin_b.c"]);
        assert_eq!(
            watch("auto", &["count@twin_b.c"], &[&scratch.path("twins")]).clean().each("new"),
            json!([2]),
            "{flags}"
        );
    }
}

#[test]
fn after_exec_a_librarys_private_variable_of_the_same_name_is_not_taken() {
    let scratch = Scratch::new();
    scratch.write(
        "first.c",
        "#include <unistd.h>\nint hidden;\nint main(int n, char **v) { hidden = 5; execv(v[1], v + 1); }\n",
    );
    scratch.sh("gcc -g first.c -o first; gcc -g -shared -fPIC -DWORK=work $SRC/plugin.c -o libwork.so
                gcc -DLINKED $SRC/host.c $PWD/libwork.so -o second");
    let ran = watch("auto", &["hidden"], &[&scratch.path("first"), &scratch.path("second")]).clean();
    assert_eq!((ran.each("new"), ran.all("disarmed").len()), (json!([5]), 1));
}

#[test]
fn a_local_is_counted_exactly_when_many_threads_make_the_call() {
    for (method, threads) in holding_methods().into_iter().flat_map(|method| [(method, 4), (method, 24)]) {
        let ran =
            watch(method, &["parse::len", "--summary"], &[&PLACES.build(), "callers", &threads.to_string()]);
        assert_eq!(ran.clean().one("summary")["hits"], threads * 40, "{method}");
    }
}

#[test]
fn a_pointer_with_an_initializer_is_followed_once_it_is_relocated() {
    for flags in ["-g -O2", "-g -O2 -static-pie", "-g -O2 -fuse-ld=lld"] {
        if !can_compile("gcc", flags) {
            continue;
        }
        let program = Recipe("pointers.c", flags).build();
        for (method, options) in holding_methods().into_iter().flat_map(|m| [(m, &["--pin"][..]), (m, &[])]) {
            let ran = watch(method, &[&["pointer->second"], options].concat(), &[&program]).clean();
            assert_eq!(ran.each("new"), json!([4, 5, 6]), "{flags} {method} {options:?}");
            assert_eq!(ran.one("armed")["addr"], ran.each("addr")[0]);
        }
    }
    if !can_sample() {
        return;
    }
    let sampled = watch("sample", &["pointer->second", "--pin"], &[&Recipe("pointers.c", "-g -O2").build()]);
    assert_eq!(sampled.clean().accessors(), ["main", "bump", "bump"]);
}

#[test]
fn a_parameter_that_never_leaves_its_register_is_followed() {
    for method in holding_methods() {
        let ran = watch(method, &["bump::pair->second"], &[&Recipe("pointers.c", "-g -O2").build()]);
        assert_eq!(ran.clean().each("new"), json!([5, 6]), "{method}");
    }
}

#[test]
fn a_local_in_a_realigned_frame_is_watched_from_its_first_store() {
    for (compiler, flags) in [("gcc", "-g -O0"), ("gcc", "-g -O2"), ("clang", "-g -O2")] {
        if !can_compile(compiler, flags) {
            continue;
        }
        let program = Recipe("frames.c", flags).build_with(compiler);
        let ran = watch("auto", &["aligned::wide"], &[&program, "aligned"]).clean();
        assert_eq!(ran.each("new"), json!([1, 2]), "{compiler} {flags}");
    }
}

#[test]
fn a_stack_ends_where_its_coroutine_or_main_began() {
    let program = Recipe("frames.c", "-g -O2 -fno-omit-frame-pointer").build();
    for method in holding_methods() {
        let ran = watch(method, &["mark"], &[&program, "coroutine"]).clean();
        assert_eq!((ran.accessors(), functions(ran.one("hit")).len()), (vec!["coroutine"], 2), "{ran:#?}");
        assert_eq!(functions(watch(method, &["mark"], &[&program, "cold"]).one("hit")), ["main"]);
    }
}
