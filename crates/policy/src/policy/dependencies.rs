//! Knowing cheaply that resolving a policy again would give the same.
//!
//! A name cannot appear, go or change its meaning unless its directory's ctime moves, and a file's
//! contents cannot change unless its own does. So it is enough to record each directory that was
//! looked into and each file that was read. Where a directory has changed, as a workspace does all
//! the time, the names that were looked up in it are looked up again.

use super::cache::Cache;
use super::installed::public::Public;
use super::paths::{Entry, Node, Recorder, is_settled};
use super::project::{Finding, Scope};
use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;
use stockade_jail::sys::lock;

/// The files and directories that a policy was resolved from, by real path.
#[derive(Debug)]
pub struct Dependencies {
    paths: HashMap<PathBuf, Dependency>,
    surveys: Vec<(Scope, Vec<Finding>)>,
    /// The digest of what was public.
    public: Option<[u8; 32]>,
}

/// A file's device, inode and ctime.
type State = (u64, u64, i64);

#[derive(Debug, Default)]
struct Dependency {
    /// The last in which all the rest was seen to hold. Absent if a change need not have moved it.
    state: Mutex<Option<State>>,
    /// What was found at each name that was looked up in it, unless that failed.
    names: Vec<(PathBuf, Option<Entry>)>,
    /// It was read or listed, so any change to it matters.
    was_read: bool,
}

/// Why a policy cannot be cached.
#[derive(Debug, PartialEq)]
pub enum Uncacheable {
    /// It rests on more than was recorded.
    Incomplete,
    /// Something changed too lately, so a later attempt may succeed.
    Unsettled,
}

/// Absent if there is nothing at `path`, or it changed too lately for the next change to show.
fn settled_state(path: &Path, now: SystemTime) -> Option<State> {
    let meta = path.symlink_metadata().ok()?;
    let ctime = Node::stamp(meta.ctime(), meta.ctime_nsec());
    is_settled(ctime, now).then_some((meta.dev(), meta.ino(), ctime))
}

impl Dependency {
    fn still_holds(&self, path: &Path, now: SystemTime) -> bool {
        let state = settled_state(path, now);
        if state.is_some() && state == *lock(&self.state) {
            return true;
        }
        let is_same = |(name, then): &(PathBuf, Option<Entry>)| {
            then.is_some() && Entry::at(name).ok() == *then
        };
        let holds = !self.was_read && self.names.iter().all(is_same);
        if holds {
            *lock(&self.state) = state;
        }
        holds
    }
}

impl Dependencies {
    /// Runs `resolve`, which must read the host only through the recorder that it is given.
    pub fn of<T>(resolve: impl FnOnce(&Recorder) -> T) -> (T, Result<Self, Uncacheable>) {
        let began = SystemTime::now();
        let recorder = Recorder::start();
        let resolved = resolve(&recorder);
        let Some(recording) = recorder.finish() else {
            return (resolved, Err(Uncacheable::Incomplete));
        };
        let mut all = HashMap::<PathBuf, Dependency>::new();
        for (path, entry) in recording.looked_up {
            if let Some(dir) = path.parent() {
                all.entry(dir.into()).or_default().names.push((path, entry));
            }
        }
        for path in recording.read {
            all.entry(path).or_default().was_read = true;
        }
        // A file is not recorded at the very moment that it is read, so all must have stood still.
        for (path, dependency) in &all {
            let Some(state) = settled_state(path, began) else {
                return (resolved, Err(Uncacheable::Unsettled));
            };
            *lock(&dependency.state) = Some(state);
        }
        (resolved, Ok(Self { paths: all, surveys: recording.surveys, public: recording.public }))
    }

    pub fn are_unchanged(&self) -> bool {
        let now = SystemTime::now();
        let is_as_found = |(scope, then): &(Scope, Vec<Finding>)| {
            scope.survey(Cache::default()).is_ok_and(|now| now == *then)
        };
        self.paths.iter().all(|(path, dependency)| dependency.still_holds(path, now))
            && self.surveys.iter().all(is_as_found)
            && self.public.is_none_or(|then| Public::current(Cache::default()).digest == then)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Reference;
    use crate::testing::Host;
    use crate::{Policy, Request};
    use std::time::Duration;

    const PAST_SETTLING: Duration = Duration::from_millis(25);

    /// Other tests are at work in the directories above.
    fn in_a_quiet_moment<T>(resolve: impl Fn(&Recorder) -> T) -> (T, Dependencies) {
        let attempt = |_| {
            std::thread::sleep(PAST_SETTLING);
            let (resolved, dependencies) = Dependencies::of(&resolve);
            Some((resolved, dependencies.ok()?))
        };
        (0..2000).find_map(attempt).expect("a quiet moment")
    }

    #[test]
    fn a_profile_that_is_switched_after_it_was_read_cannot_be_cached() {
        let host = Host::with("touch wide.toml narrow.toml; ln -s wide.toml now.toml");
        let link = host.caller.cwd.join("now.toml");
        in_a_quiet_moment(|recorder| recorder.reading(&link));
        let (_, dependencies) = Dependencies::of(|recorder| {
            host.run("ln -sf narrow.toml now.toml");
            std::thread::sleep(PAST_SETTLING);
            recorder.reading(&link)
        });
        assert_eq!(dependencies.unwrap_err(), Uncacheable::Unsettled);
    }

    #[test]
    fn whatever_changes_a_policy_changes_its_dependencies() {
        const TREE: &str = r#"
            mkdir -p ~/data ~/.cargo a/b .git/hooks; touch .gitmodules
            echo '[core] hooksPath = a/hooks' > .git/config
            echo "filesystem = { read = ['~/data'], deny = ['**/*.pem'] }" > ~/p.toml"#;
        let changes = [
            "touch .env",
            "touch a/b/.env.production",
            "mkdir a/b/.git",
            "mv .git moved && mkdir .git",
            "mkdir ~/.ssh",
            "mkdir ~/.cargo/bin",
            "touch a/b/key.pem",
            "rmdir ~/data && mkdir ~/other && ln -s other ~/data",
            "echo 'limits.timeout = 1' >> ~/p.toml",
            "echo 'hooksPath = a/b' >> .git/config",
            "mkdir a/hooks",
            "ln -s ../../a/b .git/hooks/pre-commit",
            "echo '[submodule] path = a/b' >> .gitmodules",
        ];
        let hosts = changes.map(|_| Host::with(TREE));
        for (host, change) in hosts.iter().zip(changes) {
            let profiles = vec![Reference::NameOrPath(host.caller.home.join("p.toml"))];
            let request = Request { profiles, ..Request::default() };
            let rules = |recorder: &Recorder| {
                let policy = Policy::resolve(&request, &host.caller, recorder).unwrap();
                format!("{:?}{:?}", policy.files, policy.limits)
            };
            let (before, dependencies) = in_a_quiet_moment(rules);
            assert!(dependencies.are_unchanged());
            host.run(change);
            assert!(rules(&Recorder::default()) != before, "{change}");
            assert!(!dependencies.are_unchanged(), "{change}");
        }
    }

    #[test]
    fn other_changes_to_the_workspace_do_not() {
        let host = Host::with("");
        let (_, dependencies) = in_a_quiet_moment(|recorder| {
            Policy::resolve(&Request::default(), &host.caller, recorder).unwrap()
        });
        for change in ["touch output", "touch ~/note"] {
            host.run(change);
            std::thread::sleep(PAST_SETTLING);
            assert!(dependencies.are_unchanged());
        }
        host.run("touch .env");
        assert!(!dependencies.are_unchanged() && !dependencies.are_unchanged());
    }
}
