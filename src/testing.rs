//! What unit tests share.

use proptest::test_runner::{Config as ProptestConfig, RngSeed};

/// The same cases at every run. `PROPTEST_CASES` asks for more of them.
pub fn seeded() -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(1000, |cases| cases.parse().unwrap());
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Compiles C to a program with debug information, which exists while `read` runs.
pub fn with_compiled<T>(source: &str, read: impl FnOnce(&std::path::Path) -> T) -> T {
    let name = format!("tripline-unit-{}-{:?}", std::process::id(), std::thread::current().id());
    let folder = std::env::temp_dir().join(name);
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("app.c"), source).unwrap();
    let mut compiler = std::process::Command::new("cc");
    let output = compiler.args(["-g", "-O0", "app.c", "-o", "app"]).current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let result = read(&folder.join("app"));
    std::fs::remove_dir_all(folder).unwrap();
    result
}

/// Says aloud that something cannot be tested here. In CI that is a failure.
pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "cannot skip in CI: {why}");
    let line = format!("SKIPPED in {}: {why}\n", std::thread::current().name().unwrap_or("a test"));
    // The test harness hides what `eprintln` writes.
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
}
