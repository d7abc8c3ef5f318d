//! [`Policy`]: the questions that can be asked of a resolved policy.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use stockade_policy::error::{ErrorKind, Result};
use stockade_policy::profile::{Digest, Guarantee, Host, Limit};
use stockade_policy::text::quoted;
use stockade_policy::{Endpoint, Line, Operation, Verdict};

/// What a command may do on this host, with every path real and every rule's origin known.
///
/// ```
/// use stockade::{Operation, Sandbox};
///
/// let policy = Sandbox::new().check()?;
/// let verdict = policy.judge_path(Operation::Write, "/usr/bin/env".as_ref())?;
/// assert!(!verdict.allowed);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct Policy(pub(crate) stockade_policy::Policy);

impl Policy {
    /// Whether the command may do `operation` to `path`, which is read as a profile's would be.
    pub fn judge_path(&self, operation: Operation, path: &Path) -> std::io::Result<Verdict> {
        self.0.judge_path(operation, path)
    }

    /// Whether the command may connect to `port` of `host`.
    pub fn judge_connection(&self, host: &Host, port: u16) -> Verdict {
        self.0.judge_connection(host, port)
    }

    /// Whether the command may make a request for `url`, which is `https` unless it says otherwise.
    /// What the request carries is not judged.
    pub fn judge_request(&self, method: &str, url: &str) -> Result<Verdict> {
        let url = if url.contains("://") { url.into() } else { format!("https://{url}") };
        let cause =
            || ErrorKind::Usage.because(format!("{} is not an http or https URL", quoted(&url)));
        let (host, port) = Host::of_url(&url).ok_or_else(cause)?;
        let (scheme, rest) = url.split_once("://").ok_or_else(cause)?;
        let rest = rest.split(['?', '#']).next().unwrap_or(rest);
        let to = Endpoint { host, port, is_tls: scheme.eq_ignore_ascii_case("https") };
        Ok(self.0.judge_request(method, &to, rest.find('/').map_or("/", |slash| &rest[slash..])))
    }

    /// The real path of the directory that the command starts in.
    pub fn working_directory(&self) -> &Path {
        &self.0.cwd
    }

    /// Whether the policy runs without `guarantee`.
    pub fn waives(&self, guarantee: Guarantee) -> bool {
        self.0.waives(guarantee)
    }

    /// The value of `limit` in milliseconds, bytes or units, if it is set.
    pub fn limit(&self, limit: Limit) -> Option<u64> {
        self.0.limit(limit)
    }

    /// Every rule, as `stockade check` lists them.
    pub fn lines(&self) -> Vec<Line> {
        self.0.lines()
    }

    /// What the author of this policy may not have meant.
    pub fn warnings(&self) -> Vec<String> {
        self.0.warnings()
    }

    /// A digest of the rules. Two policies with the same digest allow the same things.
    pub fn digest(&self) -> Digest {
        self.0.digest()
    }

    /// The path and digest of the program called `name`, as `[exec].pins` would list them.
    pub fn pin(&self, name: &OsStr) -> Result<(PathBuf, Digest)> {
        self.0.pin(name)
    }
}
