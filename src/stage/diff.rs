//! Describing one change for a person to review.

use super::apply::{Step, read};
use super::tree::State;
use serde::{Deserialize, Serialize};
use std::io;
use std::time::Duration;

/// Larger files are not compared line by line.
const MAX_TEXT: u64 = 4 << 20;

/// One path that a stage would change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// The real path.
    pub path: String,
    /// What happens to it.
    pub kind: ChangeKind,
    /// What is there now, such as `file 644`, `directory 755` or `link`.
    pub before: Option<String>,
    /// What would be there.
    pub after: Option<String>,
    /// The hunks of a unified diff. Absent for a binary or very large file.
    pub diff: Option<String>,
    /// The real file has changed since, so applying this is refused.
    pub conflict: bool,
    /// It is in a protected path or is a special file, and is never applied.
    pub protected: bool,
}

/// What a stage does to a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    /// Nothing was there.
    Added,
    /// Its contents, mode or kind differ.
    Modified,
    /// Nothing is left there.
    Deleted,
}

fn describe(state: State) -> String {
    match state {
        State::File { mode, .. } => format!("file {mode:03o}"),
        State::Directory { mode } => format!("directory {mode:03o}"),
        State::Link { .. } => "link".into(),
        State::Special => "special file".into(),
    }
}

pub fn change(step: &Step, conflict: bool) -> io::Result<Change> {
    let protected = !step.is_permitted();
    let text = |bytes: Vec<u8>| {
        String::from_utf8(bytes).ok().filter(|it| it.len() as u64 <= MAX_TEXT && !it.contains('\0'))
    };
    let old = match step.way_to_real() {
        Some(_way) => read(step.path(), step.now.filter(|_| !protected), MAX_TEXT + 1),
        None => Ok(Vec::new()),
    };
    let diff = old.ok().and_then(text).zip(text(step.contents(MAX_TEXT + 1)?));
    Ok(Change {
        path: step.path().to_string_lossy().into_owned(),
        kind: match (step.now, step.entry.after) {
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        },
        before: step.now.map(describe),
        after: step.entry.after.map(describe),
        diff: diff.map(|(old, new)| {
            similar::TextDiff::configure()
                .timeout(Duration::from_secs(1))
                .diff_lines(&old, &new)
                .unified_diff()
                .to_string()
        }),
        conflict,
        protected: protected || step.is_special(),
    })
}
