//! A world with a stage, and snapshots of its trees.

use crate::common::{Ran, World, text};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

pub type Tree = BTreeMap<PathBuf, String>;

/// Every path below `top`, with its type, mode and contents.
pub fn tree(top: &Path) -> Tree {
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
pub struct Staged {
    world: World,
    pub dir: PathBuf,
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
    pub fn new(script: &str) -> Self {
        Self::at("../review", script)
    }

    pub fn at(dir: &str, script: &str) -> Self {
        let world = World::new();
        world.set_up(&format!("umask 022; {script}"));
        let dir = dir.strip_prefix("../").map_or(world.project.join(dir), |it| world.home.join(it));
        Self { world, dir }
    }

    pub fn stage_with(&self, flags: &[&str], script: &str) -> Ran {
        self.sh(&[&["--stage", text(&self.dir)], flags].concat(), &format!("umask 022; {script}"))
    }

    #[track_caller]
    pub fn stage(&self, script: &str) -> String {
        let ran = self.stage_with(&[], &format!("set -e; {script}"));
        assert!(ran.report["changes"].is_array(), "{ran:#?}");
        ran.ok().to_owned()
    }

    /// A staged run that has done `script`, and ends when it is given a line.
    pub fn paused(&self, script: &str) -> Child {
        let script = format!("{script}; echo ready; read line");
        let (mut command, _) = self.command(&["--stage", text(&self.dir)], &["sh", "-ec", &script]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n");
        child
    }

    pub fn changes(&self, verb: &str, more: &[&str]) -> Ran {
        Ran::of(self.stockade(&["changes", verb, text(&self.dir)]).args(more))
    }

    /// With paths relative to the workspace.
    #[track_caller]
    pub fn json(&self, ran: &Ran) -> Value {
        let relative = ran.stdout.replace(&format!("{}/", text(&self.project)), "");
        serde_json::from_str(&relative).unwrap_or_else(|_| panic!("{ran:#?}"))
    }

    #[track_caller]
    pub fn diff(&self) -> BTreeMap<String, Value> {
        let all = self.json(&self.changes("diff", &["--json"]));
        let by_path = |it: &Value| (it["path"].as_str().unwrap().to_owned(), it.clone());
        all["changes"].as_array().unwrap().iter().map(by_path).collect()
    }

    #[track_caller]
    pub fn changed(&self) -> Vec<String> {
        self.diff().into_keys().collect()
    }

    #[track_caller]
    pub fn apply(&self, paths: &[&str]) -> Value {
        let ran = self.changes("apply", &[&["--json"], paths].concat());
        ran.ok();
        self.json(&ran)
    }

    /// Requires that `apply` names just `paths`, and changes nothing.
    #[track_caller]
    pub fn conflicts_at(&self, paths: &[&str], case: &str) {
        let before = tree(&self.project);
        let ran = self.changes("apply", &["--json"]);
        let expected = json!({"applied": [], "skipped": [], "conflicts": paths});
        assert_eq!((ran.code, self.json(&ran)), (Some(1), expected), "{case}");
        assert!(paths.iter().all(|path| ran.stderr.contains(&format!("conflict: {path} "))));
        assert_eq!(tree(&self.project), before, "{case}");
    }

    pub fn upper(&self) -> PathBuf {
        self.dir.join("layers/0/upper")
    }

    pub fn edit_manifest(&self, edit: impl FnOnce(&mut Value)) {
        let path = self.dir.join("stage.json");
        let mut manifest = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        edit(&mut manifest);
        fs::write(path, manifest.to_string()).unwrap();
    }
}

pub const FILES: &str = "mkdir -p d/sub; for f in a b d/x d/sub/y; do echo old > $f; done";
