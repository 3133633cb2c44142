//! The `tripline` command. The work is done in the library; this file only picks the allocator and calls it.

#[global_allocator]
static ALLOCATOR: tripline::CommandLineAllocator = tripline::CommandLineAllocator;

fn main() -> std::process::ExitCode {
    tripline::run_command_line()
}
