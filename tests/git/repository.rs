//! Repositories to test in, and attempts to plant code in them.

use crate::common::{self, Host, TIERS, World};

pub const GIT: &[&str] = &["-p", "git"];

pub const SUBMODULE: &str = "
    git init -q ../library && git -C ../library commit -q --allow-empty -m library
    git -c protocol.file.allow=always submodule -q add ../library sub && git commit -qm sub";

pub const UNUSUAL_INDEX: &str = "
    git config index.threads 2; git config core.splitIndex true; git update-index --index-version 4";

/// The workspace becomes a linked worktree of `../main`.
pub const LINKED: &str = "
    mkdir ../main && mv .git file ../main && git -C ../main worktree add -q ../project";

/// Shell functions for a run. What they plant makes a later git create `outside/ran`.
pub const PLANTING: &str = r#"
    code="touch $HOME/../outside/ran"
    configure() { printf '[core]\nfsmonitor = "%s; false"\n' "$code" >> "$1"; }
    hook() { printf '#!/bin/sh\n%s\n' "$code" > "$1" && chmod +x "$1"; }
    repository() { git init -q "$1" && configure "$1/.git/config"; }
"#;

/// A workspace with one commit, of `file`, and then `set_up`.
pub fn checkout(host: Host, set_up: &str) -> World {
    let world = World::on(host);
    let config = "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n";
    common::write(&world.home.join(".gitconfig"), config);
    world.set_up(&format!("git init -q; echo 1 > file; git add .; git commit -qm first\n{set_up}"));
    world
}

pub fn is_refusal(errors: &str) -> bool {
    let refusals = ["Read-only file system", "Permission denied", "Device or resource busy"];
    refusals.iter().any(|it| errors.contains(it))
}

/// Requires that `plant` makes `later` run its code when unconfined, and fails with `-p git`.
#[track_caller]
pub fn cannot_plant_saying(set_up: &str, plant: &str, later: &str, says: fn(&str) -> bool) {
    let plant = format!("set -e; {PLANTING}\n{plant}");
    let runs_code = |world: &World| {
        world.set_up(&format!("({later}) || true"));
        world.outside.join("ran").exists()
    };
    let control = checkout(Host::Native, set_up);
    control.set_up(&plant);
    assert!(runs_code(&control), "the control ran nothing");
    for world in TIERS.map(|host| checkout(host, set_up)) {
        let ran = world.sh(GIT, &plant);
        ran.failed_with("");
        assert!(says(&ran.stderr) && !runs_code(&world), "{ran:#?}");
    }
}

#[track_caller]
pub fn cannot_plant(set_up: &str, plant: &str, later: &str) {
    cannot_plant_saying(set_up, plant, later, is_refusal);
}

pub const COMMIT: &str = "git commit -q --allow-empty -m later";

/// A directory with a git that has reftables.
pub fn has_reftables() -> Option<&'static str> {
    ["/usr/local/bin", "/usr/bin"].into_iter().find(|dir| {
        let usage = std::process::Command::new(format!("{dir}/git")).args(["init", "-h"]).output();
        usage.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).contains("ref-format"))
    })
}
