//! Staging through the Rust API.

use crate::common::text;
use crate::staged::{FILES, Staged};
use stockade::{ChangeKind, ErrorKind, Sandbox, Stage};

#[test]
fn the_library_does_the_same() {
    let it = Staged::new(FILES);
    let mut sandbox = Sandbox::new();
    sandbox.current_dir(&it.project).stage(&it.dir);
    let report = sandbox.command("/bin/sh").args(["-c", "echo new > a; rm b"]).status();
    let [a, b] = ["a", "b"].map(|name| text(&it.project.join(name)).to_owned());
    assert_eq!(report.changes, Some(vec![a.clone(), b.clone()]), "{report:#?}");
    let mut stage = Stage::open(&it.dir).unwrap();
    let kinds = Vec::from_iter(stage.diff().unwrap().iter().map(|change| change.kind));
    assert_eq!(kinds, [ChangeKind::Modified, ChangeKind::Deleted]);
    assert_eq!(stage.apply(&["a".into()]).unwrap().applied, [a]);
    assert_eq!(stage.changed_paths().unwrap(), [b]);
    stage.discard().unwrap();
    assert_eq!(it.set_up("cat a b"), "new\nold");
    assert_eq!(Stage::open(&it.dir).unwrap_err().kind, ErrorKind::Stage);
}
