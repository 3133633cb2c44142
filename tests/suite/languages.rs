//! C++, Rust and Go, by the names that their programmers write.

use crate::support::*;

fn assert_values(program: &str, expected: &[(&str, Json)]) {
    for (method, (spec, values)) in
        holding_methods().into_iter().flat_map(|method| expected.iter().map(move |case| (method, case)))
    {
        assert_eq!(
            &watch(method, &[spec], &[program]).clean().each("new"),
            values,
            "{spec} in {program} under {method}"
        );
    }
}

#[test]
fn cpp_names_members_and_frames() {
    for (compiler, flags) in [("g++", "-g"), ("clang++", "-g"), ("g++", "-g -gdwarf-4 -fdebug-types-section")]
    {
        let program = Recipe("classes.cc", flags).build_with(compiler);
        let expected = [
            ("ns::Pool::live", json!([3])),
            ("ns::pool.live", json!([3])),
            ("ns::pool.inherited", json!([3])),
            ("ns::Box<long>::count", json!([5])),
            ("ns::mode if new == ns::Mode::Busy", json!(["Busy"])),
            ("ticks", json!([6])),
            ("ns::owned->own", json!([7])),
            ("ns::unnamed", json!([1, 2])),
            ("ns::next::id", json!([1, 2])),
            ("ns::thrower::doomed", json!([1])),
            ("ns::overloaded(double)", json!([null])),
        ];
        assert_values(&program, &expected);
        assert_eq!(watch("auto", &["live"], &[&program]).accessors(), ["ns::Pool::grow"]);
        watch("auto", &["ns::overloaded"], &[&program])
            .refused(&["ns::overloaded(int)", "ns::overloaded(double)"]);
        watch("auto", &["count"], &[&program]).refused(&["ns::Box<int>::count"]);
    }
}

#[test]
fn rust_paths_atomics_and_enums() {
    let scratch = Scratch::new();
    for flags in ["", "-O -C symbol-mangling-version=v0"] {
        scratch.sh(&format!("rustc -g {flags} --edition 2021 $SRC/app.rs"));
        let program = scratch.path("app");
        assert_values(&program, &[("app::state::COUNTER", json!([5])), ("READY", json!([true]))]);
        let ran = watch("auto", &["state::PHASE"], &[&program]).clean();
        let hits = ran.all("hit");
        assert_eq!((&hits[0]["old"], &hits[hits.len() - 1]["new"]), (&json!("Idle"), &json!({"Running": 9})));
        assert!(functions(hits[0]).contains(&"app::advance"), "{:?}", functions(hits[0]));
    }
}

#[test]
fn go_package_variables() {
    let scratch = Scratch::new();
    scratch.sh(&format!("HOME=$PWD GOCACHE={}/go go build -o app $SRC/app.go", env!("CARGO_TARGET_TMPDIR")));
    let program = scratch.path("app");
    assert_values(&program, &[("main.counter", json!([5, 10, 15])), ("main.config.depth", json!([3, 3, 3]))]);
    let ran = watch("auto", &["main.bump"], &[&program]).clean();
    assert_eq!(
        (ran.accessors(), &ran.all("hit")[0]["stack_truncated"]),
        (vec!["main.bump"; 3], &json!(null))
    );
}
