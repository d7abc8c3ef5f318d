//! `stockade.toml`, `trust` and `init`.

use crate::common::{self, Ran, SECRET, TIERS, World, text};

const READS_DATA: &str = "[filesystem]\nread = ['~/data']\nmask = ['private/notes']\n";

fn project(host: common::Host) -> World {
    let world = World::on(host);
    world.file("../data/file", "data");
    world.file("private/notes", SECRET);
    world.file("stockade.toml", READS_DATA);
    world
}

fn trust(world: &World, flags: &[&str]) {
    Ran::of(world.stockade(&["trust"]).args(flags)).ok();
}

#[track_caller]
fn is_ignored(world: &World) {
    let ran = world.sh(&[], "cat ~/data/file");
    ran.failed_with("stockade.toml is ignored");
    assert!(ran.report["notes"].to_string().contains("stockade trust"), "{ran:#?}");
}

#[test]
fn it_is_loaded_only_while_it_is_what_was_approved() {
    for world in TIERS.map(project) {
        is_ignored(&world);
        trust(&world, &[]);
        let ran = world.sh(&[], "cat ~/data/file");
        assert_eq!((ran.ok(), &*ran.stderr), ("data", ""));
        world.denies(&[], &["write", "stockade.toml"], world.by_tier("EROFS", "EACCES"));
        world.file("stockade.toml", format!("{READS_DATA}\n"));
        is_ignored(&world);
        trust(&world, &[]);
        trust(&world, &["--revoke"]);
        is_ignored(&world);
    }
}

#[test]
fn so_must_the_files_that_it_extends_be() {
    let world = project(TIERS[0]);
    world.file("team.toml", READS_DATA);
    world.file("stockade.toml", "extends = ['workspace', './team.toml']");
    trust(&world, &[]);
    world.sh(&[], "cat ~/data/file").ok();
    world.file("team.toml", format!("{READS_DATA}write = ['~/data']"));
    is_ignored(&world);
}

#[test]
fn an_approval_is_for_one_place_and_a_broken_file_is_never_parsed_or_approved() {
    let world = project(TIERS[0]);
    trust(&world, &[]);
    world.file("../copy/stockade.toml", READS_DATA);
    world.sh(&["--cwd", "../copy"], "cat ~/data/file").failed_with("is ignored");
    world.file("stockade.toml", "not = [toml");
    world.sh(&[], "true").ok();
    let ran = Ran::of(&mut world.stockade(&["trust"]));
    assert!(ran.code == Some(125) && ran.stderr.contains("stockade.toml:1"), "{ran:#?}");
}

#[test]
fn its_paths_start_at_the_root_and_no_file_further_down_displaces_it() {
    for world in TIERS.map(project) {
        world.file("stockade.toml", format!("{READS_DATA}write = ['.']"));
        trust(&world, &[]);
        world.file("a/b/stockade.toml", "");
        let ran = world.sh(&["--cwd", "a/b"], "cat ../../private/notes; touch ../../new");
        assert!(
            ran.ok().contains("stockade hid") && world.project.join("new").exists(),
            "{ran:#?}"
        );
    }
}

#[test]
fn under_strict_only_its_restrictions_hold() {
    let world = project(TIERS[0]);
    trust(&world, &[]);
    let ran = world.sh(&["-p", "strict"], "cat private/notes ~/data/file");
    ran.failed_with("No such file");
    assert!(ran.stdout.contains("stockade hid"), "{ran:#?}");
    assert_eq!(world.sh(&["-p", "python"], "cat ~/data/file").ok(), "data");
    Ran::of(&mut world.stockade(&["verify"])).ok();
}

#[test]
fn init_takes_the_hosts_from_the_users_settings_and_the_lock_files() {
    let world = World::new();
    world.file(
        "../.config/pip/pip.conf",
        format!("[global]\nindex-url = http://u:{SECRET}@localhost:3141/simple\n"),
    );
    world.file("../.m2/settings.xml", "<settings><mirrors><mirror><url>http://10.1.2.3:8081/m</url></mirror></mirrors></settings>");
    world.file("pyproject.toml", "[project.urls]\nHomepage = 'https://home.example.com'\n");
    world.file("pom.xml", "<project><url>https://home.example.com</url></project>");
    world.file("web/package.json", "{}");
    world.file(
        "web/package-lock.json",
        r#"{"resolved": "https://packages.example.com/a.tgz", "funding": {"url": "https://home.example.com"},
            "resolved": "http://169.254.169.254/a.tgz"}"#,
    );
    let ran = Ran::of(&mut world.stockade(&["init"]));
    let written = world.read("stockade.toml");
    assert!(ran.ok() == written.trim_end() && !written.contains(SECRET), "{ran:#?}");
    let profile: toml::Table = written.parse().unwrap();
    assert_eq!(profile["extends"].to_string(), r#"["workspace", "python", "node", "java"]"#);
    assert_eq!(
        profile["network"].to_string(),
        r#"{ allow = ["10.1.2.3:8081", "packages.example.com:443"], host_ports = [3141], private = ["10.1.2.3"] }"#
    );
    Ran::of(&mut world.stockade(&["why", "connect", "packages.example.com"])).ok();
    assert_eq!(world.sh(&[], "echo 1 > ~/.f").stderr + world.sh(&[], "cat ~/.f").ok(), "1");
    Ran::of(&mut world.stockade(&["init"])).refused(125, "exists");
    Ran::of(world.stockade(&["init"]).current_dir(&world.home)).refused(125, text(&world.home));
}
