//! Uses the library to launch a command, and print each write to a watched place with the function that made it.
//!
//! Run it as `cargo run --example writers -- SPEC COMMAND...`.

use tripline::{Event, Spec, Target, Watcher};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args_os().skip(1);
    let spec = Spec::parse(&arguments.next().ok_or("give a spec and a command")?.to_string_lossy())?;
    for event in Watcher::start(Target::Launch(arguments.collect()), [spec], None) {
        match event? {
            Event::Hit(hit) => {
                let function = hit.frames().first().and_then(|frame| frame.function.as_deref());
                println!(
                    "{} -> {} in {}",
                    hit.old_value(),
                    hit.new_value(),
                    function.unwrap_or("?").escape_debug()
                );
            }
            Event::Summary(summary) => {
                println!("{} reported, {} lost", summary.hits, summary.lost);
                for gap in &summary.gaps {
                    println!("gap: {}", gap.detail.escape_debug());
                }
                if !summary.complete {
                    println!("incomplete: there may have been other writers");
                }
            }
            _ => {}
        }
    }
    Ok(())
}
