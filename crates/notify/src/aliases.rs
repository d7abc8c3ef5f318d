//! Other names for what a writable grant restricts. Where case is ignored, `.GIT` is `.git`: so
//! files are compared, and not only names.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use stockade_policy::paths::Node;
use stockade_policy::{Access, Files};

/// The paths of rules inside writable grants, by what another name would share with them.
#[derive(Default)]
pub(super) struct Aliases {
    by_inode: HashMap<(u64, u64), Vec<PathBuf>>,
    by_folded_name: HashMap<String, Vec<PathBuf>>,
}

fn folded(path: &Path) -> String {
    path.to_string_lossy().to_lowercase()
}

impl Aliases {
    pub(super) fn new(files: &Files) -> Self {
        let mut aliases = Self::default();
        for (named, rule) in files.writable_roots().flat_map(|root| files.below(root)) {
            if let Some(node) = rule.node.filter(|_| rule.access != Access::Write) {
                aliases.by_inode.entry((node.device, node.inode)).or_default().push(named.clone());
            }
            for part in named.ancestors() {
                let spellings = aliases.by_folded_name.entry(folded(part)).or_default();
                if spellings.iter().any(|it| it == part) {
                    break;
                }
                spellings.push(part.into());
            }
        }
        aliases
    }

    /// Whether `node`, which was found at `seen`, is restricted below `root` by another name.
    pub(super) fn has_file(&self, root: &Path, seen: &Path, node: Node) -> bool {
        let mut names = self.by_inode.get(&(node.device, node.inode)).into_iter().flatten();
        names.any(|named| named != seen && named.starts_with(root))
    }

    /// Whether the way from `root` to `path` differs only in case from the way to a rule.
    pub(super) fn is_misspelt(&self, root: &Path, path: &Path) -> bool {
        let mut parts = path.ancestors().take_while(|part| part.as_os_str() != root.as_os_str());
        parts.any(|part| {
            let mut spellings = self.by_folded_name.get(&folded(part)).into_iter().flatten();
            spellings.any(|named| named != part && named.starts_with(root))
        })
    }
}
