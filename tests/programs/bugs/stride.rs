//! A pointer is advanced by bytes where it counts elements, and lands on a trait object's table.
use std::hint::black_box;

#[repr(C)]
struct Mixer {
    gains: [u64; 7],
    filter: Box<dyn Fn(u64) -> u64>,
}

#[inline(never)]
fn set_gain(mixer: &mut Mixer, channel: usize, gain: u64) {
    unsafe { *mixer.gains.as_mut_ptr().add(channel * size_of::<u64>()) = gain }; /* @culprit */
}

#[inline(never)]
fn play(mixer: &Mixer) -> u64 {
    (mixer.filter)(mixer.gains[0]) + 1
}

fn main() {
    let bias = black_box(2);
    let mut mixer = Box::new(Mixer { gains: [1; 7], filter: Box::new(move |level| level + bias) });
    for channel in 0..2 {
        set_gain(black_box(&mut mixer), black_box(channel), 80);
        println!("{}", play(black_box(&mixer)));
    }
}
