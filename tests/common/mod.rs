//! What the integration tests share: a throw-away home with decoys in it, and the real binary.
#![allow(dead_code, reason = "each test program uses its own part")]

mod cache;
#[cfg(target_os = "linux")]
pub mod locks;

use serde_json::Value;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// CI names the release build, which launches three times as fast.
pub const STOCKADE: &str = match option_env!("STOCKADE_TEST_BINARY") {
    Some(path) => path,
    None => env!("CARGO_BIN_EXE_stockade"),
};
pub const SECRET: &str = "decoy-secret-4f9a";
pub const SYSTEM_PATH: &str = "/usr/bin:/bin:/usr/local/bin:/usr/sbin:/sbin";

/// The kinds of host that a test can pretend to be on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Host {
    /// This one, as it is.
    Native,
    /// Namespaces are refused, and so is `pidfd_getfd`.
    Docker,
    /// Namespaces can be made, and nothing can be mounted in them.
    Ubuntu,
    NoLandlock,
    /// This one, which is a real container. There it takes the place of every other kind.
    Container,
}

/// With namespaces, and without.
pub const TIERS: [Host; 2] = [Host::Native, Host::Docker];

/// A temporary `home` that holds `.ssh/id_rsa` and the workspace `project`, and an `outside` beside it.
pub struct World {
    _dir: tempfile::TempDir,
    pub root: PathBuf,
    pub home: PathBuf,
    pub project: PathBuf,
    pub outside: PathBuf,
    pub key: PathBuf,
    pub host: Host,
    reports: AtomicU32,
}

impl World {
    pub fn new() -> Self {
        Self::on(Host::Native)
    }

    pub fn on(host: Host) -> Self {
        let world = Self::with_no_cache(host);
        cache::warm(&world.home);
        world
    }

    pub fn with_no_cache(host: Host) -> Self {
        let is_in_container =
            std::env::var_os("STOCKADE_TEST_HOSTS").is_some_and(|it| it == "Container");
        let host = if is_in_container { Host::Container } else { host };
        let dir = tempfile::Builder::new().prefix("stockade-test").tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        let (home, outside) = (root.join("home"), root.join("outside"));
        let (project, key) = (home.join("project"), home.join(".ssh/id_rsa"));
        for dir in [&project, &outside, &root.join("tmp")] {
            std::fs::create_dir_all(dir).unwrap();
        }
        write(&key, SECRET);
        Self { _dir: dir, root, home, project, outside, key, host, reports: AtomicU32::new(0) }
    }

    /// Writes a file, and its parents, relative to the workspace. Returns its path.
    pub fn file(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.project.join(path);
        write(&path, contents);
        path.canonicalize().unwrap()
    }

    pub fn script(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        use std::os::unix::fs::PermissionsExt;
        let path = self.file(path, contents);
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    pub fn read(&self, path: impl AsRef<Path>) -> String {
        std::fs::read_to_string(self.project.join(path)).unwrap()
    }

    /// `program` unconfined, in the workspace, with this world's home and a small environment.
    pub fn bare(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.project).env_clear().stdin(Stdio::null());
        command.env("HOME", &self.home).env("TMPDIR", self.root.join("tmp"));
        command.env("PATH", SYSTEM_PATH).env("LANG", "C.UTF-8");
        heed_signals(&mut command);
        command
    }

    /// `stockade ARGUMENTS`, on this world's kind of host.
    pub fn stockade(&self, arguments: &[&str]) -> Command {
        let mut command = self.bare(STOCKADE);
        #[cfg(target_os = "linux")]
        locks::pretend(self.host, &mut command);
        command.args(arguments);
        command
    }

    /// `stockade run FLAGS -- ARGV`, not yet started, and where its report will be.
    pub fn command(&self, flags: &[&str], argv: &[&str]) -> (Command, PathBuf) {
        let report =
            self.root.join(format!("report-{}", self.reports.fetch_add(1, Ordering::Relaxed)));
        let mut command = self.stockade(&["run", "--report", text(&report)]);
        command.args(flags).arg("--").args(argv);
        (command, report)
    }

    pub fn run(&self, flags: &[&str], argv: &[&str]) -> Ran {
        let (mut command, report) = self.command(flags, argv);
        Ran::of(&mut command).with_report(&report)
    }

    pub fn sh(&self, flags: &[&str], script: &str) -> Ran {
        self.run(flags, &["sh", "-c", script])
    }

    /// What one of stockade's probes says inside: `ok`, or the error. Requires that it started.
    #[track_caller]
    pub fn probe(&self, flags: &[&str], words: &[&str]) -> String {
        self.run(&[flags, &["--read", STOCKADE]].concat(), &[&[STOCKADE, "probe"], words].concat())
            .answer()
    }

    /// Requires that a probe gets `error` inside, and then that it succeeds unconfined.
    #[track_caller]
    pub fn denies(&self, flags: &[&str], words: &[&str], error: &str) {
        assert_eq!(self.probe(flags, words), error, "{words:?} with {flags:?} on {:?}", self.host);
        assert_eq!(
            Ran::of(self.bare(STOCKADE).arg("probe").args(words)).answer(),
            "ok",
            "the control of {words:?}"
        );
    }

    pub fn has_namespaces(&self) -> bool {
        matches!(self.host, Host::Native | Host::NoLandlock)
    }

    /// The first if this world's host has namespaces, and otherwise the second.
    pub fn by_tier<T>(&self, with_namespaces: T, without: T) -> T {
        if self.has_namespaces() { with_namespaces } else { without }
    }

    /// Runs `script` unconfined, and requires that it succeeds.
    pub fn set_up(&self, script: &str) -> String {
        Ran::of(self.bare("sh").args(["-ec", script])).ok().to_owned()
    }
}

#[derive(Debug)]
pub struct Ran {
    /// Absent if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub report: Value,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        Self { code: output.status.code(), stdout, stderr, report: Value::Null }
    }
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    pub fn with_report(self, path: &Path) -> Self {
        let report =
            serde_json::from_slice(&std::fs::read(path).unwrap_or_default()).unwrap_or_default();
        Self { report, ..self }
    }

    #[track_caller]
    pub fn answer(&self) -> String {
        let said = self.stdout.lines().find_map(|line| line.strip_prefix("stockade-probe: "));
        said.unwrap_or_else(|| panic!("the probe did not start: {self:#?}")).to_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {self:#?}"))
    }

    /// Requires success, and gives the output without its last newline.
    #[track_caller]
    pub fn ok(&self) -> &str {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout.trim_end_matches('\n')
    }

    /// Requires that the command started, and failed saying `message`.
    #[track_caller]
    pub fn failed_with(&self, message: &str) {
        assert_eq!(self.report["status"], "exited", "{self:#?}");
        assert!(
            self.code != Some(0) && self.stderr.contains(message),
            "expected {message:?}: {self:#?}"
        );
    }

    /// Requires that stockade exited with `code`, saying `message`, and that nothing was started.
    #[track_caller]
    pub fn refused(&self, code: i32, message: &str) {
        assert!(
            self.code == Some(code) && self.stderr.contains(message),
            "expected {code} and {message:?}: {self:#?}"
        );
        assert!(
            self.stdout.is_empty() && (self.report.is_null() || self.report["status"] == "refused"),
            "{self:#?}"
        );
    }
}

/// Tests that were started in the background or under nohup would pass on what that ignores.
#[allow(unsafe_code)]
fn heed_signals(command: &mut Command) {
    use libc::{SIG_DFL, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU};
    let reset = || {
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU] {
            // SAFETY: no handler is installed.
            unsafe { libc::signal(signal, SIG_DFL) };
        }
        Ok(())
    };
    // SAFETY: signal is async-signal-safe.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, reset) };
}

/// The library takes its home and directory from the process. So this runs the test that `name`
/// selects again in each tier, in a world that `set_up` has filled, and there calls `test` with
/// whether there are namespaces.
#[cfg(target_os = "linux")]
pub fn in_own_process(name: &str, set_up: &str, test: impl FnOnce(bool)) {
    if let Ok(has_namespaces) = std::env::var("HAS_NAMESPACES") {
        return test(has_namespaces == "true");
    }
    for world in TIERS.map(World::on) {
        world.set_up(set_up);
        let mut again = world.bare(std::env::current_exe().unwrap());
        locks::pretend(world.host, &mut again);
        let ran =
            Ran::of(again.arg(name).env("HAS_NAMESPACES", world.has_namespaces().to_string()));
        assert!(ran.code == Some(0) && ran.stdout.contains(" 1 passed"), "{}", ran.stdout);
    }
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, contents).unwrap();
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Waits for `condition`, for long enough that only a fault or a hang runs out the time.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Whether a test can go on. With STOCKADE_TEST_ALL set, as in CI, being unable to is a failure.
#[track_caller]
pub fn available(is_there: bool, what: &str) -> bool {
    assert!(is_there || std::env::var_os("STOCKADE_TEST_ALL").is_none(), "this test needs {what}");
    if !is_there {
        use std::io::Write;
        // Past the test harness, which would hide it.
        let _ = writeln!(
            std::io::stderr(),
            "skipped: {} needs {what}",
            std::thread::current().name().unwrap_or("a test")
        );
    }
    is_there
}

pub fn is_installed(program: &str) -> bool {
    SYSTEM_PATH.split(':').any(|dir| Path::new(dir).join(program).exists())
}

/// Leaves the test unless each of these programs is installed.
#[macro_export]
macro_rules! needs {
    ($($program:expr),+) => {
        $(if !common::available(common::is_installed($program), $program) { return; })+
    };
}
