//! Masks where nothing can be mounted: a call that names a masked file is given a sealed memfd.

use super::Notifier;
use super::caller::Caller;
use super::decode::Place;
use crate::sys::{self, Response};
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags, Stat};
use rustix::io::Result;
use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use stockade_jail::sys::{errno, lock, path_of};
use stockade_policy::plan::linux::{Intercept, Plan};
use stockade_policy::{Access, Policy};

type StandIn = (Vec<u8>, Arc<File>);

pub(super) struct StandIns {
    /// The last names of the masked files, and of the links to them.
    names: HashSet<OsString>,
    /// The path of each masked or denied file, by device and inode.
    hidden: HashMap<(u64, u64), PathBuf>,
    /// `cp` wants to open the very file that it has looked at. Each is kept with its contents.
    made: Mutex<HashMap<PathBuf, StandIn>>,
}

impl StandIns {
    pub(super) fn new(policy: &Policy, plan: &Plan) -> Self {
        let files = &policy.files;
        let named = files.with(Access::Mask).chain(&files.fixed_links).chain(files.links.keys());
        let named = named.chain(plan.replaced_files.iter().map(|(path, _)| path));
        let hidden = files
            .rules
            .iter()
            .filter(|(_, rule)| matches!(rule.access, Access::Mask | Access::Deny));
        Self {
            names: named.filter_map(|path| Some(path.file_name()?.into())).collect(),
            hidden: hidden
                .filter_map(|(path, rule)| {
                    rule.node.map(|it| ((it.device, it.inode), path.clone()))
                })
                .collect(),
            made: Mutex::default(),
        }
    }
}

impl Notifier {
    /// The path by which the policy knows `file`, whose status is `stat`.
    pub(super) fn real_path(&self, file: &OwnedFd, stat: &Stat) -> Result<PathBuf> {
        let path = super::caller::read_link(&path_of(file))?;
        // The host may have renamed a hidden file, or deleted it and given its inode to another.
        let is_same = |known: &&PathBuf| {
            let node = self.policy.files.rules.get(known).and_then(|rule| rule.node);
            let now = std::fs::metadata(path_of(file))
                .map(|meta| stockade_policy::paths::Node::from(&meta));
            node.zip(now.ok()).is_none_or(|(then, now)| then.identity() == now.identity())
        };
        let known = self.shared.stand_ins.hidden.get(&(stat.st_dev, stat.st_ino));
        Ok(known.filter(is_same).cloned().unwrap_or(path))
    }

    fn masked_path(&self, caller: &Caller, at: Place) -> Option<PathBuf> {
        if !self.intercepts(Intercept::MASKS | Intercept::OWN_FILES) {
            return None;
        }
        let given = caller.string(at.path?).ok()?;
        if !self.shared.stand_ins.names.contains(Path::new(&given).file_name()?) {
            return None;
        }
        let file = caller.open(at).ok()?;
        let path = self.real_path(&file, &fs::fstat(&file).ok()?).ok()?;
        self.has_stand_in(&path).then_some(path)
    }

    fn replacement(&self, path: &Path) -> Option<&Vec<u8>> {
        self.plan.replaced_files.iter().find(|(it, _)| it == path).map(|(_, contents)| contents)
    }

    pub(super) fn has_stand_in(&self, path: &Path) -> bool {
        self.policy.files.access(path) == Some(Access::Mask) || self.replacement(path).is_some()
    }

    fn stand_in(&self, path: &Path) -> Result<Arc<File>> {
        let contents = if let Some(contents) = self.replacement(path) {
            contents.clone()
        // Settings can have changed since the launch.
        } else if self.policy.files.redacted.contains_key(path) {
            self.policy.settings_now(path)
        } else {
            self.policy.stand_in(path)
        };
        let mut made = lock(&self.shared.stand_ins.made);
        if let Some((_, file)) = made.get(path).filter(|(then, _)| *then == contents) {
            return Ok(file.clone());
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut file = File::from(fs::memfd_create(c"stand-in", flags)?);
        file.write_all(&contents).map_err(errno)?;
        fs::fchmod(&file, Mode::from_raw_mode(0o644))?;
        fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
        let file = Arc::new(file);
        made.insert(path.into(), (contents, file.clone()));
        Ok(file)
    }

    pub(super) fn open_stand_in(&self, path: &Path, flags: OFlags) -> Result<Response> {
        let fd = fs::open(path_of(&self.stand_in(path)?), OFlags::CLOEXEC, Mode::empty())?;
        if !self.policy.files.redacted.contains_key(path) && self.replacement(path).is_none() {
            self.journal.deny(self.policy.mask_denial(path));
        }
        Ok(Response::Descriptor { fd, close_on_exec: flags.contains(OFlags::CLOEXEC) })
    }

    /// For a sandbox in which Landlock refuses the real file.
    pub(super) fn open_if_masked(
        &self,
        caller: &Caller,
        at: Place,
        flags: OFlags,
    ) -> Result<Response> {
        self.masked_path(caller, at)
            .map_or(Ok(Response::Continue), |path| self.open_stand_in(&path, flags))
    }

    /// `to` and `mask` are as in [`FileCall::Stat`](super::decode::FileCall::Stat).
    pub(super) fn describe_if_masked(
        &self,
        caller: &Caller,
        at: Place,
        to: u64,
        mask: Option<u32>,
    ) -> Result<Response> {
        let Some(path) = self.masked_path(caller, at) else { return Ok(Response::Continue) };
        let file = self.stand_in(&path)?;
        Ok(Response::Return(sys::describe_to(caller.call.thread, to, file.as_fd(), mask)))
    }
}
