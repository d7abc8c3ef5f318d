//! The user's own suites: cases that must be denied, and cases that must work.

use super::denials::FORBIDDEN;
use super::probe;
use crate::report::Report;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use stockade_policy::error::{ErrorKind, Result};
use stockade_policy::profile::{Limit, Profile, Reference, parse_toml, read_text};
use stockade_policy::text::{nearest, quoted};

/// What a suite gives all its cases.
#[derive(Debug, Default)]
pub(super) struct Shared {
    pub path: String,
    pub policy: Option<Profile>,
    pub files: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Suite {
    policy: Option<Profile>,
    #[serde(default)]
    files: BTreeMap<String, String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    case: Vec<toml::Spanned<Case>>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub name: String,
    pub(super) policy: Option<Profile>,
    #[serde(default)]
    pub(super) files: BTreeMap<String, String>,
    /// Variables that the caller has.
    #[serde(default)]
    pub(super) env: BTreeMap<String, String>,
    pub(super) argv: Option<Vec<String>>,
    pub(super) probe: Option<Vec<String>>,
    #[serde(default)]
    pub(super) stdin: String,
    /// Also run it unconfined, where it must succeed.
    #[serde(default)]
    pub(super) control: bool,
    pub(super) expect: Expectation,
    #[serde(skip)]
    pub(super) shared: Arc<Shared>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Expectation {
    /// An error's name, or several joined by `|`.
    pub denied: Option<String>,
    allowed: Option<bool>,
    pub exit_code: Option<u8>,
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    pub limit: Option<Limit>,
}

#[derive(Debug, Serialize)]
pub struct Tested {
    pub suite: String,
    pub name: String,
    pub passed: bool,
    /// Why it did not pass.
    pub failure: Option<String>,
    pub seconds: f64,
    pub report: Option<Report>,
}

pub fn load(path: &Path) -> Result<Vec<Case>> {
    parse(path, &read_text(path)?)
}

pub fn parse(path: &Path, text: &str) -> Result<Vec<Case>> {
    let name = quoted(path);
    let mut suite: Suite = parse_toml(&name, text)?;
    if suite.case.is_empty() {
        return Err(ErrorKind::Profile.because(format!("{name} has no [[case]]")));
    }
    let beside = |profile: &mut Option<Profile>| {
        let parents = profile.iter_mut().flat_map(|it| it.extends.iter_mut().flatten());
        for parent in parents.filter(|it| Reference::is_path(it) && !it.starts_with('~')) {
            *parent = path.with_file_name(&*parent).to_string_lossy().into_owned();
        }
    };
    beside(&mut suite.policy);
    let shared = Arc::new(Shared {
        path: path.to_string_lossy().into_owned(),
        policy: suite.policy,
        files: suite.files,
        env: suite.env,
    });
    let mut cases = Vec::new();
    for case in suite.case {
        let start = case.span().start;
        let mut case = case.into_inner();
        case.shared = shared.clone();
        if let Err(cause) = case.validate() {
            let line = text[..start].matches('\n').count() + 1;
            return Err(ErrorKind::Profile.because(format!("{name}:{line}: {cause}")));
        }
        beside(&mut case.policy);
        cases.push(case);
    }
    Ok(cases)
}

impl Case {
    pub(super) fn errors(&self) -> impl Iterator<Item = &str> {
        self.expect.denied.iter().flat_map(|names| names.split('|')).map(str::trim)
    }

    fn validate(&self) -> std::result::Result<(), String> {
        let expect = &self.expect;
        let errors = [&probe::ERRORS.map(|(name, _)| name)[..], &[FORBIDDEN]].concat();
        if let Some(unknown) = self.errors().find(|name| !errors.contains(name)) {
            return Err(format!(
                "{unknown:?} is not an error that a wall gives; they are {}",
                errors.join(", ")
            ));
        }
        for (name, value) in self.shared.env.iter().chain(&self.env) {
            if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                return Err(format!("`env` has {name:?}, which no process could have"));
            }
        }
        let probes = probe::USAGE.map(|usage| usage.split(' ').next().unwrap_or(usage));
        match (self.argv.as_deref(), self.probe.as_deref()) {
            (None, Some([name, ..])) if !probes.contains(&name.as_str()) => Err(format!(
                "there is no probe {name:?}; did you mean `{}`?",
                nearest(name, probes).unwrap_or_default()
            )),
            (Some([]), _) | (_, Some([])) | (None, None) | (Some(_), Some(_)) => {
                Err("a case needs `argv` or `probe`, and not both".into())
            }
            _ if *expect == Expectation::default() => {
                Err("`expect` is empty, so the case would check nothing".into())
            }
            _ if expect.allowed == Some(false) => {
                Err("write `denied = \"EACCES\"`, with the error that you expect".into())
            }
            _ if expect.allowed.is_some()
                && (expect.denied.is_some() || expect.limit.is_some()) =>
            {
                Err("`allowed` cannot be expected together with `denied` or `limit`".into())
            }
            _ => Ok(()),
        }
    }
}
