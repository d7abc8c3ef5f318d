//! Knowing cheaply that resolving a policy again would give the same.
//!
//! A name cannot appear, go or change its meaning unless its directory's ctime moves, and a file's
//! contents cannot change unless its own does. So it is enough to note each directory that was
//! looked into and each file that was read. Whatever reads the host while a policy is being
//! resolved must call [`looking_into`] or [`reading`], or else [`give_up`].

use super::paths::{Node, Resolver};
use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

/// The device, inode and ctime of each path, where there was something.
#[derive(Debug, Default)]
pub struct Evidence(HashMap<OsString, Option<(u64, u64, i64)>>);

thread_local! {
    static GATHERING: RefCell<Option<Evidence>> = const { RefCell::new(None) };
}

fn state(path: &Path) -> Option<(u64, u64, i64)> {
    use std::os::unix::fs::MetadataExt;
    let meta = path.symlink_metadata().ok()?;
    Some((meta.dev(), meta.ino(), Node::stamp(meta.ctime(), meta.ctime_nsec())))
}

/// Whether any change after `moment` moves `ctime`. One in the same tick of the filesystem's clock
/// would not.
pub fn is_settled(ctime: i64, moment: SystemTime) -> bool {
    const SECOND: i64 = 1_000_000_000;
    let tick = if ctime % SECOND == 0 { 2 * SECOND } else { SECOND / 50 };
    moment.duration_since(UNIX_EPOCH).is_ok_and(|moment| moment.as_nanos() as i64 - ctime > tick)
}

/// Notes the real path `dir`.
pub fn looking_into(dir: &Path) {
    GATHERING.with_borrow_mut(|gathering| {
        if let Some(Evidence(noted)) =
            gathering.as_mut().filter(|it| !it.0.contains_key(dir.as_os_str()))
        {
            noted.insert(dir.into(), state(dir));
        }
    });
}

/// Notes what the absolute `path` leads to, and the way there. Returns `path`.
pub fn reading(path: &Path) -> &Path {
    if GATHERING.with_borrow(Option::is_some)
        && let Ok(at) = Resolver::default().resolve(path)
        && at.node.is_some()
    {
        looking_into(&at.path);
    }
    path
}

/// Says that what is being resolved rests on more than is noted.
pub fn give_up() {
    GATHERING.take();
}

impl Evidence {
    /// Runs `resolve`, and gives what it rested on, unless that cannot be relied on.
    pub fn gather<T>(resolve: impl FnOnce() -> T) -> (T, Option<Self>) {
        let began = SystemTime::now();
        GATHERING.set(Some(Self::default()));
        let is_sound = |evidence: &Self| {
            evidence.0.values().flatten().all(|&(.., ctime)| is_settled(ctime, began))
        };
        (resolve(), GATHERING.take().filter(is_sound))
    }

    pub fn still_holds(&self) -> bool {
        self.0.iter().all(|(path, then)| state(path.as_ref()) == *then)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::suite::World;

    #[test]
    fn whatever_changes_a_policy_breaks_its_evidence() {
        let changes = [
            "touch .env",
            "mv .git moved && mkdir .git",
            "mkdir ~/.ssh",
            "mkdir ~/.cargo/bin",
            "touch a/b/key.pem",
            "rmdir ~/data && mkdir ~/other && ln -s other ~/data",
            "echo 'limits.timeout = 1' >> ~/p.toml",
            "echo 'hooksPath = a/b' >> .git/config",
            "mkdir a/hooks",
            "ln -s ../../a/b .git/hooks/pre-commit",
            "echo 'path = a/b' >> .gitmodules",
        ];
        let worlds = changes.map(|_| World::new().unwrap());
        for world in &worlds {
            for name in ["~/data/", "~/.cargo/", "a/b/", ".git/hooks/", ".gitmodules"] {
                world.add(name, "").unwrap();
            }
            world.add(".git/config", "hooksPath = a/hooks\n").unwrap();
            world
                .add("~/p.toml", "filesystem = { read = ['~/data'], deny = ['**/*.pem'] }\n")
                .unwrap();
        }
        for (world, change) in worlds.iter().zip(changes) {
            let mut sandbox = world.sandbox();
            sandbox.profile(world.home.join("p.toml"));
            let rules = || {
                sandbox
                    .resolve()
                    .map(|policy| format!("{:?}{:?}", policy.files, policy.limits))
                    .unwrap()
            };
            std::thread::sleep(std::time::Duration::from_millis(25));
            let mut gathered = (0..2000).filter_map(|_| {
                Some(Evidence::gather(rules)).and_then(|(rules, evidence)| Some((rules, evidence?)))
            });
            let (before, mut evidence) = gathered.next().expect("a quiet moment");
            // Other tests are at work in the directories above.
            evidence.0.retain(|path, _| Path::new(path).starts_with(&world.root));
            assert!(evidence.still_holds());
            let changed = world.run_bare(
                &["sh", "-c", change],
                std::process::Stdio::null(),
                std::time::Duration::from_secs(60),
            );
            assert!(
                changed.unwrap().succeeded && rules() != before && !evidence.still_holds(),
                "{change}"
            );
        }
    }
}
