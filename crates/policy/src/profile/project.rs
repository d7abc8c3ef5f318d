//! A project's own profile. It is loaded unasked only while it is exactly what the user approved.

use super::layers::{Layer, Reference, config_dir, flatten};
use super::{Profile, read_text};
use crate::error::Result;
use sha2::{Digest, Sha256};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// What a project's profile is called.
pub const PROJECT_PROFILE: &str = "stockade.toml";

/// The layers of a profile that has been approved, as they were read when that was checked.
#[derive(Debug, Clone)]
pub struct Approved(pub(super) Vec<Arc<Layer>>);

impl PartialEq for Approved {
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().map(Arc::as_ptr).eq(other.0.iter().map(Arc::as_ptr))
    }
}

/// The project that a working directory is in.
#[derive(Debug)]
pub struct Project {
    /// The directory with the approved profile, or else the top of the checkout, or else the
    /// working directory.
    pub root: PathBuf,
    /// Its profile, if that is approved.
    pub profile: Option<Reference>,
    /// The profiles on the way up that are not.
    pub ignored: Vec<PathBuf>,
}

/// The file that holds the approval of the profile at the real path `file`.
pub fn approval_file(state: &Path, file: &Path) -> PathBuf {
    state.join("trusted").join(hex::encode(&Sha256::digest(file.as_os_str().as_bytes())[..16]))
}

fn digest_line(text: &str) -> String {
    hex::encode(Sha256::digest(text)) + "\n"
}

/// What approves the profile at `file` as it is now: the digest of its text, and then that of each
/// file that it extends. The user's own profiles are theirs to change.
pub fn approval_of(file: &Path) -> Result<(String, Approved)> {
    let layers = flatten(&Reference::NameOrPath(file.into()))?;
    let approved = Approved(layers);
    Ok((approved.files().map(|(_, text)| digest_line(text)).collect(), approved))
}

/// A file that has not been approved is not parsed.
fn approved(state: &Path, file: &Path) -> Option<Approved> {
    let given = std::fs::read_to_string(approval_file(state, file)).ok()?;
    if !given.starts_with(&digest_line(&read_text(file).ok()?)) {
        return None;
    }
    approval_of(file).ok().filter(|(now, _)| *now == given).map(|(_, layers)| layers)
}

impl Project {
    /// `cwd` is a real path. `can_be_root` says which directories above it may be a project's.
    pub fn around(cwd: &Path, state: &Path, can_be_root: impl Fn(&Path) -> bool) -> Self {
        let owner = |dir: &Path| dir.metadata().ok().map(|meta| meta.uid());
        let mut top = None;
        let mut ignored = Vec::new();
        for (depth, dir) in cwd.ancestors().take_while(|dir| can_be_root(dir)).enumerate() {
            let file = dir.join(PROJECT_PROFILE);
            // A run can leave such a file further down, which must not displace the real one.
            if file.is_file() {
                if let Some(layers) = approved(state, &file) {
                    let profile = Some(Reference::Project(layers.seen_from_below(depth)));
                    return Self { root: dir.into(), profile, ignored };
                }
                ignored.extend(top.is_none().then_some(file));
            }
            if top.is_none() && dir.join(".git").exists() && owner(dir) == owner(cwd) {
                top = Some(dir);
            }
        }
        Self { root: top.unwrap_or(cwd).into(), profile: None, ignored }
    }
}

impl Approved {
    /// The path and text of each file that the approval covers, the profile's own first.
    pub fn files(&self) -> impl Iterator<Item = (&Path, &str)> {
        let own = config_dir();
        let files = self.0.iter().rev().filter_map(|it| Some((it.file.as_deref()?, it.text())));
        files.filter(move |(file, _)| !file.starts_with(&own))
    }

    /// Its relative paths start at the project's root, which is `depth` directories up.
    fn seen_from_below(self, depth: usize) -> Self {
        let up = PathBuf::from_iter(std::iter::repeat_n("..", depth));
        let moved = |path: &Path| {
            let is_fixed = path.starts_with("~") || path.as_os_str().as_bytes().starts_with(b"$");
            if is_fixed { path.to_owned() } else { up.join(path) }
        };
        let restate = |layer: Arc<Layer>| {
            if depth == 0 || layer.file.is_none() {
                return layer;
            }
            let mut profile = layer.profile.clone();
            let allowed = profile.exec.allow.iter_mut().flatten();
            let secrets = profile.secrets.values_mut().flat_map(|it| &mut it.file);
            let listed = profile.filesystem.lists_mut().into_iter().flatten();
            for path in listed.chain(allowed).chain(secrets) {
                *path = moved(path);
            }
            let programs =
                profile.secrets.values_mut().flat_map(|it| it.command.as_mut()?.first_mut());
            for program in programs.filter(|it| it.contains('/')) {
                *program = moved(program.as_ref()).to_string_lossy().into_owned();
            }
            profile.exec.pins =
                profile.exec.pins.iter().map(|(path, it)| (moved(path), *it)).collect();
            layer.restated(profile, layer.file.clone()).into()
        };
        Self(self.0.into_iter().map(restate).collect())
    }

    /// Only what it hides and protects.
    pub(super) fn restrictions(&self) -> Vec<Arc<Layer>> {
        let mut layers = Vec::new();
        for layer in self.0.iter().filter(|layer| layer.file.is_some()) {
            let mut profile = Profile::default();
            profile.filesystem.deny = layer.profile.filesystem.deny.clone();
            profile.filesystem.mask = layer.profile.filesystem.mask.clone();
            profile.filesystem.protect = layer.profile.filesystem.protect.clone();
            profile
                .filesystem
                .deny
                .extend(layer.profile.secrets.values().flat_map(|it| it.file.clone()));
            profile.network.deny = layer.profile.network.deny.clone();
            layers.push(layer.restated(profile, layer.file.clone()).into());
        }
        layers
    }
}
