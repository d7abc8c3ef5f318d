//! The audit log: JSON Lines, with a record as each run starts and ends.

use crate::report::{ProgramRecord, Report};
use crate::scrub::Scrubber;
use serde::Serialize;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::text::quoted;
use stockade_policy::{Policy, Program};

#[derive(Serialize, Default)]
struct Record {
    version: u32,
    event: &'static str,
    /// The same in a run's two records.
    id: String,
    time: String,
    labels: BTreeMap<String, String>,
    argv: Vec<String>,
    cwd: Option<String>,
    program: Option<ProgramRecord>,
    policy_digest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    report: Option<Report>,
}

/// One run's place in a log.
pub struct Audit {
    path: PathBuf,
    file: File,
    record: Record,
}

/// Opens the log at `path`, making it if need be.
pub fn open(path: &Path) -> Result<File> {
    let open = || {
        let file = crate::record_file::append(path)?;
        let meta = file.metadata()?;
        if meta.is_file() && meta.permissions().mode() & 0o177 != 0 {
            file.set_permissions(Permissions::from_mode(0o600))?;
        }
        io::Result::Ok(file)
    };
    open().or_refuse(ErrorKind::Audit, format_args!("cannot open the audit log {}", quoted(path)))
}

impl Audit {
    pub fn new(path: &Path, labels: &BTreeMap<String, String>, argv: &[OsString]) -> Result<Self> {
        let random = || RandomState::new().hash_one(std::process::id());
        let record = Record {
            version: 1,
            id: format!("{:016x}{:016x}", random(), random()),
            labels: labels.clone(),
            argv: argv.iter().map(|argument| argument.to_string_lossy().into_owned()).collect(),
            ..Record::default()
        };
        Ok(Self { path: path.into(), file: open(path)?, record })
    }

    pub fn start(
        &mut self,
        policy: &Policy,
        program: &Program,
        cwd: &Path,
        scrubber: &Scrubber,
    ) -> Result<()> {
        self.record.cwd = Some(cwd.to_string_lossy().into_owned());
        self.record.program = Some(program.into());
        self.record.policy_digest = Some(policy.digest().to_string());
        self.write("start", scrubber)
    }

    /// `report` has been scrubbed already.
    pub fn end(mut self, report: &Report, scrubber: &Scrubber) -> Result<()> {
        self.record.report = Some(report.clone());
        self.write("end", scrubber)
    }

    fn write(&mut self, event: &'static str, scrubber: &Scrubber) -> Result<()> {
        let Record { labels, argv, cwd, program, .. } = &mut self.record;
        let scrubbed = |mut text| {
            scrubber.text(&mut text);
            text
        };
        let named = std::mem::take(labels).into_iter();
        *labels = named.map(|(name, value)| (scrubbed(name), scrubbed(value))).collect();
        let texts = argv.iter_mut().chain(cwd).chain(program.iter_mut().map(|it| &mut it.path));
        for text in texts {
            scrubber.text(text);
        }
        self.record.event = event;
        self.record.time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let line = stockade_policy::text::json(&self.record) + "\n";
        let written = self.file.lock().and_then(|()| self.append(&line)).and(self.file.unlock());
        written.or_refuse(
            ErrorKind::Audit,
            format_args!("cannot write the audit log {}", quoted(&self.path)),
        )
    }

    fn append(&self, line: &str) -> io::Result<()> {
        let length = self.file.metadata()?.len();
        let mut last = *b"\n";
        if length > 0 {
            self.file.read_exact_at(&mut last, length - 1)?;
        }
        // A writer that was killed in mid-record spoils that record alone.
        let line = if last == *b"\n" { line } else { &format!("\n{line}") };
        let written = (&self.file).write_all(line.as_bytes());
        if written.is_err() {
            let _ = self.file.set_len(length);
        }
        written
    }
}
