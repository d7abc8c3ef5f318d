//! Knowing cheaply that resolving a policy again would give the same.
//!
//! A name cannot appear, go or change its meaning unless its directory's ctime moves, and a file's
//! contents cannot change unless its own does. So it is enough to note each directory that was
//! looked into and each file that was read. Where a directory has changed, as a workspace does all
//! the time, the names that were looked up in it are looked up again. Whatever reads the host while
//! a policy is being resolved must go through [`look_up`] or [`reading`], or else [`give_up`].

use super::paths::{Entry, Node, Resolver, parents};
use crate::sync::lock;
use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Longer than a tick of the clock of a filesystem that keeps fractions of seconds.
pub const SETTLING: Duration = Duration::from_millis(20);

/// By real path.
#[derive(Debug, Default)]
pub struct Evidence(HashMap<OsString, Noted>);

/// A file's device, inode and ctime.
type State = (u64, u64, i64);

#[derive(Debug, Default)]
struct Noted {
    /// The last in which all the rest was seen to hold. Absent if a change need not have moved it.
    state: Mutex<Option<State>>,
    /// What was found at each name that was looked up in it, unless that failed.
    names: HashMap<PathBuf, Option<Entry>>,
    /// It was read or listed, so any change to it matters.
    was_read: bool,
}

thread_local! {
    static GATHERING: RefCell<Option<Evidence>> = const { RefCell::new(None) };
}

/// Absent if there is nothing at `path`, or it changed too lately for the next change to show.
fn settled_state(path: &Path, now: SystemTime) -> Option<State> {
    use std::os::unix::fs::MetadataExt;
    let meta = path.symlink_metadata().ok()?;
    let ctime = Node::stamp(meta.ctime(), meta.ctime_nsec());
    is_settled(ctime, now).then_some((meta.dev(), meta.ino(), ctime))
}

/// Whether any change after `moment` moves `ctime`. One in the same tick of the filesystem's clock
/// would not.
pub fn is_settled(ctime: i64, moment: SystemTime) -> bool {
    const SECOND: i64 = 1_000_000_000;
    let tick = if ctime % SECOND == 0 { 2 * SECOND } else { SETTLING.as_nanos() as i64 };
    moment.duration_since(UNIX_EPOCH).is_ok_and(|moment| moment.as_nanos() as i64 - ctime > tick)
}

impl Noted {
    fn still_holds(&self, path: &Path, now: SystemTime) -> bool {
        let state = settled_state(path, now);
        if state.is_some() && state == *lock(&self.state) {
            return true;
        }
        let is_same = |(name, then): (&PathBuf, &Option<Entry>)| {
            then.is_some() && Entry::at(name).ok() == *then
        };
        let holds = !self.was_read && self.names.iter().all(is_same);
        if holds {
            *lock(&self.state) = state;
        }
        holds
    }
}

/// What is at `path`, whose directory is real.
pub(super) fn look_up(path: &Path) -> io::Result<Entry> {
    let entry = Entry::at(path);
    GATHERING.with_borrow_mut(|gathering| {
        if let Some((Evidence(noted), dir)) = gathering.as_mut().zip(parents(path).nth(1)) {
            noted
                .entry(dir.into())
                .or_default()
                .names
                .insert(path.into(), entry.as_ref().ok().cloned());
        }
    });
    entry
}

/// Notes what the absolute `path` leads to, and the way there. Returns `path`.
pub fn reading(path: &Path) -> &Path {
    if GATHERING.with_borrow(Option::is_some)
        && let Ok(at) = Resolver::default().resolve(path)
        && at.node.is_some()
    {
        GATHERING.with_borrow_mut(|gathering| {
            let Some(Evidence(noted)) = gathering else { return };
            noted.entry(at.path.into()).or_default().was_read = true;
        });
    }
    path
}

/// Says that what is being resolved rests on more than is noted.
pub fn give_up() {
    GATHERING.take();
}

/// Why there is no evidence.
#[derive(Debug, PartialEq)]
pub enum Lack {
    GivenUp,
    /// Something changed too lately, so a later attempt may succeed.
    Unsettled,
}

impl Evidence {
    /// Runs `resolve`, and gives what it rested on, unless that cannot be relied on.
    pub fn gather<T>(resolve: impl FnOnce() -> T) -> (T, Result<Self, Lack>) {
        let began = SystemTime::now();
        GATHERING.set(Some(Self::default()));
        let resolved = resolve();
        // A file is not noted at the very moment that it is read, so all must have stood still.
        let stood_still = |(path, noted): (&OsString, &Noted)| {
            let state = settled_state(path.as_ref(), began);
            *lock(&noted.state) = state;
            state.is_some()
        };
        let evidence = match GATHERING.take() {
            Some(evidence) if evidence.0.iter().all(stood_still) => Ok(evidence),
            Some(_) => Err(Lack::Unsettled),
            None => Err(Lack::GivenUp),
        };
        (resolved, evidence)
    }

    pub fn still_holds(&self) -> bool {
        let now = SystemTime::now();
        self.0.iter().all(|(path, noted)| noted.still_holds(path.as_ref(), now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::suite::World;

    /// Other tests are at work in the directories above.
    fn in_a_quiet_moment<T>(resolve: impl Fn() -> T) -> (T, Evidence) {
        let attempt = |_| {
            std::thread::sleep(std::time::Duration::from_millis(25));
            let (resolved, evidence) = Evidence::gather(&resolve);
            Some((resolved, evidence.ok()?))
        };
        (0..2000).find_map(attempt).expect("a quiet moment")
    }

    #[test]
    fn a_profile_that_is_switched_after_it_was_read_leaves_no_evidence() {
        let world = World::new().unwrap();
        let [wide, narrow] = ["~/wide.toml", "~/narrow.toml"].map(|it| world.add(it, "").unwrap());
        let link = world.home.join("now.toml");
        std::os::unix::fs::symlink(wide, &link).unwrap();
        in_a_quiet_moment(|| _ = reading(&link));
        let ((), evidence) = Evidence::gather(|| {
            std::fs::remove_file(&link).unwrap();
            std::os::unix::fs::symlink(narrow, &link).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(25));
            reading(&link);
        });
        assert_eq!(evidence.unwrap_err(), Lack::Unsettled);
    }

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
            let (before, evidence) = in_a_quiet_moment(rules);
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

    #[test]
    fn other_changes_to_the_workspace_leave_it_whole() {
        let world = World::new().unwrap();
        let evidence = in_a_quiet_moment(|| world.sandbox().resolve().unwrap()).1;
        for name in ["output", "~/note"] {
            world.add(name, "").unwrap();
            std::thread::sleep(std::time::Duration::from_millis(25));
            assert!(evidence.still_holds());
        }
        world.add(".env", "").unwrap();
        assert!(!evidence.still_holds() && !evidence.still_holds());
    }
}
