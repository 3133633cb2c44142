//! Shared libraries, our own and the system's.

use crate::support::*;
use std::process::Command;

fn built(compiler: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.sh(&format!(
        "for name in work other; do {compiler} -g -O1 -shared -fPIC -DWORK=$name $SRC/plugin.c -o lib$name.so.1; done
         {compiler} -g $SRC/host.c -o host
         {compiler} -g -DLINKED $SRC/host.c $PWD/libwork.so.1 -o linked"
    ));
    scratch
}

#[test]
fn a_linked_library_is_armed_before_its_constructor_at_the_copy_in_use() {
    let scratch = built("gcc");
    for method in methods() {
        let ran = watch(method, &["plugin_count@libwork"], &[&scratch.path("linked")]).clean();
        assert_eq!(
            (ran.each("new"), ran.accessors()),
            (json!([2, 3, 9]), vec!["plugin_start", "work", "main"]),
            "{method}"
        );
        assert_eq!(watch(method, &["hidden"], &[&scratch.path("linked")]).clean().each("new"), json!([1]));
        assert_eq!(watch(method, &["work"], &[&scratch.path("linked")]).clean().all("hit").len(), 1);
    }
}

#[test]
fn a_loaded_library_is_armed_dropped_and_armed_again() {
    let scratch = built("gcc");
    let [host, work, other] = ["host", "libwork.so.1", "libother.so.1"].map(|name| scratch.path(name));
    for method in holding_methods() {
        let ran =
            watch(method, &["plugin_count@libwork"], &[&host, &work, "work", &other, "other", &work, "work"])
                .clean();
        assert_eq!(ran.accessors(), ["plugin_start", "work", "plugin_start", "work"], "{method}");
        let life = ["armed", "hit", "hit", "disarmed"];
        let kinds: Vec<_> = ran.kinds().into_iter().filter(|kind| life.contains(kind)).collect();
        assert_eq!(kinds, life.repeat(2));
    }
}

#[test]
fn a_loaded_librarys_thread_local_is_found() {
    for scratch in ["gcc", "musl-gcc"].into_iter().filter(|compiler| has_tools(&[compiler])).map(built) {
        let ran = watch(
            "auto",
            &["plugin_own@libwork"],
            &[&scratch.path("host"), &scratch.path("libwork.so.1"), "work"],
        )
        .clean();
        assert_eq!(ran.each("new"), json!([4]));
        assert_eq!(
            watch("auto", &["plugin_own"], &[&scratch.path("linked")]).clean().each("new"),
            json!([4])
        );
    }
}

#[test]
fn frames_and_addresses_are_named_by_what_was_mapped_at_the_hit() {
    // With code in the first segment, the loader's first mapping covers the data too.
    let scratch = built("gcc -Wl,-z,noseparate-code");
    let [host, work, other] = ["host", "libwork.so.1", "libother.so.1"].map(|name| scratch.path(name));
    for method in methods() {
        let target = Live::gated(&[&host, &work, "work", &other, "other"]);
        let addr = resolve(&["plugin_zeroed[4000]", "-p", &target.pid()])["addr"].clone();
        let watcher = target.watched(method, &[&format!("mem:{}/8:w", addr.as_str().unwrap())]);
        target.finish();
        let ran = watcher.finish();
        assert_eq!(
            (ran.accessors(), ran.each("symbol")),
            (vec!["work", "other"], json!(["plugin_zeroed+32000", "plugin_zeroed+32000"])),
            "{method}"
        );
    }
}

#[test]
fn an_ifunc_is_found_in_a_static_program_and_its_resolver_can_be_asked_for() {
    if !can_compile("gcc", "-static") || !has_tools(&["/lib/x86_64-linux-gnu/libc.so.6"]) {
        return;
    }
    let program = Recipe("places.c", "-g -static -fno-builtin").build();
    let ran = watch("auto", &["strlen"], &[&program, "strlen"]).clean();
    assert_eq!(ran.all("hit").iter().filter(|hit| functions(hit).get(1) == Some(&"main")).count(), 3);
    assert_eq!(
        watch("auto", &["strlen::resolver"], &[&program, "strlen"]).clean().accessors()[0]
            .replace("_ifunc", ""),
        "strlen"
    );
    assert_has(
        &run(&["resolve", "memcpy", "--exe", "/lib/x86_64-linux-gnu/libc.so.6"]).stderr,
        &["IFUNC", "resolver"],
    );
}

#[test]
fn pythons_large_allocation_shows_sysmalloc_with_its_line() {
    if !has_tools(&["/usr/bin/python3"]) || !has_libc_debug_file() {
        return;
    }
    for method in holding_methods() {
        let ran = watch(method, &["mp_.n_mmaps@libc"], &["/usr/bin/python3", "-c", "x = bytearray(5 << 20)"])
            .clean();
        let frames: Vec<&Json> =
            ran.all("hit").into_iter().flat_map(|hit| hit["stack"].as_array().unwrap()).collect();
        let frame = frames.iter().find(|frame| frame["function"] == "sysmalloc").unwrap();
        assert!(
            frame["file"].as_str().unwrap().ends_with("malloc.c") && frame["line"].as_u64() > Some(0),
            "{frame}"
        );
    }
}

#[test]
fn optind_in_coreutils_is_the_copy_that_getopt_writes() {
    if !has_libc_debug_file() {
        return;
    }
    for (method, spec) in
        methods().into_iter().flat_map(|method| [(method, "optind"), (method, "optind@libc")])
    {
        let ran = watch(method, &[spec], &["ls", "-l", "-d", "/"]).clean();
        assert!(
            ran.all("hit").iter().any(|hit| hit["new"] == 3 && functions(hit)[0].contains("getopt")),
            "{ran:#?}"
        );
    }
}

#[test]
fn stacks_agree_with_gdbs() {
    if !has_tools(&["gdb"]) || !has_libc_debug_file() {
        return;
    }
    let program = STORES_PIE.build();
    let gdb = Run::of(Command::new("gdb").args([
        "-nx",
        "-batch",
        "-ex",
        "handle SIGUSR1 nostop",
        "-ex",
        "break *on_signal",
        "-ex",
        "run",
        "-ex",
        "bt",
        "--args",
        &program,
        "signal",
    ]));
    let locations = gdb.stdout.lines().filter(|line| line.starts_with('#'));
    // gdb adds frames for tail calls, which are not on the stack.
    let theirs: Vec<String> =
        locations.map(|line| line.rsplit(['/', ' ']).next().unwrap().to_owned()).collect();
    let ran = watch("auto", &["on_signal"], &[&program, "signal"]);
    let place = |frame: &Json| {
        frame["file"].as_str().map_or("called>".into(), |file| {
            format!("{}:{}", file.rsplit('/').next().unwrap(), frame["line"])
        })
    };
    let ours: Vec<String> = ran.one("hit")["stack"].as_array().unwrap().iter().map(place).collect();
    let mut remaining = theirs.iter();
    assert!(
        ours.iter().all(|frame| remaining.any(|other| other == frame)) && ours.len() + 1 >= theirs.len(),
        "{ours:?}\n{theirs:?}"
    );
}

const PLUGIN_HOST: Recipe = Recipe("plugin_host.c", "-g");

#[test]
fn a_thread_local_of_a_plugin_is_found_in_every_model_and_only_while_it_is_there() {
    let (scratch, host) = (Scratch::new(), PLUGIN_HOST.build());
    scratch.write("plug.c", "__thread long steps; void step(void) { steps++; }");
    let library = scratch.path("libplug.so");
    for flags in ["", "-mtls-dialect=gnu2", "-ftls-model=initial-exec"] {
        scratch.sh(&format!("gcc -g -shared -fPIC {flags} -o libplug.so plug.c"));
        let ran =
            watch("auto", &["steps@libplug"], &[&host, &library, &library, &format!("apart:{library}")])
                .clean();
        assert_eq!(ran.each("new"), json!([1, 2, 3, 1, 2].repeat(3)), "{flags}: {ran:#?}");
    }
}

#[test]
fn a_library_that_is_overwritten_has_its_new_symbols() {
    let scratch = Scratch::new();
    scratch.write("plug.c", "int before[STEP] = {1}, steps; void step(void) { steps += STEP; }");
    scratch.sh("for n in 1 100; do gcc -g -shared -fPIC -DSTEP=$n -o $n.so plug.c; done; cp 1.so libplug.so");
    let (library, replace) =
        (scratch.path("libplug.so"), format!("!cd {}; cp 100.so libplug.so", scratch.path("")));
    let ran =
        watch("auto", &["steps@libplug"], &[&PLUGIN_HOST.build(), &library, &replace, &library]).clean();
    assert_eq!(ran.each("new"), json!([1, 2, 3, 4, 5, 100, 200, 300, 400, 500]));
}

#[test]
fn the_same_build_under_another_inode_gives_names() {
    let scratch = Scratch::new();
    scratch.write("plug.c", "int steps; void step(void) { steps++; }");
    scratch.write(
        "host.c",
        "#include <stdio.h>\nvoid step(void); int main() { step(); puts(\"ready\"); fflush(0); getchar(); }",
    );
    scratch.sh("gcc -g -shared -fPIC -o libplug.so plug.c; gcc host.c -o host -L. -lplug -Wl,-rpath,$PWD");
    let mut host = std::process::Command::new(scratch.path("host"));
    if is_root() {
        std::os::unix::process::CommandExt::gid(
            std::os::unix::process::CommandExt::uid(&mut host, 65534),
            65534,
        );
    }
    let mut target = Live::start(&mut host);
    target.until("ready");
    scratch.sh("cp libplug.so copy; mv copy libplug.so");
    let ran = Run::of(&mut as_nobody(&scratch, &["resolve", "--json", "steps", "-p", &target.pid()]));
    assert_eq!((&ran.one("resolved")["type_name"], ran.stderr.as_str()), (&json!("int"), ""));
}
