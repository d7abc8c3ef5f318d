//! Whether an error came from a wall of the policy. The same errors come from a mistyped path, a
//! server that is down, and the walls that keep a case from the real home.

use super::stand_ins::follow;
use std::path::{Path, PathBuf};
use stockade_policy::paths::Resolver;
use stockade_policy::plan::home::OWN_HOME;
use stockade_policy::profile::Host;
use stockade_policy::{Denial, Operation, Policy};

/// What a refused request gives, in place of an error's name.
pub const FORBIDDEN: &str = "403";

/// The file that `denial` is about, if it is about one.
pub fn file_of(denial: &Denial) -> Option<&Path> {
    Some(Path::new(&denial.target)).filter(|path| path.is_absolute())
}

/// Whether `denial` accounts for the error called `error`, which a command in `cwd` told of in `line`.
pub fn explains(denial: &Denial, error: &str, line: &str, cwd: &Path, home: &Path) -> bool {
    if let Some(file) = file_of(denial) {
        // Without namespaces, the command knows its home by another path.
        let in_own_home = file.strip_prefix(home).map(|rest| Path::new(OWN_HOME).join(rest));
        return names_file(line, file, cwd)
            || in_own_home.is_ok_and(|tail| paths_in(line, cwd).any(|it| it.ends_with(&tail)));
    }
    let target = denial.target.trim_end_matches("/udp");
    let is_loopback = Host::with_port(target, 1).is_ok_and(|(host, _)| host.is_loopback());
    let errors: &[&str] = match denial.operation {
        Operation::Request => &[FORBIDDEN],
        Operation::Connect if is_loopback => &["ECONNREFUSED"],
        Operation::Connect => &["ENETUNREACH", "ECONNRESET", "EACCES", "EPERM"],
        _ => &["ENOSYS", "EPERM", "EACCES", "EPROTONOSUPPORT", "EAFNOSUPPORT", "EOPNOTSUPP"],
    };
    errors.contains(&error) && (!denial.probe || line.contains(target))
}

/// Whether `c` ends a path that is in a message or a script.
pub fn is_boundary(c: char) -> bool {
    c.is_whitespace() || "'\"`‘’“”:,;=()[]<>|&".contains(c)
}

/// Whether `text` has the real path `file`, its last parts, or a link to it.
fn names_file(text: &str, file: &Path, cwd: &Path) -> bool {
    let whole = file.to_string_lossy();
    let tails = whole.match_indices('/').map(|(at, _)| &whole[at + 1..]);
    for name in tails.chain([&*whole]).filter(|name| !name.is_empty()) {
        for (at, _) in text.match_indices(name) {
            let before = text[..at].trim_end_matches("./").chars().next_back();
            let after = text[at + name.len()..].trim_start_matches('/').chars().next();
            if before.is_none_or(is_boundary) && after.is_none_or(is_boundary) {
                return true;
            }
        }
    }
    paths_in(text, cwd).any(|path| path == file)
}

/// Where each word of `text` leads, taken as a path.
fn paths_in(text: &str, cwd: &Path) -> impl Iterator<Item = PathBuf> {
    let mut resolver = Resolver::default();
    let words = text.split(is_boundary).filter(|word| !word.is_empty());
    words.map(move |word| follow(&mut resolver, &cwd.join(word)).path)
}

/// Whether `policy` shuts out what the probe `words` asks for, where only the policy can tell: a
/// variable is simply absent, and a name or port that is refused looks like one that is down.
pub fn shuts_out(policy: &Policy, words: &[String], denials: &[Denial]) -> Option<bool> {
    match words {
        [probe, name] if probe == "env" => Some(policy.env.get(name).is_none()),
        [probe, target] if probe == "connect" && !target.contains(['/', '@']) => {
            let Ok((host, port)) = Host::with_port(target, 0) else { return Some(false) };
            let verdict = policy.judge_connection(&host, port);
            // An allowed name is still refused if its address turns out to be private.
            let was_refused = denials.iter().any(|denial| denial.target == verdict.target);
            Some(port != 0 && (!verdict.allowed || was_refused))
        }
        _ => None,
    }
}
