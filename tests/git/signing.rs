//! `-p sign` signs through the user's agent, and shows no private key.

use crate::common::{self, Ran, TIERS, World, text};
use crate::needs;
use crate::repository::{COMMIT, GIT, checkout};
use std::process::{Child, Stdio};

struct Agent(Child);

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn start_agent(world: &World, argv: &[&str], socket: &std::path::Path) -> Agent {
    let agent = Agent(
        world
            .bare(argv[0])
            .args(&argv[1..])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    common::eventually("the agent's socket", || socket.exists());
    agent
}

#[test]
fn with_an_ssh_agent_for_git_and_nothing_else() {
    needs!("git", "ssh-agent", "ssh-keygen", "ssh-add");
    let set_up = "ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/signing; echo \"test@example.com $(cat ~/.ssh/signing.pub)\" > ~/.ssh/allowed
        git config --global gpg.format ssh; git config --global user.signingKey '~/.ssh/signing'
        git config --global gpg.ssh.allowedSignersFile '~/.ssh/allowed'; git config --global commit.gpgSign true";
    for world in TIERS.map(|host| checkout(host, set_up)) {
        let socket = world.outside.join("agent");
        let _agent = start_agent(&world, &["ssh-agent", "-D", "-a", text(&socket)], &socket);
        let bare = |script: &str| {
            world.set_up(&format!("export SSH_AUTH_SOCK={}; {script}", socket.display()))
        };
        let sh = |flags: &[&str], script: &str| {
            let (mut command, report) = world.command(flags, &["sh", "-c", script]);
            Ran::of(command.env("SSH_AUTH_SOCK", &socket)).with_report(&report)
        };
        bare("ssh-add -q ~/.ssh/signing");
        sh(GIT, COMMIT).failed_with("failed to write commit");
        sh(&["-p", "sign"], &format!("{COMMIT} && git verify-commit HEAD")).ok();
        assert_eq!(bare("git log -1 --format=%G?"), "G");
        world.denies(
            &["-p", "sign"],
            &["read", text(&world.home.join(".ssh/signing"))],
            world.by_tier("ENOENT", "EACCES"),
        );
        for (other_use, error) in [
            ("ssh-keygen -Y sign -n file -f ~/.ssh/signing.pub < file", "agent refused operation"),
            ("ssh-add -T ~/.ssh/signing.pub", "agent refused operation"),
            ("ssh-add -D", "Failed to remove"),
        ] {
            sh(&["-p", "sign"], other_use).failed_with(error);
            bare(other_use);
        }
    }
}

#[test]
fn with_gpg() {
    needs!("git", "gpg", "gpg-agent");
    for world in TIERS.map(|host| checkout(host, "mkdir -m 700 ~/.gnupg")) {
        let socket = world.set_up("gpgconf --list-dirs agent-extra-socket");
        // It ends when the command that it is given does.
        let _agent =
            start_agent(&world, &["gpg-agent", "--daemon", "sleep", "100"], socket.as_ref());
        world.set_up("gpg -q --batch --passphrase '' --quick-gen-key 'Test <test@example.com>' ed25519; gpg -q --check-trustdb");
        let (commit, export) = (format!("{COMMIT} -S"), "gpg --batch --export-secret-keys | wc -c");
        world.sh(GIT, &commit).failed_with("failed to sign");
        world.sh(&["-p", "sign"], &commit).ok();
        assert_eq!(world.set_up("git log -1 --format=%G?"), "G");
        assert_eq!(world.sh(&["-p", "sign"], export).ok(), "0");
        assert_ne!(world.set_up(&format!("{export}; gpgconf --kill gpg-agent")), "0");
    }
}
