//! A run's private scratch directory.

use crate::common::{Host, World};
use crate::hosts::worlds;

#[test]
fn scratch_is_private_and_leaves_nothing() {
    for world in worlds() {
        let script = r#"cd "${TMPDIR:-/tmp}" && ! test -e left && mkdir -p a/b/c && echo x > a/b/c/d && chmod 0 a/b && echo x > left"#;
        world.sh(&[], script).ok();
        world.sh(&[], script).ok();
        assert_eq!(world.root.join("tmp").read_dir().unwrap().count(), 0);
    }
}

#[test]
fn the_directory_that_stands_in_for_scratch_cannot_be_swapped() {
    let world = World::on(Host::Docker);
    world.file(".git/config", "");
    for swap in ["rmdir /dev/shm", r#"mv "${TMPDIR%/tmp}" moved"#] {
        world.sh(&[], swap).failed_with("Permission denied");
    }
    assert_eq!(
        world.sh(&[], r#"mkdir "$TMPDIR/d" && mv "$TMPDIR/d" d2 && echo moved"#).ok(),
        "moved"
    );
    assert_eq!(world.root.join("tmp").read_dir().unwrap().count(), 0);
}
