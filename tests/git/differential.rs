//! Random sequences of real git commands end the same inside as outside.

use crate::common::{self, Host, Ran, TIERS, World};
use crate::needs;
use crate::repository::{LINKED, checkout, has_reftables};

/// Every commit then has the same id on both sides.
const FIXED: &str = "export GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000' GIT_EDITOR=true PATH=$GIT_PATH:$PATH";

const HISTORY: &str =
    "mkdir d e; for it in a b d/c e/f; do seq 5 > $it; done; git add .; git commit -qm files
    git init -q --bare ../../outside/remote; git remote add origin ../../outside/remote
    git switch -qc theirs; echo theirs >> a; git commit -qam theirs; git push -q origin theirs main
    git switch -q main; git branch -qD theirs; git config rerere.enabled true";

/// `$B` is a branch, `$F` a file and `$N` a number.
const COMMANDS: [&str; 50] = [
    "echo $N >> $F",
    "echo $N >> $F; git commit -am $N",
    "echo $N >> $F; git add -A; git commit -m $N",
    "sed -i 1s/.*/$N/ $F; git commit -m $N $F",
    "git commit --amend -am $N",
    "git commit -a --fixup HEAD",
    "git add -A",
    "git mv $F $F$N",
    "git rm -f $F",
    "git switch -c $B",
    "git switch $B",
    "git switch theirs",
    "git switch --detach HEAD^",
    "git branch -m $B",
    "git branch -D $B",
    "git branch -c $B",
    "git branch -u origin/main",
    "git merge $B",
    "git merge --autostash $B",
    "git merge --abort",
    "git rebase $B",
    "git rebase --apply $B",
    "git rebase --autostash --rebase-merges --update-refs $B",
    "GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -i --autosquash HEAD~2",
    "git rebase -x 'echo $N >> log' HEAD^",
    "git add -A; git rebase --continue",
    "git rebase --skip",
    "git rebase --abort",
    "git cherry-pick HEAD..$B",
    "git revert HEAD HEAD^",
    "git add -A; git cherry-pick --continue",
    "git cherry-pick --abort",
    "git format-patch --stdout -1 $B | git am -3",
    "git am --abort",
    "git bisect start HEAD HEAD~2; git bisect run grep -q $N $F",
    "git bisect reset",
    "git stash -u",
    "git stash pop",
    "git reset --hard $B",
    "git reset HEAD^",
    "git tag -fa -m $N tag-$B",
    "git notes add -f -m $N",
    "git fetch -p",
    "git pull --rebase origin theirs",
    "git push -fu origin HEAD",
    "git gc",
    "git pack-refs --all",
    "git config user.name Name$N",
    "git sparse-checkout set --sparse-index d",
    "git sparse-checkout disable",
];

const OUTCOME: &str = "git for-each-ref; git rev-parse HEAD; git symbolic-ref HEAD || :; git ls-files -st; git stash list
    git config --local -l | grep -v worktree; find . -name .git -prune -o -type f -exec cksum {} + | sort
    git fsck --no-dangling 2>&1; git -C ../../outside/remote for-each-ref";

fn git_path() -> String {
    format!("GIT_PATH={}\n{FIXED}", has_reftables().unwrap_or("/usr/bin"))
}

fn repository(host: Host, layout: &str) -> World {
    checkout(
        host,
        &format!(
            "{}; rm -rf .git; {layout}\ngit add .; git commit -qm first; {HISTORY}",
            git_path()
        ),
    )
}

fn agree(host: Host, layout: &str, then: &str, seed: u64) {
    let [inside, outside] = [host, Host::Native].map(|host| repository(host, layout));
    for world in [&inside, &outside] {
        world.set_up(&format!("{}; {then}", git_path()));
    }
    let mut random = fastrand::Rng::with_seed(seed);
    let mut told = String::new();
    // In several runs, so that unfinished commands pass from one to the next.
    for _ in 0..8 {
        let mut script = git_path();
        for _ in 0..5 {
            let branch = random.choice(["main", "one", "two/x", "origin/theirs"]).unwrap();
            let file = random.choice(["a", "b", "d/c", "e/f"]).unwrap();
            let bound = if random.bool() { 12 } else { COMMANDS.len() };
            // git cannot have an index that is both.
            let sparse = if layout.contains("splitIndex") { "" } else { "--sparse-index" };
            let command = COMMANDS[random.usize(..bound)].replace("--sparse-index", sparse);
            script += &format!(
                "\nexport B={branch} F={file} N={}; ({command}) >&2; echo $?",
                random.u8(..)
            );
        }
        let ran = inside.sh(&["-p", "git", "--write", "../../outside/remote"], &script);
        let bare = Ran::of(outside.bare("sh").args(["-c", &script]));
        told += &format!("{script}\n");
        let context = format!(
            "seed {seed} on {host:?} with {layout}; {then}\n{told}\nINSIDE {}\nOUTSIDE {}",
            ran.stderr, bare.stderr
        );
        assert_eq!((ran.code, &ran.stdout), (Some(0), &bare.stdout), "{context}");
        let [theirs, ours] =
            [&outside, &inside].map(|it| it.set_up(&format!("{}; {OUTCOME}", git_path())));
        assert_eq!(ours, theirs, "{context}");
    }
    assert_eq!(
        inside.set_up(
            "find .. ! -path '../.cache/*' '(' -type l -o -name '*.lock' -path '*.git*' ')'"
        ),
        ""
    );
}

fn seeds() -> std::ops::Range<u64> {
    let count = std::env::var("STOCKADE_STRESS")
        .map(|it| it.parse().ok().filter(|&it| it > 1).unwrap_or(50));
    0..count.unwrap_or(1)
}

#[test]
fn in_a_plain_repository() {
    needs!("git");
    for seed in seeds() {
        agree(TIERS[0], "git init -q", ":", seed);
        agree(TIERS[1], "git init -q", ":", seed + 1000);
    }
}

#[test]
fn with_a_split_index_and_in_a_linked_worktree() {
    needs!("git");
    let linked = LINKED
        .replace("mv .git file", "mv .git *")
        .replace("&& git -C", "&& git -C ../main switch -q --detach && git -C")
        + " main";
    for seed in seeds() {
        agree(
            TIERS[seed as usize % 2],
            "git init -q; git config core.splitIndex true",
            ":",
            seed + 2000,
        );
        agree(TIERS[1 - seed as usize % 2], "git init -q", &linked, seed + 3000);
    }
}

#[test]
fn with_reftables() {
    if !common::available(has_reftables().is_some(), "git 2.45 or later") {
        return;
    }
    for seed in seeds() {
        agree(TIERS[seed as usize % 2], "git init -q --ref-format=reftable", ":", seed + 4000);
    }
}
