//! Knowing a home directory by what it is, whatever `HOME` says.

use super::paths::{Resolver, is_within, parents};
use std::path::{Path, PathBuf};

/// Every directory in one of these is a home, even that of a user known only to LDAP.
const PARENTS_OF_HOMES: [&str; 2] = ["/home", "/Users"];

/// Credential stores that no project keeps under these names for another purpose.
const SIGNS_OF_CREDENTIALS: [&str; 16] = [
    ".ssh",
    ".gnupg",
    ".netrc",
    ".git-credentials",
    ".password-store",
    ".pgpass",
    ".vault-token",
    ".bash_history",
    ".zsh_history",
    ".mozilla",
    ".aws/credentials",
    ".kube/config",
    ".docker/config.json",
    ".config/gh",
    ".config/gcloud",
    ".local/share/keyrings",
];

/// Files that a login shell runs.
const SIGNS_OF_LOGIN: [&str; 5] = [".bashrc", ".bash_profile", ".profile", ".zshrc", ".zprofile"];

/// The real paths of the homes that this host's accounts have.
#[derive(Debug, PartialEq)]
pub(crate) struct Homes(Vec<PathBuf>);

impl Homes {
    /// `own` is the real path of `$HOME`.
    pub(crate) fn of_host(own: &Path) -> Self {
        let mut resolver = Resolver::default();
        let mut homes = vec![own.to_owned()];
        for home in crate::accounts::local_homes() {
            if let Ok(found) = resolver.resolve(&home)
                && found.node.is_some()
                && !homes.contains(&found.path)
            {
                homes.push(found.path);
            }
        }
        Self(homes)
    }

    pub(crate) fn add(&mut self, home: &Path) {
        self.0.push(home.into());
    }

    /// Whether the real path `dir` is an account's home, or above one.
    pub(crate) fn holds_one(&self, dir: &Path) -> bool {
        let is_by_convention = parents(dir).take(2).any(is_parent_of_homes);
        is_by_convention || self.0.iter().any(|home| is_within(home, dir))
    }

    /// The homes whose credential stores a grant of the real path `grant` could show.
    pub(crate) fn around(&self, grant: &Path, resolver: &mut Resolver) -> Vec<PathBuf> {
        let mut found = Vec::from_iter(self.0.iter().filter(|it| is_within(it, grant)).cloned());
        for parent in PARENTS_OF_HOMES.map(Path::new) {
            if is_within(parent, grant) {
                let entries =
                    resolver.recorder().reading(parent).read_dir().into_iter().flatten().flatten();
                found.extend(entries.map(|entry| entry.path()));
            }
        }
        // From a directory above the grant, only a hidden name leads to a store.
        let is_hidden = |dir: &&Path| {
            dir.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
        };
        let above = parents(grant).filter(is_hidden).filter_map(Path::parent);
        for dir in above.chain([grant]) {
            if self.holds_one(dir) || has_any(dir, &SIGNS_OF_CREDENTIALS, resolver) {
                found.push(dir.to_owned());
            }
        }
        found
    }
}

fn is_parent_of_homes(dir: &Path) -> bool {
    PARENTS_OF_HOMES.iter().any(|parent| dir.as_os_str() == *parent)
}

/// Whether someone logs in to `dir`. A checkout of dotfiles has the same names, and is a project.
pub(crate) fn looks_lived_in(dir: &Path, resolver: &mut Resolver) -> bool {
    could_be_lived_in(dir, resolver) && !has_any(dir, &[".git"], resolver)
}

pub(crate) fn could_be_lived_in(dir: &Path, resolver: &mut Resolver) -> bool {
    has_any(dir, &SIGNS_OF_CREDENTIALS, resolver) && has_any(dir, &SIGNS_OF_LOGIN, resolver)
}

fn has_any(dir: &Path, names: &[&str], resolver: &mut Resolver) -> bool {
    // A name that cannot be looked up may be behind a directory that a run has closed.
    let is_there = |name| resolver.resolve(&dir.join(name)).map_or(true, |it| it.node.is_some());
    names.iter().any(is_there)
}
