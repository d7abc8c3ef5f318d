//! Staged runs, and reviewing, applying and discarding what they wrote.
#![cfg(target_os = "linux")]

#[path = "staging/bad_places.rs"]
mod bad_places;
mod common;
#[path = "staging/fidelity.rs"]
mod fidelity;
#[path = "staging/host_changes.rs"]
mod host_changes;

use common::{Host, Ran, SECRET, STOCKADE, World, available, eventually, is_root, text};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use stockade::{ChangeKind, ErrorKind, Sandbox, Stage};

type Tree = BTreeMap<PathBuf, String>;

/// Every path below `top`, with its type, mode and contents.
fn tree(top: &Path) -> Tree {
    fn walk(path: &Path, name: PathBuf, found: &mut Tree) {
        let meta = path.symlink_metadata().unwrap();
        let is_closed = !meta.is_symlink() && meta.mode() & 0o400 == 0
            || meta.is_dir() && meta.mode() & 0o100 == 0;
        if is_closed {
            fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
        }
        let mut contents = format!("{:?}", path.read_link().ok());
        if meta.is_dir() {
            for entry in path.read_dir().unwrap().map(Result::unwrap) {
                walk(&entry.path(), name.join(entry.file_name()), found);
            }
        } else if meta.is_file() {
            contents = fs::read(path).unwrap().escape_ascii().to_string();
        }
        if is_closed {
            fs::set_permissions(path, meta.permissions()).unwrap();
        }
        found.insert(name, format!("{:o} {contents}", meta.mode()));
    }
    let mut found = Tree::new();
    walk(top, ".".into(), &mut found);
    found
}

/// A world with a stage.
struct Staged {
    world: World,
    dir: PathBuf,
}

impl std::ops::Deref for Staged {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // An ordinary user can remove neither closed directories nor overlayfs's own.
        let _ = self.bare("chmod").args(["-R", "u+rwx"]).arg(&self.root).current_dir("/").output();
    }
}

impl Staged {
    /// The workspace is what `script` makes, and the stage is beside it.
    fn new(script: &str) -> Self {
        Self::at("../review", script)
    }

    fn at(dir: &str, script: &str) -> Self {
        let world = World::new();
        world.set_up(&format!("umask 022; {script}"));
        let dir = dir.strip_prefix("../").map_or(world.project.join(dir), |it| world.home.join(it));
        Self { world, dir }
    }

    fn stage_with(&self, flags: &[&str], script: &str) -> Ran {
        self.sh(&[&["--stage", text(&self.dir)], flags].concat(), &format!("umask 022; {script}"))
    }

    #[track_caller]
    fn stage(&self, script: &str) -> String {
        let ran = self.stage_with(&[], &format!("set -e; {script}"));
        assert!(ran.report["changes"].is_array(), "{ran:#?}");
        ran.ok().to_owned()
    }

    /// A staged run that has done `script`, and ends when it is given a line.
    fn paused(&self, script: &str) -> Child {
        let script = format!("{script}; echo ready; read line");
        let (mut command, _) = self.command(&["--stage", text(&self.dir)], &["sh", "-ec", &script]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n");
        child
    }

    fn changes(&self, verb: &str, more: &[&str]) -> Ran {
        Ran::of(self.stockade(&["changes", verb, text(&self.dir)]).args(more))
    }

    /// With paths relative to the workspace.
    #[track_caller]
    fn json(&self, ran: &Ran) -> Value {
        let relative = ran.stdout.replace(&format!("{}/", text(&self.project)), "");
        serde_json::from_str(&relative).unwrap_or_else(|_| panic!("{ran:#?}"))
    }

    #[track_caller]
    fn diff(&self) -> BTreeMap<String, Value> {
        let all = self.json(&self.changes("diff", &["--json"]));
        let by_path = |it: &Value| (it["path"].as_str().unwrap().to_owned(), it.clone());
        all["changes"].as_array().unwrap().iter().map(by_path).collect()
    }

    #[track_caller]
    fn changed(&self) -> Vec<String> {
        self.diff().into_keys().collect()
    }

    #[track_caller]
    fn apply(&self, paths: &[&str]) -> Value {
        let ran = self.changes("apply", &[&["--json"], paths].concat());
        ran.ok();
        self.json(&ran)
    }

    /// Requires that `apply` names just `paths`, and changes nothing.
    #[track_caller]
    fn conflicts_at(&self, paths: &[&str], case: &str) {
        let before = tree(&self.project);
        let ran = self.changes("apply", &["--json"]);
        let expected = json!({"applied": [], "skipped": [], "conflicts": paths});
        assert_eq!((ran.code, self.json(&ran)), (Some(1), expected), "{case}");
        assert!(paths.iter().all(|path| ran.stderr.contains(&format!("conflict: {path} "))));
        assert_eq!(tree(&self.project), before, "{case}");
    }

    fn upper(&self) -> PathBuf {
        self.dir.join("layers/0/upper")
    }

    fn edit_manifest(&self, edit: impl FnOnce(&mut Value)) {
        let path = self.dir.join("stage.json");
        let mut manifest = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        edit(&mut manifest);
        fs::write(path, manifest.to_string()).unwrap();
    }
}

const FILES: &str = "mkdir -p d/sub; for f in a b d/x d/sub/y; do echo old > $f; done";
const REPOSITORY: &str = "git init -q -b main; git config user.name Test; \
    git config user.email test@example.com; echo old > a; git add a; git commit -qm first";

// Running

#[test]
fn the_real_tree_is_unchanged_and_the_report_lists_the_changes() {
    let it = Staged::new(FILES);
    let before = (tree(&it.project), tree(&it.outside));
    let script = format!("echo new > a; rm b; chmod 600 d/x; echo 1 > {}/o", text(&it.outside));
    let ran = it.stage_with(&["--write", text(&it.outside)], &format!("{script}; cat a"));
    assert_eq!((ran.ok(), &*ran.stderr), ("new", ""));
    assert_eq!((tree(&it.project), tree(&it.outside)), before);
    let [a, b, x] = ["a", "b", "d/x"].map(|name| it.project.join(name));
    assert_eq!(ran.report["changes"], json!([a, b, x, it.outside.join("o")]));
    it.apply(&[]);
    assert_eq!((it.read("a"), it.read(it.outside.join("o"))), ("new\n".into(), "1\n".into()));
}

#[test]
fn a_later_run_goes_on_and_runs_what_an_earlier_one_built() {
    needs!("cc", "make");
    let it = Staged::new("echo 'int main(void) { return 7; }' > tool.c; echo old > b");
    it.stage("make tool; rm b");
    assert_eq!(it.run(&["--stage", text(&it.dir)], &["./tool"]).code, Some(7));
    assert_eq!(it.stage("make -q tool; ls"), "tool\ntool.c");
    it.run(&[], &["./tool"]).refused(127, "no such file");
    it.apply(&[]);
    it.set_up("make -q tool");
    assert_eq!(it.run(&[], &["./tool"]).code, Some(7));
}

#[test]
fn a_profile_can_throw_writes_away() {
    let it = Staged::new(FILES);
    let profile = it.file("../away.toml", "[filesystem]\ndiscard_writes = true");
    let (flags, before) = (["-p", text(&profile)], tree(&it.root.join("home")));
    assert_eq!(it.sh(&flags, "echo new > a && rm -r d && cat a && ls").ok(), "new\na\nb");
    assert_eq!(it.sh(&flags, "cat a").ok(), "old");
    assert_eq!(tree(&it.root.join("home")), before);
    it.stage_with(&flags, "echo new > a").refused(125, "discards writes");
}

#[test]
fn a_host_that_cannot_stage_refuses_and_never_writes_through() {
    for host in [Host::Docker, Host::Ubuntu] {
        let world = World::on(host);
        let profile = world.file("../away.toml", "[filesystem]\ndiscard_writes = true");
        for flags in [["--stage", "../review"], ["-p", text(&profile)]] {
            world.sh(&flags, "echo new > a").refused(125, "staging writes needs namespaces");
            assert!(!world.project.join("a").exists());
        }
        world.sh(&[], "echo new > a").ok();
        assert_eq!(world.read("a"), "new\n");
    }
}

#[test]
fn waiving_a_guarantee_does_not_write_through() {
    let it = Staged::at("review", FILES);
    let script = "echo new > a && echo planted > review/planted";
    it.stage_with(&["--without", "protect"], script).ok();
    assert_eq!(it.set_up("cat a; ls review"), "old\nlayers\nstage.json");
    assert_eq!(it.apply(&[])["skipped"], json!(["review/planted"]));
}

#[test]
fn protect_and_deny_hold() {
    let it = Staged::new(FILES);
    let flags = ["--protect", "d/sub", "--deny", "b"];
    for (script, error) in [
        ("echo new > d/sub/y", "Read-only file system"),
        ("cat b", "Permission denied"),
        ("rm b", "Device or resource busy"),
        ("mv d e", "Device or resource busy"),
    ] {
        it.stage_with(&flags, script).failed_with(error);
        assert_eq!(it.changed(), [""; 0], "{script}");
        Staged::new(FILES).stage(script);
    }
}

#[test]
fn a_protected_path_that_does_not_exist_yet_is_not_applied() {
    let it = Staged::new("true");
    it.stage_with(&["--protect", "ci/deploy"], "mkdir ci; touch ci/deploy ci/lint").ok();
    assert_eq!(it.diff()["ci/deploy"]["protected"], true);
    let expected = json!({"applied": ["ci", "ci/lint"], "skipped": ["ci/deploy"], "conflicts": []});
    assert_eq!(it.apply(&[]), expected);
    assert_eq!(it.set_up("ls ci"), "lint");
}

#[test]
fn a_rule_that_cannot_hold_for_a_staged_file_is_refused() {
    let it = Staged::new("true");
    it.stage("echo new > token");
    it.stage_with(&["--deny", "token"], "cat token").refused(125, "exists only in the stage");
    assert_eq!(it.stage("cat token"), "new");
    it.apply(&[]);
    it.stage_with(&["--deny", "token"], "cat token").failed_with("Permission denied");
}

#[test]
fn a_run_cannot_reach_its_stage() {
    for (dir, flags, error) in [
        ("../review", &[][..], "No such file"),
        ("../review", &["--read", "~"], "Permission denied"),
        ("../review", &["--write", "~"], "Permission denied"),
        ("d/review", &[], "Permission denied"),
    ] {
        let it = Staged::at(dir, FILES);
        it.stage_with(flags, "echo new > a").ok();
        for script in [format!("cat {dir}/stage.json"), format!("touch {dir}/planted")] {
            it.stage_with(flags, &script).failed_with(error);
            it.set_up(&format!("{script}; rm -f {dir}/planted"));
        }
        assert_eq!(it.apply(&[])["applied"], json!(["a"]));
    }
    let it = Staged::at("d/review", FILES);
    it.stage_with(&[], "mv d e").failed_with("Device or resource busy");
}

#[test]
fn what_cannot_be_staged_is_refused() {
    let it = Staged::new(&format!("{FILES}; echo old > ../file; ln -s ../../outside link"));
    let before = tree(&it.project);
    it.sh(&["--stage", "d"], "echo new > a").refused(125, "only an empty directory");
    it.sh(&["--stage", "link/stage"], "echo new > a").refused(125, "through a link");
    it.stage_with(&["--write", "../file"], "echo new > a").refused(125, "only directories");
    it.stage("echo new > a");
    it.stage_with(&["--cwd", "d"], "echo new > x").refused(125, "overlaps");
    let mut other = it.paused("true");
    it.changes("discard", &[]).refused(125, "in use");
    writeln!(other.stdin.take().unwrap()).unwrap();
    assert!(other.wait().unwrap().success());
    assert_eq!((tree(&it.project), it.changed()), (before, vec!["a".into()]));
}

#[test]
fn a_refused_run_does_not_spoil_the_stage() {
    let it = Staged::at("review", FILES);
    it.stage("echo new > a");
    it.stage_with(&["--write", text(&it.outside)], "true").refused(125, "keep it outside");
    assert_eq!(it.apply(&[])["applied"], json!(["a"]));
}

#[test]
fn a_killed_run_keeps_what_it_wrote() {
    let it = Staged::new(FILES);
    let mut run = it.paused("echo new > a; echo new > b; rm -r d");
    let input = run.stdin.take();
    run.kill().unwrap();
    run.wait().unwrap();
    // The pipe ends when the last process of the sandbox has.
    std::io::read_to_string(run.stdout.take().unwrap()).unwrap();
    drop(input);
    it.set_up("echo mine > b");
    eventually("the stage to be free", || it.changes("diff", &[]).code == Some(0));
    assert_eq!(it.stage("echo more >> a; ls"), "a\nb");
    it.conflicts_at(&["b"], "an edit after the kill");
    it.apply(&["a", "d"]);
    assert_eq!(it.set_up("cat *"), "new\nmore\nmine");
}

// Reviewing

#[test]
fn the_diff_goes_by_content() {
    let it = Staged::new(&format!("{FILES}; ln -s a link; printf '\\0a' > bin; mkfifo pipe"));
    it.stage(
        "echo new >> a; rm b; chmod 755 d/x; ln -sf b link; printf '\\0b' > bin; echo hi > c; \
         : >> d/sub/y; touch d/sub/y pipe; echo 1 > gone; rm gone",
    );
    let expected = "\
        modified a (file 644)\n\
        deleted  b (file 644)\n\
        modified bin (file 644, binary or large)\n\
        added    c (file 644)\n\
        modified d/x (file 644 -> file 755)\n\
        modified link (link)\n\
        6 changed\n\
        \n--- a/a\n+++ b/a\n@@ -1 +1,2 @@\n old\n+new\n\
        \n--- a/b\n+++ /dev/null\n@@ -1 +0,0 @@\n-old\n\
        \n--- /dev/null\n+++ b/c\n@@ -0,0 +1 @@\n+hi\n\
        \n--- a/link\n+++ b/link\n@@ -1 +1 @@\n\
        -a\n\\ No newline at end of file\n+b\n\\ No newline at end of file";
    assert_eq!(it.changes("diff", &[]).ok(), expected);
    let b = json!({"path": "b", "kind": "deleted", "before": "file 644", "after": null,
        "diff": "@@ -1 +0,0 @@\n-old\n", "conflict": false, "protected": false});
    assert_eq!((&it.diff()["b"], &it.diff()["bin"]["diff"]), (&b, &Value::Null));
}

#[test]
fn colour_is_only_for_a_terminal() {
    needs!("script");
    let it = Staged::new(FILES);
    it.stage("echo new > a");
    let on_terminal = |variable: &str| {
        let line = format!("{variable} \"$STOCKADE\" changes diff ../review");
        let mut command = it.bare("script");
        Ran::of(command.env("STOCKADE", STOCKADE).args(["-qec", &line, "/dev/null"])).stdout
    };
    assert!(on_terminal("").contains("\x1b[32m+new"));
    for plain in [on_terminal("NO_COLOR=1"), it.changes("diff", &[]).stdout] {
        assert!(plain.contains("+new") && !plain.contains('\x1b'), "{plain:?}");
    }
}

#[test]
fn names_and_contents_cannot_drive_the_terminal() {
    let it = Staged::new("true");
    it.stage(
        r#"bad=$(printf '\033]0;x\007\r\302\233\342\200\256')
        echo "$bad" > "$bad"; ln -s "$bad" link; touch "$(printf 'x\ndeleted  forged\377')""#,
    );
    for ran in [it.changes("diff", &[]), it.changes("diff", &["--json"]), it.changes("apply", &[])]
    {
        let shown = format!("{}{}", ran.ok(), ran.stderr);
        assert!(shown.contains("forged") && !shown.contains("\ndeleted"), "{shown}");
        assert!(!shown.chars().any(|c| c.is_control() && c != '\n' || c == '\u{202e}'), "{shown}");
    }
    assert_eq!(it.set_up(r#"cat "$(printf 'x\ndeleted  forged\377')"; cat link | wc -c"#), "13");
}

#[test]
fn links_are_never_followed() {
    let it = Staged::new(&format!("{FILES}; ln -s ../.ssh keys; echo old > ../.ssh/x"));
    let before = tree(&it.home.join(".ssh"));
    it.stage("ln -sf ../.ssh/id_rsa a; rm -r d keys; ln -s ../.ssh d; mkdir keys; : > keys/id_rsa");
    let shown = it.changes("diff", &[]);
    assert!(shown.ok().contains("+../.ssh/id_rsa") && !shown.stdout.contains(SECRET));
    it.apply(&[]);
    assert_eq!(it.read("a"), SECRET);
    it.stage("rm a; echo new > a; rm d");
    assert!(!it.changes("diff", &[]).ok().contains(SECRET));
    it.apply(&[]);
    assert_eq!(tree(&it.home.join(".ssh")), before);
}

#[test]
fn a_huge_sparse_file_is_listed_without_being_read() {
    let it = Staged::new("true");
    it.stage("truncate -s 1T huge");
    assert_eq!(it.diff()["huge"]["diff"], Value::Null);
}

// Applying

#[test]
fn chosen_paths_are_applied_and_the_rest_stays() {
    let it = Staged::new(FILES);
    it.stage("echo new | tee a b d/x; mkdir -p n/m; touch n/m/1 n/2; rm -r d/sub");
    assert_eq!(it.apply(&["./a", "d/../n/m/1"])["applied"], json!(["a", "n", "n/m", "n/m/1"]));
    assert_eq!(it.changed(), ["b", "d/sub", "d/sub/y", "d/x", "n/2"]);
    it.changes("apply", &["b", "typo"]).refused(125, "no change to typo");
    let mut below = it.stockade(&["changes", "apply", text(&it.dir), "b"]);
    Ran::of(below.current_dir(it.project.join("d"))).refused(125, "no change to b");
    it.set_up("echo mine | tee a n/m/1");
    assert_eq!(it.stage("cat a n/m/1 b"), "mine\nmine\nnew");
    it.apply(&["d/"]);
    assert_eq!(it.set_up("cat b d/*"), "old\nnew");
    assert_eq!(it.apply(&[])["applied"], json!(["b", "n/2"]));
    assert_eq!((it.changed(), &it.apply(&[])["applied"]), (vec![], &json!([])));
}

/// What the run does, what the user does, and where they conflict.
const CONFLICTS: [(&str, &str, &[&str]); 11] = [
    ("echo new > a", "echo mine > a", &["a"]),
    ("echo new > a", "chmod 600 a", &["a"]),
    ("echo new > a", "rm a", &["a"]),
    ("rm a", "echo mine > a", &["a"]),
    ("echo new > c", "echo mine > c", &["c"]),
    ("chmod 750 d", "chmod 700 d", &["d"]),
    ("mkdir n", "mkdir -m 700 n", &["n"]),
    ("rm -r d/sub", "echo mine > d/sub/y", &["d/sub/y"]),
    ("rm -r d; mkdir d", "echo mine > d/z", &["d/z"]),
    ("rm -r d; mkdir d", "mkdir d/z", &["d/z"]),
    ("echo new > a", "rm a; ln -s ../.ssh/id_rsa a", &["a"]),
];

#[test]
fn a_change_by_the_user_after_or_between_runs_is_a_conflict() {
    let more: [(_, _, &[&str]); 4] = [
        ("rm -r d", "echo mine > d/sub/z", &["d/sub/z"]),
        ("rm -r d", "mv ../.ssh d/old", &["d/old", "d/old/id_rsa"]),
        ("echo new > d/sub/z", "rm -r d/sub", &["d/sub/z"]),
        ("echo new > d/sub/z", "rm -r d/sub; ln -s ../../.ssh d/sub", &["d/sub/z"]),
    ];
    for (run, user, paths) in CONFLICTS.into_iter().chain(more) {
        let it = Staged::new(FILES);
        it.stage(&format!("{run}; echo new > b"));
        it.set_up(user);
        it.conflicts_at(paths, &format!("{user} after {run}"));
        it.stage("echo more >> b");
        it.conflicts_at(paths, &format!("{user} between {run} and another run"));
        assert!(paths.iter().all(|&path| it.diff()[path]["conflict"] == true));
        assert_eq!(it.apply(&["b"])["applied"], json!(["b"]));
    }
}

#[test]
fn a_change_by_the_user_during_the_run_is_a_conflict() {
    let more: [(_, _, &[&str]); 2] = [
        ("rm -r d/sub", "echo mine > d/sub/z", &["d/sub", "d/sub/z"]),
        ("echo new > d/sub/z", "rm -r d/sub", &["d/sub"]),
    ];
    for (run, user, paths) in CONFLICTS.into_iter().chain(more) {
        let it = Staged::new(FILES);
        let mut child = it.paused(&format!("umask 022; {run}; echo new > b"));
        it.set_up(user);
        writeln!(child.stdin.take().unwrap()).unwrap();
        assert!(child.wait().unwrap().success());
        it.conflicts_at(paths, &format!("{user} during {run}"));
    }
}

#[test]
fn the_users_other_changes_are_seen_and_kept() {
    let it = Staged::new(FILES);
    it.stage("echo new > d/x; : >> a; echo same > c");
    it.set_up("echo mine | tee a b d/z; chmod 700 d; echo same > c");
    assert_eq!(it.stage("echo more | tee -a b c >&2; cat a"), "mine");
    assert_eq!(it.apply(&[])["applied"], json!(["b", "c", "d/x"]));
    assert_eq!(it.set_up("stat -c %a d; cat a b d/z"), "700\nmine\nmine\nmore\nmine");
}

#[test]
fn a_change_outlasts_a_real_tree_that_matches_it_for_a_while() {
    let it = Staged::new(FILES);
    it.stage("echo new > a; rm b");
    it.set_up("echo new > a; rm b");
    assert_eq!(it.changed(), [""; 0]);
    it.set_up("echo old | tee a b");
    assert_eq!(it.apply(&[])["applied"], json!(["a", "b"]));
}

#[test]
fn a_large_change_is_applied_whole() {
    let script = "rm -r d; for i in $(seq 300); do echo $i > $i; done";
    let it = Staged::new(FILES);
    it.stage(script);
    it.apply(&[]);
    assert_eq!(tree(&it.project), tree(&Staged::new(&format!("{FILES}; {script}")).project));
}

#[test]
fn no_set_id_bit_or_special_file_is_applied() {
    let it = Staged::new(FILES);
    it.stage("mkfifo pipe; echo new | tee a c; mkdir n");
    it.set_up("cd ../review/layers/0/upper; chmod 6755 a c n; test -u a -a -g n");
    it.apply(&[]);
    assert_eq!(it.set_up("stat -c %a a c n; ls"), "755\n755\n755\na\nb\nc\nd\nn");
}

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

#[test]
fn an_apply_killed_at_any_step_finishes_when_run_again() {
    needs!("strace");
    let start = format!("{FILES}; mkdir closed; echo old > closed/f; chmod 555 closed");
    let script = "rm a; mkdir a; echo new > a/f; chmod 555 a; rm -r d; echo new > d; \
        echo new > closed/f; ln -sf a b";
    let expected = tree(&Staged::new(&format!("{start}; {script}")).project);
    for calls in ["/^unlink", "/^mkdir", "/^rename", "/^f?chmod(at)?$", "fsync"] {
        for count in 1.. {
            let it = Staged::new(&start);
            it.stage(script);
            let inject = format!("inject={calls}:signal=KILL:when={count}");
            let mut strace = it.bare("strace");
            strace.args(["-o", "/dev/null", "-e", &inject, STOCKADE, "changes", "apply"]);
            let killed = Ran::of(strace.arg(&it.dir));
            it.apply(&[]);
            assert_eq!(tree(&it.project), expected, "{inject}");
            assert_eq!(it.changed(), [""; 0], "{inject}");
            if killed.code.is_some() {
                assert!(killed.code == Some(0) && count > 1, "{inject}: {killed:#?}");
                break;
            }
        }
    }
}

// Discarding, and the format

#[test]
fn discard_removes_only_a_stage() {
    let it = Staged::new(&format!("{FILES}; mkdir empty; echo '{{}}' > d/stage.json"));
    it.stage("mkdir -p n/m; ln -s ../../d n/link; chmod 0 n/m n; rm a");
    it.set_up("ln -s ../review link; echo mine > ../review/notes");
    let before = tree(&it.project);
    for (dir, error) in [
        ("d", "not a stage"),
        ("empty", "not a stage"),
        (".", "not a stage"),
        ("link", "through a link"),
        ("absent", "No such file"),
        ("../review", "notes in it is no part of a stage"),
    ] {
        Ran::of(&mut it.stockade(&["changes", "discard", dir])).refused(125, error);
    }
    assert_eq!(it.changed(), ["a", "n", "n/link", "n/m"]);
    it.set_up("rm ../review/notes");
    it.changes("discard", &[]).ok();
    assert!(!it.dir.exists());
    assert_eq!(tree(&it.project), before);
}

#[test]
fn a_tree_too_deep_to_list_is_named_and_can_be_discarded() {
    needs!("bash");
    let it = Staged::new("true");
    let script = "for i in {1..25}; do mkdir $1; cd $1; done; mkdir -p n/m; chmod 0 n";
    let argv = ["bash", "-ec", script, "bash", &"x".repeat(200)];
    let ran = it.run(&["--stage", text(&it.dir)], &argv);
    assert!(ran.ok().is_empty() && ran.stderr.contains("File name too long"), "{ran:#?}");
    it.changes("apply", &[]).refused(125, "File name too long");
    it.changes("discard", &[]).ok();
    assert_eq!(it.set_up("ls . .."), ".:\n\n..:\nproject");
}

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
    let manifest = include_str!("fixtures/stage-v1.json").replace("/project", text(&it.project));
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

// Ordinary work, and overlayfs's traps

#[test]
fn mv_moves_a_directory_and_a_bare_rename_is_explained() {
    needs!("perl");
    let it = Staged::new(FILES);
    let rename = r#"perl -e 'rename "d", "e" or die $!'"#;
    let ran = it.stage_with(&[], rename);
    ran.failed_with("Invalid cross-device link");
    assert!(ran.stderr.contains("cannot rename the existing directory"), "{ran:#?}");
    it.stage("mv d e");
    it.apply(&[]);
    assert_eq!(tree(&it.project), tree(&Staged::new(&format!("{FILES}; {rename}")).project));
}

#[test]
fn commits_are_staged_and_nothing_else_of_git_is_applied() {
    needs!("git");
    let it = Staged::new(REPOSITORY);
    let (before, commit) = (tree(&it.project), "echo new > a; git commit -qam second");
    it.stage_with(&[], commit).failed_with("Read-only file system");
    it.stage_with(&["-p", "git"], &format!("{commit} && echo /tmp > .git/config.worktree")).ok();
    it.stage_with(&["-p", "git"], ": > .git/hooks/pre-commit").failed_with("Read-only file system");
    assert_eq!(it.stage_with(&["-p", "git"], "git log --format=%s").ok(), "second\nfirst");
    assert_eq!(tree(&it.project), before);
    assert_eq!(it.apply(&[])["skipped"], json!([".git/config.worktree"]));
    assert_eq!(it.set_up("git fsck; git status -s; git log --format=%s"), "second\nfirst");
}

#[test]
fn pip_installs_into_a_venv() {
    let it = Staged::new("true");
    let mut probe = it.bare("python3");
    let has_venv =
        probe.args(["-c", "import ensurepip"]).output().is_ok_and(|it| it.status.success());
    if !available(has_venv, "python3-venv") {
        return;
    }
    let wheel = |version| {
        format!(
            "rm -rf /tmp/w; mkdir -p /tmp/w/demo /tmp/w/demo-{version}.dist-info; (cd /tmp/w; \
             echo 'print({version})' > demo/__init__.py; cd *-info; : > RECORD; \
             printf 'Metadata-Version: 2.1\\nName: demo\\nVersion: {version}\\n' > METADATA; \
             printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n' > WHEEL; cd ..; \
             python3 -m zipfile -c ../demo-{version}-py3-none-any.whl *); \
             export PYTHONPATH=$(python3 -c \"{PIP}\"); \
             venv/bin/python -m pip install -q --no-index /tmp/demo-*.whl"
        )
    };
    // The wheel that ensurepip would unpack can be run as it is, in a tenth of the time.
    const PIP: &str = "import ensurepip, glob; print((glob.glob(ensurepip.__path__[0] + \
        '/_bundled/pip-*') + glob.glob('/usr/share/python-wheels/pip-*'))[0])";
    it.stage(&format!("python3 -m venv --without-pip venv; {}", wheel(1)));
    it.apply(&[]);
    // An upgrade renames directories of the real tree.
    it.stage(&wheel(2));
    assert_eq!(it.set_up("venv/bin/python -Bc 'import demo'"), "1");
    it.apply(&[]);
    assert_eq!(it.set_up("venv/bin/python -Bc 'import demo'"), "2");
}

#[test]
fn a_file_of_another_group_is_explained() {
    let it = Staged::new(FILES);
    let own = rustix::process::getegid();
    let second = rustix::process::getgroups().unwrap().into_iter().find(|&it| it != own);
    // Only root, or a member of a second group, can make one. For anyone else /var/tmp is one.
    let (grants, script, named) = match second.map(|it| it.as_raw()).or(is_root().then_some(12345))
    {
        Some(group) => {
            it.set_up(&format!("chgrp {group} d/x"));
            (&[][..], "echo new >> d/x", "d/x")
        }
        None if available(Path::new("/var/tmp").is_dir(), "a second group, or /var/tmp") => (
            &["--write", "/var", "--write", "/var/tmp"][..],
            "made=$(mktemp -p /var/tmp) && rm $made",
            "",
        ),
        None => return,
    };
    let ran = it.stage_with(grants, script);
    ran.failed_with("Value too large");
    assert!(ran.stderr.contains(&format!("{named}, which has another owner or group")), "{ran:#?}");
    it.sh(grants, script).ok();
}

#[test]
fn a_mount_in_the_workspace_is_explained() {
    needs!("unshare", "mount");
    let it = Staged::new(FILES);
    let script = r#"mount -t tmpfs none d; "$0" run -- touch d/plain; "$0" run --stage ../review -- touch c"#;
    let ran = Ran::of(it.bare("unshare").args(["-rm", "sh", "-ec", script, STOCKADE]));
    ran.refused(125, "no tree with a mount in it");
    assert!(!it.project.join("c").exists());
}

// Random work

/// Shell commands, each of which may fail, on few enough names that they often meet.
fn random_operations(random: &mut fastrand::Rng, count: usize) -> String {
    const NAMES: [&str; 8] = ["a", "b", "c", "a", "b", "'-x y%41'", "\"$odd\"", ".wh.a"];
    let mut script = String::from("odd=$(printf 'n\\n\\033\\377'); umask 022; exec 2>/dev/null\n");
    for _ in 0..count {
        let [p, q] = [(); 2].map(|()| {
            let depth = [1, 1, 2, 2, 3][random.usize(..5)];
            (0..depth).fold(".".to_owned(), |at, _| at + "/" + NAMES[random.usize(..NAMES.len())])
        });
        let word = random.u8(..4);
        let mode = ["0", "200", "300", "444", "555", "600", "755", "1777"][random.usize(..8)];
        script += &match random.u8(..16) {
            0 | 1 => format!("echo {word} > {p}"),
            2 => format!("echo {word} >> {p}"),
            3 => format!("truncate -s {word} {p}"),
            4 => format!("rm -f {p}"),
            5 | 6 => format!("mkdir -p {p}"),
            7 => format!("rm -rf {p}"),
            8 => format!("[ -d {p} ] || mv -fT {p} {q}"),
            // mv copies a real directory, which needs to read it and parts it from its hard links.
            9 => format!(
                "[ ! -h {p} ] && chmod -R u+rwX {p} && \
                 [ -z \"$(find {p} -type f -links +1)\" ] && mv -fT {p} {q}"
            ),
            10 => format!("chmod {mode} {p}"),
            11 => format!("ln -sfT {q} {p}"),
            12 => format!("[ -f {p} -a ! -h {p} ] && ln -fT {p} {q}"),
            13 => format!("rm -rf {p}; mkdir {p}; echo {word} > {p}/a"),
            14 => format!("rm -rf {p}; echo {word} > {p}"),
            _ => format!("chmod u+rwx {p}"),
        };
        script += "\n";
    }
    script + "true"
}

/// STOCKADE_TEST_SEEDS sets how many seeds are tried.
#[test]
fn random_operations_staged_and_applied_match_doing_them_directly() {
    let seeds = std::env::var("STOCKADE_TEST_SEEDS").map_or(12, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let (staged, direct) = (Staged::new("true"), Staged::new("true"));
        // A staged write to a real file does not reach its other names, so the start has none.
        let start = random_operations(&mut random, 50).replace("ln -fT", "cp -T");
        // Confined too, so that modes bind root in both.
        for world in [&staged, &direct] {
            world.sh(&[], &start).ok();
        }
        let before = tree(&staged.project);
        for _ in 0..3 {
            let script = random_operations(&mut random, 30);
            staged.stage_with(&[], &script).ok();
            direct.sh(&[], &script).ok();
        }
        let expected = tree(&direct.project);
        assert_ne!(expected, before, "seed {seed}");
        let changes = staged.diff();
        assert_eq!(tree(&staged.project), before, "seed {seed}");
        let mut one = changes.keys().filter(|path| path.is_ascii());
        if let Some(path) = one.nth(random.usize(..changes.len())) {
            staged.apply(&["--", path]);
        }
        staged.apply(&[]);
        assert_eq!(tree(&staged.project), expected, "seed {seed}");
        assert_eq!(staged.changed(), [""; 0], "seed {seed}");
    }
}
