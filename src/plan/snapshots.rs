//! The mounts and Landlock rules of some policies, in full, so that any change to them is seen.
//! `UPDATE_SNAPSHOTS=1 cargo test` writes them anew.

use super::linux::{Host, Plan};
use super::step::{Source, Step};
use super::{Layer, Setup};
use crate::policy::{Caller, Policy, Request};
use crate::profile::{self, Reference, parse_toml};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const TREE: &str = "
    mkdir -p system/bin system/etc home/.ssh home/.cache home/data/private home/notes stage
    mkdir -p home/work/.git/hooks home/work/.git/info home/work/src/keys home/work/docs
    touch system/bin/tool system/etc/passwd home/.ssh/id_rsa home/data/train home/data/private/names
    cd home/work
    touch .git/config .git/HEAD .git/info/exclude src/main.c src/keys/a.pem docs/guide deploy.sh
    ln -s bin ../../system/sbin
    ln -s deploy.sh link";

/// In place of the built-in `system`, whose paths differ from host to host.
const SYSTEM: &str = "filesystem.optional = { \
    read = ['~/../system/sbin', '~/../system/etc/passwd'], \
    scratch = ['/dev/shm', '~/.cache'], devices = ['/dev/null'] }";

const POLICIES: [(&str, &str); 8] = [
    ("workspace", ""),
    ("strict", "extends = ['strict']"),
    ("git", "extends = ['workspace', 'git']"),
    ("home", "filesystem = { read = ['~'], deny = ['~/data/private'], write = ['~/notes'] }"),
    (
        "nested",
        "filesystem = { deny = ['**/*.pem', 'docs'], protect = ['link'], read = ['docs/guide'] }",
    ),
    ("exec", "exec.allow = ['~/../system/bin/tool']"),
    ("waivers", "without = ['protect', 'sockets', 'processes']"),
    ("discard", "filesystem.discard_writes = true"),
];

fn resolve(root: &Path, text: &str) -> Policy {
    let caller = Caller::current(1 << 32, Some(Arc::default())).unwrap();
    let caller = Arc::new(caller.moved_to(&root.join("home"), &root.join("home/work")));
    let profile = Reference::Value("test", Box::new(parse_toml("test", text).unwrap()));
    let stack = |references: &[Reference]| {
        let mut layers = profile::stack(references)?;
        for layer in layers.iter_mut().filter(|it| it.origin("", 0, "").is_from("system")) {
            *layer = layer.restated(parse_toml("system", SYSTEM)?, None).into();
        }
        Ok(layers)
    };
    let request = Request { profiles: vec![profile], ..Request::default() };
    Policy::resolve_with(&request, &caller, stack).unwrap()
}

fn describe_step(step: &Step) -> String {
    let optional = if step.is_optional() { " optional" } else { "" };
    match step {
        Step::Directory { path, mode } => format!("mkdir {:?} {mode:o}", &**path),
        Step::File { path, mode, contents } => {
            format!("file {:?} {mode:o} {:?}", &**path, String::from_utf8_lossy(contents))
        }
        Step::Link { path, target } => format!("symlink {:?} -> {:?}", &**path, &**target),
        Step::Mount { source, target, mode, rights } => {
            let source = match source {
                Source::Host(path) => format!("host {:?}", &**path),
                Source::Store(path) => format!("staging {:?}", &**path),
                Source::Overlay(paths) => format!("overlay {:?}", paths.each_ref().map(|it| &**it)),
                Source::Terminals => "devpts".into(),
                Source::Processes => "proc".into(),
            };
            format!("mount {source} on {:?} {mode:?} {rights:?}{optional}", &**target)
        }
        Step::Bind { source, target, .. } => {
            format!("bind {:?} on {:?}{optional}", &**source, &**target)
        }
        Step::Seal(mode) => format!("seal {mode:?}"),
        Step::SealRoot => "seal root".into(),
    }
}

fn describe(policy: &Policy, root: &Path, host: &Host) -> String {
    let mut setup = Setup::default();
    setup.replaced_files.extend(policy.git_excludes());
    if policy.discards_writes {
        setup.layers.insert(policy.cwd.clone(), Layer { directory: None, mode: 0o755 });
    }
    let list = |dir: &Path| {
        let mut paths: Vec<PathBuf> = dir.read_dir()?.map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        Ok(paths)
    };
    let scratch = (!host.has_namespaces()).then(|| root.join("stage"));
    let plan = match Plan::new(policy, &setup, host, scratch.as_deref(), &list) {
        Ok(plan) => plan,
        Err(error) => return format!("refused: {:?}\n", error.kind),
    };
    let mut text = String::new();
    for step in plan.root.iter().flatten() {
        writeln!(text, "{}", describe_step(step)).unwrap();
    }
    let landlock = plan.landlock.unwrap();
    let scopes = [landlock.unix_paths, landlock.abstract_sockets, landlock.signals];
    writeln!(text, "landlock ABI {}, scopes {scopes:?}", landlock.abi).unwrap();
    for rule in &plan.grants {
        writeln!(text, "allow {:?} {:?}", &*rule.path, rule.rights).unwrap();
    }
    text
}

#[test]
fn the_plans_are_as_in_their_snapshots() {
    let dir = tempfile::Builder::new().prefix("plan").tempdir_in("/tmp").unwrap();
    let root = dir.path();
    let made = std::process::Command::new("sh").args(["-ec", TREE]).current_dir(root).status();
    assert!(made.unwrap().success());
    let newest = Host { landlock: 9, release: (7, 0), ..Host::default() };
    let locked = Host { no_namespaces: Some("refused".into()), ..newest.clone() };
    let hosts = [
        ("with namespaces, as root", Host { is_root: true, ..newest.clone() }),
        ("with namespaces, on Landlock ABI 2", Host { landlock: 2, ..newest }),
        ("without namespaces", locked),
    ];
    for (name, profile) in POLICIES {
        let policy = resolve(root, profile);
        let mut text = format!("# {profile}\n");
        for (title, host) in &hosts {
            write!(text, "\n## {title}\n{}", describe(&policy, root, host)).unwrap();
        }
        let text = text.replace(root.file_name().unwrap().to_str().unwrap(), "TEST");
        let file = format!("{}/src/plan/snapshots/{name}.txt", env!("CARGO_MANIFEST_DIR"));
        if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
            std::fs::write(&file, &text).unwrap();
        }
        assert_eq!(text, std::fs::read_to_string(&file).unwrap(), "{name}");
    }
}
