//! A first launch in a home searches `PATH` and copies `/etc`, which takes as long as ten others.
//! So each world starts with what one such launch has found.

use super::{STOCKADE, SYSTEM_PATH};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const CACHE: &str = ".cache/stockade";

static WARM: LazyLock<PathBuf> = LazyLock::new(|| {
    let user = rustix::process::geteuid().as_raw();
    let home = std::env::temp_dir().join(format!("stockade-warm-home-{user}"));
    for dir in [home.join("project"), home.join(CACHE).join("etc")] {
        std::fs::create_dir_all(dir).unwrap();
    }
    let mut launch = Command::new(STOCKADE);
    launch.env_clear().env("HOME", &home).env("PATH", SYSTEM_PATH);
    launch.current_dir(home.join("project")).args(["run", "--", "true"]).output().unwrap();
    home.join(CACHE)
});

pub fn warm(home: &Path) {
    let cache = home.join(CACHE);
    std::fs::create_dir_all(&cache).unwrap();
    std::os::unix::fs::symlink(WARM.join("etc"), cache.join("etc")).unwrap();
    for entry in WARM.read_dir().unwrap().flatten().filter(|it| it.path().is_file()) {
        // Another test's launch may be renaming it.
        let _ = std::fs::copy(entry.path(), cache.join(entry.file_name()));
    }
}
