//! An unchecked index runs past an array, over the pointer of a box.

#[repr(C)]
struct Stats {
    buckets: [u64; 4],
    total: Box<u64>,
}

#[inline(never)]
fn record(stats: &mut Stats, index: usize, value: u64) {
    unsafe { *stats.buckets.as_mut_ptr().add(index) = value }; /* @culprit */
}

#[inline(never)]
fn total(stats: &Stats) -> u64 {
    *stats.total + 1
}

fn main() {
    let mut stats = Stats { buckets: [0; 4], total: Box::new(0) };
    for index in 0..=std::hint::black_box(4) {
        record(&mut stats, index, 4096 + index as u64 * 8);
    }
    println!("{}", total(std::hint::black_box(&stats)));
}
