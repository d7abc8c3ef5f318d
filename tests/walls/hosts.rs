//! The kinds of host that each test runs on, and the errors that each gives.

use crate::common::{Host, World};

/// Both walls; the mounts alone; and Landlock alone, on the two kinds of host that leave only it.
/// Emulation is slow, so the kernel matrix names fewer in STOCKADE_TEST_HOSTS.
pub fn worlds() -> impl Iterator<Item = World> {
    let all = [Host::Native, Host::NoLandlock, Host::Docker, Host::Ubuntu];
    let named = |name: &str| {
        all.into_iter().chain([Host::Container]).find(|host| format!("{host:?}") == name)
    };
    let hosts = match std::env::var("STOCKADE_TEST_HOSTS") {
        Ok(names) => names.split(',').map(|name| named(name).expect("a kind of host")).collect(),
        Err(_) => all.to_vec(),
    };
    hosts.into_iter().map(World::on)
}

pub fn is_write_denial(stderr: &str) -> bool {
    stderr.contains(" create ")
        && ["Read-only file system", "Permission denied"].iter().any(|it| stderr.contains(it))
}

pub fn hidden(world: &World) -> &'static str {
    world.by_tier("ENOENT", "EACCES")
}

pub fn read_only(world: &World) -> &'static str {
    world.by_tier("EROFS", "EACCES")
}
