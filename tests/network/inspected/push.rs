//! `git.push`, against git's own server.

use super::*;
use crate::site;

const POLICY: &[&str] = &["-p", "git", "-p", "../p.toml", "--secret", "TOKEN@api.example.com"];

impl Site {
    fn with_repository(&self) {
        self.world.file("../p.toml", "git.push = ['refs/heads/agent/*', 'refs/tags/*']");
        self.world.file("../.gitconfig", "[user]\nname = Test\nemail = test@example.com");
        self.world.set_up(
            "git init -q -b main; git commit -q --allow-empty -m first; git clone -q --bare . ../../outside/repo.git
             git remote add origin https://api.example.com/repo.git",
        );
    }

    fn servers_refs(&self) -> String {
        self.world.set_up("git -C ../../outside/repo.git show-ref")
    }

    /// Requires that `push` is refused by `rule` and changes nothing, and that it does without `git.push`.
    #[track_caller]
    fn refuses_push(&self, push: &str, rule: &str) {
        let before = self.servers_refs();
        self.sh(POLICY, push).failed_with(rule);
        assert_eq!(self.servers_refs(), before);
        self.sh(
            &[&["-p", "git"], WITH_SECRET].concat(),
            &push.replace("origin", "https://a:$TOKEN@api.example.com/repo.git"),
        )
        .ok();
        assert_ne!(self.servers_refs(), before);
    }
}

#[test]
fn only_listed_refs_are_pushed_and_only_forward() {
    let (_lab, mut site) = site!("git");
    site.with_repository();
    site.in_both_tiers(|site| {
        let commit = |count| {
            format!(
                "for i in $(seq {count}); do git commit -q --allow-empty -m \"$(seq 99) $i\"; done"
            )
        };
        site.world.set_up(&commit(1));
        site.sh(POLICY, "git push origin HEAD:refs/heads/agent/a/b").ok();
        // Commits that are so alike are packed as deltas, and a large pack is sent in chunks.
        site.world.set_up(&format!(
            "{}; head -c 9M /dev/urandom > large; git add large; {}",
            commit(20),
            commit(1)
        ));
        site.sh(POLICY, "git push --force origin HEAD:agent/a/b").ok();
        assert!(site.servers_refs().contains(&site.world.set_up("git rev-parse HEAD")));
        assert!(!site.heard_at("/url").concat().contains("upload-pack"));

        site.refuses_push(
            "git push origin HEAD:main HEAD:refs/heads/agent/c",
            "does not list refs/heads/main",
        );
        site.world.set_up("git commit -q --allow-empty --amend -m amended");
        site.refuses_push("git push origin +HEAD:agent/a/b", "this push is forced");
        site.refuses_push("git push origin +HEAD~:agent/a/b", "this push is forced");
        site.refuses_push("git push origin :agent/a/b :agent/c", "be deleted");
        site.world.set_up("git -C ../../outside/repo.git update-ref refs/heads/main main~");
        site.heard();
    });
}

#[test]
fn commits_that_the_server_has_already_are_judged_by_asking_it() {
    let (_lab, site) = site!("git");
    site.with_repository();
    site.sh(POLICY, "git tag v1; git push origin v1 HEAD:refs/heads/agent/a").ok();
    site.world.set_up("for i in 1 2; do git commit -q --allow-empty -m $i; done; git push -q ../../outside/repo.git main");
    site.sh(POLICY, "git commit -q --allow-empty -m own; git push origin HEAD:agent/a").ok();
    assert!(site.heard_at("/url").contains(&"/repo.git/git-upload-pack".into()));
    site.refuses_push("git push origin +HEAD:refs/tags/v1", "this push is forced");

    let ran = site.sh(POLICY, "git push origin :agent/a; git push origin HEAD:main");
    assert!(ran.stderr.contains("be deleted") && ran.stderr.contains("does not list"), "{ran:#?}");

    // The remote's host is inspected even with no secret.
    let push = "git push https://me:decoy@api.example.com/repo.git HEAD:main";
    site.sh(&[&POLICY[..4], &["--allow-host", "api.example.com"]].concat(), push)
        .failed_with("does not list");
}
