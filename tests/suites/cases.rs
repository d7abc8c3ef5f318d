//! `test` reads a suite and judges its cases.

use crate::common::{Ran, TIERS, World};

#[test]
fn the_example_suite_passes() {
    for world in TIERS.map(World::on) {
        world.file("suite.toml", include_str!("../../examples/suite.toml"));
        assert!(
            Ran::of(&mut world.stockade(&["test", "suite.toml"]))
                .ok()
                .ends_with("5 passed, 0 failed")
        );
        assert!(
            Ran::of(&mut world.stockade(&["test", "suite.toml", "--filter", "key"]))
                .ok()
                .ends_with("2 passed, 0 failed")
        );
    }
}

#[test]
fn denied_is_not_satisfied_by_any_other_failure() {
    let world = World::new();
    let cases = [
        ("argv = ['absent']\nexpect.denied = 'ENOENT'", "never started"),
        ("argv = ['cat', 'absent']\nexpect.denied = 'ENOENT'", "no wall was seen"),
        ("probe = ['read', '~/absent']\nexpect.denied = 'ENOENT'", "no wall was seen"),
        (
            "probe = ['read', '~/absent']\ncontrol = true\nexpect.denied = 'ENOENT'",
            "fails unconfined too",
        ),
        ("probe = ['read', '~/file']\nexpect.denied = 'EROFS'", "expected EROFS"),
        ("argv = ['sh', '-c', 'cat ~/file; true']\nexpect.denied = 'ENOENT'", "status 0"),
        ("argv = ['false']\nexpect.allowed = true", "to succeed"),
        ("argv = ['echo', '<a>\u{fffe}&']\nexpect.stdout = \"\\u001b\"", "in stdout"),
        ("argv = ['true']\nexpect.limit = 'timeout'", "expected timeout limit"),
    ];
    let listed =
        cases.iter().map(|(case, _)| format!("[[case]]\nname = \"<\\\"\\u0007\"\n{case}\n"));
    world.file("suite.toml", format!("files.'~/file' = ''\n{}", listed.collect::<String>()));
    let ran = Ran::of(&mut world.stockade(&["test", "suite.toml", "--json", "--junit", "out.xml"]));
    assert_eq!((ran.code, &ran.json()["failed"]), (Some(1), &cases.len().into()));
    for (result, (_, why)) in ran.json()["cases"].as_array().unwrap().iter().zip(cases) {
        assert!(result["failure"].as_str().unwrap().contains(why), "{why}: {result:#}");
    }
    let xml = world.read("out.xml");
    assert!(
        xml.contains(r#"tests="9" failures="9""#)
            && xml.contains("&lt;a&gt;")
            && !xml.contains(['\x07', '\x1b', '\u{fffe}']),
        "{xml}"
    );
}

#[test]
fn a_command_runs_unconfined_only_if_its_case_asks() {
    let world = World::new();
    let marker = world.outside.join("marker");
    for control in [false, true] {
        world.file("suite.toml", format!("[[case]]\nname = 'x'\nprobe = ['write', {marker:?}]\ncontrol = {control}\nexpect.denied = 'ENOENT'\n"));
        Ran::of(&mut world.stockade(&["test", "suite.toml"])).ok();
        assert_eq!(marker.exists(), control);
    }
}

#[test]
fn a_malformed_suite_is_refused_with_its_line() {
    let world = World::new();
    for (case, cause) in [
        ("argv = ['true']\nexpect = {}", "suite.toml:2: `expect` is empty"),
        ("expect.allowed = true", "needs `argv` or `probe`"),
        ("probe = ['raed']\nexpect.allowed = true", "did you mean `read`?"),
        ("argv = ['true']\nexpect.denied = 'EWHAT'", "not an error that a wall gives"),
        ("argv = ['true']\nexpect.alowed = true", "did you mean `allowed`?"),
    ] {
        world.file("suite.toml", format!("\n[[case]]\nname = 'x'\n{case}\n"));
        Ran::of(&mut world.stockade(&["test", "suite.toml"])).refused(125, cause);
    }
    world.file(
        "suite.toml",
        "[[case]]\nname = 'x'\nfiles.'../../../x' = ''\nargv = ['true']\nexpect.allowed = true\n",
    );
    assert!(
        Ran::of(&mut world.stockade(&["test", "suite.toml"]))
            .stdout
            .contains("is not below . or ~")
    );
    Ran::of(&mut world.stockade(&["test", "suite.toml", "--filter", "y"]))
        .refused(125, "no case has");
}
