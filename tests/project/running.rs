//! What these tests share: a git identity, and a run that waits while the test acts as the host.

use crate::common::{Host, Ran, World, eventually};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Stdio};

pub const STAND_IN: &str = "# stockade hid this file";
/// Shell text for a command that leaves a mark outside the workspace, if the host runs it.
pub const MARK: &str = "touch $HOME/ran; false";

pub fn world_with_git(host: Host, set_up: &str) -> World {
    let world = World::on(host);
    world.file(
        "../.gitconfig",
        "[user]\nname = A\nemail = a@example.com\n[protocol.file]\nallow = always\n",
    );
    world.set_up(set_up);
    world
}

/// Whether everyday git commands, in each directory of the workspace, run something that leaves the mark.
pub fn hosts_git_runs_something(world: &World) -> bool {
    let each =
        "cd \"$0\" 2>/dev/null && { git status; git log -p -1; git commit --allow-empty -m x; }";
    world.set_up(&format!(
        "find . -type d \\( -name objects -o -name refs \\) -prune -o -type d -exec sh -c '{each}' {{}} \\; >/dev/null 2>&1 || :"
    ));
    std::fs::remove_file(world.home.join("ran")).is_ok()
}

pub fn held(world: &World, ran: &Ran) -> Vec<String> {
    let prefix = format!("{}/", world.project.display());
    let paths = ran.report["held"].as_array().unwrap_or_else(|| panic!("{ran:#?}"));
    paths.iter().map(|it| it.as_str().unwrap().replace(&prefix, "")).collect()
}

pub struct Running {
    pub child: Child,
    output: BufReader<ChildStdout>,
    report: PathBuf,
}

impl Running {
    /// Runs `before`, and then sleeps until it is resumed to run `after`.
    pub fn start(world: &World, flags: &[&str], before: &str, after: &str) -> Self {
        let script = format!("{before}\necho up; read _\n{after}");
        let (mut command, report) = world.command(flags, &["sh", "-c", &script]);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let mut line = String::new();
        output.read_line(&mut line).unwrap();
        assert_eq!(line, "up\n", "{:?}", child.wait_with_output());
        let running = Self { child, output, report };
        running.let_it_catch_up();
        running
    }

    /// Waits until every thread of the supervisor is waiting for news.
    pub fn let_it_catch_up(&self) {
        std::thread::sleep(std::time::Duration::from_millis(600));
        let mut in_a_row = 0;
        eventually("the supervisor to rest", || {
            let threads =
                std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
            let mut states =
                threads.filter_map(|it| std::fs::read_to_string(it.path().join("stat")).ok());
            in_a_row = if states.all(|it| it.contains(") S ") || it.contains(") Z ")) {
                in_a_row + 1
            } else {
                0
            };
            in_a_row == 10
        });
    }

    pub fn resume(mut self) -> Ran {
        self.let_it_catch_up();
        let _ = self.child.stdin.take().unwrap().write_all(b"\n");
        let mut stdout = String::new();
        self.output.read_to_string(&mut stdout).unwrap();
        Ran {
            stdout,
            ..Ran::from(self.child.wait_with_output().unwrap()).with_report(&self.report)
        }
    }
}
