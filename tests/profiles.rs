//! Reading profiles, and the command line's contract.

mod common;

use common::{Ran, STOCKADE, World, text};
use serde_json::{Value, json};

fn check(world: &World, flags: &[&str]) -> Ran {
    Ran::of(world.stockade(&["check", "--json"]).args(flags))
}

/// The kind and origin of the rule for `value`.
fn rule(checked: &Value, value: &str) -> (String, String) {
    let found = checked["rules"].as_array().unwrap().iter().find(|rule| rule["value"] == value);
    let found = found.unwrap_or_else(|| panic!("no rule for {value}: {checked:#}"));
    (found["kind"].as_str().unwrap().into(), found["origin"].as_str().unwrap().into())
}

#[test]
fn errors_name_the_file_the_line_and_the_fix() {
    let world = World::new();
    for (profile, place, fix) in [
        ("[filesystem]\n\nraed = []\n", "p.toml:3", "did you mean `read`?"),
        ("extends\u{a0}= []\n", "p.toml:1", "U+00A0"),
        ("[limit]\n", "p.toml:1", "did you mean `limits`?"),
        ("without = ['netwrok']\n", "p.toml:1", "did you mean `network`?"),
        ("[filesystem]\nread = '/usr'\n", "p.toml:2", "put it in [ ]"),
        ("[limits]\nmemory = 'lots'\n", "p.toml:2", "like \"512M\""),
        ("[network]\nallow = ['https://example.com/x']\n", "p.toml:2", "write \"example.com\""),
        (
            "[filesystem]\nread = [\n  '/usr',\n  'absent',\n]\n",
            "p.toml:4",
            "[filesystem.optional]",
        ),
        ("[filesystem]\ndeny = [' .env']\n", "p.toml:2", "a space before or after"),
        ("[syscalls]\nallow = ['ptarce']\n", "p.toml:2", "did you mean `ptrace`?"),
        ("extends = ['strcit']\n", "p.toml:1", "did you mean `strict`?"),
    ] {
        world.file("p.toml", profile);
        for ran in
            [check(&world, &["-p", "p.toml"]), world.run(&["-p", "p.toml"], &["echo", "ran"])]
        {
            ran.refused(125, place);
            ran.refused(125, fix);
        }
    }
}

#[test]
fn a_file_saved_on_windows_means_the_same() {
    let world = World::new();
    let clean = "# A comment.\n[filesystem]\nread = [\n  '/etc',\n]\n[limits]\ntimeout = '5s'\n";
    world.file("p.toml", clean);
    let expected = check(&world, &["-p", "p.toml"]).json();
    world.file("p.toml", format!("\u{feff}{}", clean.replace('\n', "  \r\n")));
    assert_eq!(check(&world, &["-p", "p.toml"]).json(), expected);
    world.file("p.toml", b"\xff\xfe#\0");
    check(&world, &["-p", "p.toml"]).refused(125, "UTF-8");
}

#[test]
fn cycles_and_excess_are_refused() {
    let world = World::new();
    world.file("a.toml", "extends = ['b.toml']");
    world.file("b.toml", "extends = ['./a.toml']");
    check(&world, &["-p", "a.toml"]).refused(125, "cycle: a.toml -> b.toml -> ./a.toml");
    for level in 0..10 {
        world.file(
            format!("{level}.toml"),
            if level == 9 { String::new() } else { format!("extends = ['{}.toml']", level + 1) },
        );
    }
    check(&world, &["-p", "2.toml"]).ok();
    check(&world, &["-p", "1.toml"]).refused(125, "more than 8 deep");
    world.file("large.toml", "#".repeat((1 << 20) + 1));
    check(&world, &["-p", "large.toml"]).refused(125, "larger than 1 MiB");
    check(&world, &["-p", "/dev/zero"]).refused(125, "larger than 1 MiB");
    world.file("nested.toml", format!("extends = {}", "[".repeat(100_000)));
    check(&world, &["-p", "nested.toml"]).refused(125, "nested.toml:1");
}

#[test]
fn layers_stack_and_each_rule_remembers_its_origin() {
    let world = World::new();
    world.file(
        "../.config/stockade/mine.toml",
        "[filesystem]\nread = [\n  '~/data',\n]\n[limits]\ntimeout = '1m'\n",
    );
    let (data, project) = (world.file("../data", ""), text(&world.project));
    let checked = check(&world, &["-p", "mine", "--timeout", "5s"]).json();
    assert!(rule(&checked, text(&data)).1.ends_with("mine.toml:3: filesystem.read '~/data'"));
    assert_eq!(rule(&checked, "timeout 5s").1, "command line: limits.timeout 5s");
    assert_eq!(rule(&checked, project).0, "write");
    // A base of its own replaces `workspace`, wherever it comes.
    assert_eq!(rule(&check(&world, &["-p", "mine", "-p", "strict"]).json(), project).0, "read");
    // The user's rule replaces a default; between the user's own, the stricter stands.
    assert_eq!(rule(&check(&world, &["-p", "strict", "--write", "."]).json(), project).0, "write");
    assert_eq!(
        rule(&check(&world, &["--write", "~/data", "--read", "~/data"]).json(), text(&data)).0,
        "read"
    );
    assert_eq!(
        rule(&check(&world, &["--deny", "~/data", "--read", "~/data"]).json(), text(&data)).0,
        "deny"
    );
}

#[test]
fn no_profile_is_loaded_from_the_working_directory_unasked() {
    let world = World::new();
    let names = ["stockade.toml", ".stockade.toml", "workspace.toml", "workspace", "mine"];
    let write_all = |text| names.map(|name| world.file(name, text));
    write_all("");
    let before = check(&world, &[]).json();
    write_all("without = ['network']");
    assert_eq!(check(&world, &["-p", "workspace"]).json(), before);
    check(&world, &["-p", "mine"]).refused(125, "no profile is called mine");
}

#[test]
fn an_empty_list_allows_nothing() {
    let world = World::new();
    for profile in ["extends = []", "[exec]\nallow = []"] {
        world.file("p.toml", profile);
        world.run(&["-p", "p.toml"], &["echo", "ran"]).refused(126, "may not run");
    }
    assert_eq!(world.run(&[], &["echo", "ran"]).ok(), "ran");
}

#[test]
fn the_home_directory_is_never_the_workspace_by_default() {
    let world = World::new();
    for dir in ["/", text(&world.root), text(&world.home), "../.ssh"] {
        for profile in ["workspace", "strict"] {
            world
                .run(&["-p", profile, "--cwd", dir], &["echo", "ran"])
                .refused(125, "cannot be the workspace");
        }
    }
    assert_eq!(world.run(&["--cwd", "~", "--read", "~"], &["echo", "ran"]).ok(), "ran");
}

#[test]
fn every_outcome_has_its_status_and_its_report() {
    let world = World::new();
    world.file("plain", "");
    let wrong = "0".repeat(64);
    for (flags, argv, code, expected) in [
        (&[][..], &["sh", "-c", "exit 125"][..], 125, json!(["exited", 125, null, null, null])),
        (
            &[],
            &["sh", "-c", "kill -USR2 $$"],
            128 + libc::SIGUSR2,
            json!(["signaled", null, libc::SIGUSR2, null, null]),
        ),
        (
            &["--timeout", "50ms"],
            &["sleep", "60"],
            124,
            json!(["limit", null, 15, "timeout", null]),
        ),
        (&["--read", "absent"], &["true"], 125, json!(["refused", null, null, null, "policy"])),
        (&[], &["./plain"], 126, json!(["refused", null, null, null, "not_runnable"])),
        (&[], &[STOCKADE], 126, json!(["refused", null, null, null, "not_allowed"])),
        (
            &["--sha256", &wrong],
            &["true"],
            126,
            json!(["refused", null, null, null, "digest_mismatch"]),
        ),
        (&[], &["absent"], 127, json!(["refused", null, null, null, "not_found"])),
    ] {
        let Ran { code: actual, report, .. } = world.run(flags, argv);
        let got = json!([
            report["status"],
            report["exit_code"],
            report["signal"],
            report["limit"],
            report["error"]["kind"]
        ]);
        assert_eq!(
            (actual, got, &report["version"]),
            (Some(code), expected, &json!(1)),
            "{argv:?}"
        );
    }
    Ran::of(&mut world.stockade(&["run", "--no-such-flag", "true"])).refused(125, "--no-such-flag");
}

#[test]
fn arguments_reach_the_program_as_they_are() {
    let world = World::new();
    let arguments = ["", "a b", "$HOME;*", "--read", "--", "line\nbreak", &"x".repeat(100_000)];
    assert_eq!(
        world.run(&[], &[&["printf", "%s|"], &arguments[..]].concat()).ok(),
        arguments.join("|") + "|"
    );
    let to_descriptor = Ran::of(&mut world.stockade(&["run", "--report-fd", "1", "true"]));
    assert_eq!(to_descriptor.json()["status"], "exited");
}

#[test]
fn names_cannot_drive_the_terminal() {
    let world = World::new();
    world.file("\x1b[2J\u{9b}", "");
    for arguments in [
        &["check", "--deny", "\x1b*"][..],
        &["check", "--json", "--deny", "\x1b*"],
        &["why", "read", "\x1b[2J"],
        &["run", "\x1b[2J"],
    ] {
        let ran = Ran::of(&mut world.stockade(arguments));
        let printed = ran.stdout + &ran.stderr;
        assert!(printed.contains("2J") && !printed.contains(['\x1b', '\u{9b}']), "{printed:?}");
    }
}

#[test]
fn it_documents_itself() {
    let world = World::new();
    let prints = |arguments: &[&str], part| {
        assert!(Ran::of(&mut world.stockade(arguments)).ok().contains(part), "{arguments:?}")
    };
    prints(&["--help"], "Examples:");
    prints(&["run", "--help"], "stockade run -- python3 script.py");
    prints(&["man"], "\\-\\-allow\\-host");
    prints(&["profiles"], "strict       Nothing on the host is writable");
    prints(&["profiles", "workspace"], "protect = [\".git\"]");
    for shell in ["bash", "zsh", "fish"] {
        prints(&["completions", shell], "allow-host");
    }
}

#[test]
fn check_warns_of_private_data_untrusted_code_and_a_way_out() {
    let world = World::new();
    let warnings = |flags: &[&str]| check(&world, flags).json()["warnings"].to_string();
    assert_eq!(warnings(&["--read", "~"]), "[]");
    let mixed = warnings(&["--read", "~", "--allow-host", "example.com"]);
    assert!(
        mixed.contains("filesystem.read '~'") && mixed.contains("network.allow example.com"),
        "{mixed}"
    );
    assert_eq!(
        warnings(&["--read", "~", "--allow-host", "example.com", "--allow-exec", STOCKADE]),
        "[]"
    );
}
