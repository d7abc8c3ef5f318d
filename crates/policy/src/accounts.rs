//! Whose home is where. A static glibc crashes when it loads the host's NSS modules, so on Linux
//! this reads `/etc/passwd` itself.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The home of a user who has none, as Debian spells it.
const NO_HOME: &str = "/nonexistent";
/// The ids that distributions give to people rather than to services.
const PEOPLE: std::ops::Range<u32> = 1000..65534;

/// The id and home directory of each local account.
fn local_accounts() -> Vec<(u32, PathBuf)> {
    let table = std::fs::read("/etc/passwd").unwrap_or_default();
    let mut accounts = Vec::new();
    for line in table.split(|&byte| byte == b'\n') {
        let mut fields = line.split(|&byte| byte == b':');
        let uid = fields.nth(2).and_then(|field| str::from_utf8(field).ok()?.parse().ok());
        let home = fields.nth(2).filter(|field| field.starts_with(b"/"));
        if let (Some(uid), Some(home)) = (uid, home) {
            accounts.push((uid, OsStr::from_bytes(home).into()));
        }
    }
    accounts
}

/// `$HOME`, or else the home of the caller's account.
pub fn home_dir() -> PathBuf {
    if let Some(home) = std::env::var_os("HOME").filter(|home| !home.is_empty()) {
        return home.into();
    }
    let found = if cfg!(target_os = "linux") {
        let own = rustix::process::geteuid().as_raw();
        local_accounts().into_iter().find(|(uid, _)| *uid == own).map(|(_, home)| home)
    } else {
        std::env::home_dir()
    };
    found.unwrap_or(NO_HOME.into())
}

/// The homes of root, of the caller and of every person with a local account.
pub(crate) fn local_homes() -> Vec<PathBuf> {
    let own = rustix::process::geteuid().as_raw();
    let mut accounts = local_accounts();
    accounts.retain(|(uid, _)| [0, own].contains(uid) || PEOPLE.contains(uid) || *uid > 65535);
    accounts.into_iter().map(|(_, home)| home).collect()
}
