//! The user's config applies as it does outside, and a run changes only harmless settings.

use crate::common::{self, Ran, SECRET, TIERS};
use crate::needs;
use crate::repository::{COMMIT, GIT, checkout};

#[test]
fn includes_ignores_and_hooks_apply_wherever_they_are() {
    needs!("git");
    let set_up = format!(
        r#"mkdir -p ~/dots/hooks ~/tools; cd ~/dots
        printf '[user]\nname = At Work\n[http]\nextraHeader = {SECRET}\n' > work; echo '*.key' > ignore
        printf '#!/bin/sh\n! git diff --cached | grep -q forbidden\n' > ~/tools/scan; chmod +x ~/tools/scan
        ln -s ../../tools/scan hooks/pre-commit; mv ~/.gitconfig config; ln -s dots/config ~/.gitconfig
        git config --global 'includeIf.gitdir:~/project/.path' dots/work
        git config --global core.excludesFile '~/dots/ignore'; git config --global core.hooksPath '~/dots/hooks'"#
    );
    for world in TIERS.map(|host| checkout(host, &set_up)) {
        assert_eq!(world.sh(&[], "touch a.key; git status --short").ok(), "");
        let ran = world.sh(GIT, "touch new; git add -A; git commit -qm second; git config -l");
        assert!(ran.ok().contains("At Work") && !ran.stdout.contains(SECRET), "{ran:#?}");
        assert_eq!(world.set_up("git show --format=%an --name-only"), "At Work\n\nnew");
        world.sh(GIT, "echo forbidden > file; git commit -qam third").failed_with("");
    }
}

#[test]
fn the_config_is_found_where_a_variable_has_moved_it() {
    needs!("git");
    for (host, variable, value) in TIERS
        .iter()
        .flat_map(|&it| [(it, "XDG_CONFIG_HOME", "x"), (it, "GIT_CONFIG_GLOBAL", "x/git/config")])
    {
        let world = checkout(host, "mkdir -p ~/x/git; mv ~/.gitconfig ~/x/git/config");
        let mut command = world.command(GIT, &["git", "config", "user.name"]).0;
        assert_eq!(Ran::of(command.env(variable, world.home.join(value))).ok(), "Test");
    }
}

#[test]
fn a_hook_or_include_that_cannot_be_shown_is_a_refusal() {
    needs!("git");
    for (set_up, file) in [
        ("echo > ~/.ssh/git; git config include.path '~/.ssh/git'", "~/.ssh/git"),
        ("echo : > ~/scan; chmod +x ~/scan; ln -s ~/scan .git/hooks/pre-commit", "~/scan"),
    ] {
        let world = checkout(TIERS[0], set_up);
        world.sh(GIT, COMMIT).refused(125, "git would commit without");
        world.sh(&["-p", "git", "--read", file], COMMIT).ok();
    }
}

#[test]
fn tracking_is_set_and_the_credentials_in_the_config_are_kept() {
    needs!("git");
    let set_up = format!(
        "git remote add origin https://{SECRET}@example.com/; git config http.extraHeader {SECRET}
         git update-ref refs/remotes/origin/topic HEAD"
    );
    let script = "set -e; git switch -q topic; git branch -m renamed; git remote rename origin up 2>&-; git config -l";
    for world in TIERS.map(|host| checkout(host, &set_up)) {
        let ran = world.sh(GIT, script);
        assert!(
            ran.ok().contains("branch.renamed.remote=up") && !ran.stdout.contains(SECRET),
            "{ran:#?}"
        );
        let kept = world.set_up("git config remote.up.url; git config http.extraHeader; git rev-parse --abbrev-ref @{u}");
        assert_eq!(kept, format!("https://{SECRET}@example.com/\n{SECRET}\nup/topic"));
    }
}

#[test]
fn any_other_setting_is_refused_and_nothing_changes() {
    needs!("git");
    for world in
        TIERS.map(|host| checkout(host, "git config core.hooksPath hooks; git init -q ../private"))
    {
        for (change, reason) in [
            ("config alias.st '!true'", "changes alias.st"),
            ("config include.path ../file", "changes include.path"),
            ("config --unset core.hooksPath", "changes core.hookspath"),
            ("config core.worktree ..", "changes core.worktree"),
            ("config branch.main.mergeOptions -sx", "changes branch.main.mergeoptions"),
            ("remote add a ext::true", "a program to run"),
            ("remote add a ../private", "a path that the run cannot read"),
            ("config branch.main.remote ../private", "a path that the run cannot read"),
            (
                "config remote.a.fetch '+refs/heads/*:refs/replace/*'",
                "refs that are not a remote's",
            ),
        ] {
            let before = world.read(".git/config");
            world.sh(GIT, &format!("git {change}")).failed_with(reason);
            assert_eq!(world.read(".git/config"), before);
            world.set_up(&format!("git {change}"));
            world.file(".git/config", before);
        }
        let added = world.sh(GIT, "git remote add b https://example.com/b");
        assert!(
            added.code == Some(0) && added.stderr.contains("now names the remote"),
            "{added:#?}"
        );
    }
}

#[test]
fn no_change_to_a_config_with_credentials_is_lost_however_fast_they_come() {
    needs!("git");
    let set_up = format!(
        "git remote add origin https://{SECRET}@example.com/
         for i in $(seq 60); do printf '[branch \"b%s\"]\\n\\tremote = origin\\n' $i; done >> .git/config"
    );
    for world in TIERS.map(|host| checkout(host, &set_up)) {
        world.sh(GIT, "git remote rename origin up").ok();
        assert_eq!(world.set_up("git config -l | grep -c 'remote=up$'"), "60");
    }
}
