//! A file given as standard input cannot be changed.

use crate::common::{self, Ran, STOCKADE, World};
use crate::hosts::worlds;
use std::os::unix::fs::MetadataExt;

#[test]
fn a_file_given_as_input_cannot_be_changed_through_its_descriptor() {
    let is_handed_over = landlock_abi(&World::new()) >= 3;
    for world in common::TIERS.map(World::on) {
        let file = world.file("../../outside/input", "kept");
        // Where Landlock would not hold the file, the command has a pipe of its own in its place.
        let errors = if is_handed_over { ["EPERM", "EACCES", "ok"] } else { ["ok"; 3] };
        for (change, error) in ["chmod", "write", "read"].into_iter().zip(errors) {
            let stamp = || file.metadata().map(|it| (it.ctime(), it.ctime_nsec())).unwrap();
            let before = stamp();
            let words = [STOCKADE, "probe", change, "/proc/self/fd/0"];
            let (mut confined, mut control) =
                (world.command(&["--read", STOCKADE], &words).0, world.bare(STOCKADE));
            assert_eq!(
                Ran::of(confined.stdin(std::fs::File::open(&file).unwrap())).answer(),
                error,
                "{change}"
            );
            assert_eq!(stamp(), before);
            assert_eq!(
                Ran::of(control.args(&words[1..]).stdin(std::fs::File::open(&file).unwrap()))
                    .answer(),
                "ok"
            );
        }
        let mut command = world.command(&[], &["true"]).0;
        Ran::of(command.stdin(std::fs::File::open(&world.home).unwrap()))
            .refused(125, "a directory would");
    }
}

fn landlock_abi(world: &World) -> u8 {
    let said = Ran::of(&mut world.stockade(&["doctor"])).stdout;
    said.split("ABI ").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse().ok()).unwrap()
}

#[test]
fn input_that_landlock_would_not_hold_comes_through_a_pipe() {
    for world in worlds() {
        for name in [".git/config", "../../outside/input"] {
            let file = world.file(name, "kept");
            let script = "cat; (echo more >> /dev/stdin; : > /dev/stdin) 2>/dev/null; true";
            let ran = Ran::of(
                world
                    .command(&[], &["sh", "-c", script])
                    .0
                    .stdin(std::fs::File::open(&file).unwrap()),
            );
            assert_eq!(
                (ran.ok(), &*world.read(name)),
                ("kept", "kept"),
                "{name} on {:?}",
                world.host
            );
            Ran::of(
                world.bare("sh").args(["-c", script]).stdin(std::fs::File::open(&file).unwrap()),
            )
            .ok();
            assert_eq!(world.read(name), "");
        }
    }
}
