//! A write stays in the workspace, even through a hard link into a package store.

use crate::common::{TIERS, World};

#[test]
fn a_file_that_is_linked_from_a_store_is_written_only_in_the_workspace() {
    const INSTALL: &str =
        "rm -rf .venv; mkdir -p .venv/lib ../store; echo stock > ../store/module.py
        chmod 755 ../store/module.py; touch -d 2020-01-01 ../store/module.py
        ln ../store/module.py .venv/lib/module.py; ln ../store/module.py .venv/twin.py";
    const EDIT: &str =
        "stat -c '%a %y' .venv/twin.py | cut -c -14; echo edited >> .venv/lib/module.py";
    for world in TIERS.map(World::on) {
        world.set_up(INSTALL);
        assert_eq!(world.sh(&[], EDIT).ok(), "755 2020-01-01");
        assert_eq!(world.read("../store/module.py"), "stock\n");
        assert_eq!(world.read(".venv/twin.py"), "stock\nedited\n");
        world.set_up(INSTALL);
        world.set_up(EDIT);
        assert_eq!(world.read("../store/module.py"), "stock\nedited\n");
    }
}

#[test]
fn nor_does_a_link_open_a_protected_file() {
    for world in TIERS.map(World::on) {
        world.set_up("echo kept > .mcp.json; ln .mcp.json alias");
        world.sh(&[], "echo evil > alias").ok();
        assert_eq!([".mcp.json", "alias"].map(|it| world.read(it)), ["kept\n", "evil\n"]);
    }
}

#[test]
fn links_within_the_workspace_are_left_as_they_are() {
    for world in TIERS.map(World::on) {
        let inode = world.set_up("echo one > a; ln a b; stat -c %i a");
        assert_eq!(
            world.sh(&[], "echo two > a; cat b; stat -c %i a").ok(),
            format!("two\n{inode}")
        );
    }
}
