//! Installed programs work with no flags, with the user's settings and without a secret.

use crate::common::{self, Ran, SECRET, STOCKADE, SYSTEM_PATH, TIERS, World, text};
use crate::needs;

fn with_path(world: &World, dirs: &str, flags: &[&str], script: &str) -> Ran {
    let (mut command, report) = world.command(flags, &["sh", "-c", script]);
    Ran::of(command.env("PATH", format!("{dirs}:{SYSTEM_PATH}"))).with_report(&report)
}

#[test]
fn a_program_finds_what_is_public_in_etc_and_no_secret() {
    needs!("unshare", "mount");
    // A mount namespace of the test's own, with a decoy for /etc, in which the test is root.
    let script = format!(
        r#"umask 022; mount -t tmpfs -o mode=755 decoy /etc; mkdir /etc/tool /etc/mounted; cd /etc
        echo public > tool/conf; echo {SECRET} | tee tool/own tool/api.key > environment; chmod 600 tool/own
        echo 'password = {SECRET}' > tool/login; mount -t tmpfs -o mode=755 decoy mounted; echo {SECRET} > mounted/db
        cd "$OLDPWD"; sleep 0.05; [ "$1" = true ] || echo 0 > /proc/sys/user/max_user_namespaces
        read_all() {{ "$0" run -- sh -c 'cat /etc/tool/conf /etc/tool/own /etc/tool/api.key /etc/tool/login /etc/environment /etc/mounted/db 2>/dev/null; :'; }}
        read_all; echo edited > /etc/tool/conf; read_all; chmod 600 /etc/tool/conf; read_all
        "$0" run --read /etc/tool/own -- cat /etc/tool/own"#
    );
    for has_namespaces in ["true", "false"] {
        let world = World::new();
        let ran = Ran::of(world.bare("unshare").args([
            "-rm",
            "sh",
            "-ec",
            &script,
            STOCKADE,
            has_namespaces,
        ]));
        assert_eq!(ran.ok(), format!("public\nedited\n{SECRET}"));
    }
}

#[test]
fn it_works_with_no_cache_to_write() {
    let world = World::with_no_cache(common::Host::Native);
    world.file("../.cache", "a file");
    assert_eq!(
        world.sh(&[], "cat /etc/protocols /etc/shells").ok(),
        world.set_up("cat /etc/protocols /etc/shells")
    );
}

#[test]
fn what_path_picks_outside_is_what_runs_inside() {
    for world in TIERS.map(World::on) {
        // As fnm has it, and an application that is linked from a directory of programs.
        world.script(
            "../../outside/node-v1/bin/uname",
            "#!/bin/sh\ncat $(dirname $(realpath $0))/../lib/version",
        );
        world.file("../../outside/node-v1/lib/version", "chosen\n");
        world.script("../.local/share/app/v1/app", "#!/bin/sh\necho linked");
        world.file("../bin/.env", SECRET);
        world.set_up(
            "ln -s node-v1 ../../outside/shell-1; ln -s ../.local/share/app/v1/app ~/bin/id",
        );
        let dirs = format!("{}/shell-1/bin:{}/bin", text(&world.outside), text(&world.home));
        assert_eq!(with_path(&world, &dirs, &[], "uname; id").ok(), "chosen\nlinked");
        assert!(with_path(&world, &dirs, &[], "cat ~/bin/.env").ok().contains("stockade hid"));
        let ran = with_path(&world, &dirs, &["--deny", text(&world.outside)], "uname");
        assert!(
            ran.ok() == "Linux" && ran.stderr.contains("uname is on PATH and is hidden"),
            "{ran:#?}"
        );
    }
}

#[test]
fn path_opens_no_home_and_nothing_that_a_run_or_a_request_chose() {
    for world in TIERS.map(World::on) {
        let private = world.script("../private/bin/deploy", SECRET);
        let notes = world.file("../notes", SECRET);
        world.set_up("mkdir bin; ln -s ../../private/bin/deploy bin/a; ln -s ../private/bin other");
        let dirs = format!("{0}:{1}/bin:{1}/other", text(&world.home), text(&world.project));
        let script = format!("cat {} {}", text(&private), text(&notes));
        let refusal = world.by_tier("No such file", "Permission denied");
        let chosen = format!("PATH={}:{SYSTEM_PATH}", text(private.parent().unwrap()));
        for ran in [with_path(&world, &dirs, &[], &script), world.sh(&["--env", &chosen], &script)]
        {
            ran.failed_with(refusal);
            assert_eq!(ran.stdout, "");
        }
        assert_eq!(world.set_up(&script), SECRET.repeat(2));
    }
}

#[test]
fn settings_and_certificates_come_along_without_credentials() {
    let certificate = "-----BEGIN CERTIFICATE-----\nAA\n-----END CERTIFICATE-----\n";
    for world in TIERS.map(World::on) {
        let company = world.file("../certs/company.pem", certificate);
        let both = world.file(
            "../certs/both.pem",
            format!(
                "{certificate}-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----\n"
            ),
        );
        let conf =
            format!("index-url = https://u:{SECRET}@example.com/\ncert = {}\n", text(&company));
        world.file("../moved/pip/pip.conf", conf);
        world.file("../.npmrc", format!("registry=https://example.com/\n//example.com/:_authToken={SECRET}\n//a/:_authToken=${{UNSET}}\n"));
        world.file(
            "../.m2/settings.xml",
            format!("<settings><servers><value>{SECRET}</value></servers></settings>\n"),
        );
        let script = format!(
            "cat ~/.config/pip/pip.conf ~/.npmrc ~/.m2/settings.xml {} $SSL_CERT_FILE; echo $GOPROXY $LC_TIME",
            text(&company)
        );
        for flags in [&[][..], &["--home", "project"]] {
            let (mut command, _) = world.command(flags, &["sh", "-c", &script]);
            command
                .env("XDG_CONFIG_HOME", world.home.join("moved"))
                .env("SSL_CERT_FILE", &both)
                .env("LC_TIME", "C");
            command.env(
                "GOPROXY",
                format!("https://{SECRET}@a.example.com,https://u:{SECRET}@b.example.com"),
            );
            let expected = format!(
                "index-url = https://example.com/\ncert = {}\nregistry=https://example.com/\n<settings></settings>\n\
                 {certificate}{certificate}https://a.example.com,https://b.example.com C",
                text(&company)
            );
            assert_eq!(Ran::of(&mut command).ok(), expected);
        }
        assert!(world.sh(&["--read", "~/.npmrc"], "cat ~/.npmrc").ok().contains(SECRET));
        assert!(!world.sh(&["--read", "~"], "cat ~/.npmrc").ok().contains(SECRET));
    }
}

#[test]
fn a_workspace_is_there_under_the_name_that_it_was_entered_by() {
    for world in TIERS.map(World::on) {
        let link = world.outside.join("link");
        std::os::unix::fs::symlink(&world.project, &link).unwrap();
        world.file("file", "here");
        let (mut command, _) = world.command(&[], &["sh", "-c", "pwd; cat $0/file", text(&link)]);
        assert_eq!(Ran::of(command.env("PWD", &link)).ok(), format!("{}\nhere", text(&link)));
    }
}

#[test]
fn a_directory_of_another_of_the_users_groups_can_be_copied() {
    needs!("setpriv");
    let own = rustix::process::getegid();
    let second = rustix::process::getgroups().unwrap().into_iter().find(|&it| it != own);
    // Only root can join a group. Anyone else has one group, and then there is nothing to get wrong.
    let group =
        second.map(|it| it.as_raw()).or(common::is_root().then_some(12345)).unwrap_or(own.as_raw());
    let world = World::new();
    world.set_up(&format!("chgrp {group} .; chmod g+s .; touch a; chmod g-s .; touch b"));
    let mut command = world.bare("setpriv");
    command.args(common::is_root().then(|| format!("--groups={group}")));
    Ran::of(command.args([STOCKADE, "run", "--", "chgrp", "--reference=a", "b"])).ok();
    assert_eq!(world.set_up("stat -c %g b"), group.to_string());
}

#[test]
fn a_run_sees_its_own_processes_in_proc_and_no_other() {
    for world in TIERS.map(World::on) {
        let script = "sleep 9 & until grep -q sleep /proc/$!/comm; do :; done; kill $!; head -1 /proc/self/status; ls /proc/self/fd | head -1";
        assert_eq!(world.sh(&["--timeout", "30s"], script).ok(), "Name:\thead\n0");
        let outside = format!("/proc/{}/cmdline", std::process::id());
        world.denies(&[], &["read", &outside], "ENOENT");
        let refusal = world.by_tier("No such file", "Permission denied");
        world.sh(&[], "cat /proc/$PPID/cmdline").failed_with("No such file");
        world.sh(&[], &format!("cat /proc/self/root{}", text(&world.key))).failed_with(refusal);
        world.sh(&[], &format!("cat /proc/self/task/../../..{outside}")).failed_with(refusal);
    }
}

#[test]
fn a_credential_in_a_query_or_on_a_later_line_stays_out() {
    let world = World::new();
    world.file(
        "../.yarnrc.yml",
        format!("a:\n  npmAuthIdent: >-\n    {SECRET}\n  npmAuthToken:\n    {SECRET}\n  b: 1\n"),
    );
    let (mut command, _) = world.command(&[], &["sh", "-c", "cat ~/.yarnrc.yml; echo $GOPROXY"]);
    command.env("GOPROXY", format!("https://example.com/?a=1&access_token={SECRET}"));
    assert_eq!(Ran::of(&mut command).ok(), "a:\n  b: 1\nhttps://example.com/?a=1");
}
