//! A real terminal, by way of tmux.

use super::{Scratch, eventually};

pub struct Terminal(Scratch);

impl Terminal {
    pub fn start(command: &str) -> Self {
        let scratch = Scratch::new();
        scratch.sh("SHELL=/bin/sh HOME=$PWD XDG_STATE_HOME=$PWD tmux -S socket -f /dev/null new-session -d -x 200 -y 150 'PS1=shell: bash --norc'");
        let terminal = Self(scratch);
        terminal.expect("shell:");
        terminal.keys(&format!("'{command}' Enter"));
        terminal
    }

    pub fn keys(&self, keys: &str) {
        self.0.sh(&format!("tmux -S socket send-keys {keys}"));
    }

    pub fn screen(&self) -> String {
        self.0.sh("tmux -S socket capture-pane -p").trim_end().to_owned()
    }

    #[track_caller]
    pub fn expect(&self, text: &str) {
        eventually(&format!("the terminal shows `{text}`"), || self.screen().contains(text));
    }

    #[track_caller]
    pub fn expect_last(&self, text: &str) {
        eventually(&format!("the terminal ends with `{text}`"), || self.screen().ends_with(text));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        println!("{}", self.screen());
        self.0.sh("tmux -S socket kill-server");
    }
}
