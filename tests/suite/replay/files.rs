//! The file of a recording: where it goes, what it needs, and what happens if it is cut, damaged or foreign.

use super::*;
use std::os::unix::fs::PermissionsExt;

const FROZEN: &str = "recording-1.rec";
/// The length of the signature and the version, and that of a block's frame.
const START_LEN: usize = 16;
const FRAME_LEN: usize = 20;
const ENTRIES: u32 = 2;

/// A recording with the plain bytes of each block changed by `change`, and its frames made to fit.
fn rewritten(recording: &[u8], mut change: impl FnMut(u32, &mut Vec<u8>)) -> Vec<u8> {
    let (start, mut rest) = recording.split_at(START_LEN);
    let mut result = start.to_vec();
    while !rest.is_empty() {
        let [kind, stored_len, plain_len] =
            std::array::from_fn(|index| u32::from_le_bytes(rest.as_chunks().0[index]));
        let stored;
        (stored, rest) = rest[FRAME_LEN..].split_at(stored_len as usize);
        let mut plain = lz4_flex::block::decompress(stored, plain_len as usize).unwrap();
        change(kind, &mut plain);
        let stored = lz4_flex::block::compress(&plain);
        let frame = [kind, stored.len() as u32, plain.len() as u32, crc32fast::hash(&stored)]
            .map(u32::to_le_bytes)
            .concat();
        result.extend([&frame[..], &crc32fast::hash(&frame).to_le_bytes(), &stored].concat());
    }
    result
}

fn frozen() -> Vec<u8> {
    std::fs::read(format!("{ROOT}/tests/fixtures/{FROZEN}")).unwrap()
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_frozen_recording_replays_with_its_hits() {
    let ran = replay(&format!("{ROOT}/tests/fixtures/{FROZEN}"), &["watch", "value", "bytes"]);
    assert_eq!((ran.status, &ran.one("summary")["complete"]), (7, &json!(true)), "{ran:#?}");
    let values =
        ["b601000000000000", "0a00000000000000", "07d8c969855536cb", "32121e0000000000", "7977750000000000"];
    assert_eq!(ran.each("new_bytes"), json!(values));
}

#[test]
fn one_changed_result_or_input_byte_is_caught() {
    let scratch = Scratch::new();
    scratch.sh(&format!("echo MARKER! | $TRIPLINE record -- {} seeks", RECORDED.build()));
    let original = std::fs::read(scratch.path("tripline.rec")).unwrap();
    // The result of `lseek` is stored as a zigzag varint. The input is never used, so only a hash of memory has it.
    for (marker, how) in
        [(&b"\x04\xf0\xd9\xa2\xa3\x02"[..], "when recorded"), (b"MARKER!", "has other contents")]
    {
        let changed = rewritten(&original, |kind, plain| {
            if let Some(at) = memchr::memmem::find(plain, marker).filter(|_| kind == ENTRIES) {
                plain[at + 3] ^= 1;
            }
        });
        let ran = replay(&scratch.write("changed", changed), &["watch", "early"]);
        assert_eq!(ran.status, 125, "{ran:#?}");
        assert_has(
            ran.one("error")["message"].as_str().unwrap(),
            &["differs from its recording", "in thread", how],
        );
    }
    replay(&scratch.write("same", rewritten(&original, |_, _| ())), &["watch", "early"]).clean();
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_recording_with_any_bytes_changed_ends_in_a_replay_or_an_error() {
    let (scratch, mut random, original) = (Scratch::new(), Random(25), frozen());
    for case in 0..repeats("TRIPLINE_MUTATIONS", 60) {
        let changed = rewritten(&original, |kind, plain| {
            for _ in 0..random.below(if kind == ENTRIES { 4 } else { 2 }) {
                let (at, byte) = (random.below(plain.len()), random.next() as u8);
                plain[at] = random.pick(&[0, 1, 0x7f, 0xff, byte]);
            }
        });
        let ran = replay(&scratch.write("changed", changed), &["session", "-e", "continue 300ms"]);
        assert!([0, 125].contains(&ran.status) && !ran.stderr.contains("panicked"), "case {case}: {ran:#?}");
    }
}

#[test]
fn a_cut_recording_replays_up_to_the_cut_and_says_so() {
    let recording = Recording::of_scene(&["syscalls", "20000"]);
    let whole = std::fs::read(recording.path()).unwrap();
    for len in [whole.len() / 2, whole.len() - 1] {
        let ran = replay(&recording.scratch.write("cut", &whole[..len]), &["watch", "result"]);
        assert_has(replay_gap(&ran), &["cut short"]);
        assert_eq!(ran.all("hit").len(), usize::from(len > whole.len() / 2));
    }
}

#[test]
fn a_full_disk_ends_the_recording_and_not_the_program() {
    let scratch = Scratch::new();
    let script = format!(
        "ulimit -f 100; $TRIPLINE record -- {} syscalls 200000 2>&1 || echo status $?",
        RECORDED.build()
    );
    assert_has(&scratch.sh(&script), &["cannot write the recording", "ended with status 0", "status 125"]);
    assert_has(replay_gap(&replay(&scratch.path("tripline.rec"), &["watch", "result"])), &["cut short"]);
}

#[test]
fn a_damaged_or_foreign_file_gets_a_clear_error() {
    let (scratch, whole) = (Scratch::new(), frozen());
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    let newer = [&whole[..12], &[2, 0, 0, 0], &whole[16..]].concat();
    let log = std::fs::read(format!("{ROOT}/tests/fixtures/schema-1.jsonl")).unwrap();
    for (bytes, message) in [
        (&flipped[..], if cfg!(target_arch = "x86_64") { "is damaged" } else { "another architecture" }),
        (&newer, "format version 2"),
        (&log, "`tripline report`"),
        (b"\x1f\x8b\x08", "unpack it"),
        (b"", "ends before its program begins"),
    ] {
        run(&["watch", "value", "--replay", &scratch.write("file", bytes)]).refused(&[message]);
    }
    run(&["why", "--replay", &scratch.path("missing")]).refused(&["cannot read the recording"]);
}

#[test]
fn a_changed_program_is_named_unless_it_was_packed() {
    let scratch = Scratch::new();
    scratch.sh(&format!(
        "cp {} program; $TRIPLINE record -o plain -- ./program steps
        $TRIPLINE record --pack -o packed -- ./program steps
        cp /bin/true program",
        RECORDED.build()
    ));
    run(&["watch", "counter", "--replay", &scratch.path("plain")]).refused(&[
        &scratch.path("program"),
        "has changed",
        "--pack",
    ]);
    let packed = replay(&scratch.path("packed"), &["watch", "counter"]).clean();
    assert_eq!(packed.accessors(), ["step"; 3]);
}

#[test]
fn a_recording_is_its_owners_alone_and_replaces_only_what_was_asked() {
    let scratch = Scratch::new();
    let mode = |name| std::fs::metadata(scratch.path(name)).unwrap().permissions().mode() & 0o777;
    scratch.sh("echo notes >tripline.rec; echo old >named; echo input >input");
    Run::of(&mut record(&scratch, &[], &["true"])).refused(&["is not a recording", "-o"]);
    Run::of(&mut record(&scratch, &["-o", "input"], &["cat", "input"])).refused(&["would destroy"]);
    assert_eq!(Run::of(&mut record(&scratch, &["-o", "named"], &["./missing"])).status, 127);
    assert_eq!(scratch.sh("cat *"), "input\nold\nnotes\n");
    scratch.sh("rm tripline.rec; $TRIPLINE record -- true; $TRIPLINE record -- true");
    scratch.sh("$TRIPLINE record -o named -- true");
    assert_eq!((mode("tripline.rec"), mode("named")), (0o600, 0o600));
    run(&["watch", "optind", "--replay", &scratch.path("named"), "-o", &scratch.path("named")])
        .refused(&["the recording"]);
}
