//! Debug information wherever it is put, and files that are wrong or damaged.

use crate::support::*;
use std::process::Command;

const BUILD: &str = "gcc -g -O1 $SRC/stores.c -o app";
const SPLIT: &str = "objcopy --only-keep-debug app app.debug; strip app";

#[track_caller]
fn assert_full_detail(ran: &Run) {
    let hit = ran.one("hit");
    assert_eq!((&hit["new"], functions(hit)), (&json!(3), vec!["main"]), "{ran:#?}");
    assert!(hit["stack"][0]["line"].as_u64() > Some(0), "{ran:#?}");
    if has_perf("a run without warnings") {
        assert!(ran.all("warning").is_empty(), "{ran:#?}");
    }
}

fn watch_member(scratch: &Scratch, options: &[&str]) -> Run {
    watch("auto", &[&["state.rows[1].len"], options].concat(), &[&scratch.path("app"), "members"])
}

#[test]
fn every_way_to_store_debug_information_is_read() {
    let recipes = [
        format!("{BUILD} -gz=zlib"),
        format!("{BUILD}; objcopy --compress-debug-sections=zstd app"),
        format!("{BUILD} -flto -O2"),
        format!("{BUILD} -gsplit-dwarf"),
        format!("{BUILD} -gsplit-dwarf -gdwarf-4; dwp -e app; rm *.dwo"),
        "clang -g -O1 -gsplit-dwarf -c $SRC/stores.c; clang stores.o -o app; llvm-dwp -e app -o app.dwp; rm *.dwo".into(),
        "clang -g -O2 -flto -fuse-ld=lld $SRC/stores.c -o app".into(),
        format!("{BUILD}; {SPLIT}; objcopy --add-gnu-debuglink=app.debug app"),
        format!("{BUILD} -Wl,--build-id=none; {SPLIT}; objcopy --add-gnu-debuglink=app.debug app; mkdir .debug; mv app.debug .debug"),
        format!("{BUILD} -Wl,--build-id=0xabcdef01; {SPLIT}; mkdir -p dbg/.build-id/ab; mv app.debug dbg/.build-id/ab/cdef01.debug"),
        format!("{BUILD}; cp app twin; dwz -m common.debug app twin"),
    ];
    for recipe in recipes {
        let is_optional = |word: &&str| ["clang", "dwp", "llvm-dwp", "dwz"].contains(word);
        let tools: Vec<&str> = recipe.split(' ').filter(is_optional).collect();
        if !has_tools(&tools) || recipe.contains("=lld") && !can_compile("clang", "-fuse-ld=lld") {
            continue;
        }
        let scratch = Scratch::new();
        scratch.sh(&format!("mkdir dbg; {recipe}"));
        println!("{recipe}");
        assert_full_detail(&watch_member(&scratch, &["--debug-dir", &scratch.path("dbg")]));
    }
}

#[test]
fn mini_debug_info_gives_names_and_sizes() {
    if !has_tools(&["xz"]) {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh(&format!("{BUILD}; objcopy --only-keep-debug app mini; strip -g mini; xz mini; strip app; objcopy --add-section .gnu_debugdata=mini.xz app"));
    let ran = watch("auto", &["counter"], &[&scratch.path("app"), "deep"]).clean();
    assert_eq!((ran.accessors(), &ran.one("armed")["size_source"]), (vec!["deep"], &json!("elf")));
}

#[test]
fn a_wrong_or_missing_file_is_named_and_not_used() {
    let cases = [
        (
            format!(
                "{BUILD} -O0; objcopy --only-keep-debug app app.debug; {BUILD}; strip -g app; objcopy --add-gnu-debuglink=app.debug app"
            ),
            "app.debug is not used",
        ),
        (format!("{BUILD} -gsplit-dwarf; rm *.dwo"), "stores.dwo"),
    ];
    for (recipe, warning) in cases {
        let scratch = Scratch::new();
        scratch.sh(&recipe);
        let ran = watch("auto", &["counter"], &[&scratch.path("app"), "count"]).clean();
        assert_eq!((&ran.one("armed")["size_source"], ran.all("hit").len()), (&json!("elf"), 3));
        assert_has(&ran.stderr, &[warning]);
    }
}

#[test]
fn debuginfod_is_asked_only_when_configured() {
    if !has_tools(&["python3", "debuginfod-find"]) {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh(&format!("{BUILD} -Wl,--build-id=0xabcdef02; {SPLIT}; mkdir -p www/buildid/abcdef02; mv app.debug www/buildid/abcdef02/debuginfo"));
    let mut server = Live::start(Command::new("python3").args([
        "-um",
        "http.server",
        "0",
        "-b",
        "127.0.0.1",
        "-d",
        &scratch.path("www"),
    ]));
    let url = server.until("http://").split(['(', ')']).nth(1).unwrap().to_owned();
    watch("auto", &["counter"], &[&scratch.path("app")]).refused(&["stripped"]);
    let mut configured = tripline(&["watch"]);
    configured
        .env("DEBUGINFOD_URLS", url)
        .env("DEBUGINFOD_CACHE_PATH", scratch.path("cache"))
        .env("no_proxy", "127.0.0.1");
    assert_full_detail(&launch(configured, &["state.rows[1].len"], &[&scratch.path("app"), "members"]));
}

#[test]
fn a_deleted_binary_is_still_read() {
    let scratch = Scratch::new();
    scratch.sh(BUILD);
    let target = Live::gated(&[&scratch.path("app"), "members"]);
    scratch.sh("rm app; cp /bin/true app");
    let watcher = target.watched("auto", &["state.rows[1].len"]);
    target.finish();
    assert_full_detail(&watcher.finish());
}

#[test]
fn a_process_in_a_container_is_read_through_its_own_root() {
    if !has_root("a container")
        || !has_feature("namespaces", "unshare --mount --pid --fork chroot / true")
        || !can_compile("gcc", "-static")
    {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh(&format!("{BUILD} -static -Wl,--build-id=0xabcdef03; {SPLIT}; mkdir -p usr/lib/debug/.build-id/ab; mv app.debug usr/lib/debug/.build-id/ab/cdef03.debug"));
    // The source path leads out of the root, and must not be followed there.
    scratch.sh("mkdir -p ./$SRC; ln -s ../../../../../../../../../$SRC/stores.c ./$SRC/stores.c");
    for method in methods() {
        let target = Live::gated(&[
            "unshare",
            "--mount",
            "--pid",
            "--fork",
            "--kill-child",
            "chroot",
            &scratch.path(""),
            "/app",
            "members",
        ]);
        let inner = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", target.pid())).unwrap();
        let mut watcher = Live::start(&mut tripline(&[
            "watch",
            "state.rows[1].len@stores.c",
            "--method",
            method,
            "-p",
            inner.trim(),
        ]));
        watcher.until("watch 1");
        target.finish();
        let text = watcher.finish().stdout;
        assert_has(&text, &["0 -> 3", "stores.c:", &format!("thread {}", inner.trim())]);
        assert!(!text.contains("SCENE"), "{text}");
    }
}

#[test]
fn a_pipe_in_place_of_a_debug_or_source_file_does_not_block() {
    let scratch = Scratch::new();
    scratch.sh("cp $SRC/stores.c $SRC/common.h .; gcc -g -gsplit-dwarf stores.c -o app; rm stores.c; mkfifo stores.c app.dwp");
    assert_full_detail(&watch_member(&scratch, &[]));
}

#[test]
fn damaged_files_never_panic_or_hang() {
    let (scratch, mut random) = (Scratch::new(), Random(1));
    let by_clang =
        has_tools(&["clang"]).then(|| Recipe("stores.c", "-g -gdwarf-5 -O0 -no-pie").build_with("clang"));
    for program in [STORES.build()].into_iter().chain(by_clang) {
        let whole = std::fs::read(&program).unwrap();
        for round in 0..150 {
            let mut bytes = whole.clone();
            for _ in 0..=random.below(60) {
                // The headers are at the front; debug information and tables are in the last third.
                let at = if round % 4 == 0 {
                    random.below(1024)
                } else {
                    whole.len() - 1 - random.below(whole.len() / 2)
                };
                bytes[at] = [0, 0xff, 0x7f, random.next() as u8][random.below(4)];
            }
            bytes.truncate(if round % 10 == 9 { random.below(whole.len()) } else { whole.len() });
            let specs = [
                "state.rows[1].len",
                "flags.level",
                "color if new == BLUE",
                "stores.c:30",
                "deep::depth",
                "touched",
                "buffer",
            ];
            let ran = run(&[&["resolve", "--exe", &scratch.write("damaged", bytes)], &specs[..]].concat());
            assert!(
                [0, 125].contains(&ran.status) && !ran.stderr.contains("panicked"),
                "round {round}: {ran:#?}"
            );
        }
    }
}

#[test]
fn files_of_other_architectures_resolve_on_any_host() {
    if !has_tools(&["aarch64-linux-gnu-gcc", "arm-linux-gnueabihf-as"]) {
        return;
    }
    let arm64 = Recipe("stores.c", "-g -O1").build_with("aarch64-linux-gnu-gcc");
    let packed = resolve(&["packed.middle", "--exe", &arm64]);
    assert_eq!((&packed["len"], packed["slots"].as_array().unwrap().len()), (&json!(4), 1));
    let scratch = Scratch::new();
    scratch.write("thumb.s", ".syntax unified\n.thumb\n.global _start\n.thumb_func\n_start: bx lr\n.align 2\n.word 1\n.data\ntable: .word 1, 2, 3\nafter: .word 4\n");
    scratch.sh(
        "arm-linux-gnueabihf-as thumb.s -o thumb.o; arm-linux-gnueabihf-ld -Ttext=0x8000 thumb.o -o thumb",
    );
    assert_eq!(resolve(&["_start", "--exe", &scratch.path("thumb")])["addr"], "0x8000");
    assert_eq!(resolve(&["table", "--exe", &scratch.path("thumb")])["len"], 12);
    let listed = run(&["symbols", "--exe", &scratch.path("thumb")]).stdout;
    assert!(listed.contains("table") && !listed.contains('$'), "{listed}");
}

#[test]
fn a_static_without_a_symbol_is_found_through_dwarf() {
    let scratch = Scratch::new();
    scratch.sh("gcc -g -Wl,-x $SRC/twin_a.c $SRC/twin_b.c -o twins");
    let ran = watch("auto", &["count@twin_b.c"], &[&scratch.path("twins")]).clean();
    assert_eq!((ran.each("new"), &ran.one("armed")["len"]), (json!([2]), &json!(8)));
}
