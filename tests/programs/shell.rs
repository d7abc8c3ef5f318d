//! Shells, pipes and child processes.

use crate::common::{self, TIERS, World};
use crate::needs;
use crate::output::prints;
use std::path::Path;

#[test]
fn no_shell_is_needed() {
    let world = World::new();
    let shells = ["/bin/sh", "/bin/bash"].into_iter().filter(|it| Path::new(it).exists());
    let flags: Vec<_> = shells.flat_map(|shell| ["--deny", shell]).collect();
    assert_eq!(world.run(&flags, &["echo", "$HOME; *"]).ok(), "$HOME; *");
    world.sh(&flags, "true").refused(126, "may not run");
}

#[test]
fn a_grandchild_reads_its_own_maps() {
    let script = r#"sh -c 'grep -c "\[stack\]" /proc/self/maps; true'; true"#;
    assert_eq!(World::new().sh(&[], script).ok(), "1");
}

#[test]
fn the_standard_streams_open_by_name() {
    needs!("bash");
    let script = "echo piped | cat /dev/stdin <(echo substituted) > /dev/stdout";
    prints(&[], &["bash", "-c", script], &[], "piped\nsubstituted");
}

#[test]
fn a_shell_that_signals_itself_ends() {
    for world in TIERS.map(World::on) {
        let ran = world.sh(&[], "kill -TERM $$; echo survived");
        assert_eq!((ran.code, &*ran.stdout), (Some(143), ""));
        assert_eq!(ran.report["signal"], 15);
    }
}

#[test]
fn a_closed_pipe_ends_its_writer_quietly() {
    prints(&[], &["sh", "-c", "yes | head -n 1"], &[], "y");
}
