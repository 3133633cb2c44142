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
    pub static mut PHASE: Phase = Phase::Idle;
}

#[inline(never)]
fn advance() {
    state::COUNTER.fetch_add(4, SeqCst);
    state::READY.store(true, SeqCst);
    unsafe { (&raw mut state::PHASE).write_volatile(state::Phase::Running(9)) };
}

fn main() {
    advance();
    std::hint::black_box((&state::COUNTER, &state::READY));
}
