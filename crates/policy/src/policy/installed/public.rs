//! What the system keeps for its programs, and is no secret.
//!
//! A file in `/etc` is public if root owns it and everyone may read it, unless its name or contents
//! say otherwise or it is mounted there, as a container's secrets are. In `/var/lib` and `/var/cache`
//! the same goes for the directory of a program that is in `/usr` and is no service.

use super::packaged::Packaged;
use crate::policy::cache::Cache;
use crate::policy::digest;
use crate::policy::git::read;
use crate::policy::names::Globs;
use crate::policy::paths::{Kind, Node, is_settled};
use crate::policy::project::has_credentials;
use serde::{Deserialize, Serialize};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};
use stockade_jail::sys::lock;

pub const TEXT: &str = include_str!("../../../data/public.toml");
pub const ETC: &str = "/etc";
const STATE: [&str; 2] = ["/var/lib", "/var/cache"];
/// One process checks every file no more often than this.
const TRUSTED_FOR: Duration = Duration::from_secs(1);
/// A directory at the top that has more is left out.
const MAX_ENTRIES: usize = 2000;
const MAX_FILE_BYTES: u64 = 4 << 20;

/// A file's inode and ctime.
pub type Stamp = (u64, i64);

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Public {
    /// What the rest was worked out from. `/etc` comes first.
    pub examined: Vec<(String, Stamp)>,
    /// The files, and the directories that are public throughout. Each has whether it is a directory.
    pub shown: Vec<(String, bool)>,
    /// The links beside those, and their texts.
    pub links: Vec<(String, String)>,
    /// Of `examined`.
    pub digest: [u8; 32],
}

#[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
fn stamp_at(path: &str) -> Option<Stamp> {
    let stat = rustix::fs::lstat(path).ok()?;
    Some((stat.st_ino as u64, Node::stamp(stat.st_ctime as i64, stat.st_ctime_nsec as i64)))
}

pub fn stamp_of(meta: &Metadata) -> Stamp {
    (meta.ino(), Node::stamp(meta.ctime(), meta.ctime_nsec()))
}

static LAST: Mutex<Option<(Instant, Arc<Public>)>> = Mutex::new(None);

impl Public {
    /// Starts a process's first [`Self::current`], which looks at hundreds of files, on another core.
    pub(crate) fn begin_check(cache: Cache) -> Option<JoinHandle<Arc<Self>>> {
        let is_first = LAST.try_lock().is_ok_and(|last| last.is_none());
        is_first.then(|| std::thread::Builder::new().spawn(move || Self::current(cache)).ok())?
    }

    /// What is public on this host now.
    pub fn current(cache: Cache) -> Arc<Self> {
        let mut last = lock(&LAST);
        if let Some((checked, known)) = &*last
            && checked.elapsed() < TRUSTED_FOR
            && known.is_as_examined(1)
        {
            return known.clone();
        }
        let stored = || Some(Arc::new(postcard::from_bytes(&cache.read(TEXT.as_bytes())?).ok()?));
        let known = last.take().map(|(_, known)| known).or_else(stored);
        let public = known.filter(|it| it.is_as_examined(usize::MAX)).unwrap_or_else(|| {
            let began = SystemTime::now();
            let public = if cfg!(target_os = "linux") { Self::search("") } else { Self::default() };
            if public.examined.iter().all(|(_, (_, ctime))| is_settled(*ctime, began))
                && let Ok(bytes) = postcard::to_vec(&public)
            {
                cache.store(TEXT.as_bytes(), &bytes);
            }
            public.into()
        });
        *last = Some((Instant::now(), public.clone()));
        public
    }

    fn is_as_examined(&self, most: usize) -> bool {
        self.examined.iter().take(most).all(|(path, stamp)| stamp_at(path) == Some(*stamp))
    }

    /// `root` stands for `/`.
    fn search(root: &str) -> Self {
        let Lists { private, private_state, secret } =
            toml::from_str(TEXT).expect("the built-in names are valid");
        let Ok(etc) = std::fs::symlink_metadata(format!("{root}{ETC}")) else {
            return Self::default();
        };
        let mut search = Search {
            public: Self::default(),
            // In a user namespace, root's files have another id.
            owner: etc.uid(),
            secret,
            packaged: Packaged::default(),
            reads_files: true,
            entries: 0,
        };
        search.visit_top(&format!("{root}{ETC}"), |name| !private.matches(name));
        search.reads_files = false;
        for dir in STATE {
            search.visit_top(&format!("{root}{dir}"), |name| {
                !private.matches(name) && !private_state.matches(name) && is_a_programs(root, name)
            });
        }
        let examined = postcard::to_vec(&(TEXT, &search.public.examined));
        Self { digest: digest::of_bytes(&examined.unwrap_or_default()).0, ..search.public }
    }

    /// Whether the real path `path` is public, and in `/etc`.
    pub fn has_in_etc(&self, path: &Path) -> bool {
        let is_within = |(top, _): &(String, bool)| crate::paths::is_within(path, top.as_ref());
        path.starts_with(ETC) && self.shown.iter().any(is_within)
    }
}

#[derive(Deserialize)]
struct Lists {
    private: Globs,
    private_state: Globs,
    secret: Globs,
}

fn is_a_programs(root: &str, name: &str) -> bool {
    let exists = |path: String| Path::new(&format!("{root}{path}")).exists();
    let places = ["/usr/share", "/usr/lib", "/usr/local/share", "/usr/local/lib", "/usr/local/bin"];
    places.iter().any(|dir| exists(format!("{dir}/{name}")))
        && !exists(format!("/usr/sbin/{name}"))
        && !exists(format!("/etc/init.d/{name}"))
        && !exists(format!("/lib/systemd/system/{name}.service"))
}

struct Search {
    public: Public,
    owner: u32,
    secret: Globs,
    packaged: Packaged,
    /// Otherwise only names and modes are judged.
    reads_files: bool,
    /// How many have been met below the current directory at the top.
    entries: usize,
}

/// The names in `dir`, in order, unless one is not text.
fn names_in(dir: &str) -> Option<Vec<String>> {
    let entries = std::fs::read_dir(dir).ok()?.take(MAX_ENTRIES + 1);
    let mut names: Vec<_> =
        entries.map(|it| it.ok()?.file_name().into_string().ok()).collect::<Option<_>>()?;
    names.sort();
    Some(names)
}

impl Search {
    fn visit_top(&mut self, dir: &str, is_wanted: impl Fn(&str) -> bool) {
        let Some(meta) = std::fs::symlink_metadata(dir).ok().filter(Metadata::is_dir) else {
            return;
        };
        self.public.examined.push((dir.into(), stamp_of(&meta)));
        for name in names_in(dir).unwrap_or_default().iter().filter(|name| is_wanted(name)) {
            let Public { examined, shown, links, .. } = &self.public;
            let before = (examined.len(), shown.len(), links.len());
            self.entries = 0;
            self.visit(dir, name);
            let is_empty_state = !self.reads_files && self.entries < 2;
            if self.entries > MAX_ENTRIES || is_empty_state {
                self.public.examined.truncate(before.0 + 1);
                self.public.shown.truncate(before.1);
                self.public.links.truncate(before.2);
            }
        }
    }

    /// Returns whether `name` in `dir` is public throughout.
    fn visit(&mut self, dir: &str, name: &str) -> bool {
        self.entries += 1;
        let path = format!("{dir}/{name}");
        let Ok(meta) = std::fs::symlink_metadata(&path) else { return false };
        if meta.is_symlink() {
            let text = std::fs::read_link(&path).ok().and_then(|it| Some(it.to_str()?.to_owned()));
            return text.map(|text| self.public.links.push((path, text))).is_some();
        }
        // The list of accounts has had no password for decades.
        let is_named_secret = self.secret.matches(name) && !path.ends_with("/etc/passwd");
        if self.entries > MAX_ENTRIES || is_named_secret && (meta.is_dir() || !self.reads_files) {
            return false;
        }
        if meta.is_dir() || self.reads_files {
            self.public.examined.push((path.clone(), stamp_of(&meta)));
        }
        if meta.uid() != self.owner || meta.mode() & 0o004 == 0 || is_mount_point(&path) {
            return false;
        }
        let is_whole = match Node::from(&meta).kind {
            Kind::File => !self.reads_files || self.is_harmless(path.as_ref(), is_named_secret),
            Kind::Directory => meta.mode() & 0o001 != 0 && self.visit_entries(&path),
            _ => false,
        };
        if is_whole {
            self.public.shown.push((path, meta.is_dir()));
        }
        is_whole
    }

    fn visit_entries(&mut self, dir: &str) -> bool {
        let before = (self.public.shown.len(), self.public.links.len());
        let Some(names) = names_in(dir) else { return false };
        let mut is_whole = true;
        for name in &names {
            is_whole &= self.visit(dir, name);
        }
        if is_whole {
            self.public.shown.truncate(before.0);
            self.public.links.truncate(before.1);
        }
        is_whole
    }

    fn is_harmless(&self, path: &Path, is_named_secret: bool) -> bool {
        let text = read::open_real(path).and_then(|file| read::contents(&file, MAX_FILE_BYTES));
        text.is_ok_and(|text| {
            !is_named_secret && !has_credentials(&text) || self.packaged.has(&text)
        })
    }
}

#[cfg(target_os = "linux")]
fn is_mount_point(path: &str) -> bool {
    use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
    let status = statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
    status.map_or(true, |it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

#[cfg(not(target_os = "linux"))]
fn is_mount_point(_: &str) -> bool {
    true
}

#[cfg(target_os = "linux")]
#[test]
fn only_what_everyone_may_read_and_looks_harmless_is_public() {
    let host = crate::testing::Host::with(
        "umask 022; mkdir -p etc/plain/deep etc/mixed etc/closed etc/apt usr/share/tool usr/share/daemon
        mkdir -p usr/sbin var/lib/tool var/lib/daemon var/lib/data
        for it in tool daemon data; do echo 1 > var/lib/$it/state; done; touch usr/sbin/daemon
        cd etc; echo 'a = 1' | tee top.conf plain/deep/a mixed/a mixed/own mixed/x.key closed/a apt/a
        echo '# password = example' > mixed/sample; echo 'db_password = decoy' > mixed/login
        echo 'url = https://u:decoy@example.com/' > mixed/url; echo '-----BEGIN PRIVATE KEY-----' > mixed/pem
        chmod 640 mixed/own; chmod 750 closed; ln -s a mixed/link; ln -s a plain/link",
    );
    let root = host.caller.cwd.to_str().unwrap();
    let public = Public::search(root);
    let shown = Vec::from_iter(public.shown.iter().map(|(path, _)| &path[root.len()..]));
    assert_eq!(
        shown,
        ["/etc/mixed/a", "/etc/mixed/sample", "/etc/plain", "/etc/top.conf", "/var/lib/tool"]
    );
    assert_eq!(public.links, [(format!("{root}/etc/mixed/link"), "a".into())]);
    assert!(public.is_as_examined(usize::MAX));
    std::thread::sleep(crate::paths::SETTLING);
    host.run("chmod 600 etc/plain/deep/a");
    assert!(!public.is_as_examined(usize::MAX));
}
