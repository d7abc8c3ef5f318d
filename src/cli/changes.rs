//! `stockade changes`.

use super::print::{self, BAD, DOUBTFUL, FAINT, GOOD, paint, plain, tell};
use crate::stage::Summary;
use crate::{Applied, Change, ChangeKind, Stage};
use std::path::{Path, PathBuf};
use stockade_policy::error::Result;
use stockade_policy::git::summary::RefChange;
use stockade_policy::text::quoted;

#[derive(clap::Subcommand)]
#[command(
    after_help = "Example:\n  stockade run --stage ../review -- make\n  stockade changes diff ../review\n  stockade changes apply ../review"
)]
pub enum Changes {
    /// Show what the stage would change
    Diff {
        dir: PathBuf,
        /// Only these paths, and what is below them
        paths: Vec<PathBuf>,
        /// Also list each file that git ignores, and each of git's own
        #[arg(long)]
        all: bool,
        /// Print JSON, which has them all
        #[arg(long)]
        json: bool,
    },
    /// Make the changes in the real tree; exits with 1, having made none, if there is a conflict
    Apply {
        dir: PathBuf,
        /// Only these paths, and what is below them
        paths: Vec<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove the stage
    Discard { dir: PathBuf },
}

impl Changes {
    pub fn main(self) -> Result<u8> {
        match self {
            Self::Diff { dir, paths, all, json } => {
                let (changes, summary) = Stage::open(dir)?.review_of(&paths, all || json)?;
                if json {
                    print::json(&serde_json::json!({ "changes": changes }));
                } else {
                    show(&changes, &summary);
                }
            }
            Self::Discard { dir } => Stage::open(dir)?.discard()?,
            Self::Apply { dir, paths, json } => {
                let outcome = Stage::open(dir)?.apply(&paths)?;
                tell_what_was_left(&outcome);
                if json {
                    print::json(&outcome);
                } else if outcome.conflicts.is_empty() {
                    for path in outcome.applied.iter().filter(|it| !it.contains("/.git/objects/")) {
                        print::line(format_args!("applied {}", name(path)));
                    }
                } else {
                    tell(BAD, "nothing was applied; name the other paths to apply only those");
                }
                return Ok((!outcome.conflicts.is_empty()).into());
            }
        }
        Ok(0)
    }
}

fn tell_what_was_left(outcome: &Applied) {
    for path in &outcome.skipped {
        let reason = if outcome.special.contains(path) { "a FIFO or socket" } else { "protected" };
        tell(DOUBTFUL, format_args!("not applied, because it is {reason}: {}", name(path)));
    }
    for note in &outcome.notes {
        tell(DOUBTFUL, note);
    }
    for path in &outcome.conflicts {
        tell(BAD, format_args!("conflict: {} has changed since the run", name(path)));
    }
}

fn relative(path: &str) -> &Path {
    let below = std::env::current_dir().ok().and_then(|cwd| Path::new(path).strip_prefix(cwd).ok());
    below.filter(|below| !below.as_os_str().is_empty()).unwrap_or(path.as_ref())
}

fn name(path: &str) -> String {
    quoted(relative(path))
}

fn show_ref(change: &RefChange) {
    const MOST_SHOWN: usize = 20;
    let [before, after] =
        [&change.before, &change.after].map(|it| it.as_deref().unwrap_or("nothing"));
    print::line(format_args!(
        "{} {} {}",
        paint(DOUBTFUL, "git     "),
        plain(&change.name),
        paint(FAINT, format_args!("({before} -> {after})"))
    ));
    for subject in change.commits.iter().take(MOST_SHOWN) {
        print::line(format_args!("           {}", plain(subject)));
    }
    if change.commits.len() > MOST_SHOWN {
        print::line(format_args!(
            "           and {} more commits",
            change.commits.len() - MOST_SHOWN
        ));
    }
}

fn show(changes: &[Change], summary: &Summary) {
    for change in &summary.refs {
        show_ref(change);
    }
    // Each directory that git ignores stands for all that is in it.
    let mut last: Option<&Path> = None;
    for path in &summary.ignored {
        if last.is_none_or(|dir| !path.starts_with(dir)) {
            print::line(format_args!(
                "{} {}",
                paint(FAINT, "ignored "),
                name(&path.to_string_lossy())
            ));
            last = Some(path);
        }
    }
    for change in changes {
        show_summary(change);
    }
    let more = match summary.ignored.len() {
        0 => String::new(),
        count => {
            format!(", and {count} that git ignores, which `apply` takes too; --all lists them")
        }
    };
    print::line(format_args!("{} changed{more}", changes.len()));
    for change in changes {
        show_hunks(change);
    }
}

fn show_summary(change: &Change) {
    let kind = match change.kind {
        ChangeKind::Added => paint(GOOD, "added   "),
        ChangeKind::Modified => paint(DOUBTFUL, "modified"),
        ChangeKind::Deleted => paint(BAD, "deleted "),
    };
    let mut states: Vec<&str> =
        [&change.before, &change.after].into_iter().flatten().map(String::as_str).collect();
    states.dedup();
    let is_special = change.after.as_deref() == Some("special file");
    let marks = [
        (change.diff.is_none(), ", binary or large"),
        (change.conflict, ", CONFLICT"),
        (change.protected && !is_special, ", protected: will not be applied"),
        (is_special, ": will not be applied"),
    ];
    let marks: String = marks.iter().filter(|(is_so, _)| *is_so).map(|(_, mark)| *mark).collect();
    print::line(format_args!(
        "{kind} {} {}",
        name(&change.path),
        paint(FAINT, format_args!("({}{marks})", states.join(" -> ")))
    ));
}

fn show_hunks(change: &Change) {
    let Some(hunks) = change.diff.as_ref().filter(|hunks| !hunks.is_empty()) else { return };
    let side = |prefix: &str, state: &Option<String>| {
        let path = relative(&change.path);
        state.as_ref().map_or("/dev/null".into(), |_| {
            quoted(Path::new(prefix).join(path.strip_prefix("/").unwrap_or(path)))
        })
    };
    print::line(format_args!(
        "\n--- {}\n+++ {}",
        side("a", &change.before),
        side("b", &change.after)
    ));
    for line in hunks.split_terminator('\n') {
        print::line(match line.as_bytes().first() {
            Some(b'+') => paint(GOOD, line),
            Some(b'-') => paint(BAD, line),
            Some(b'@') => paint(FAINT, line),
            _ => plain(line),
        });
    }
}
