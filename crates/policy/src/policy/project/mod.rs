//! What real projects keep in their trees: secrets at any depth, repositories, files that tools act
//! on unasked, and hard links. Every grant is searched for these, and they get rules of their own.

mod covers;
pub mod hard_links;
mod hazards;
mod listing;
mod redact;
pub(crate) mod stored;
mod survey;
mod tree;
pub mod used_profiles;

pub use covers::{Cover, STAND_IN};
pub use hazards::{Baseline, HELD, Hazard, Remedy};
pub use listing::Found;
pub(crate) use redact::{has_credentials, has_private_key, redacted_for};
pub use redact::{redacted, restored, without_url_credentials};
pub(super) use survey::survey;
pub use tree::{Finding, Scope, Tree};

use std::path::PathBuf;

/// What a search of the grants has found, beyond the rules that it added.
#[derive(Debug, Clone, Default)]
pub struct Project {
    /// All that was searched.
    pub scopes: Vec<Scope>,
    pub baseline: Baseline,
    /// Files that a link with a notable name leads to.
    linked: Vec<Finding>,
    /// The names of each file that must be replaced by a copy before a run, because it has another
    /// name outside the writable grants.
    pub shared_files: Vec<Vec<PathBuf>>,
    /// Paths that hold such files and are read-only instead.
    pub shared_paths: Vec<PathBuf>,
    /// Profiles in use that are not yet listed as used.
    pub new_profiles: Vec<PathBuf>,
}
