//! Stages stored by other versions.

use crate::common::text;
use crate::staged::{FILES, Staged, tree};
use serde_json::json;
use std::fs;

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let it = Staged::new(FILES);
    it.stage("echo new > a");
    it.edit_manifest(|manifest| *manifest = json!({"format": manifest["format"], "version": 2}));
    let before = tree(&it.home);
    for verb in ["diff", "apply", "discard"] {
        it.changes(verb, &[]).refused(125, "it is in format 2");
    }
    it.stage_with(&[], "true").refused(125, "use a newer one");
    assert_eq!(tree(&it.home), before);
}

/// The fixture is a promise to users. It is never to be changed.
#[test]
fn a_version_1_stage_opens_whole() {
    use rustix::fs::{CWD, FileType, Mode, XattrFlags, mknodat, setxattr};
    let it = Staged::new(
        "mkdir .git d half kept; for f in a b d/x edited stale; do echo old > $f; done; \
         echo mine | tee edited d/mine; chmod 700 half; mkdir -p ../review/layers/0/upper; \
         cd ../review/layers/0/upper; mkdir .git d half kept; ln -s a link; \
         echo new | tee a edited stale kept/f .git/config .git/ORIG_HEAD \"$(printf '1%%\\n\\377')\"",
    );
    mknodat(CWD, it.upper().join("b"), FileType::CharacterDevice, Mode::empty(), 0).unwrap();
    setxattr(it.upper().join("d"), "user.overlay.opaque", b"y", XattrFlags::empty()).unwrap();
    let manifest = include_str!("../fixtures/stage-v1.json").replace("/project", text(&it.project));
    fs::write(it.dir.join("stage.json"), &manifest).unwrap();
    let with = |mark: &str| {
        Vec::from_iter(it.diff().into_iter().filter(|it| it.1[mark] == true).map(|it| it.0))
    };
    assert_eq!(with("conflict"), ["d/mine", "edited", "stale"]);
    assert_eq!(with("protected"), [".git/config", "kept/f"]);
    it.set_up("rm d/mine; echo old > edited; rm ../review/layers/0/upper/stale");
    let applied = [".git/ORIG_HEAD", "1%\n\u{fffd}", "a", "b", "d/x", "edited", "half", "link"];
    assert_eq!(it.apply(&[])["applied"], json!(applied));
    assert_eq!(
        it.set_up("cat link stale; stat -c %a half; ls d kept"),
        "new\nold\n755\nd:\n\nkept:"
    );
}
