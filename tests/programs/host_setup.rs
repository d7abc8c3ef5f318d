//! The host's version managers, caches and linked configuration files.

use crate::common::{self, Host, Ran, SYSTEM_PATH, TIERS, World, text};
use crate::needs;
use std::os::unix::fs::symlink;

#[test]
fn programs_are_reached_through_version_managers() {
    // Where the program is installed, and what on PATH leads to it.
    let layouts = [
        (".pyenv/versions/3.12.0/bin/tool", ".pyenv/shims/tool"),
        (".nvm/versions/node/v22.0.0/lib/tool.js", ".nvm/versions/node/v22.0.0/bin/tool"),
        (".local/share/uv/python/cpython-3.12/bin/tool", ".local/bin/tool"),
        (".local/share/uv/python/cpython-3.12/bin/tool", "project/.venv/bin/tool"),
        (".rustup/toolchains/stable/bin/tool", ".cargo/bin/tool"),
        (".local/share/mise/installs/go/1/bin/tool", ".local/share/mise/shims/tool"),
    ];
    for (host, (installed, link)) in TIERS.iter().flat_map(|&host| layouts.map(|it| (host, it))) {
        let world = World::on(host);
        let (installed, link) = (world.home.join(installed), world.home.join(link));
        common::write(&installed, "#!/bin/sh\necho found; echo >> \"$0\"");
        let bin = link.parent().unwrap();
        world.set_up(&format!("chmod +x {installed:?}; mkdir -p {bin:?}"));
        symlink(&installed, &link).unwrap();
        let (mut command, report) = world.command(&[], &["tool"]);
        let ran = Ran::of(command.env("PATH", format!("{}:{SYSTEM_PATH}", text(bin))));
        assert_eq!(ran.stdout, "found\n", "{link:?}: {ran:#?}");
        ran.with_report(&report).failed_with(host_cannot_write(host));
    }
}

fn host_cannot_write(host: Host) -> &'static str {
    if host == Host::Native { "Read-only file system" } else { "Permission denied" }
}

#[test]
fn the_hosts_caches_are_not_written() {
    for world in TIERS.map(World::on) {
        let cached = world.home.join(".cache/tool/entry");
        common::write(&cached, "host");
        let script = r#"dir=${XDG_CACHE_HOME:-$HOME/.cache}/tool
                        mkdir "$dir" && echo run > "$dir/entry" && cat "$dir/entry""#;
        assert_eq!(world.sh(&[], script).ok(), "run");
        assert_eq!(world.read(&cached), "host");
        let registry = world.home.join(".cargo/registry/entry");
        common::write(&registry, "host");
        let script = "echo run > ~/.cargo/registry/entry";
        world.sh(&[], script).failed_with(host_cannot_write(world.host));
        world.sh(&["--write", "~/.cargo/registry"], script).ok();
    }
}

#[test]
fn dotfiles_may_be_links_and_may_dangle() {
    for world in TIERS.map(World::on) {
        common::write(&world.home.join("dotfiles/gitconfig"), "linked");
        world.set_up(
            "cd; ln -s dotfiles/gitconfig .gitconfig; ln -s .netrc .netrc
             for name in .bashrc .aws .pyenv .cache .npm .config project/.env; do ln -s gone $name; done",
        );
        assert_eq!(world.sh(&["-p", "git"], "cat ~/.gitconfig").ok(), "linked");
    }
}

#[test]
fn a_linked_resolver_file_is_read_on_the_hosts_network() {
    needs!("unshare", "mount");
    let world = World::new();
    common::write(&world.outside.join("stub"), "nameserver 127.0.0.53");
    // A mount namespace of the test's own, with a decoy for /etc.
    let script = r#"mount -t tmpfs decoy /etc && ln -s "$1/stub" /etc/resolv.conf &&
                    exec "$0" run --net host -- cat /etc/resolv.conf"#;
    let mut command = world.bare("unshare");
    command.args(["-rm", "sh", "-c", script, common::STOCKADE, text(&world.outside)]);
    assert_eq!(Ran::of(&mut command).ok(), "nameserver 127.0.0.53");
}
