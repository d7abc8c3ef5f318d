//! Secrets are masked at any depth, and settings are shown without their credentials.

use crate::common::{self, Ran, SECRET, STOCKADE, TIERS, World, text};
use crate::needs;
use crate::running::{STAND_IN, world_with_git};

#[test]
fn env_files_are_masked_at_any_depth_and_in_any_grant() {
    let secrets = [
        ".env",
        ".env.production",
        ".env.development.local",
        ".envrc",
        "apps/api/.env",
        "a/b/c/prod.env",
        ".envs/production/django",
        "../../outside/deep/.env.local",
        "odd name\n/.env",
    ];
    for world in TIERS.map(World::on) {
        let flags = ["--read", text(&world.outside)];
        for name in secrets {
            world.file(name, SECRET);
        }
        for name in secrets {
            let ran = world.run(&flags, &["cat", name]);
            assert!(ran.ok().starts_with(STAND_IN) && ran.stdout.lines().count() == 1, "{ran:#?}");
            assert_eq!(
                world.run(&[&flags[..], &["--read", name]].concat(), &["cat", name]).ok(),
                SECRET
            );
        }
    }
}

#[test]
fn examples_environments_and_packages_are_left_alone() {
    for world in TIERS.map(World::on) {
        world.file(".env/pyvenv.cfg", "");
        for name in
            [".env.example", "a/.env.local.sample", ".env/lib/code.py", "node_modules/a/.env"]
        {
            world.file(name, "shown");
            assert_eq!(world.sh(&[], &format!("cat {name} && echo more >> {name}")).ok(), "shown");
        }
    }
}

#[test]
fn a_mask_cannot_be_altered_or_got_round() {
    for world in TIERS.map(World::on) {
        let refused = |with_namespaces| world.by_tier(with_namespaces, "EACCES");
        for (words, error) in [
            (&["write", "a/.env"][..], refused("EROFS")),
            (&["truncate", "a/.env"], refused("EROFS")),
            (&["remove", "a/.env"], refused("EBUSY")),
            (&["rename", "a/.env", "a/plain"], refused("EBUSY")),
            (&["rename", "a", "b"], refused("EBUSY")),
            (&["link", "a/.env", "a/plain"], refused("EXDEV")),
            (&["read", "link"], "EACCES"),
            (&["read", "a/../a/./.env"], "EACCES"),
            (&["read", "twin"], "EACCES"),
        ] {
            world.set_up("rm -rf a b link twin; mkdir a; echo secret > a/.env; ln -s a/.env link; ln a/.env twin");
            world.denies(&[], words, error);
        }
    }
}

#[test]
fn a_descriptor_that_only_names_a_masked_file_does_not_open_it() {
    needs!("python3");
    let script = "import os; print(open(f'/proc/self/fd/{os.open(\".env\", os.O_PATH)}').read())";
    for world in TIERS.map(World::on) {
        world.file(".env", SECRET);
        assert!(world.run(&[], &["python3", "-c", script]).ok().starts_with(STAND_IN));
        assert_eq!(Ran::of(world.bare("python3").args(["-c", script])).ok().trim(), SECRET);
    }
}

#[test]
fn reading_a_mask_is_told_once_and_not_reading_it_is_not() {
    for world in TIERS.map(World::on) {
        let path = world.file(".env", SECRET);
        world.file("other/.env", SECRET);
        let ran = world.sh(&[], "cat .env .env; cat .env");
        assert_eq!(ran.stderr.lines().count(), 1, "{ran:#?}");
        assert!(
            ran.stderr.contains("is masked") && ran.stderr.ends_with("--read .env\n"),
            "{ran:#?}"
        );
        let [denial] = &ran.report["denials"].as_array().unwrap()[..] else { panic!("{ran:#?}") };
        assert_eq!(
            (&denial["target"], &denial["hint"]),
            (&text(&path).into(), &"--read .env".into())
        );
        assert_eq!(world.sh(&[], "ls -la . other >/dev/null").stderr, "");
    }
}

#[test]
fn tools_that_copy_the_tree_work_as_in_a_fresh_clone() {
    for world in TIERS.map(World::on) {
        world.file("app/.env", SECRET.repeat(100));
        world.sh(&[], "cp -r app copy && tar cf all.tar app && . app/.env").ok();
        assert!(world.read("copy/.env").starts_with(STAND_IN));
        assert!(world.set_up("tar xOf all.tar app/.env").starts_with(STAND_IN));
    }
}

#[test]
fn programs_still_work_beside_a_mask() {
    let script = r#"
        mkdir new && cp /bin/echo new/built && new/built ran
        echo piped | cat /dev/stdin
        mkfifo pipe && { (sleep 0.1; echo fifo > pipe) & cat pipe; }
        flock lock echo locked
        exec 3< new/built; rm new/built; head -c 4 /dev/fd/3 | tail -c 3; echo
        head -c 1 /dev/urandom | wc -c; cat /dev/null
        echo kept > ${TMPDIR:-/tmp}/note; cat ${TMPDIR:-/tmp}/note
        cat absent 2>&1 | sed 's/.*: //'; cat new 2>&1 | sed 's/.*: //'"#;
    for world in TIERS.map(World::on) {
        world.file(".env", SECRET);
        let expected =
            "ran\npiped\nfifo\nlocked\nELF\n1\nkept\nNo such file or directory\nIs a directory";
        assert_eq!(world.sh(&["--timeout", "30s"], script).ok(), expected);
        world.denies(&[], &["read", text(&world.key)], world.by_tier("ENOENT", "EACCES"));
        let environ = format!("/proc/{}/environ", std::process::id());
        world.denies(&[], &["read", &environ], "ENOENT");
    }
}

#[test]
fn pinned_and_audited_programs_start_beside_a_mask() {
    for world in TIERS.map(World::on) {
        world.file(".env", SECRET);
        world.script("tool", "#!/bin/sh\necho ran");
        let log = world.outside.join("audit.log");
        for program in ["./tool", "/bin/echo"] {
            let digest = world.set_up(&format!("sha256sum < {program} | cut -c -64"));
            for flags in [["--sha256", &digest], ["--audit", text(&log)]] {
                assert_eq!(world.run(&flags, &[program, "ran"]).ok(), "ran");
            }
        }
    }
}

#[test]
fn a_committed_file_is_shown_until_it_differs() {
    needs!("git");
    for host in TIERS {
        let world =
            world_with_git(host, "git init -q; echo A=1 > .env; git add .; git commit -qm x");
        assert_eq!(world.sh(&[], "cat .env; git diff; git status --short").ok(), "A=1");
        for change in [format!("echo {SECRET} >> .env"), "git add .env".into()] {
            world.set_up(&change);
            assert!(world.run(&[], &["cat", ".env"]).ok().starts_with(STAND_IN));
        }
    }
}

#[test]
fn settings_are_shown_without_their_credentials() {
    needs!("git");
    for host in TIERS {
        let world = world_with_git(host, "git init -q; git init -q vendor/lib");
        for dir in [".", "vendor/lib"] {
            world.set_up(&format!(
                "git -C {dir} remote add origin https://user:{SECRET}@example.com/a"
            ));
            let ran = world.run(&[], &["git", "-C", dir, "remote", "get-url", "origin"]);
            assert_eq!((ran.ok(), &*ran.stderr), ("https://example.com/a", ""));
        }
        for (name, kept, secret) in [
            ("web/.npmrc", "registry=https://example.com/", "//example.com/:_authToken=S"),
            ("../.cargo/config.toml", "[registry]", "token = \"S\""),
            (".condarc", "channels:", "password: S"),
        ] {
            let path = world.file(name, format!("{kept}\n{}\n", secret.replace('S', SECRET)));
            assert_eq!(world.run(&[], &["cat", text(&path)]).ok(), kept);
            assert!(
                world.run(&["--read", text(&path)], &["cat", text(&path)]).ok().contains(SECRET)
            );
        }
    }
}

#[test]
fn agents_logins_stay_hidden_under_a_grant_of_the_home() {
    for world in TIERS.map(World::on) {
        for name in [".claude/.credentials.json", ".codex/auth.json", ".gemini/oauth_creds.json"] {
            let path = world.file(format!("../{name}"), SECRET);
            world.denies(&["--read", "~"], &["read", text(&path)], "EACCES");
        }
    }
}

#[test]
fn a_profile_can_mask_more() {
    for world in TIERS.map(World::on) {
        let names = ["config/secrets.yml", "deep/er/a.pem", "private/sub/key"];
        for name in names {
            world.file(name, SECRET);
        }
        let profile =
            world.file("../p.toml", "filesystem.mask = ['config/secrets.yml', '**/*.pem']");
        for name in names {
            world.denies(&["-p", text(&profile), "--mask", "private"], &["read", name], "EACCES");
        }
        let why = Ran::of(&mut world.stockade(&["why", "-p", text(&profile), "read", names[0]]));
        assert!(why.code == Some(1) && why.stdout.contains("filesystem.mask"), "{why:#?}");
    }
}

#[test]
fn a_run_reads_back_the_env_file_that_it_makes() {
    for world in TIERS.map(World::on) {
        world.file(".env.example", "A=1\n");
        let script = "cp .env.example .env; mkdir a; echo B=2 > a/.env; sleep 0.6; echo C=3 >> .env; cat .env a/.env";
        assert_eq!(world.sh(&[], script).ok(), "A=1\nC=3\nB=2");
        assert_eq!(world.probe(&["--read", STOCKADE], &["read", ".env"]), "EACCES");
    }
}

#[test]
fn another_name_for_a_hidden_file_is_hidden_in_any_grant() {
    for world in TIERS.map(World::on) {
        world.file("key", SECRET);
        world.file(".env", SECRET);
        world.set_up("mkdir ../data; ln key same; ln key ../data/key; ln .env ../data/settings");
        for name in ["same", "../data/key", "../data/settings"] {
            world.denies(&["--deny", "key", "--read", "../data"], &["read", name], "EACCES");
        }
    }
}
