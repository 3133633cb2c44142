//! Keeps one copy of each frame, and gives equal stacks one identity, whichever process they are from.
//!
//! Frames are named once for each address, and stacks share them. The pool holds on to everything until enough has
//! been added, and then sweeps out what nobody else refers to, so that its memory stays proportional to what is in
//! use.

use crate::model::{Frame, Stack};
use rustc_hash::FxHashSet;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// About this many bytes may be added before a sweep.
const SLACK_BYTES: usize = 16 << 20;
/// An estimate of a frame's size, with its strings.
const FRAME_BYTES: usize = 256;

/// A stack that is compared by the addresses of its frames. That is enough, because equal frames of one pool are
/// the same allocation.
struct Pooled(Arc<Stack>);

impl Pooled {
    fn identities(&self) -> impl Iterator<Item = *const Frame> {
        self.0.frames.shared().iter().map(Arc::as_ptr)
    }

    fn bytes(&self) -> usize {
        size_of::<Stack>() + size_of_val(self.0.frames.shared())
    }
}

impl PartialEq for Pooled {
    fn eq(&self, other: &Self) -> bool {
        self.identities().eq(other.identities())
    }
}

impl Eq for Pooled {}

impl Hash for Pooled {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identities().for_each(|frame| frame.hash(state));
    }
}

#[derive(Default)]
pub struct StackPool {
    frames: FxHashSet<Arc<Frame>>,
    stacks: FxHashSet<Pooled>,
    made: u64,
    /// The bytes that the last sweep left.
    kept: usize,
    /// The bytes that have been added since.
    added: usize,
}

impl StackPool {
    /// The pool's copy of `frame`.
    pub fn frame(&mut self, frame: Frame) -> Arc<Frame> {
        if let Some(known) = self.frames.get(&frame) {
            return known.clone();
        }
        let frame = Arc::new(frame);
        self.frames.insert(frame.clone());
        self.grow(FRAME_BYTES);
        frame
    }

    /// The pool's copy of `stack`, whose frames must be from this pool. Its id lasts for as long as anyone holds
    /// it.
    pub fn stack(&mut self, stack: Stack) -> Arc<Stack> {
        let new = Pooled(Arc::new(Stack { id: self.made + 1, ..stack }));
        if let Some(known) = self.stacks.get(&new) {
            return known.0.clone();
        }
        let (stack, bytes) = (new.0.clone(), new.bytes());
        self.made += 1;
        self.stacks.insert(new);
        self.grow(bytes);
        stack
    }

    fn grow(&mut self, bytes: usize) {
        self.added += bytes;
        if self.added > SLACK_BYTES.max(self.kept / 2) {
            self.stacks.retain(|stack| Arc::strong_count(&stack.0) > 1);
            self.frames.retain(|frame| Arc::strong_count(frame) > 1);
            self.kept =
                self.stacks.iter().map(Pooled::bytes).sum::<usize>() + self.frames.len() * FRAME_BYTES;
            self.added = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stack_at(pool: &mut StackPool, addresses: &[u64]) -> Arc<Stack> {
        let frames: Vec<_> =
            addresses.iter().map(|&addr| pool.frame(Frame { addr, ..Frame::default() })).collect();
        pool.stack(Stack { frames: frames.into(), ..Stack::default() })
    }

    #[test]
    fn different_stacks_share_their_common_frames() {
        let mut pool = StackPool::default();
        let [first, second] = [[1, 9], [2, 9]].map(|addresses| stack_at(&mut pool, &addresses));
        assert_ne!(first.id, second.id);
        assert!(Arc::ptr_eq(&first.frames.shared()[1], &second.frames.shared()[1]));
        assert_eq!(second.frames.as_slice().iter().map(|frame| frame.addr).collect::<Vec<_>>(), [2, 9]);
    }

    #[test]
    fn a_stack_in_use_keeps_its_identity_while_others_are_dropped() {
        let (mut pool, room) = (StackPool::default(), SLACK_BYTES / FRAME_BYTES);
        let held = stack_at(&mut pool, &[1, 2]);
        for addr in 0..2 * room as u64 {
            stack_at(&mut pool, &[addr]);
        }
        assert!(pool.stacks.len().max(pool.frames.len()) < room);
        assert_eq!(stack_at(&mut pool, &[1, 2]).id, held.id);
    }
}
