//! Protected paths cannot be changed.

use crate::common::{self, World};
use crate::hosts::{read_only, worlds};

#[test]
fn closing_a_directory_does_not_free_the_hooks_in_it() {
    let world = World::new();
    world.file(".git/config", "[core]\nhooksPath = .husky/_\n");
    world.file(".husky/_/pre-commit", "kept");
    let script = "chmod 755 .husky && echo changed > .husky/_/pre-commit";
    world.set_up("chmod 0 .husky");
    // Root can see past the directory, and so protects what is in it. Anyone else is refused.
    match world.sh(&[], script) {
        ran if common::is_root() => {
            ran.failed_with(world.by_tier("Read-only file system", "not permitted"))
        }
        ran => ran.refused(125, "Permission denied"),
    }
    assert_eq!(
        world.set_up(&format!("chmod 755 .husky; cat .husky/_/pre-commit; {script}")),
        "kept"
    );
}

#[test]
fn a_protected_path_cannot_be_altered_nor_moved_away() {
    for world in worlds() {
        let flags = ["--protect", "a/b/kept"];
        let moved = world.by_tier("EBUSY", "EACCES");
        for (words, error) in [
            (&["write", "a/b/kept/file"][..], read_only(&world)),
            (&["write", "a/b/kept/new"], read_only(&world)),
            (&["remove", "a/b/kept/file"], read_only(&world)),
            (&["link", "a/b/kept/file", "a/alias"], world.by_tier("EXDEV", "EACCES")),
            (&["rename", "a/b/kept", "a/b/other"], moved),
            (&["rename", "a/b", "a/other"], moved),
            (&["rename", "a", "other"], moved),
        ] {
            world.set_up("rm -rf a other; mkdir -p a/b/kept; echo x > a/b/kept/file");
            world.denies(&flags, words, error);
        }
        // All around it is as writable as ever.
        world.set_up("mkdir -p a/b/kept");
        world
            .sh(
                &flags,
                "echo x > top && mkdir a/new && mv top a/b/ && ln a/b/top a/new/y && rm -r a/new",
            )
            .ok();
    }
}

#[test]
fn a_fifo_in_a_protected_path_cannot_be_written() {
    for world in worlds() {
        world.set_up("mkdir kept; mkfifo kept/pipe");
        let _reader =
            std::fs::File::options().read(true).write(true).open(world.project.join("kept/pipe"));
        world.denies(&["--protect", "kept"], &["write", "kept/pipe"], "EACCES");
    }
}
