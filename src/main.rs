//! The `tripline` command.

#[global_allocator]
static ALLOCATOR: tripline::CommandLineAllocator = tripline::CommandLineAllocator;

fn main() -> std::process::ExitCode {
    tripline::run_command_line()
}
