//! The user's own suites: cases that must be denied, and cases that must work.

use super::{World, probe};
use crate::Output;
use crate::error::{Context, ErrorKind, Result};
use crate::profile::{Limit, Profile, Reference, Span, parse_toml, read_text};
use crate::report::{Report, Status};
use crate::supervise::Stdio;
use crate::text::{nearest, quoted};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_OUTPUT: u64 = 16 << 20;

/// What a suite gives all its cases.
#[derive(Debug, Default)]
struct Shared {
    path: String,
    policy: Option<Profile>,
    files: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Suite {
    policy: Option<Profile>,
    #[serde(default)]
    files: BTreeMap<String, String>,
    #[serde(default)]
    case: Vec<toml::Spanned<Case>>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub name: String,
    policy: Option<Profile>,
    #[serde(default)]
    files: BTreeMap<String, String>,
    argv: Option<Vec<String>>,
    probe: Option<Vec<String>>,
    #[serde(default)]
    stdin: String,
    /// Also run it unconfined, where it must succeed.
    #[serde(default)]
    control: bool,
    expect: Expectation,
    #[serde(skip)]
    shared: Arc<Shared>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Expectation {
    /// An error's name, or several joined by `|`.
    denied: Option<String>,
    allowed: Option<bool>,
    exit_code: Option<u8>,
    stdout: Option<String>,
    stderr: Option<String>,
    limit: Option<Limit>,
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
    });
    let check = |case: toml::Spanned<Case>| {
        let (start, mut case) = (case.span().start, case.into_inner());
        if let Err(cause) = case.validate() {
            let line = text[..start].matches('\n').count() + 1;
            return Err(ErrorKind::Profile.because(format!("{name}:{line}: {cause}")));
        }
        beside(&mut case.policy);
        Ok(Case { shared: shared.clone(), ..case })
    };
    suite.case.into_iter().map(check).collect()
}

pub fn run_all(cases: &[Case], jobs: usize, tell: impl Fn(&Tested) + Sync) -> Vec<Tested> {
    super::in_parallel(cases, jobs, |case| {
        let began = Instant::now();
        let (failure, report) = match case.run() {
            Ok(output) => (case.judge(&output).err(), Some(output.report)),
            Err(error) => (Some(error.message), None),
        };
        let (suite, name, seconds) =
            (case.shared.path.clone(), case.name.clone(), began.elapsed().as_secs_f64());
        let tested = Tested { suite, name, passed: failure.is_none(), failure, seconds, report };
        tell(&tested);
        tested
    })
}

impl Case {
    fn errors(&self) -> impl Iterator<Item = &str> {
        self.expect.denied.iter().flat_map(|names| names.split('|')).map(str::trim)
    }

    fn validate(&self) -> std::result::Result<(), String> {
        let (expect, errors) = (&self.expect, probe::ERRORS.map(|(name, _)| name));
        if let Some(unknown) = self.errors().find(|name| !errors.contains(name)) {
            return Err(format!(
                "{unknown:?} is not an error that a wall gives; they are {}",
                errors.join(", ")
            ));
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

    /// A world with the fixtures in it, and the command for it.
    fn prepare(&self) -> Result<(World, Vec<String>)> {
        let world = World::new()?;
        for (name, contents) in self.shared.files.iter().chain(&self.files) {
            world.add(name, contents)?;
        }
        let Some(words) = &self.probe else {
            return Ok((world, self.argv.clone().unwrap_or_default()));
        };
        let program =
            std::env::current_exe().or_refuse(ErrorKind::Setup, "cannot find stockade")?;
        let start = [program.to_string_lossy().into_owned(), "probe".into()];
        let argv = start.into_iter().chain(words.iter().map(|word| world.expand(word))).collect();
        Ok((world, argv))
    }

    fn run(&self) -> Result<Output> {
        let (world, argv) = self.prepare()?;
        let mut sandbox = world.sandbox();
        for (name, policy) in [("the suite", &self.shared.policy), ("the case", &self.policy)] {
            policy.iter().for_each(|policy| sandbox.lay_on(name, policy.clone()));
        }
        let policy = sandbox.resolve()?;
        let timeout = policy.limit(Limit::Timeout).map_or(DEFAULT_TIMEOUT, Duration::from_millis);
        sandbox.rules().limits.timeout = Some(Span(timeout));
        sandbox.max_output(policy.limit(Limit::Output).unwrap_or(DEFAULT_OUTPUT));
        if self.probe.is_some() {
            sandbox.read(&argv[0]).rules().exec.allow =
                policy.exec.allow.as_ref().map(|_| vec![argv[0].clone().into()]);
        }
        if self.control {
            self.run_control(timeout)?;
        }
        sandbox.explain(self.expect.denied.is_some() && cfg!(target_os = "linux"));
        Ok(super::run_confined(
            sandbox.command(&argv[0]).args(&argv[1..]).stdin(Stdio::bytes(self.stdin.clone())),
        ))
    }

    fn run_control(&self, timeout: Duration) -> Result<()> {
        let (world, argv) = self.prepare()?;
        let run = || {
            let mut input = tempfile::tempfile()?;
            input.write_all(self.stdin.as_bytes()).and_then(|()| input.rewind())?;
            world.run_bare(&argv, input.into(), timeout)
        };
        let bare = run().or_refuse(ErrorKind::Setup, "the control did not start")?;
        let said = probe::answer(&bare.stdout).unwrap_or(excerpt(bare.stderr.as_bytes()));
        bare.succeeded
            .then_some(())
            .ok_or_else(|| ErrorKind::Setup.because(format!("it fails unconfined too: {said}")))
    }

    fn judge(&self, output: &Output) -> std::result::Result<(), String> {
        let (report, expect) = (&output.report, &self.expect);
        if let Some(error) = &report.error {
            return Err(format!("it never started: {error}"));
        }
        let said = probe::answer(&output.stdout).unwrap_or_else(|| excerpt(&output.stderr));
        let require = |holds: bool, expected: std::fmt::Arguments| {
            let ending = report.limit.map_or(format!("status {}", report.exit_status()), |limit| {
                format!("its {limit} limit")
            });
            holds
                .then_some(())
                .ok_or_else(|| format!("expected {expected}, but it ended with {ending}: {said}"))
        };
        require(
            report.limit == expect.limit,
            format_args!("{} limit", expect.limit.map_or("no", Limit::name)),
        )?;
        let must_succeed =
            expect.denied.is_none() && expect.exit_code.is_none() && expect.limit.is_none();
        require(!must_succeed || report.success(), format_args!("it to succeed"))?;
        expect.exit_code.map_or(Ok(()), |code| {
            require(report.exit_code == Some(code), format_args!("exit code {code}"))
        })?;
        for (name, wanted, got) in
            [("stdout", &expect.stdout, &output.stdout), ("stderr", &expect.stderr, &output.stderr)]
        {
            if let Some(wanted) = wanted
                .as_ref()
                .filter(|it| !String::from_utf8_lossy(got).contains(&it.replace("\r\n", "\n")))
            {
                return Err(format!("expected {wanted:?} in {name}, which was: {}", excerpt(got)));
            }
        }
        let Some(denied) = &expect.denied else { return Ok(()) };
        let printed =
            String::from_utf8_lossy(&[&*output.stdout, &output.stderr].concat()).to_lowercase();
        let was_given = |name: &str| {
            let errno =
                probe::ERRORS.iter().find(|(known, _)| *known == name).map(|it| it.1.to_string());
            let message = errno.unwrap_or_default().to_lowercase();
            let is_printed = printed.contains(message.split(" (").next().unwrap_or(name))
                || printed.contains(&name.to_lowercase());
            if self.probe.is_some() { said == name } else { is_printed }
        };
        require(
            report.status == Status::Exited && !report.success() && self.errors().any(was_given),
            format_args!("{denied}"),
        )?;
        // The same errors come from a mistyped path or a server that is down.
        let was_a_wall = report.denials.iter().any(|it| {
            !it.probe || self.probe.is_some() || printed.contains(&it.target.to_lowercase())
        });
        (was_a_wall || self.control).then_some(()).ok_or_else(|| {
            format!("it gave {denied}, but no wall was seen to refuse anything; add the fixture that it aims at, or `control = true`")
        })
    }
}

/// The end of some output.
fn excerpt(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(400)..]).trim().to_owned()
}
