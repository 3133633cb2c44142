//! A raw pointer outlives its box, whose block is a node of a list by then.
use std::hint::black_box;

#[repr(C)]
struct Node {
    next: Option<Box<Node>>,
    value: u64,
}

#[inline(never)]
fn mark(flags: *mut [u64; 2]) {
    unsafe { (*flags)[0] = 0x5150 }; /* @culprit */
}

#[inline(never)]
fn sum(mut node: Option<&Node>) -> u64 {
    let mut total = 0;
    while let Some(this) = node {
        total += this.value;
        node = this.next.as_deref();
    }
    total
}

fn main() {
    let mut flags = Box::new([0u64; 2]);
    let stale = black_box(&raw mut *flags);
    drop(flags);
    let list = (0..4).fold(None, |next, value| Some(Box::new(Node { next, value })));
    mark(stale);
    println!("{}", sum(black_box(list.as_deref())));
}
