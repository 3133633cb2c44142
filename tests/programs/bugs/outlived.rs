//! A raw pointer is read after its box was dropped, and its block is a string's by then.
use std::hint::black_box;

#[repr(C)]
struct Entry {
    tag: [u8; 8],
    hits: &'static u64,
}

#[inline(never)]
fn hits(entry: *const Entry) -> u64 {
    unsafe { *(*entry).hits }
}

fn main() {
    let entry = Box::new(Entry { tag: [0; 8], hits: &7 });
    let stale = black_box(&raw const *entry);
    drop(entry); /* @culprit */
    let text = black_box(String::from(black_box("sixteen letters!")));
    std::process::exit((hits(stale) + text.len() as u64) as i32);
}
