//! What the `pages` backend reports to its caller, which must act on each item in order.

use super::write::PageWrite;
use crate::model::{AddrRange, Error, Instance, Remark, SpaceId};
use std::rc::Rc;

pub enum News {
    /// A write to protected pages. It may or may not have touched watched bytes.
    Write(Box<PageWrite>),
    /// The instance's pages cannot stay protected, for this reason. The caller must remove the instance
    /// before it releases a thread.
    Unsafe(Rc<Instance>, Error),
    /// The instance's memory was "unmapped" or "mapped over".
    Memory(Rc<Instance>, &'static str),
    /// The instance's memory was mapped a while before it was protected.
    Late(Rc<Instance>),
    /// Some writes to the instance were not seen one by one, for this cause.
    Missed(Rc<Instance>, &'static str),
    /// A syscall of the program needs the mappings in this range unregistered. Once their instances are
    /// removed, the caller must call [`hand_back`](super::Pages::hand_back).
    HandBack(SpaceId, AddrRange),
    Remark(Remark),
}

impl News {
    /// Reports a write whose thread is not known, after a gap for each instance that watches any of `bytes`.
    pub(super) fn unattributed(write: PageWrite, bytes: &[AddrRange], cause: &'static str) -> Vec<Self> {
        let touched =
            write.instances.iter().filter(|instance| bytes.iter().any(|&run| instance.watches_any(run)));
        let mut news: Vec<Self> = touched.map(|instance| Self::Missed(instance.clone(), cause)).collect();
        news.push(Self::Write(write.into()));
        news
    }
}
