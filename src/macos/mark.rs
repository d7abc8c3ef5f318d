//! Telling a sandbox's processes from the rest, whatever group or session they have moved to.
//!
//! Each sandbox may look up one made-up Mach service, and Seatbelt will say of any process whether
//! it may. A process cannot shed its profile, so it cannot shed the mark.

use super::SANDBOX_EXEC;
use crate::sys::darwin;
use std::ffi::CString;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use stockade_policy::error::{Context, ErrorKind, Result};

#[derive(Debug)]
pub struct Mark {
    pub name: String,
    allowed: CString,
    /// Rules out a process that may look up anything.
    refused: CString,
}

impl Mark {
    pub fn new() -> Self {
        let name = format!("stockade.{:016x}", RandomState::new().hash_one(std::process::id()));
        let [allowed, refused] = [name.clone(), format!("{name}.other")]
            .map(|name| CString::new(name).expect("a number has no NUL"));
        Self { name, allowed, refused }
    }

    /// A buffer for [`Self::bearers`], made beforehand so that it need not allocate.
    pub fn buffer() -> Vec<i32> {
        vec![0; darwin::MOST_PIDS]
    }

    pub fn bearers(&self, buffer: &mut [i32]) -> impl Iterator<Item = i32> {
        darwin::all_pids(buffer).iter().copied().filter(|&pid| self.is_on(pid))
    }

    fn is_on(&self, pid: i32) -> bool {
        pid > 1
            && darwin::may_look_up(pid, &self.refused) == Some(false)
            && darwin::may_look_up(pid, &self.allowed) == Some(true)
    }
}

/// Whether marks can be read on this host. Fails if no profile can be applied at all.
pub fn probe() -> Result<bool> {
    static WORKS: OnceLock<bool> = OnceLock::new();
    if let Some(&works) = WORKS.get() {
        return Ok(works);
    }
    let cannot = "Seatbelt cannot be used here (inside another sandbox, it never can)";
    let works = try_a_mark().or_refuse(ErrorKind::Unsupported, cannot)?;
    Ok(*WORKS.get_or_init(|| works))
}

fn try_a_mark() -> io::Result<bool> {
    let mark = Mark::new();
    let profile = format!(
        r#"(version 1) (allow default) (deny mach-lookup) (allow mach-lookup (global-name "{}"))"#,
        mark.name
    );
    let (input, mut to_cat) = io::pipe()?;
    let (mut from_cat, output) = io::pipe()?;
    to_cat.write_all(b"\n")?;
    let cat = Command::new(SANDBOX_EXEC)
        .args(["-p", &profile, "/bin/cat"])
        .env_clear()
        .stdin(input)
        .stdout(output)
        .stderr(Stdio::piped())
        .spawn()?;
    // Once the byte has come back, the profile is in force.
    let works = from_cat
        .read_exact(&mut [0])
        .map(|()| mark.bearers(&mut Mark::buffer()).eq([cat.id() as i32]));
    drop(to_cat);
    let said = cat.wait_with_output().map(|output| output.stderr).unwrap_or_default();
    works.map_err(|_| io::Error::other(String::from_utf8_lossy(&said).trim()))
}
