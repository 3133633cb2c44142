//! A count is copied by the index of a word and not of an entry, and lands on a reference.
use std::hint::black_box;

#[repr(C)]
struct Entry {
    uses: u64,
    name: &'static u64,
}

#[inline(never)]
fn promote(entries: &mut [Entry], from: usize) {
    let words = entries.as_mut_ptr().cast::<u64>();
    let uses = unsafe { *words };
    unsafe { *words.add(from) = uses }; /* @culprit */
}

#[inline(never)]
fn sum(entries: &[Entry]) -> u64 {
    entries.iter().map(|entry| entry.uses * *entry.name).sum()
}

fn main() {
    let mut entries: Vec<Entry> = (0..6).map(|uses| Entry { uses: uses + 9, name: &7 }).collect();
    promote(black_box(&mut entries), black_box(3));
    println!("{}", sum(black_box(&entries)));
}
