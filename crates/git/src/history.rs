//! Refs as they stood before a run changed any, and the objects that runs have deleted.

use crate::{make_directory, make_parent, unless_missing, walk};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use stockade_policy::git::GitHome;
use stockade_policy::git::refs::{self, Refs, Target};
use stockade_policy::paths::with_suffix;

/// As long as git itself keeps an object that nothing names.
const LIFE: Duration = Duration::from_secs(14 * 24 * 3600);
/// One line for each ref that is not packed: its name, a space and its target.
const UNPACKED: &str = "refs";
const PACKED: &str = "packed-refs";
/// The list of stashes, and where history is cut off.
const COPIED: [&str; 2] = ["logs/refs/stash", "shallow"];

/// The refs of a repository at one time.
#[derive(Debug, Clone)]
pub struct Snapshot {
    pub time: SystemTime,
    dir: PathBuf,
}

fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    make_parent(to)?;
    match fs::hard_link(from, to) {
        Err(error)
            if ![io::ErrorKind::NotFound, io::ErrorKind::AlreadyExists].contains(&error.kind()) =>
        {
            // Half a file must never be taken for the whole.
            let partial = with_suffix(to, ".partial");
            fs::copy(from, &partial)?;
            fs::rename(partial, to)
        }
        linked => linked,
    }
}

/// The snapshots of a repository, the latest first.
pub fn snapshots(home: &GitHome) -> Vec<Snapshot> {
    let entries = home.dir.join("snapshots").read_dir().into_iter().flatten().flatten();
    let mut all = Vec::from_iter(entries.filter_map(|entry| {
        let nanoseconds = entry.file_name().to_str()?.parse().ok()?;
        Some(Snapshot { time: UNIX_EPOCH + Duration::from_nanos(nanoseconds), dir: entry.path() })
    }));
    all.sort_by_key(|snapshot| std::cmp::Reverse(snapshot.time));
    all
}

fn packed_in(dir: &Path) -> Refs {
    let text = refs::on_host(&dir.join(PACKED)).unwrap_or_default();
    refs::packed(&text).map(|(name, target)| (name.to_vec(), target)).collect()
}

pub fn refs_now(home: &GitHome) -> io::Result<Refs> {
    Ok(packed_in(&home.git_dir).into_iter().chain(refs::unpacked(&home.git_dir)?).collect())
}

/// Records the refs as they are now.
pub fn take_snapshot(home: &GitHome) -> io::Result<()> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let dir = home.dir.join("snapshots").join(now.as_nanos().to_string());
    let partial = with_suffix(&dir, ".partial");
    make_directory(&partial)?;
    // In this order, so that a ref which is packed meanwhile is not missed.
    let lines = refs::unpacked(&home.git_dir)?
        .into_iter()
        .map(|(name, it)| [&name[..], b" ", &it.text(), b"\n"].concat());
    fs::write(partial.join(UNPACKED), Vec::from_iter(lines.flatten()))?;
    unless_missing(link_or_copy(&home.git_dir.join(PACKED), &partial.join(PACKED)))?;
    for name in COPIED.iter().filter(|name| home.git_dir.join(name).exists()) {
        make_parent(&partial.join(name))?;
        fs::copy(home.git_dir.join(name), partial.join(name))?;
    }
    fs::rename(partial, dir)?;
    remove_expired(home);
    Ok(())
}

fn remove_expired(home: &GitHome) {
    let is_old = |time: SystemTime| time.elapsed().is_ok_and(|age| age > LIFE);
    let expired = Vec::from_iter(snapshots(home).into_iter().filter(|it| is_old(it.time)));
    if expired.is_empty() {
        return;
    }
    for snapshot in expired {
        let _ = fs::remove_dir_all(snapshot.dir);
    }
    let kept = home.dir.join("kept");
    for (name, _) in walk(&kept).into_iter().filter(|(_, is_directory)| !is_directory) {
        let kept_at =
            |meta: fs::Metadata| UNIX_EPOCH + Duration::from_secs(meta.ctime().max(0) as u64);
        if kept.join(&name).symlink_metadata().map(kept_at).is_ok_and(is_old) {
            let _ = fs::remove_file(kept.join(name));
        }
    }
}

/// Must come before the object or pack at `path` is deleted.
pub fn keep(home: &GitHome, path: &Path) -> io::Result<()> {
    // No run can write this cache anew, and `git fsck` fails if it names a commit that has gone.
    unless_missing(fs::remove_file(home.git_dir.join("objects/info/commit-graph")))?;
    unless_missing(fs::remove_dir_all(home.git_dir.join("objects/info/commit-graphs")))?;
    let kept =
        home.dir.join("kept").join(path.strip_prefix(&home.git_dir).map_err(io::Error::other)?);
    match link_or_copy(path, &kept) {
        // This moves its ctime, from which its life is counted.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            fs::set_permissions(&kept, kept.metadata()?.permissions())
        }
        linked => unless_missing(linked),
    }
}

impl Snapshot {
    pub fn refs(&self) -> io::Result<Refs> {
        let mut all = packed_in(&self.dir);
        for line in fs::read(self.dir.join(UNPACKED))?.split(|&byte| byte == b'\n') {
            let mut fields = line.splitn(2, |&byte| byte == b' ');
            all.extend(
                fields.next().map(<[u8]>::to_vec).zip(fields.next().and_then(Target::parse)),
            );
        }
        Ok(all)
    }

    /// Puts back every object that has been kept. Returns how many files that took.
    pub fn restore_objects(&self, home: &GitHome) -> io::Result<usize> {
        let kept = home.dir.join("kept");
        let mut count = 0;
        for (name, _) in walk(&kept).into_iter().filter(|(_, is_directory)| !is_directory) {
            let path = home.git_dir.join(&name);
            let length = |path: &Path| path.metadata().ok().map(|meta| meta.len());
            if length(&path) != length(&kept.join(&name)) {
                unless_missing(fs::remove_file(&path))?;
                fs::create_dir_all(path.parent().unwrap_or(&path))?;
                link_or_copy(&kept.join(name), &path)?;
                count += 1;
            }
        }
        Ok(count)
    }

    /// Puts back the list of stashes and the ends of a shallow history.
    pub fn restore_lists(&self, home: &GitHome) -> io::Result<()> {
        for name in COPIED {
            let (saved, real) = (self.dir.join(name), home.git_dir.join(name));
            if saved.exists() {
                fs::create_dir_all(real.parent().unwrap_or(&real))?;
                fs::copy(saved, real)?;
            } else if name == "shallow" {
                unless_missing(fs::remove_file(real))?;
            }
        }
        Ok(())
    }
}
