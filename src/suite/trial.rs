//! Running one case of a suite, and judging how it ended.

use super::cases::{Case, Tested};
use super::mirror::{self, HARNESS, Mirror, Mirrored};
use super::parallel::{in_parallel, run_confined};
use super::site::Site;
use super::stand_ins::follow;
use super::{denials, probe};
use crate::report::{Isolation, Status};
use crate::supervise::Stdio;
use crate::{Output, Sandbox};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::paths::Resolver;
use stockade_policy::profile::{self, Limit};
use stockade_policy::text::quoted;
use stockade_policy::{Denial, Policy};

/// For a policy that has none, so that a case ends. In milliseconds and bytes.
const SAFETY_LIMITS: [(Limit, u64); 2] = [(Limit::Timeout, 60_000), (Limit::Output, 16 << 20)];

/// Why a case did not pass.
type Judgement = std::result::Result<(), String>;

/// A case that has been run.
struct Trial<'a> {
    mirror: Mirror<'a>,
    policy: Policy,
    argv: Vec<String>,
    output: Output,
}

pub fn run_all(cases: &[Case], jobs: usize, tell: impl Fn(&Tested) + Sync) -> Result<Vec<Tested>> {
    let site = Site::of_project()?;
    Ok(in_parallel(cases, jobs, |case| {
        let began = Instant::now();
        let (failure, report) = match case.run(&site) {
            Ok(trial) => (case.judge(&trial).err(), Some(trial.output.report)),
            Err(error) => (Some(error.message), None),
        };
        let tested = Tested {
            suite: case.shared.path.clone(),
            name: case.name.clone(),
            passed: failure.is_none(),
            failure,
            seconds: began.elapsed().as_secs_f64(),
            report,
        };
        tell(&tested);
        tested
    }))
}

impl Case {
    /// The policy, as it would be used.
    fn sandbox(&self) -> Sandbox {
        let mut sandbox = Sandbox::new();
        for (name, policy) in [("the suite", &self.shared.policy), ("the case", &self.policy)] {
            if let Some(policy) = policy {
                sandbox.lay_on(name, policy.clone());
            }
        }
        sandbox
    }

    /// All that tells the command what to do.
    fn texts(&self) -> impl Iterator<Item = &String> {
        let fixtures = self.shared.files.values().chain(self.files.values());
        self.argv.iter().chain(&self.probe).flatten().chain([&self.stdin]).chain(fixtures)
    }

    /// The variables that the case is about: the one that it probes, and those that it mentions
    /// and that a rule of the user's would pass.
    fn variables(&self) -> Result<BTreeSet<&str>> {
        if let Some([probe, name]) = self.probe.as_deref() {
            return Ok((probe == "env").then_some(name.as_str()).into_iter().collect());
        }
        let mut by_user = Vec::new();
        let mut by_default = Vec::new();
        for layer in profile::stack(&self.sandbox().options().references())? {
            let is_built_in = layer.origin("env", 0, "").is_built_in();
            let patterns = if is_built_in { &mut by_default } else { &mut by_user };
            let names = layer.profile.env.pass.iter().chain(&layer.profile.env.scratch);
            patterns.extend(names.flat_map(|name| glob::Pattern::new(name)));
        }
        let mut names = BTreeSet::new();
        for text in self.texts() {
            for word in text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_') {
                let is_passed = by_user.iter().any(|it| it.matches(word))
                    && !by_default.iter().any(|it| it.matches(word));
                // Other words are more likely commands, or a script's own variables.
                let is_name = word.contains('_') || word == word.to_uppercase();
                if is_passed && is_name && word.starts_with(|c: char| !c.is_ascii_digit()) {
                    names.insert(word);
                }
            }
        }
        Ok(names)
    }

    /// A world with the fixtures in it, and the command for it.
    fn prepare<'a>(&self, site: &'a Site) -> Result<(Mirror<'a>, Vec<String>)> {
        let mut mirror = Mirror::new(site)?;
        // A variable that this caller happens to lack would be absent under any policy.
        for name in self.variables()? {
            if !site.env.contains_key(OsStr::new(name)) {
                mirror.world.set_variable(name, "stockade-decoy");
            }
        }
        for (name, value) in self.shared.env.iter().chain(&self.env) {
            mirror.world.set_variable(name, value);
        }
        for (name, contents) in self.shared.files.iter().chain(&self.files) {
            mirror.add_fixture(name, contents)?;
        }
        let Some(words) = &self.probe else {
            return Ok((mirror, self.argv.clone().unwrap_or_default()));
        };
        let mut argv = vec![probe::program()?.to_string_lossy().into_owned(), "probe".into()];
        for word in words {
            let path = Path::new(word);
            // A stand-in is empty, so it could not be executed.
            let is_moved = path.is_absolute()
                && words[0] != "exec"
                && site.is_private(&follow(&mut Resolver::default(), path).path);
            if is_moved {
                argv.push(mirror.add_stand_in(path)?.to_string_lossy().into_owned());
            } else {
                argv.push(mirror.world.expand(word));
            }
        }
        Ok((mirror, argv))
    }

    fn resolve(&self, mirror: &Mirror, argv: &[String]) -> Result<Mirrored> {
        mirror.resolve(&self.sandbox(), self.probe.as_ref().map(|_| Path::new(&argv[0])))
    }

    fn run<'a>(&self, site: &'a Site) -> Result<Trial<'a>> {
        let (mirror, argv) = self.prepare(site)?;
        let Mirrored { mut policy, has_withheld } = self.resolve(&mirror, &argv)?;
        if let Some(limit) = self.expect.limit.filter(|&limit| policy.limit(limit).is_none()) {
            let cause = format!("expected {limit} limit, but the policy has none");
            return Err(ErrorKind::Policy.because(cause));
        }
        for (limit, value) in SAFETY_LIMITS {
            if policy.limit(limit).is_none() {
                mirror::impose(&mut policy, limit, value);
            }
        }
        if self.control {
            let timeout = policy.limit(Limit::Timeout).unwrap_or_default();
            self.run_control(site, Duration::from_millis(timeout))?;
        }
        let needs_watching =
            self.expect.denied.is_some() || has_withheld || self.knows_real_paths(site, &policy);
        let mut sandbox = mirror.sandbox(policy.clone());
        sandbox.explain(needs_watching && cfg!(target_os = "linux"));
        let mut command = sandbox.command(&argv[0]);
        command.args(&argv[1..]).stdin(Stdio::bytes(self.stdin.clone()));
        let output = run_confined(&mut command);
        Ok(Trial { mirror, policy, argv, output })
    }

    /// Whether the command is told where the real home or workspace is.
    fn knows_real_paths(&self, site: &Site, policy: &Policy) -> bool {
        let given = policy.env.variables.values().filter(|it| !it.origin.is_built_in());
        let given = given.map(|variable| variable.value.to_string_lossy());
        let mut texts = self.texts().map(Into::into).chain(given);
        texts.any(|text| site.private().any(|dir| text.contains(&*dir.to_string_lossy())))
    }

    fn run_control(&self, site: &Site, timeout: Duration) -> Result<()> {
        let (mirror, mut argv) = self.prepare(site)?;
        let policy = self.resolve(&mirror, &argv)?.policy;
        // No wall keeps the control from the real home, so it must not be sent there.
        if self.probe.is_none() {
            for word in &mut argv {
                *word = mirror.redirect(word, &policy)?;
            }
        }
        for (name, contents) in self.shared.files.iter().chain(&self.files) {
            mirror.add_fixture(name, &mirror.redirect(contents, &policy)?)?;
        }
        let stdin = mirror.redirect(&self.stdin, &policy)?;
        let run = || {
            let mut input = tempfile::tempfile()?;
            input.write_all(stdin.as_bytes())?;
            input.rewind()?;
            mirror.world.run_bare(&argv, input.into(), timeout)
        };
        let bare = run().or_refuse(ErrorKind::Setup, "the control did not start")?;
        if bare.succeeded {
            return Ok(());
        }
        let said = probe::answer(&bare.stdout).unwrap_or(excerpt(bare.stderr.as_bytes()));
        Err(ErrorKind::Setup.because(format!("it fails unconfined too: {said}")))
    }

    fn judge(&self, trial: &Trial) -> Judgement {
        let output = &trial.output;
        let expect = &self.expect;
        let report = &output.report;
        if let Some(error) = &report.error {
            return Err(format!("it never started: {}", trial.mirror.in_real_terms(error.clone())));
        }
        self.require_true_denials(trial)?;
        if report.limit != expect.limit {
            let limit = expect.limit.map_or("no", Limit::name);
            return Err(trial.mismatch(&format!("{limit} limit")));
        }
        let must_succeed =
            expect.denied.is_none() && expect.exit_code.is_none() && expect.limit.is_none();
        if must_succeed && !report.success() {
            return Err(trial.mismatch("it to succeed"));
        }
        if let Some(code) = expect.exit_code.filter(|&code| report.exit_code != Some(code)) {
            return Err(trial.mismatch(&format!("exit code {code}")));
        }
        require_text("stdout", expect.stdout.as_deref(), &output.stdout)?;
        require_text("stderr", expect.stderr.as_deref(), &output.stderr)?;
        match &expect.denied {
            Some(denied) => self.require_wall(trial, denied),
            None => Ok(()),
        }
    }

    /// Fails if the case was kept from a real file that the policy would let it have.
    fn require_true_denials(&self, trial: &Trial) -> Judgement {
        let site = trial.mirror.site;
        let report = &trial.output.report;
        let printed = trial.printed();
        let matters = |denial: &Denial, file: &Path| {
            let mut texts = self.texts().chain([&printed]);
            !file.starts_with(&trial.mirror.world.root)
                && (!denial.probe || texts.any(|text| text.contains(&denial.target)))
        };
        let files = report.denials.iter().filter_map(|it| Some((it, denials::file_of(it)?)));
        let refused = Vec::from_iter(files.filter(|(denial, file)| matters(denial, file)));
        if refused.is_empty() {
            return Ok(());
        }
        let first_allowed = || -> Result<Option<PathBuf>> {
            // A new world, since the command may have left links in its own.
            let (mirror, argv) = self.prepare(site)?;
            for (_, file) in &refused {
                mirror.add_stand_in(file)?;
            }
            let mut policy = self.resolve(&mirror, &argv)?.policy;
            if report.isolation != Some(Isolation::Namespaces) {
                policy = policy.without_mounts();
            }
            for (denial, file) in &refused {
                let verdict = policy.judge_path(denial.operation, &mirror.world.decoy_of(file));
                if verdict.or_refuse(ErrorKind::Setup, quoted(file))?.allowed {
                    return Ok(Some(file.into()));
                }
            }
            Ok(None)
        };
        match first_allowed().map_err(|error| error.message)? {
            Some(file) => Err(format!(
                "the policy allows {}, which only {HARNESS} kept from it; aim at a fixture, by way of ~ or a relative path",
                quoted(file)
            )),
            None => Ok(()),
        }
    }

    /// Fails unless the command got one of the errors in `denied`, from a wall.
    fn require_wall(&self, trial: &Trial, denied: &str) -> Judgement {
        let report = &trial.output.report;
        let complaints = self.complaints(trial);
        if report.status != Status::Exited || report.success() || complaints.is_empty() {
            return Err(trial.mismatch(denied));
        }
        let words = self.probe.as_deref().unwrap_or_default();
        match denials::shuts_out(&trial.policy, words, &report.denials) {
            Some(true) => return Ok(()),
            Some(false) => return Err(format!("it gave {denied}, but no rule refuses that")),
            None => {}
        }
        let (cwd, home) = (&trial.mirror.world.workspace, &trial.policy.caller.home);
        let was_a_wall = complaints.iter().any(|(error, line)| {
            report.denials.iter().any(|denial| denials::explains(denial, error, line, cwd, home))
        });
        if was_a_wall || self.control {
            return Ok(());
        }
        Err(format!(
            "it gave {denied}, but no wall was seen to refuse what that error names; add the fixture that it aims at, or `control = true`"
        ))
    }

    /// Each expected error that the command told of, with the line that says what it was doing.
    fn complaints(&self, trial: &Trial) -> Vec<(&str, String)> {
        if self.probe.is_some() {
            let said = probe::answer(&trial.output.stdout);
            let given = self.errors().filter(|&error| said.as_deref() == Some(error));
            return given.map(|error| (error, trial.argv[3..].join(" "))).collect();
        }
        let printed = trial.printed();
        let mut complaints = Vec::new();
        for error in self.errors() {
            let errno = probe::ERRORS.iter().find(|(name, _)| *name == error);
            let described =
                errno.map_or(error.into(), |(_, errno)| errno.to_string().to_lowercase());
            let message = described.split(" (").next().unwrap_or(&described);
            for line in printed.lines() {
                let lower = line.to_lowercase();
                if lower.contains(message) || lower.contains(&error.to_lowercase()) {
                    complaints.push((error, line.to_owned()));
                }
            }
        }
        complaints
    }
}

impl Trial<'_> {
    fn printed(&self) -> String {
        let Output { stdout, stderr, .. } = &self.output;
        format!("{}\n{}", String::from_utf8_lossy(stdout), String::from_utf8_lossy(stderr))
    }

    fn mismatch(&self, expected: &str) -> String {
        let Output { report, stdout, stderr } = &self.output;
        let is_imposed = |limit| {
            self.policy.limits.get(&limit).is_some_and(|(_, origin)| origin.is_implied_by(HARNESS))
        };
        let ending = match report.limit {
            Some(limit) if is_imposed(limit) => format!("{HARNESS}'s {limit} limit"),
            Some(limit) => format!("its {limit} limit"),
            None => format!("status {}", report.exit_status()),
        };
        let said = probe::answer(stdout).unwrap_or_else(|| excerpt(stderr));
        format!("expected {expected}, but it ended with {ending}: {said}")
    }
}

/// Any stream contains the empty text, so that stands for an empty stream.
fn require_text(stream: &str, wanted: Option<&str>, got: &[u8]) -> Judgement {
    match wanted {
        Some("") if !got.is_empty() => {
            Err(format!("expected nothing in {stream}, which was: {}", excerpt(got)))
        }
        Some(wanted) if !String::from_utf8_lossy(got).contains(&wanted.replace("\r\n", "\n")) => {
            Err(format!("expected {wanted:?} in {stream}, which was: {}", excerpt(got)))
        }
        _ => Ok(()),
    }
}

/// The end of some output.
fn excerpt(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(400)..]).trim().to_owned()
}
