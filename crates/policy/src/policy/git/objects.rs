//! Reading commits and trees.

use super::index::Entry;
use super::objection::{Objection, unchecked};
use gix_hash::{Kind, ObjectId};
use gix_object::{CommitRefIter, Find, TreeRefIter};
use std::borrow::Cow;
use std::collections::HashMap;
use std::path::PathBuf;

/// No tree or commit comes near this.
const MAX_BYTES: u64 = 64 << 20;
/// A few trees that name one another many times can stand for any number of files.
const MAX_ENTRIES: usize = 4_000_000;
const MAX_PATH: usize = 1 << 16;

pub fn hash_kind(hash_len: usize) -> Kind {
    if hash_len == 32 { Kind::Sha256 } else { Kind::Sha1 }
}

#[derive(Clone)]
pub struct Objects {
    stores: Vec<gix_odb::Handle>,
    hash: Kind,
}

/// What a person wants to know of a commit.
pub struct Commit {
    pub tree: Vec<u8>,
    pub parent: Option<Vec<u8>>,
    pub subject: String,
}

/// One entry of a tree: its mode and its id.
type Child = (u32, Vec<u8>);

pub(super) fn at_most(bytes: u64) -> gix_pack::data::DecodeLimits {
    gix_pack::data::DecodeLimits {
        max_entry_bytes: Some(bytes),
        max_decode_workspace_bytes: Some(bytes),
    }
}

impl Objects {
    /// Those in any of these directories, and in their alternates.
    pub fn new(dirs: impl IntoIterator<Item = PathBuf>, hash_len: usize) -> Self {
        let hash = hash_kind(hash_len);
        let options = || gix_odb::store::init::Options {
            decode_limits: at_most(MAX_BYTES),
            current_dir: Some("/".into()),
            ..Default::default()
        };
        let stores =
            dirs.into_iter().filter_map(|dir| gix_odb::at_opts(dir, hash, None, options()).ok());
        Self { stores: stores.collect(), hash }
    }

    /// A stage's objects have not been checked yet, so each is hashed.
    fn read(&self, id: &[u8], kind: gix_object::Kind) -> Result<Vec<u8>, Objection> {
        let id = ObjectId::try_from(id).map_err(unchecked)?;
        // git knows the empty tree without storing it.
        if kind == gix_object::Kind::Tree && id.is_empty_tree() {
            return Ok(Vec::new());
        }
        let mut buffer = Vec::new();
        for store in &self.stores {
            if let Ok(Some(object)) = store.try_find(&id, &mut buffer)
                && gix_object::compute_hash(self.hash, kind, object.data).is_ok_and(|it| it == id)
            {
                return Ok(object.data.to_vec());
            }
        }
        Err(unchecked(format_args!("there is no {kind} {id}")))
    }

    pub fn commit(&self, id: &[u8]) -> Result<Commit, Objection> {
        let bytes = self.read(id, gix_object::Kind::Commit)?;
        let fields = || CommitRefIter::from_bytes(&bytes, self.hash);
        let message = memchr::memmem::find(&bytes, b"\n\n").map_or(&[][..], |at| &bytes[at + 2..]);
        Ok(Commit {
            tree: fields().tree_id().map_err(unchecked)?.as_bytes().into(),
            parent: fields().parent_ids().next().map(|id| id.as_bytes().into()),
            subject: String::from_utf8_lossy(message).lines().next().unwrap_or_default().into(),
        })
    }

    fn children(&self, tree: &[u8]) -> Result<Vec<(Vec<u8>, Child)>, Objection> {
        let bytes = self.read(tree, gix_object::Kind::Tree)?;
        let mut children = Vec::new();
        for entry in TreeRefIter::from_bytes(&bytes, self.hash) {
            let entry = entry.map_err(unchecked)?;
            let mode = u32::from(entry.mode.kind() as u16);
            children.push((entry.filename.to_vec(), (mode, entry.oid.as_bytes().into())));
        }
        Ok(children)
    }

    /// What the tree `new` has and `old` has not, as if both were at `prefix`. Only the paths that
    /// are `wanted` are entered or given.
    pub fn changes(
        &self,
        old: Option<&[u8]>,
        new: &[u8],
        prefix: &[u8],
        wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<Vec<Entry<'static>>, Objection> {
        const TREE: u32 = 0o040000;
        let mut changes = Vec::new();
        let mut pending = vec![(prefix.to_vec(), old.map(<[u8]>::to_vec), new.to_vec())];
        let mut seen = 0;
        while let Some((dir, old, new)) = pending.pop() {
            let old: HashMap<_, _> =
                old.and_then(|it| self.children(&it).ok()).into_iter().flatten().collect();
            for (name, child) in self.children(&new)? {
                seen += 1;
                if seen > MAX_ENTRIES || dir.len() > MAX_PATH {
                    return Err("has too large a tree".into());
                }
                let path = [&dir[..], &name].concat();
                let before = old.get(&name);
                if before == Some(&child) || !wanted(&path) && !name.contains(&b'/') {
                    continue;
                }
                match child {
                    (TREE, id) => {
                        let before =
                            before.filter(|(mode, _)| *mode == TREE).map(|(_, id)| id.clone());
                        pending.push(([&path[..], b"/"].concat(), before, id));
                    }
                    (mode, id) => {
                        changes.push(Entry::skipped(Cow::Owned(path), mode, Cow::Owned(id)))
                    }
                }
            }
        }
        Ok(changes)
    }
}
