//! What only a terminal shows: the prompt, gdb, job control, the live table and progress.

use crate::support::*;

#[test]
fn the_prompt_completes_remembers_and_survives_mistakes_and_ctrl_c() {
    if !has_tools(&["tmux"]) {
        return;
    }
    let terminal = Terminal::start(&format!("$TRIPLINE session -- {} ticking 200000", STORES.build()));
    let enter = |keys: &str, shown: &str| {
        terminal.expect_last("(tripline)");
        terminal.keys(keys);
        terminal.expect(shown);
    };
    enter("tra Tab coun Tab Enter", "watch 1: counter");
    enter("'print nothing' Enter", "no symbol `nothing`");
    enter("'help core' Enter", "write a core file");
    enter("continue Enter", "counter: 1 -> 2");
    terminal.keys("C-c");
    terminal.expect("is stopped");
    enter("'print 6 * 7' Enter", "= 42");
    enter("Up '+ 1' Enter", "= 43");
    enter("backtrace Enter", "nanosleep");
    enter("exit Enter", "none lost");
}

#[test]
fn hits_appear_while_the_user_types() {
    if !has_tools(&["tmux"]) {
        return;
    }
    let mut target = Live::gated(&[&STORES.build(), "ticking", "200000"]);
    let terminal = Terminal::start(&format!("$TRIPLINE session -p {}", target.pid()));
    terminal.expect_last("(tripline)");
    terminal.keys("'trace counter' Enter");
    terminal.expect("watch 1");
    terminal.expect_last("(tripline)");
    terminal.keys("'print cou'");
    target.send("");
    terminal.expect("counter: 1 -> 2");
    terminal.expect_last("(tripline) print cou");
}

#[test]
fn the_user_lands_in_gdb_at_the_hit() {
    if !has_tools(&["tmux", "gdb"]) {
        return;
    }
    let terminal = Terminal::start(&format!(
        "$TRIPLINE watch counter --if new==-5 --on-hit gdb -- {} needle",
        STORES.build()
    ));
    terminal.expect_last("(gdb)");
    terminal.keys("'print counter' Enter bt Enter continue Enter");
    for text in ["$1 = -5", "rogue (", "survived", "exited normally"] {
        terminal.expect(text);
    }
}

#[test]
fn ctrl_z_and_ctrl_c_reach_a_launched_program_as_usual() {
    if !has_tools(&["tmux", "clear"]) {
        return;
    }
    for method in methods() {
        let terminal = Terminal::start(&format!(
            "$TRIPLINE watch counter --method {method} --summary -- {} ticking",
            STORES.build()
        ));
        terminal.expect("per sec");
        terminal.keys("C-z");
        terminal.expect("Stopped");
        // Only a table on the cleared screen shows that the job runs again.
        terminal.keys("clear Enter");
        eventually("the screen is clear", || terminal.screen() == "shell:");
        terminal.keys("'fg; echo status $?' Enter");
        terminal.expect("per sec");
        terminal.keys("C-c");
        terminal.expect("none lost");
        terminal.expect("status 130");
    }
}

#[test]
fn the_live_table_has_each_writer_with_its_count_and_rate() {
    if !has_tools(&["tmux"]) {
        return;
    }
    let terminal =
        Terminal::start(&format!("$TRIPLINE watch counter --summary -- {} ticking", STORES.build()));
    let is_row = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [count, rate, "counter", at, "main"] => {
            at.starts_with("stores.c:")
                && [count, rate].iter().all(|number| number.parse().is_ok_and(|n: u64| n > 0))
        }
        _ => false,
    };
    eventually("the table has a row", || terminal.screen().lines().any(is_row));
    terminal.keys("C-c");
    terminal.expect("none lost");
    assert!(!terminal.screen().contains("per sec"), "the table was left on the screen");
}

#[test]
fn slow_work_shows_a_line_that_goes_away_again() {
    if !has_tools(&["tmux"]) {
        return;
    }
    let scratch = Scratch::new();
    // This client of debuginfod answers only when the test tells it where the file is.
    scratch.write("debuginfod-find", format!("#!/bin/sh\ncat {}\n", scratch.path("answer")));
    scratch.sh("chmod +x debuginfod-find; mkfifo answer log
                gcc -g $SRC/stores.c -o app; objcopy --only-keep-debug app kept; strip app");
    let folder = scratch.path("");
    let terminal = Terminal::start(&format!(
        "cd {folder}; PATH=.:$PATH DEBUGINFOD_URLS=none $TRIPLINE resolve counter --exe app"
    ));
    terminal.expect("asking debuginfod for app... ");
    scratch.sh("echo $PWD/kept >answer");
    terminal.expect("size from DWARF");
    terminal.keys("'$TRIPLINE report log' Enter");
    terminal.expect("reading log... ");
    scratch.sh(&format!("cat {ROOT}/tests/fixtures/schema-1.jsonl >log"));
    terminal.expect("2 hits");
    assert!(!terminal.screen().contains("... "));
}

#[test]
fn each_shell_completes_commands_flags_and_their_values() {
    if !has_tools(&["tmux"]) {
        return;
    }
    let shells = [
        ("bash", "bash --norc", "source <($TRIPLINE completions bash)"),
        ("zsh", "zsh -f", "autoload compinit; compinit -u; source <($TRIPLINE completions zsh)"),
        ("fish", "fish -N", "$TRIPLINE completions fish | source"),
    ];
    for (name, shell, load) in shells.into_iter().filter(|(name, ..)| has_tools(&[name])) {
        let terminal = Terminal::start(&format!("PATH=$(dirname $TRIPLINE):$PATH {shell}"));
        terminal.keys(&format!("'{load}; printf \"%s is set\\n\" {name}' Enter"));
        terminal.expect(&format!("{name} is set"));
        for (typed, completed) in
            [("tripline wat", "tripline watch"), ("--on-h", "watch --on-hit"), (" ki", " kill")]
        {
            terminal.keys(&format!("-- '{typed}' Tab"));
            terminal.expect(completed);
        }
        let script = run(&["completions", name]).stdout;
        assert!(!script.contains("self-test"), "{name} offers an internal command");
    }
}
