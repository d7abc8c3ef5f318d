//! Finding profiles by name or path and flattening `extends` into an ordered list of layers.

use super::origin::{Origin, Source};
use super::{Profile, parse_toml, read_text};
use crate::accounts::home_dir;
use crate::error::{Error, ErrorKind, Result};
use crate::text::{nearest, quoted};
use std::borrow::Cow;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

const MAX_DEPTH: usize = 8;
const MAX_LAYERS: usize = 64;

macro_rules! built_in {
    ($($name:literal)*) => {
        [$(($name, include_str!(concat!("../../profiles/", $name, ".toml")))),*]
    };
}

const BUILT_IN: [(&str, &str); 18] = built_in!(
    "workspace" "strict" "git" "sign" "python" "node" "rust" "go" "java"
    "browser" "debug" "gpu" "claude" "codex" "gemini" "opencode" "system" "credentials"
);
/// The other built-in profiles are add-ons, even those that extend one another.
const BASES: [&str; 3] = ["system", "workspace", "strict"];

/// The name and text of each profile that is built in.
pub fn built_in_profiles() -> &'static [(&'static str, &'static str)] {
    &BUILT_IN
}

/// Where the user's own profiles are found by name.
pub fn config_dir() -> PathBuf {
    let configured = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let base = configured.filter(|path| path.is_absolute());
    base.unwrap_or_else(|| home_dir().join(".config")).join("stockade")
}

/// The name and path of each of the user's own profiles.
pub fn user_profiles() -> Vec<(String, PathBuf)> {
    let entries = config_dir().read_dir().into_iter().flatten().flatten();
    let mut found = Vec::new();
    for entry in entries {
        if let Some(name) = entry.file_name().to_str().and_then(|it| it.strip_suffix(".toml")) {
            found.push((name.to_owned(), entry.path()));
        }
    }
    found.sort();
    found
}

/// A profile to lay on a policy.
#[derive(Debug, Clone, PartialEq)]
pub enum Reference {
    /// A path if it has a `/` or ends in `.toml`; otherwise a built-in or user profile's name.
    NameOrPath(PathBuf),
    /// A profile that is not in a file, and what to call it in denials.
    Value(&'static str, Box<Profile>),
    #[doc(hidden)]
    Project(super::project::Approved),
}

/// One profile of a policy.
#[derive(Debug)]
pub struct Layer {
    /// What it says.
    pub profile: Profile,
    /// The file that it was read from, which a run must not be able to change.
    pub file: Option<PathBuf>,
    source: Arc<Source>,
}

impl Layer {
    /// The origin of entry number `index` of `key`.
    pub fn origin(&self, key: &'static str, index: usize, entry: impl Into<OsString>) -> Origin {
        Origin::new(&self.source, key, index, entry.into())
    }

    /// A profile that is not in a file, and is called `name` in denials.
    pub fn of(name: &str, profile: Profile) -> Self {
        Self { profile, file: None, source: Source::new(name.into(), "".into(), false) }
    }

    /// A layer that says `profile`, and whose rules have the origins that this one's have.
    pub fn restated(&self, profile: Profile, file: Option<PathBuf>) -> Self {
        Self { profile, file, source: self.source.clone() }
    }

    pub(super) fn text(&self) -> &str {
        &self.source.text
    }

    fn is_built_in(&self, name: &str) -> bool {
        self.source.built_in && self.source.name == name
    }

    /// Whether it says what the base is.
    fn chooses_base(&self) -> bool {
        self.profile.extends.is_some()
            && (!self.source.built_in || BASES.contains(&&*self.source.name))
    }

    fn parse(name: String, text: Cow<'static, str>, file: Option<PathBuf>) -> Result<Arc<Self>> {
        let profile = parse_toml(&name, &text)?;
        Ok(Arc::new(Self { profile, source: Source::new(name, text, file.is_none()), file }))
    }

    fn load(reference: &Reference, base: &Path) -> Result<Arc<Self>> {
        static PARSED: [OnceLock<Result<Arc<Layer>>>; BUILT_IN.len()] =
            [const { OnceLock::new() }; BUILT_IN.len()];
        let wanted = match reference {
            Reference::NameOrPath(wanted) => wanted,
            Reference::Value(name, profile) => {
                return Ok(Self::of(name, (**profile).clone()).into());
            }
            Reference::Project(_) => unreachable!("it has been loaded"),
        };
        if let Some(at) = BUILT_IN.iter().position(|(name, _)| wanted.as_os_str() == *name) {
            let (name, text) = BUILT_IN[at];
            return PARSED[at].get_or_init(|| Self::parse(name.into(), text.into(), None)).clone();
        }
        let file = locate(wanted, base)?;
        Self::parse(quoted(&file), read_text(&file)?.into(), Some(file))
    }

    fn is(&self, other: &Self) -> bool {
        let real = |layer: &Self| layer.file.as_ref()?.canonicalize().ok();
        std::ptr::eq(self, other) || real(self).is_some_and(|mine| Some(mine) == real(other))
    }
}

impl Reference {
    /// Whether `text` would be taken for a path rather than a name.
    pub fn is_path(text: &str) -> bool {
        text.contains('/') || text.ends_with(".toml")
    }
}

fn locate(wanted: &Path, base: &Path) -> Result<PathBuf> {
    let name = wanted.to_string_lossy();
    if Reference::is_path(&name) {
        let in_home = wanted.strip_prefix("~").map(|rest| home_dir().join(rest));
        return Ok(in_home.unwrap_or_else(|_| base.join(wanted)));
    }
    let own = user_profiles();
    if let Some((_, path)) = own.iter().find(|(known, _)| *known == name) {
        return Ok(path.clone());
    }
    let file = format!("{name}.toml");
    let known = BUILT_IN.iter().map(|(name, _)| *name).chain(own.iter().map(|(name, _)| &**name));
    Err(ErrorKind::Profile.because(format!(
        "no profile is called {}; did you mean `{}`? A path needs a / or the ending .toml",
        quoted(wanted),
        if base.join(&file).exists() { &file } else { nearest(&name, known).unwrap_or_default() },
    )))
}

/// The built-in profile would win, and the rules in the user's file would count for nothing.
fn refuse_ambiguous(reference: &Reference) -> Result<()> {
    let Reference::NameOrPath(name) = reference else { return Ok(()) };
    if !BUILT_IN.iter().any(|(built_in, _)| name.as_os_str() == *built_in) {
        return Ok(());
    }
    let own = config_dir().join(name).with_extension("toml");
    if !own.exists() {
        return Ok(());
    }
    Err(ErrorKind::Profile.because(format!(
        "`{}` is a built-in profile, so it does not mean {}; rename that file, or give its path",
        name.display(),
        quoted(&own)
    )))
}

pub(super) fn system() -> &'static Layer {
    static SYSTEM: OnceLock<Arc<Layer>> = OnceLock::new();
    SYSTEM.get_or_init(|| named("system").expect("the built-in profiles are valid"))
}

fn named(name: &str) -> Result<Arc<Layer>> {
    Layer::load(&Reference::NameOrPath(name.into()), Path::new(""))
}

/// One profile and all that it extends, lowest first.
pub(super) fn flatten(reference: &Reference) -> Result<Vec<Arc<Layer>>> {
    let mut stack = Stack { layers: Vec::new(), open: Vec::new() };
    stack.push(Layer::load(reference, Path::new(""))?)?;
    Ok(stack.layers)
}

/// Every layer that `references` stand for, lowest first.
pub fn stack(references: &[Reference]) -> Result<Vec<Arc<Layer>>> {
    let mut stack = Stack { layers: vec![named("credentials")?], open: Vec::new() };
    let mut project = None;
    for reference in references {
        refuse_ambiguous(reference)?;
        match reference {
            Reference::Project(approved) => project = Some(approved),
            _ => stack.push(Layer::load(reference, Path::new(""))?)?,
        }
    }
    if let Some(project) = project {
        // Whoever asks for a narrower base does not want the project's grants back.
        let has = |name| stack.layers.iter().any(|it| it.is_built_in(name));
        let is_narrower =
            has("strict") || !has("workspace") && stack.layers.iter().any(|it| it.chooses_base());
        if is_narrower {
            stack.layers.extend(project.restrictions());
        } else {
            stack.insert_below(project.0.clone());
        }
    }
    if !stack.layers.iter().any(|layer| layer.chooses_base()) {
        stack.insert_below(vec![named("system")?, named("workspace")?]);
    }
    Ok(stack.layers)
}

struct Stack {
    layers: Vec<Arc<Layer>>,
    /// The chain of profiles whose `extends` is being followed.
    open: Vec<Arc<Layer>>,
}

impl Stack {
    /// Puts `layers` under all the others but `credentials`.
    fn insert_below(&mut self, layers: Vec<Arc<Layer>>) {
        let mut above = self.layers.split_off(1);
        above.retain(|layer| !layers.iter().any(|it| it.is(layer)));
        let (bases, above): (Vec<_>, _) =
            above.into_iter().partition(|it| BASES.iter().any(|name| it.is_built_in(name)));
        self.layers.extend(bases.into_iter().chain(layers).chain(above));
    }

    fn push(&mut self, layer: Arc<Layer>) -> Result<()> {
        if self.open.iter().any(|open| open.is(&layer)) {
            return Err(self.refusal(&layer, "`extends` forms a cycle"));
        }
        if self.layers.iter().any(|placed| placed.is(&layer)) {
            return Ok(());
        }
        if self.open.len() >= MAX_DEPTH && layer.file.is_some() {
            return Err(self.refusal(&layer, &format!("`extends` is more than {MAX_DEPTH} deep")));
        }
        if self.layers.len() >= MAX_LAYERS {
            return Err(self.refusal(&layer, &format!("there are more than {MAX_LAYERS} profiles")));
        }
        self.open.push(layer.clone());
        let base = layer.file.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        for (index, name) in layer.profile.extends.iter().flatten().enumerate() {
            let parent =
                Layer::load(&Reference::NameOrPath(name.into()), base).map_err(|error| {
                    let origin = layer.origin("extends", index, name);
                    error.kind.because(format!("{origin}: {error}"))
                })?;
            self.push(parent)?;
        }
        self.open.pop();
        self.layers.push(layer);
        Ok(())
    }

    fn refusal(&self, last: &Arc<Layer>, cause: &str) -> Error {
        let chain: Vec<&str> = self.open.iter().chain([last]).map(|it| &*it.source.name).collect();
        ErrorKind::Profile.because(format!("{cause}: {}", chain.join(" -> ")))
    }
}
