//! Checking what a program prints in each tier.

use crate::common::{TIERS, World};

/// Requires that `argv` prints `expected`, and nothing else, in each tier.
#[track_caller]
pub fn prints(flags: &[&str], argv: &[&str], files: &[(&str, &str)], expected: &str) {
    for world in TIERS.map(World::on) {
        files.iter().for_each(|(name, contents)| _ = world.file(name, contents));
        let ran = world.run(flags, argv);
        assert_eq!((ran.ok(), &*ran.stderr), (expected, ""), "{:?}", world.host);
    }
}
