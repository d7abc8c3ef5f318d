//! What a stage does to a repository, as a person would put it.

use super::index::{self, Entry};
use super::objects::Objects;
use super::refs::{self, Refs, Target, on_host};
use super::{hash_len, read};
use crate::policy::cache::Cache;
use crate::policy::digest;
use crate::policy::paths::Recorder;
use crate::profile::Digest;
use std::path::Path;

const MOST_COMMITS: usize = 1000;

/// A ref that is made, moved or deleted.
#[derive(Debug)]
pub struct RefChange {
    pub name: String,
    pub before: Option<String>,
    pub after: Option<String>,
    /// The subjects of its new commits, the latest first.
    pub commits: Vec<String>,
}

fn digest_of(entries: &[Entry]) -> Vec<u8> {
    digest::of_bytes(&Vec::from_iter(entries.iter().flat_map(Entry::essence))).0.into()
}

/// The digest of what the index at `file` stages in the git directory `dir`. Refreshing it changes nothing.
pub fn index_digest(dir: &Path, file: &Path, cache: Cache) -> Option<Digest> {
    let recorder = Recorder::default();
    let bytes = if file == dir.join("index") {
        index::remembered(&recorder, cache, dir, b"entries", digest_of).ok()?
    } else {
        index::inspect(&recorder, dir, &read::open_real(file).ok()?, |it| digest_of(&it.entries))
            .ok()?
    };
    Some(Digest(bytes.try_into().ok()?))
}

/// How the refs of the git directory `dir` differ under the layer `upper`. `loose` are the names in it.
pub fn ref_changes(dir: &Path, upper: &Path, loose: &[&Path]) -> Vec<RefChange> {
    let staged = |path: &Path| match upper.join(path.strip_prefix(dir).ok()?) {
        own if own.symlink_metadata().is_ok() => {
            read::contents(&read::open_real(&own).ok()?, read::MAX_BYTES).ok()
        }
        _ => on_host(path),
    };
    let all = |contents: refs::Contents| {
        refs::in_tables(dir, contents).unwrap_or_else(|| {
            let packed = contents(&dir.join("packed-refs")).unwrap_or_default();
            let mut refs =
                Refs::from_iter(refs::packed(&packed).map(|(name, it)| (name.to_vec(), it)));
            for name in loose {
                let target = contents(&dir.join(name)).and_then(|text| Target::parse(&text));
                refs.extend(target.map(|it| (name.as_os_str().as_encoded_bytes().to_vec(), it)));
            }
            refs
        })
    };
    let (before, after) = (all(&on_host), all(&staged));
    let hash_len = hash_len(&Recorder::default(), dir).unwrap_or(20);
    let real = Objects::new([dir.join("objects")], hash_len);
    let both = Objects::new([upper.join("objects"), dir.join("objects")], hash_len);
    let names = std::collections::BTreeSet::from_iter(before.keys().chain(after.keys()));
    let is_shown = |name: &&Vec<u8>| {
        (name.starts_with(b"refs/") || *name == b"HEAD") && before.get(*name) != after.get(*name)
    };
    let short = |target: &Target| match target {
        Target::Id(id) => hex::encode(&id[..4]),
        Target::Name(name) => String::from_utf8_lossy(name).into_owned(),
    };
    let mut changes = Vec::new();
    for name in names.into_iter().filter(is_shown) {
        let mut commits = Vec::new();
        let mut next =
            if let Some(Target::Id(id)) = after.get(name) { Some(id.clone()) } else { None };
        while let Some(id) =
            next.filter(|id| commits.len() < MOST_COMMITS && real.commit(id).is_err())
            && let Ok(commit) = both.commit(&id)
        {
            commits.push(commit.subject);
            next = commit.parent;
        }
        let [before, after] = [&before, &after].map(|refs| refs.get(name).map(short));
        changes.push(RefChange {
            name: String::from_utf8_lossy(name).into_owned(),
            before,
            after,
            commits,
        });
    }
    changes
}
