//! A raw copy is given the source's length, and runs over a vector's header.
use std::hint::black_box;

#[repr(C)]
struct Packet {
    tag: [u8; 8],
    body: Vec<u32>,
}

#[inline(never)]
fn set_tag(packet: &mut Packet, tag: &str) {
    unsafe { std::ptr::copy_nonoverlapping(tag.as_ptr(), packet.tag.as_mut_ptr(), tag.len()) }; /* @culprit */
}

#[inline(never)]
fn first_word(packet: &Packet) -> u32 {
    packet.body[0]
}

fn main() {
    let mut packet = Box::new(Packet { tag: [0; 8], body: vec![1, 2, 3] });
    for tag in ["ping", "a tag that is much too long"] {
        set_tag(&mut packet, black_box(tag));
        println!("{}", first_word(black_box(&packet)));
    }
}
