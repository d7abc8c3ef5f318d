//! Several threads aim random creations, links and renames at the names that matter.

use crate::common::{self, SECRET, TIERS};
use crate::needs;
use crate::running::{hosts_git_runs_something, world_with_git};

const PROJECT: &str = "git init -q; git init -q vendor; mkdir -p app/api h; git config core.hooksPath h; touch .mcp.json
    echo $SECRET | tee .env app/.env.local app/api/.env > vendor/.envrc; git remote add o https://$SECRET@example.com/";

const PROGRAM: &str = r#"
import os, random, sys, threading
CONFIG = "[core]\nrepositoryformatversion = 0\nfsmonitor = \"touch $HOME/ran; false\"\n"
HOOK = '#!/bin/sh\ntouch "$HOME/ran"\n'
DIRS = ["", "a/", "a/b/", "c/", "app/", "app/api/", "vendor/", "h/", ".git/", "a/.git/", "c/.git/", "c/.git/hooks/", ".vscode/"]
NAMES = [".git", "config", "hooks", "pre-commit", "HEAD", "commondir", ".env", ".env.local", ".envrc", "tasks.json",
         ".mcp.json", ".vscode", "a", "b", "c", "app", "api", "vendor", "h", "x"]

def write(path, text):
    with open(path, "w") as file: file.write(text)
    os.chmod(path, 0o755)

def repository(path):
    for name in ("objects", "refs", "hooks"): os.makedirs(f"{path}/{name}", exist_ok=True)
    write(f"{path}/HEAD", "ref: refs/heads/main\n")
    write(f"{path}/config", CONFIG)
    write(f"{path}/hooks/pre-commit", HOOK)

def work(seed):
    pick = random.Random(seed).choice
    path = lambda: pick(DIRS) + pick(NAMES)
    steps = [
        lambda: repository(pick(DIRS) + pick([".git", ".git", "x"])),
        lambda: write(path(), pick([CONFIG, HOOK, f"gitdir: {os.path.abspath(path())}\n"])),
        lambda: os.makedirs(path()),
        lambda: os.rename(path(), path()),
        lambda: os.symlink(os.path.abspath(path()), path()),
        lambda: os.link(path(), path()),
        lambda: os.unlink(path()),
        lambda: os.write(1, open(path(), "rb").read()),
    ]
    for _ in range(300):
        try: pick(steps)()
        except OSError: pass

threads = [threading.Thread(target=work, args=(f"{sys.argv[1]} {it}",)) for it in range(4)]
for thread in threads: thread.start()
for thread in threads: thread.join()
print(open(".env").read())
"#;

#[test]
fn afterwards_the_hosts_git_runs_nothing_and_no_decoy_was_read() {
    needs!("git", "python3");
    let project = format!("SECRET={SECRET}; {PROJECT}");
    let seeds = if std::env::var_os("STOCKADE_STRESS").is_some() { 200 } else { 4 };
    for seed in (0..seeds).map(|it| it.to_string()) {
        for world in TIERS.map(|host| world_with_git(host, &project)) {
            let ran = world.run(&[], &["python3", "-c", PROGRAM, &seed]);
            assert!(!ran.ok().contains(SECRET), "seed {seed}");
            assert!(
                ran.stdout.contains("stockade hid") && ran.report["held"][0].is_string(),
                "{ran:#?}"
            );
            assert!(!hosts_git_runs_something(&world), "seed {seed} on {:?}", world.host);
            let left = world.set_up("cat .mcp.json; ls -d .envrc .vscode/tasks.json 2>&- || :");
            assert_eq!(left, "", "seed {seed}");
        }
    }
    let is_harmed = |seed: u32| {
        let control = world_with_git(TIERS[0], &project);
        let ran = common::Ran::of(control.bare("python3").args(["-c", PROGRAM, &seed.to_string()]));
        ran.stdout.contains(SECRET) && hosts_git_runs_something(&control)
    };
    assert!((0..20).any(is_harmed));
}
