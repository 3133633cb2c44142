//! The `tripline` command.

fn main() -> std::process::ExitCode {
    tripline::run_command_line()
}
