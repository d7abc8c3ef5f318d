//! The mounts and Landlock rules of some policies, in full, so that any change to them is seen.
//! `UPDATE_SNAPSHOTS=1 cargo test` writes them anew.

use super::{Host, Plan};
use crate::plan::{Overlay, Setup};
use crate::policy::paths::Recorder;
use crate::policy::{Caller, Policy, Request};
use crate::profile::{self, Reference, parse_toml};
use crate::testing;
use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;
use stockade_jail::spec::{Source, Step};

const TREE: &str = "
    cd ../..
    mkdir -p system/bin system/etc home/.ssh home/.cache home/data/private home/notes stage
    mkdir -p home/work/.git/hooks home/work/.git/info home/work/src/keys home/work/docs
    touch system/bin/tool system/etc/passwd home/.ssh/id_rsa home/data/train home/data/private/names
    cd home/work
    touch .git/config .git/HEAD .git/info/exclude src/main.c src/keys/a.pem docs/guide deploy.sh
    ln -s bin ../../system/sbin
    ln -s deploy.sh link";

/// In place of the built-in `system`, whose paths differ from host to host.
const SYSTEM: &str = "filesystem.home = 'fresh'\n\
    filesystem.optional = { \
    read = ['~/../system/sbin', '~/../system/etc/passwd'], \
    scratch = ['/dev/shm', '~/.cache'], devices = ['/dev/null'] }";

const POLICIES: [(&str, &str); 9] = [
    ("kept", "filesystem = { home = 'mine', read = ['~/data'] }"),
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

fn resolve(caller: &Arc<Caller>, text: &str) -> Policy {
    let profile = Reference::Value("test", Box::new(parse_toml("test", text).unwrap()));
    let stack = |references: &[Reference]| {
        let mut layers = profile::stack(references)?;
        for layer in layers.iter_mut().filter(|it| it.origin("", 0, "").is_from("system")) {
            *layer = layer.restated(parse_toml("system", SYSTEM)?, None).into();
        }
        Ok(layers)
    };
    let request = Request { profiles: vec![profile], ..Request::default() };
    Policy::resolve_with(&request, caller, &Recorder::default(), stack).unwrap()
}

fn describe_step(step: &Step) -> String {
    let optional = if step.is_optional() { " optional" } else { "" };
    match step {
        Step::Directory { path, mode } => format!("mkdir {:?} {mode:o}", &**path),
        Step::File { path, mode, contents } => {
            format!("file {:?} {mode:o} {:?}", &**path, String::from_utf8_lossy(contents))
        }
        Step::Link { path, target } => format!("symlink {:?} -> {:?}", &**path, &**target),
        Step::Mount { source, target, mode, rights, .. } => {
            let source = match source {
                Source::Host(path) => format!("host {:?}", &**path),
                Source::Staging(path) => format!("staging {:?}", &**path),
                Source::Overlay(paths) => format!("overlay {:?}", paths.each_ref().map(|it| &**it)),
                Source::Devpts => "devpts".into(),
                Source::Proc => "proc".into(),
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
    let replaced_files = policy.replaced_files(&policy.caller.home);
    let mut setup = Setup { replaced_files, ..Setup::default() };
    if policy.discards_writes {
        setup.overlays.insert(policy.cwd.clone(), Overlay { directory: None, mode: 0o755 });
    }
    let spec = match Plan::new(policy, &setup, host, |_| Vec::new()) {
        Ok(plan) => plan.spec,
        Err(error) => return format!("refused: {:?}\n", error.kind),
    };
    let mut text = String::new();
    for step in spec.namespaces.iter().flat_map(|it| &it.root) {
        writeln!(text, "{}", describe_step(step)).unwrap();
    }
    let landlock = spec.landlock.unwrap();
    let scopes =
        [landlock.handles_unix_paths, landlock.scopes_abstract_sockets, landlock.scopes_signals];
    writeln!(text, "landlock ABI {}, scopes {scopes:?}", landlock.abi).unwrap();
    for rule in &landlock.rules {
        writeln!(text, "allow {:?} {:?}", &*rule.path, rule.rights).unwrap();
    }
    match spec.scratch_directory {
        Some(dir) => text.replace(dir.to_str().unwrap(), root.join("stage").to_str().unwrap()),
        None => text,
    }
}

#[test]
fn the_plans_are_as_in_their_snapshots() {
    let tree = testing::Host::with(TREE);
    let root = tree.root.path();
    let newest = Host { landlock: 9, release: (7, 0), ..Host::default() };
    let locked = Host { no_namespaces: Some("refused".into()), ..newest.clone() };
    let hosts = [
        ("with namespaces, as root", Host { is_root: true, ..newest.clone() }),
        ("with namespaces, on Landlock ABI 2", Host { landlock: 2, ..newest }),
        ("without namespaces", locked),
    ];
    for (name, profile) in POLICIES {
        let policy = resolve(&tree.caller, profile);
        let mut text = format!("# {profile}\n");
        for (title, host) in &hosts {
            write!(text, "\n## {title}\n{}", describe(&policy, root, host)).unwrap();
        }
        for home in &policy.git.homes {
            text = text.replace(home.dir.file_name().unwrap().to_str().unwrap(), "REPOSITORY");
        }
        let text = text.replace(root.file_name().unwrap().to_str().unwrap(), "TEST");
        let file = format!("{}/src/plan/linux/snapshots/{name}.txt", env!("CARGO_MANIFEST_DIR"));
        if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
            std::fs::write(&file, &text).unwrap();
        }
        assert_eq!(text, std::fs::read_to_string(&file).unwrap(), "{name}");
    }
}
