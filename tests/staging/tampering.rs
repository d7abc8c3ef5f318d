//! An edited stage gives `apply` no more reach.

use crate::common::{self, Ran, text};
use crate::staged::{Staged, tree};
use serde_json::json;

#[test]
fn an_edited_stage_cannot_write_in_protected_paths() {
    let it = Staged::at("review", "mkdir -p .git/hooks d; echo old > .env");
    it.stage("echo new > a");
    for name in [".git/hooks/pre-commit", ".git/commondir", ".env", "review/planted"] {
        common::write(&it.upper().join(name), "planted");
    }
    let (hooks, git) = (it.project.join(".git/hooks"), it.project.join(".git"));
    for (claim, from) in [(json!([]), "."), (json!([[git, true], [hooks, true]]), "d")] {
        it.edit_manifest(|manifest| {
            manifest["layers"][0]["protected"] = json!([]);
            manifest["layers"][0]["git"] = claim;
        });
        let mut apply = it.stockade(&["changes", "apply", text(&it.dir)]);
        let ran = Ran::of(apply.current_dir(it.project.join(from)));
        assert_eq!(ran.stderr.matches("because it is protected").count(), 5, "{ran:#?}");
        assert_eq!(
            it.set_up("cat a .env; find .git -type f; ls review"),
            "new\nold\nlayers\nstage.json"
        );
    }
}

#[test]
fn an_edited_stage_cannot_reach_outside_the_grants() {
    let it = Staged::at("review", "mkdir .git; ln -s ../.ssh keys; mkdir -p ../.ssh/0/upper");
    let keys = it.home.join(".ssh");
    it.stage("echo new > id_rsa");
    let before = tree(&keys);
    for (root, error) in [
        (keys.clone(), "keep it outside"),
        (it.project.join("../.ssh"), "not absolute"),
        (it.project.join("keys"), "Not a directory"),
    ] {
        it.edit_manifest(|manifest| manifest["layers"][0]["root"] = json!(root));
        for (verb, from) in [("diff", &it.project), ("apply", &it.project), ("apply", &it.root)] {
            let mut command = it.stockade(&["changes", verb, text(&it.dir)]);
            Ran::of(command.current_dir(from)).refused(125, error);
        }
    }
    it.edit_manifest(|manifest| {
        manifest["layers"][0]["root"] = json!(it.project);
        let before = json!({"type": "directory", "mode": 0o755});
        let entry = json!({"path": keys.join("0/upper"), "before": before, "after": null,
            "is_stale": false, "is_opaque": false, "is_applying": true});
        manifest["layers"][0]["entries"].as_array_mut().unwrap().push(entry);
    });
    assert_eq!(it.apply(&[])["applied"], json!(["id_rsa"]));
    it.set_up("rm -r review/layers; ln -s ../../.ssh review/layers");
    it.changes("apply", &[]).refused(125, "Not a directory");
    it.stage_with(&[], "true").refused(125, "Not a directory");
    it.changes("discard", &[]).ok();
    assert_eq!(tree(&keys), before);
}
