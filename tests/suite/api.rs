//! The library's public surface, as a program that depends on it sees it.

use crate::support::*;
use tripline::{Access, Event, Method, Spec, Target, Value, Watcher};

#[test]
fn the_library_watches_and_resolves() {
    let spec = Spec::parse("counter if new > 1").unwrap();
    assert_eq!(
        spec.resolve_in_file(STORES.build()).map(|place| (place.size(), place.fits())).ok(),
        Some((4, true))
    );
    let launch =
        |spec| Watcher::start(Target::Launch(vec![STORES.build().into(), "count".into()]), [spec], None);
    let mut watcher = launch(spec);
    let values: Vec<Value> = watcher
        .by_ref()
        .filter_map(|event| if let Event::Hit(hit) = event.unwrap() { Some(hit.new_value()) } else { None })
        .collect();
    assert_eq!((values, watcher.finish()), (vec![Value::Signed(2), Value::Signed(3)], Some(0)));
    assert_has(
        launch(Spec::parse("countr").unwrap()).find_map(Result::err).unwrap().hint().unwrap(),
        &["counter"],
    );
}

#[test]
fn a_watcher_that_is_dropped_leaves_its_target_running_and_unwatched() {
    let mut target = Live::gated(&[&STORES.build(), "ticking"]);
    let (pid, spec) = (target.pid().parse().unwrap(), Spec::parse("counter").unwrap());
    let place = spec.resolve_in_process(pid).unwrap();
    let mut watcher = Watcher::start(Target::Attach(pid), [spec], Some(Method::Ptrace));
    let armed =
        watcher.find_map(|event| if let Event::Armed(armed) = event.unwrap() { Some(armed) } else { None });
    assert_eq!((armed.unwrap().addr(), place.type_name()), (place.addr(), Some("int")));
    target.send("");
    let Some(Ok(Event::Hit(hit))) = watcher.next() else { panic!("no hit came") };
    assert_eq!(
        (hit.tid(), hit.access(), hit.old_value(), hit.is_undecided()),
        (pid, Access::Write, Value::Signed(7), false)
    );
    assert_eq!(hit.frames()[0].function.as_deref(), Some("main"));
    drop(watcher);
    // No other tracer could attach, nor take all four slots, if anything were left.
    target.watched("ptrace", &["buffer[0..32]", "--duration", "1ms"]).finish().clean();
}
