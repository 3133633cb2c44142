//! Lets the engine end, or take over, the live run that the replay follows.

use super::Replay;
use crate::model::Pid;
use crate::target::{Following, LiveEnd};
use std::time::Duration;

impl Following for Replay {
    fn running_command(&self) -> Option<Pid> {
        self.live.as_ref()?.running_command()
    }

    fn since_signal(&self, signal: i32) -> Option<Duration> {
        self.live.as_ref()?.since_signal(signal)
    }

    fn is_behind(&self) -> bool {
        !self.is_over && !self.replayer.world.threads.is_empty()
    }

    fn has_given_up(&self) -> bool {
        self.has_given_up
    }

    fn stop_recording(&mut self) {
        self.live.iter_mut().for_each(|live| live.stop_recording(false));
    }

    fn finish(&mut self, at_once: bool) -> Option<LiveEnd> {
        self.replayer.unpin();
        Some(self.live.take()?.finish(at_once))
    }
}
