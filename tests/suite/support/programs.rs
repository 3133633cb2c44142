//! Compiles the programs under `tests/programs`, once each.

use super::{Run, in_guest, inherited};
use std::collections::HashSet;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A source file and its compiler flags.
#[derive(Clone, Copy)]
pub struct Recipe(pub &'static str, pub &'static str);

pub const STORES: Recipe = Recipe("stores.c", "-g -O1 -no-pie -fno-pie");
pub const STORES_PIE: Recipe = Recipe("stores.c", "-g -O2");
pub const THREADS: Recipe = Recipe("threads.c", "-g -O2");
pub const PLACES: Recipe = Recipe("places.c", "-g -O0 -fno-builtin");
pub const WIDE: Recipe = Recipe("wide.c", "-g -O1 -fno-builtin");
pub const FAILURES: Recipe = Recipe("failures.c", "-g -O2 -fstack-protector-strong");
pub const OBJECTS: Recipe = Recipe("objects.c", "-g -O2");
pub const HUNT: Recipe = Recipe("hunt.c", "-g -O0");
pub const ELUSIVE: Recipe = Recipe("elusive.c", "-g -O0");
pub const OVERFLOW_O0: Recipe = Recipe("overflow.c", "-g -O0");
pub const OVERFLOW_O2: Recipe = Recipe("overflow.c", "-g -O2");

impl Recipe {
    pub fn file_name(self) -> String {
        format!("{}{}", self.0, self.1).replace([' ', '.', '/'], "")
    }

    pub fn compile(self, compiler: &str, output: &Path) {
        let mut words = compiler.split(' ');
        let mut command = Command::new(words.next().unwrap());
        let ran = Run::of(
            command
                .args(words)
                .arg(source(self.0))
                .args(self.1.split(' '))
                .arg("-pthread")
                .arg("-o")
                .arg(output),
        );
        assert_eq!(ran.status, 0, "{ran:#?}");
    }

    /// The path of the program. A guest has no compiler, and finds it built.
    pub fn build(self) -> String {
        // The library may start it, and that does not go through `Live`.
        inherited::reset_process();
        if in_guest() { format!("/programs/{}", self.file_name()) } else { self.build_with("gcc") }
    }

    pub fn build_with(self, compiler: &str) -> String {
        static BUILT: Mutex<Option<HashSet<String>>> = Mutex::new(None);
        let path = format!("{}/{compiler}-{}", env!("CARGO_TARGET_TMPDIR"), self.file_name());
        let mut built = BUILT.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        if !built.get_or_insert_default().contains(&path) {
            // Another test process may be running the same program.
            let fresh = format!("{path}.{}", std::process::id());
            self.compile(compiler, fresh.as_ref());
            if std::fs::read(&fresh).ok() == std::fs::read(&path).ok() {
                std::fs::remove_file(fresh)
            } else {
                std::fs::rename(fresh, &path)
            }
            .unwrap();
            built.get_or_insert_default().insert(path.clone());
        }
        path
    }
}

pub fn source(name: &str) -> String {
    format!("{ROOT}/tests/programs/{name}")
}

/// The number of the line that has the comment `@marker`.
pub fn line_of(name: &str, marker: &str) -> usize {
    let text = std::fs::read_to_string(source(name)).unwrap();
    text.lines().position(|line| line.contains(&format!("/* @{marker} */"))).unwrap() + 1
}
