//! The Seatbelt profile that a policy becomes. These read its text, so they run on any system.
//! To rewrite the snapshots, run them with STOCKADE_BLESS=1.

mod common;

use common::{Ran, World, text};
use std::collections::HashMap;
use std::os::unix::fs::symlink;
use std::path::Path;

const AWKWARD: [&str; 7] = [
    "quote\"d",
    "back\\slash\\",
    "new\nline\r(allow default)",
    "\")) (allow default) ((\"",
    "; P0=#|$x'",
    "caf\u{e9} \u{65e5}\u{672c}",
    "\x1b[2J",
];

/// What `check --emit seatbelt` printed.
struct Emitted {
    text: String,
    parameters: HashMap<String, String>,
}

fn check(world: &World, profile: &str, flags: &[&str]) -> Ran {
    let file = world.outside.join("profile.toml");
    common::write(&file, format!("extends = []\n{profile}"));
    Ran::of(world.stockade(&["check", "--emit", "seatbelt", "-p", text(&file)]).args(flags))
}

fn emit(world: &World, profile: &str, flags: &[&str]) -> Emitted {
    let ran = check(world, profile, flags);
    let (text, list) = ran.ok().split_once("\n; Parameters for sandbox-exec").unwrap();
    let parse = |line: &str| {
        let (name, value) = line.strip_prefix("; -D ").unwrap().split_once('=').unwrap();
        (name.to_owned(), serde_json::from_str(value).unwrap())
    };
    Emitted { text: text.into(), parameters: list.lines().skip(1).map(parse).collect() }
}

impl Emitted {
    /// The function and the path of a line such as `(tree-read (param "P1"))`.
    fn call<'a>(&'a self, line: &'a str) -> Option<(&'a str, &'a str)> {
        let (function, name) = line.strip_prefix('(')?.split_once(" (param \"")?;
        Some((function, self.parameters.get(name.strip_suffix("\"))")?)?))
    }

    fn calls(&self) -> impl Iterator<Item = (&str, &str)> {
        self.text.lines().filter_map(|line| self.call(line))
    }

    /// The `tree-` rule that Seatbelt would go by: the last that covers `path`.
    fn tree(&self, path: &Path) -> &str {
        let trees = self.calls().filter(|it| it.0.starts_with("tree-") && path.starts_with(it.1));
        trees.last().map_or("tree-deny", |(function, _)| function)
    }

    /// The text with each path in its place, less what depends on the machine: where the world is,
    /// how many spellings that has, and which credential stores the system has.
    fn portable(&self, world: &World) -> String {
        let root = text(&world.root);
        let root = root.strip_prefix("/private").unwrap_or(root);
        let mut lines = Vec::new();
        for line in self.text.lines() {
            let Some((function, path)) = self.call(line) else {
                // The number of the last parameter, which is the mark.
                let last = format!("\"P{}\"", self.parameters.len() - 1);
                lines.push(line.replace(&last, "MARK"));
                continue;
            };
            let path = path.strip_prefix("/private").unwrap_or(path);
            if !(function == "tree-deny" && path.starts_with("/etc/")) {
                lines.push(format!("({function} {:?})", path.replace(root, "ROOT")));
            }
        }
        lines.dedup();
        lines.join("\n") + "\n"
    }

    /// The portable text from the heading that starts with `from` to the one that starts with `to`.
    fn part(&self, world: &World, from: &str, to: &str) -> String {
        let whole = self.portable(world);
        let find = |heading| whole.find(&format!("\n; {heading}")).unwrap();
        whole[find(from) + 1..find(to)].into()
    }
}

#[track_caller]
fn assert_snapshot(name: &str, actual: &str) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/seatbelt/{name}.txt"));
    if std::env::var_os("STOCKADE_BLESS").is_some() {
        common::write(&file, actual);
    }
    let expected = std::fs::read_to_string(&file).unwrap();
    assert!(actual == expected, "{} differs from:\n{actual}", file.display());
}

/// Rules nested four deep, in a workspace that has something at each.
fn nested(world: &World) -> &'static str {
    for file in [".git/config", ".git/open/file", "a/b/secret", "a/b/plain", "private/shown/file"] {
        world.file(file, "");
    }
    symlink("a/b/secret", world.project.join(".env")).unwrap();
    r#"[filesystem]
       read = ["~", "private/shown"]
       write = [".", ".git/open"]
       protect = [".git"]
       deny = [".env", "private"]
       devices = ["/dev/null"]
       scratch = ["../../tmp"]"#
}

#[test]
fn a_whole_profile() {
    let world = World::new();
    assert_snapshot("whole", &emit(&world, nested(&world), &[]).portable(&world));
}

#[test]
fn the_last_matching_rule_agrees_with_why() {
    let world = World::new();
    let emitted = emit(&world, nested(&world), &[]);
    let profile = world.outside.join("profile.toml");
    let paths =
        "new .git/config .git/open/file a/b/secret a/b/plain private/new private/shown/file";
    let paths = paths.split(' ').map(|path| world.project.join(path));
    for path in paths.chain([world.key.clone(), world.home.join("other"), profile.clone()]) {
        let may = |operation| {
            let why = ["why", "-p", text(&profile), operation, text(&path)];
            Ran::of(&mut world.stockade(&why)).code == Some(0)
        };
        let expected = match (may("read"), may("write")) {
            (_, true) => "tree-write",
            (true, _) => "tree-read",
            _ => "tree-deny",
        };
        assert_eq!(emitted.tree(&path), expected, "{path:?}");
    }
}

#[test]
fn awkward_paths_are_only_ever_parameters() {
    let emit_for = |names: [&str; 7]| {
        let world = World::new();
        let names = Vec::from_iter(names.iter().zip(1..).map(|(name, n)| format!("{n}{name}.")));
        let mut flags = Vec::new();
        for name in &names {
            world.file(Path::new(name).join("file"), "");
            flags.extend(["--write", name]);
        }
        let emitted = emit(&world, "", &flags);
        for name in &names {
            assert_eq!(emitted.tree(&world.project.join(name).join("file")), "tree-write");
        }
        (emitted, world)
    };
    let (awkward, world) = emit_for(AWKWARD);
    assert_eq!(awkward.text, emit_for(["plain"; 7]).0.text);
    assert_snapshot("awkward", &awkward.part(&world, "The policy's paths", "Links"));
}

#[test]
fn what_is_linked_into_private_has_both_spellings() {
    let emitted = emit(&World::new(), "", &["--read", "/etc/passwd", "--read", "/usr"]);
    for path in ["/etc/passwd", "/private/etc/passwd", "/usr/bin"] {
        assert_eq!(emitted.tree(path.as_ref()), "tree-read", "{path}");
    }
    for path in ["/etc/group", "/private/etc/group", "/private/usr/bin"] {
        assert_eq!(emitted.tree(path.as_ref()), "tree-deny", "{path}");
    }
}

#[test]
fn the_network_opens_only_as_far_as_asked() {
    let world = World::new();
    let mut all = String::new();
    for flags in
        ["--allow-host example.com:443", "--host-port 5432", "--publish 8080", "--net host"]
    {
        let emitted = emit(&world, "", &Vec::from_iter(flags.split(' ')));
        all += &format!("{flags}\n{}\n", emitted.part(&world, "The network", "Processes"));
    }
    assert_snapshot("network", &all);
}

#[test]
fn sockets_and_programs_are_named_one_by_one() {
    let world = World::new();
    let _listener = std::os::unix::net::UnixListener::bind(world.root.join("s")).unwrap();
    let profile = "[filesystem]\nwrite = ['.']\nsockets = ['../../s']\n[exec]\nallow = ['./tool']";
    world.script("tool", "");
    let part = |flags| emit(&world, profile, flags).part(&world, "The policy's", "The network");
    assert_snapshot("named", &part(&[]));
    let (waived, any_socket) = (part(&["--without", "sockets"]), r#"connect "ROOT/home/project"#);
    assert!(waived.contains(&format!("(can-{any_socket}\")")), "{waived}");
    assert!(waived.contains(r#"(cannot-connect "ROOT/home/.ssh")"#), "{waived}");
}

#[test]
fn the_default_profile_needs_no_waiver() {
    let world = World::new();
    world.file(".git/config", "");
    let ran = Ran::of(&mut world.stockade(&["check", "--emit", "seatbelt"]));
    assert!(ran.ok().starts_with("(version 1)\n(deny default)\n"));
}

#[test]
fn what_seatbelt_cannot_give_is_refused() {
    let world = World::new();
    world.file(".git/config", "");
    for (profile, guarantee) in [
        ("[syscalls]\ndeny = ['mkdirat']", "syscalls"),
        ("[filesystem]\nwrite = ['.']\n[git]\naccess = 'commit'", "protect"),
        ("[network]\nhost_ports = [5432]\n[limits]\nconnections = 1", "limits"),
    ] {
        check(&world, profile, &[]).refused(125, &format!("--without {guarantee}"));
        check(&world, profile, &["--without", guarantee]).ok();
    }
    check(&world, "[filesystem]\ndiscard_writes = true", &[]).refused(125, "needs Linux");
}

#[test]
fn too_many_paths_are_refused() {
    let world = World::new();
    for number in 0..1200 {
        world.file(format!("{number:0>200}.key"), "");
    }
    check(&world, "", &["--write", ".", "--deny", "*.key"]).refused(125, "too many paths");
    check(&world, "", &["--write", ".", "--deny", "*00.key"]).ok();
}

/// macOS has no such names to test with.
#[cfg(target_os = "linux")]
#[test]
fn a_path_that_is_not_utf_8_is_refused() {
    use std::os::unix::ffi::OsStrExt;
    let world = World::new();
    let file = world.file(std::ffi::OsStr::from_bytes(b"\xff"), "");
    symlink(file, world.project.join("link")).unwrap();
    check(&world, "", &["--write", ".", "--deny", "link"]).refused(125, "not UTF-8");
}
