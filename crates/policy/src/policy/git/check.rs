//! Checking the files of a git directory whose contents decide what a later `git` touches or obeys.
//! A live run and `changes apply` both come here.

use super::names::{self, Checked, is_replacement};
use super::objection::{Objection, shown, unchecked};
use super::objects::Objects;
use super::read::{self, MAX_BYTES, entries};
use super::refs::{self, Target, on_host};
use super::{
    Git, Guarded, check_config, check_index, check_objects, common_dir, hash_len, reftable,
};
use crate::policy::paths::{Recorder, with_suffix};
use crate::text::quoted;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// What a change to a git directory is judged against.
pub struct Checker<'a> {
    pub git: &'a Git,
    /// What the run cannot change in the working tree.
    pub guarded: &'a dyn Fn() -> Vec<Guarded>,
    pub may_read: &'a dyn Fn(&Path) -> bool,
    /// Where a stage would have its own version of a path.
    pub staged: &'a dyn Fn(&Path) -> Option<PathBuf>,
}

/// A git directory, and the one that has its objects and its config.
struct Repository<'a> {
    dir: &'a Path,
    common: PathBuf,
    hash_len: usize,
}

impl Checker<'_> {
    fn repository_of(&self, path: &Path) -> Result<Repository<'_>, Objection> {
        let recorder = Recorder::default();
        let dir = &self.git.dir_of(path).ok_or("is in no repository")?.path;
        let common = common_dir(&recorder, dir).map_err(unchecked)?;
        Ok(Repository { dir, common, hash_len: hash_len(&recorder, dir).map_err(unchecked)? })
    }

    fn objects(&self, repository: &Repository) -> Objects {
        let real = repository.common.join("objects");
        Objects::new((self.staged)(&real).into_iter().chain([real]), repository.hash_len)
    }

    /// Whether the file at `source`, which no run can change, may replace `path`, which is the
    /// `kind` of file in a git directory. Gives what a person should be told of it.
    pub fn check(
        &self,
        path: &Path,
        kind: Checked,
        source: &Path,
    ) -> Result<Option<String>, Objection> {
        if let Checked::Object(object) = kind {
            let pack = path.with_extension("pack");
            let pack = (self.staged)(&pack)
                .filter(|it| it.symlink_metadata().is_ok_and(|it| it.is_file()))
                .unwrap_or(pack);
            // Reading the config for each of many loose objects would double their cost.
            let hash_len = match path.file_name().map_or(0, OsStr::len) {
                38 if object == names::Object::Loose => 20,
                _ => self.repository_of(path)?.hash_len,
            };
            return check_objects::check(path, object, source, &pack, hash_len).map(|()| None);
        }
        let contents =
            File::open(source).and_then(|it| read::contents(&it, MAX_BYTES)).map_err(unchecked)?;
        let repository = self.repository_of(path)?;
        match kind {
            // git follows `ORIG_HEAD` and its like only if they begin so.
            Checked::Ref { directory: false } if !contents.starts_with(b"ref:") => {}
            // Without a valid `HEAD`, git would look for a repository in the working tree.
            Checked::Head | Checked::Ref { .. } => check_target(Target::parse(&contents).as_ref())?,
            Checked::PackedRefs => check_packed(path, &contents)?,
            Checked::Table => check_table(repository.dir, &contents)?,
            Checked::TableList
                if !str::from_utf8(&contents)
                    .is_ok_and(|it| it.split_terminator('\n').all(names::is_table)) =>
            {
                return Err("names something other than a table".into());
            }
            Checked::Index => {
                check_index::check(repository.dir, &contents, &(self.guarded)(), &|| {
                    self.objects(&repository)
                })?
            }
            Checked::Config => {
                let top = super::working_tree(&Recorder::default(), repository.dir)
                    .unwrap_or(repository.dir.into());
                let may_read = |path: &Path| {
                    // git tries the name with `.git` added too.
                    let names = [top.join(path), with_suffix(&top.join(path), ".git")];
                    let mut real = names.iter().filter_map(|it| it.canonicalize().ok()).peekable();
                    real.peek().is_some() && real.all(|it| (self.may_read)(&it))
                };
                let urls =
                    check_config::check(&on_host(path).unwrap_or_default(), &contents, &may_read)?;
                return Ok(urls
                    .first()
                    .map(|url| format!("{} now names the remote {}", quoted(path), quoted(url))));
            }
            Checked::TableList | Checked::Object(_) => {}
        }
        if kind.holds_refs() && kind != Checked::Table {
            self.check_heads(&repository, path, Some(&contents))?;
        }
        Ok(None)
    }

    /// Whether `path` may be removed. A packed or an older ref can then show through.
    pub fn check_removal(&self, path: &Path, kind: Checked) -> Result<(), Objection> {
        if kind.holds_refs() {
            self.check_heads(&self.repository_of(path)?, path, None)
        } else {
            Ok(())
        }
    }

    /// `git stash` and `git reset --hard` make the working tree what `HEAD` has. So that must not
    /// come to name anything new at a guarded path, in any working tree.
    fn check_heads(
        &self,
        repository: &Repository,
        path: &Path,
        contents: Option<&[u8]>,
    ) -> Result<(), Objection> {
        let changed =
            |file: &Path| if file == path { contents.map(<[u8]>::to_vec) } else { on_host(file) };
        let staged = |file: &Path| match (self.staged)(file)
            .filter(|it| it.symlink_metadata().is_ok())
        {
            Some(own) => read::open_real(&own).and_then(|it| read::contents(&it, MAX_BYTES)).ok(),
            None => changed(file),
        };
        let common = &repository.common;
        let linked = entries(&Recorder::default(), &common.join("worktrees")).map_err(unchecked)?;
        for dir in linked.iter().map(|entry| entry.path()).chain([common.clone()]) {
            let old = refs::head(&dir, common, &on_host);
            let is_ours = self.git.dirs.iter().any(|it| it.path == dir && it.has_worktree);
            let mut heads = vec![refs::head(&dir, common, &changed)];
            heads.extend((self.staged)(path).map(|_| refs::head(&dir, common, &staged)));
            if !is_ours
                && old.is_some()
                && heads.last() == Some(&None)
                && let Ok(tree) = super::working_tree(&Recorder::default(), &dir)
            {
                return Err(format!("loses the branch that is checked out in {}", quoted(tree)));
            }
            for new in heads.into_iter().flatten().filter(|new| Some(new) != old.as_ref()) {
                if is_ours {
                    check_index::check_head(
                        &dir,
                        old.as_deref(),
                        &new,
                        &(self.guarded)(),
                        &self.objects(repository),
                    )?;
                } else if let Ok(tree) = super::working_tree(&Recorder::default(), &dir) {
                    return Err(format!(
                        "moves the branch that is checked out in {}",
                        quoted(tree)
                    ));
                }
            }
        }
        Ok(())
    }
}

/// To update a symbolic ref, git writes the file that it names, without checking that name.
fn check_target(target: Option<&Target>) -> Result<(), Objection> {
    match target {
        Some(Target::Id(_)) => Ok(()),
        Some(Target::Name(name)) if is_ref_name(name) && !is_replacement(name) => Ok(()),
        _ => Err("is malformed, or points at something other than an ordinary ref".into()),
    }
}

fn check_table(dir: &Path, contents: &[u8]) -> Result<(), Objection> {
    let mut standing = None;
    for (name, target) in reftable::parse(contents).ok_or("is malformed")? {
        let Some(target) = target else { continue };
        let is_ordinary = is_ref_name(&name) && !is_replacement(&name)
            || str::from_utf8(&name).is_ok_and(names::is_root_ref);
        if is_ordinary && check_target(Some(&target)).is_ok() {
            continue;
        }
        if standing
            .get_or_insert_with(|| refs::in_tables(dir, &on_host).unwrap_or_default())
            .get(&name)
            != Some(&target)
        {
            return Err(format!("adds {}, which is not an ordinary ref", shown(&name)));
        }
    }
    Ok(())
}

/// git searches it by halves, so it must be in order for both of us to find the same.
fn check_packed(path: &Path, contents: &[u8]) -> Result<(), Objection> {
    let old = on_host(path).unwrap_or_default();
    let mut standing = None;
    let mut last: &[u8] = b"";
    let lines = contents
        .strip_suffix(b"\n")
        .or(contents.is_empty().then_some(contents))
        .ok_or("is malformed")?;
    for line in lines.split(|&byte| byte == b'\n') {
        let is_peeled = line
            .strip_prefix(b"^")
            .is_some_and(|id| matches!(Target::parse(id), Some(Target::Id(_))));
        if line.is_empty()
            || is_peeled
            || line.starts_with(b"# pack-refs with:") && last.is_empty() && !line.contains(&b'/')
        {
            continue;
        }
        let (name, target) = refs::packed(line).next().ok_or("is malformed")?;
        let is_loose = || {
            on_host(&path.with_file_name(OsStr::from_bytes(name))).and_then(|it| Target::parse(&it))
                == Some(target)
        };
        let is_ordinary = is_ref_name(name) && (!is_replacement(name) || is_loose());
        if !is_ordinary {
            let standing: &HashSet<_> =
                standing.get_or_insert_with(|| old.split(|&byte| byte == b'\n').collect());
            if !standing.contains(line) {
                return Err(format!("adds {}, which is not an ordinary ref", shown(name)));
            }
        }
        if std::mem::replace(&mut last, name) >= name {
            return Err("is out of order".into());
        }
    }
    Ok(())
}

/// Whether `name` is a path below `refs` that is no lock. git-check-ref-format(1) asks for more.
fn is_ref_name(name: &[u8]) -> bool {
    let is_plain = |part: &[u8]| {
        !part.is_empty()
            && !part.starts_with(b".")
            && !part.ends_with(b".lock")
            && part.iter().all(|&byte| byte > b' ' && byte != b'\\')
    };
    name.strip_prefix(b"refs/").is_some_and(|rest| rest.split(|&byte| byte == b'/').all(is_plain))
}
