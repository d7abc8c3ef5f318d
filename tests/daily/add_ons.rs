//! The built-in profiles for languages, tools and agents.

use crate::common::{self, Ran, TIERS, World};
use crate::needs;
use std::io::Write;
use std::net::TcpListener;

#[test]
fn each_is_valid_and_leaves_the_workspace_writable() {
    let names = "python node rust go java browser debug gpu claude codex gemini opencode";
    for world in TIERS.map(World::on) {
        for name in names.split(' ') {
            assert_eq!(world.sh(&["-p", name], "echo 1 > file; cat file").ok(), "1", "{name}");
        }
    }
}

#[test]
fn a_sanitized_program_has_its_leaks_checked() {
    needs!("gcc");
    for world in TIERS.map(World::on) {
        world.file("a.c", "#include <stdlib.h>\nint main(int n, char **v) { for (int i = 1; i < 99 * (n - 1); i++) malloc(9); }");
        world.set_up("gcc -w -fsanitize=address a.c");
        assert_eq!(world.run(&[], &["./a.out"]).code, Some(0));
        world.run(&[], &["./a.out", "leak"]).failed_with("detected memory leaks");
    }
}

#[test]
fn debug_traces_the_runs_own_processes_and_no_other() {
    needs!("strace");
    for world in TIERS.map(World::on) {
        let trace = ["strace", "-qq", "-e", "trace=exit_group", "true"];
        world.run(&[], &trace).failed_with("Function not implemented");
        assert!(world.run(&["-p", "debug"], &trace).stderr.contains("exit_group(0)"));
        let mut other = world.bare("sleep").arg("60").spawn().unwrap();
        let ran = world
            .run(&["-p", "debug", "--timeout", "20s"], &["strace", "-p", &other.id().to_string()]);
        other.kill().and_then(|()| other.wait()).unwrap();
        ran.failed_with(world.by_tier("No such process", "Operation not permitted"));
    }
}

#[test]
fn an_agent_has_a_kept_home_and_reaches_the_api_that_its_variable_names() {
    needs!("curl");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", server.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            let _ = std::io::Read::read(&mut client, &mut [0; 4096]);
            let _ = client.write_all(b"HTTP/1.0 200 OK\r\n\r\nmock");
        }
    });
    for world in TIERS.map(World::on) {
        let run = |name: &str, script: &str| {
            let (mut command, report) = world.command(&["-p", name], &["sh", "-c", script, &url]);
            Ran::of(command.env("OPENAI_BASE_URL", &url).env("OPENAI_API_KEY", "key"))
                .with_report(&report)
        };
        let script = "curl -sS $0 > ~/.codex/auth.json; echo $OPENAI_API_KEY; grep -c sandbox_mode ~/.codex/config.toml";
        assert_eq!(run("codex", script).ok(), "key\n1");
        assert_eq!(run("codex", "cat ~/.codex/auth.json").ok(), "mock");
        run("gemini", "echo $OPENAI_API_KEY; cat ~/.codex/auth.json; curl -sS $0")
            .failed_with("onnect");
        assert!(!world.home.join(".codex").exists());
    }
}

#[test]
fn a_profile_can_give_files_but_not_under_a_ceiling() {
    for world in TIERS.map(World::on) {
        world.file(
            "p.toml",
            "[filesystem.files]\n'~/.toolrc' = 'seeded '\n'/etc/protocols' = 'replaced'",
        );
        assert_eq!(
            world.sh(&["-p", "p.toml"], "cat ~/.toolrc /etc/protocols").ok(),
            "seeded replaced"
        );
        world
            .sh(&["-p", "p.toml", "--ceiling", "workspace"], "true")
            .refused(125, "filesystem.files");
    }
}
