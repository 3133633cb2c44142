use std::sync::atomic::Ordering::SeqCst;

mod state {
    use std::sync::atomic::{AtomicBool, AtomicU64};

    #[allow(dead_code)]
    pub enum Phase {
        Idle,
        Running(u32),
    }

    pub static COUNTER: AtomicU64 = AtomicU64::new(1);
    pub static READY: AtomicBool = AtomicBool::new(false);
    pub static mut SIZES: Vec<u16> = Vec::new();
    pub static mut PHASE: Phase = Phase::Idle;
}

thread_local! {
    static DEPTH: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
}

#[inline(never)]
fn advance() {
    DEPTH.with(|depth| std::hint::black_box(depth).set(2));
    let sizes = std::hint::black_box(unsafe { &mut *&raw mut state::SIZES });
    *sizes = vec![0; 4];
    std::hint::black_box(sizes)[3] = 7;
    state::COUNTER.fetch_add(4, SeqCst);
    state::READY.store(true, SeqCst);
    unsafe { (&raw mut state::PHASE).write_volatile(state::Phase::Running(9)) };
}

fn main() {
    advance();
    std::hint::black_box((&state::COUNTER, &state::READY));
}
