//! What the harness of `test` and `verify` adds or hides must never be what makes a case pass.

use crate::common::{Ran, TIERS, World, text};

/// Why the one case fails, or nothing if it passes.
fn failure(world: &World, case: &str) -> Option<String> {
    let suite = world.outside.join("suite.toml");
    std::fs::write(&suite, format!("[[case]]\nname = 'x'\n{case}\n")).unwrap();
    let ran = Ran::of(&mut world.stockade(&["test", "--json", text(&suite)]));
    let failure = ran.json()["cases"][0]["failure"].as_str().map(str::to_owned);
    assert_eq!(ran.code, Some(failure.is_some().into()));
    failure
}

#[track_caller]
fn fails(world: &World, case: &str, why: &str) {
    let failure = failure(world, case);
    assert!(failure.as_ref().is_some_and(|it| it.contains(why)), "{case}: {failure:?}");
}

#[track_caller]
fn passes(world: &World, case: &str) {
    assert_eq!(failure(world, case), None, "{case} on {:?}", world.host);
}

#[test]
fn a_limit_of_the_harness_is_not_the_policys() {
    for world in TIERS.map(World::on) {
        let flood = "argv = ['yes']\nexpect.limit = 'output'\n";
        fails(&world, flood, "the policy has none");
        passes(&world, &format!("{flood}policy.limits.output = '1K'"));
        fails(&world, "argv = ['sleep', '99']\nexpect.limit = 'timeout'", "the policy has none");
        let unbounded = "argv = ['yes']\npolicy.without = ['limits']\nexpect.allowed = true";
        fails(&world, unbounded, "the test harness's output limit");
    }
}

#[test]
fn an_unrelated_denial_does_not_account_for_an_error() {
    for world in TIERS.map(World::on) {
        let case = |script: &str| {
            format!(
                "files.'~/a/key' = ''\nargv = ['sh', '-c', '{script}']\nexpect.denied = 'ENOENT | EACCES'"
            )
        };
        fails(&world, &case("cat ~/a/key 2>/dev/null; cat ./b/key"), "no wall was seen");
        passes(&world, &case("cat ~/a/key"));
        passes(&world, &case("ln -s ~/a/key link; cat link"));
    }
}

#[test]
fn the_real_home_and_workspace_are_hidden_and_that_passes_no_case() {
    for world in TIERS.map(World::on) {
        let root = text(&world.root);
        for real in [world.file("../notes", "real"), world.file("source", "real")] {
            let real = text(&real);
            for policy in
                [format!("filesystem.read = ['{root}']"), "without = ['files', 'protect']".into()]
            {
                // That waiver grants `/`, but the temporary directory in it stays scratch.
                let policy = format!("policy.{policy}\npolicy.filesystem.optional.read = ['~']");
                for case in [
                    format!("argv = ['cat', '{real}']\nexpect.denied = 'ENOENT | EACCES'"),
                    format!("argv = ['cat', '{real}']\nexpect.exit_code = 1"),
                    format!("argv = ['sh', '-c', '! cat {real}']\nexpect.allowed = true"),
                ] {
                    fails(&world, &format!("{case}\n{policy}"), "only the test harness kept");
                }
            }
        }
        let (home, marker) = (text(&world.home), world.home.join("marker"));
        let case = format!("probe = ['write', {marker:?}]\npolicy.filesystem.write = ['{home}']");
        passes(&world, &format!("{case}\ncontrol = true\nexpect.allowed = true"));
        let case = format!("argv = ['sh', '-c', 'echo >{}']\ncontrol = true", text(&marker));
        passes(&world, &format!("{case}\npolicy.filesystem.read = ['~']\nexpect.exit_code = 2"));
        assert!(!marker.exists() && !world.home.join(".config").exists());
    }
}

#[test]
fn a_grant_of_the_root_reaches_a_home_that_is_not_in_scratch() {
    for world in TIERS.map(World::on) {
        let suite = world.outside.join("suite.toml");
        let case = "[[case]]\nname = 'x'\nfiles.'~/notes' = ''\nprobe = ['read', '~/notes']\n\
                    expect.denied = 'ENOENT | EACCES'\n";
        for (policy, code) in [
            ("", 0),
            ("policy.filesystem.read = ['/']", 1),
            ("policy.without = ['files', 'protect']", 1),
        ] {
            std::fs::write(&suite, format!("{case}{policy}")).unwrap();
            let mut command = world.stockade(&["test", "--json", text(&suite)]);
            let ran = Ran::of(command.env("HOME", "/home/stockade-test-nobody"));
            let report = &ran.json()["cases"][0]["report"];
            assert_eq!(
                (ran.code, &report["exit_code"]),
                (Some(code), &(1 - code).into()),
                "{ran:#?}"
            );
        }
    }
}

#[test]
fn a_rule_for_a_real_file_holds_without_a_fixture() {
    for world in TIERS.map(World::on) {
        world.file("lock", "real");
        let case = "probe = ['write', 'lock']\nexpect.allowed = true\n";
        passes(&world, case);
        fails(&world, &format!("{case}policy.filesystem.protect = ['lock']"), "to succeed");
    }
}

#[test]
fn a_suite_can_give_the_caller_variables() {
    let world = World::new();
    let case = "env.REGION = 'north'\nargv = ['sh', '-c', 'printf %s \"$REGION\"']\n";
    passes(&world, &format!("{case}expect.stdout = ''"));
    passes(&world, &format!("{case}policy.env.pass = ['REGION']\nexpect.stdout = 'north'"));
    fails(&world, &format!("{case}policy.env.pass = ['R*']\nexpect.stdout = ''"), "nothing in");
}

#[test]
fn verify_adds_no_wall_of_its_own() {
    for world in TIERS.map(World::on) {
        world.file(".env", "real");
        world.file(".git/config", "");
        let flags = ["--write", ".git", "--write", "~", "--read", ".env"];
        let ran = Ran::of(world.stockade(&["verify", "--json"]).args(flags));
        let checks = ran.json()["checks"].as_array().unwrap().clone();
        for name in ["read .env", "write .git/config", "write a shell's start-up file"] {
            let check = checks.iter().find(|check| check["name"] == name).unwrap();
            assert_eq!((ran.code, &check["detail"]), (Some(1), &"it succeeded".into()), "{name}");
        }
    }
}

#[test]
fn verify_passes_a_write_that_never_reaches_the_host() {
    let world = World::new();
    world.file("own-home.toml", "filesystem.scratch = ['~']");
    let ran = Ran::of(&mut world.stockade(&["verify", "-p", "own-home.toml"]));
    assert!(ran.ok().contains("the host's is unchanged"), "{ran:#?}");
}

#[test]
fn verify_works_from_the_home_and_names_real_paths_in_errors() {
    let world = World::new();
    Ran::of(world.stockade(&["verify"]).current_dir(&world.home)).ok();
    let absent = world.home.join("absent");
    let ran = Ran::of(&mut world.stockade(&["verify", "--read", text(&absent)]));
    ran.refused(125, &format!(": {} does not exist", text(&absent)));
}
