//! Enums with unusual tags, and a local of the program's own `main`.
#![allow(static_mut_refs, dead_code)]

#[repr(i8)]
enum Signed {
    Below(u8) = -1,
    Above(u8) = 1,
}

static mut SIGNED: Signed = Signed::Above(0);
static mut WIDE: Option<u128> = None;
static mut TITLE: String = String::new();

#[inline(never)]
fn fill(row: &mut [u32; 4]) {
    row[2] = 8;
}

fn main() {
    let mut steps = 1u64;
    steps += std::hint::black_box(steps);
    fill(&mut [0; 4]);
    unsafe {
        SIGNED = Signed::Below(7);
        WIDE = Some(5);
        TITLE = String::from("abc");
        TITLE.as_bytes_mut()[1] = b'x';
    }
    std::hint::black_box(steps);
}
