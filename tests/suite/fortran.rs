//! Fortran's bounds, column order, modules, components, allocatables and common blocks.

use crate::support::*;

fn program() -> Option<String> {
    has_tools(&["gfortran"]).then(|| {
        let modules = format!("gfortran -J{}", env!("CARGO_TARGET_TMPDIR"));
        let path = format!("{}/grid-{:?}", env!("CARGO_TARGET_TMPDIR"), std::thread::current().id());
        static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _writing_modules = ONE_AT_A_TIME.lock();
        Recipe("grid.f90", "-g").compile(&modules, path.as_ref());
        path
    })
}

#[test]
fn an_element_is_named_by_the_bounds_of_the_source() {
    let Some(program) = program() else { return };
    for (spec, len) in
        [("row", 16), ("sheet", 24), ("band", 12), ("sheet(:,2)", 12), ("title(2:4)", 3), ("solver", 8)]
    {
        assert_eq!(resolve(&[spec, "--exe", &program])["len"], len, "{spec}");
    }
    let expected = [
        ("row(3)", json!(21)),
        ("Grid::ROW[3]", json!(21)),
        ("sheet(3,1)", json!(31)),
        ("band(-1)", json!(5)),
        ("task(2)", json!(8)),
        ("ONE%Weights(2)", json!(1.5)),
        ("many(:)%id", json!(9)),
        ("heights(4)", json!(0.25)),
        ("field(2,1)", json!(6.5)),
        ("view(2)", json!(44)),
        ("Second", json!(12)),
        ("scale::values(2)", json!(42)),
        ("survey::j if new == 2", json!(2)),
        ("row(2) if one%weights(2) > 1 && sheet(2,2) == 22", json!(42)),
    ];
    for (spec, value) in expected {
        let ran = watch("auto", &[spec], &[&program]).clean();
        assert_eq!(ran.all("hit").last().map(|hit| &hit["new"]), Some(&value), "{spec}: {ran:#?}");
    }
    for (spec, why) in
        [("sheet[2][1]", "rank 2"), ("band(2)", "outside"), ("sheet(1,:)", "next to each other")]
    {
        run(&["resolve", spec, "--exe", &program]).refused(&[why]);
    }
}

#[test]
fn what_is_shown_has_those_bounds_too() {
    let Some(program) = program() else { return };
    let parts = |spec| watch("auto", &[spec], &[&program]).clean().each("part");
    assert_eq!(parts("sheet(2:3,2)"), json!(["sheet(2,2)", "sheet(3,2)"]));
    assert_eq!([parts("one"), parts("many(1:2)%id")], [json!(["one%weights(2)"]), json!(["many[2]%id"])]);
    assert_has(&run(&["watch", "band", "--", &program]).stderr, &["band(-1): 0 -> 5"]);
    let ran = session("auto", "break FINISH; run; print heights; print title", &[&program]);
    let values: Json = ran.all("value").iter().map(|it| it["value"].clone()).collect();
    assert_eq!(values, json!([[0.0, 0.25, 0.0], "aXcdef"]), "{ran:#?}");
}
