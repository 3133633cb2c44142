//! A vector's spare room is taken for larger than it is, and the next vector's strings are overwritten.
use std::hint::black_box;

#[inline(never)]
fn pad(bytes: &mut Vec<u8>, count: usize) {
    unsafe { std::ptr::write_bytes(bytes.as_mut_ptr().add(bytes.len()), b'.', count) }; /* @culprit */
}

#[inline(never)]
fn initials(names: &[&str]) -> u32 {
    names.iter().map(|name| u32::from(name.as_bytes()[0])).sum()
}

fn main() {
    let mut line = black_box(Vec::with_capacity(3000));
    let names = black_box(vec!["left"; 200]);
    pad(&mut line, black_box(3100));
    std::process::exit(initials(black_box(&names)) as i32);
}
