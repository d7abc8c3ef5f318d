//! Each guarantee, watched denying through the real binary, with a control. The tests need no other
//! program, so they also run in the kernel matrix.
#![cfg(target_os = "linux")]

mod common;

use common::{Host, Ran, SECRET, STOCKADE, World, text, write};
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::process::Stdio;

/// Both walls; the mounts alone; and Landlock alone, on the two kinds of host that leave only it.
/// Emulation is slow, so the kernel matrix names fewer in STOCKADE_TEST_HOSTS.
fn worlds() -> impl Iterator<Item = World> {
    let all = [Host::Native, Host::NoLandlock, Host::Docker, Host::Ubuntu];
    let named = |name: &str| all.into_iter().find(|host| format!("{host:?}") == name);
    let hosts = match std::env::var("STOCKADE_TEST_HOSTS") {
        Ok(names) => names.split(',').map(|name| named(name).expect("a kind of host")).collect(),
        Err(_) => all.to_vec(),
    };
    hosts.into_iter().map(World::on)
}

fn is_write_denial(stderr: &str) -> bool {
    stderr.contains("cannot create")
        && ["Read-only file system", "Permission denied"].iter().any(|it| stderr.contains(it))
}

fn hidden(world: &World) -> &'static str {
    world.by_tier("ENOENT", "EACCES")
}

fn read_only(world: &World) -> &'static str {
    world.by_tier("EROFS", "EACCES")
}

#[test]
fn the_report_says_what_the_walls_were() {
    for world in worlds() {
        let ran = world.run(&[], &["true"]);
        assert_eq!((ran.ok(), &*ran.stderr), ("", ""));
        assert_eq!(ran.report["isolation"], world.by_tier("namespaces", "landlock"));
        let all = [
            "files",
            "metadata",
            "protect",
            "network",
            "sockets",
            "processes",
            "syscalls",
            "limits",
        ];
        assert_eq!(ran.report["enforced"], serde_json::json!(all));
    }
}

#[test]
fn the_key_is_unreadable_by_every_route() {
    for world in worlds() {
        let key = text(&world.key);
        symlink(key, world.project.join("link")).unwrap();
        world.script("script", format!("#!{STOCKADE} probe\nread {key}\n"));
        let in_proc = [std::process::id().to_string(), "self".into()]
            .map(|it| format!("/proc/{it}/root{key}"));
        for route in [key, "../.ssh/id_rsa", "link", &in_proc[0], &in_proc[1]] {
            world.denies(&[], &["read", route], hidden(&world));
        }
        world.denies(&[], &["exec", "./script"], hidden(&world));
        world.denies(&[], &["link", key, "copy"], world.by_tier("ENOENT", "EXDEV"));
        assert_eq!(world.probe(&[], &["read", &format!("/proc/1/root{key}")]), hidden(&world));
        assert_eq!(world.probe(&["--read", key], &["read", key]), "ok");
    }
}

#[test]
fn credential_stores_stay_denied_under_a_wider_grant() {
    for world in worlds() {
        let (home, notes) = (["--read", text(&world.home)], world.file("../notes", ""));
        assert_eq!(world.probe(&home, &["read", text(&notes)]), "ok");
        world.denies(&home, &["read", text(&world.key)], "EACCES");
        world.denies(&home, &["list", "../.ssh"], "EACCES");
        assert_eq!(
            world.probe(&[&home[..], &["--read", "~/.ssh"]].concat(), &["read", text(&world.key)]),
            "ok"
        );
    }
}

#[test]
fn a_grant_of_the_root_keeps_the_other_rules() {
    let world = World::new();
    world.file(".git/config", "");
    assert_eq!(world.probe(&["--read", "/"], &["list", "/etc"]), "ok");
    assert_eq!(world.probe(&["--read", "/"], &["write", "new"]), "ok");
    world.denies(&["--read", "/"], &["write", ".git/config"], "EROFS");
    world.denies(
        &["--read", "/"],
        &["read", &format!("/proc/{}/cmdline", std::process::id())],
        "ENOENT",
    );
}

#[test]
fn nothing_outside_the_grants_can_be_written() {
    for world in worlds() {
        let (flags, file) = (["--read", text(&world.outside)], world.outside.join("file"));
        let (file, new) = (text(&file), world.outside.join("new"));
        for words in [
            &["write", file][..],
            &["write", text(&new)],
            &["truncate", file],
            &["remove", file],
            &["mkdir", file],
        ] {
            (words[0] != "mkdir").then(|| write(file.as_ref(), "kept"));
            assert_eq!(
                world.probe(&flags, words),
                read_only(&world),
                "{words:?} on {:?}",
                world.host
            );
            assert!(words[0] == "mkdir" || world.read(file) == "kept");
            // Before Landlock ABI 3, an open that only truncates is refused everywhere.
            match words[0] {
                "truncate" => world.denies(&flags, words, read_only(&world)),
                _ => assert_eq!(world.probe(&["--write", text(&world.outside)], words), "ok"),
            }
        }
        world.denies(&[], &["write", "../in-home"], read_only(&world));
    }
}

#[test]
fn scratch_is_private_and_leaves_nothing() {
    for world in worlds() {
        let script = r#"cd "${TMPDIR:-/tmp}" && ! test -e left && mkdir -p a/b/c && echo x > a/b/c/d && chmod 0 a/b && echo x > left"#;
        world.sh(&[], script).ok();
        world.sh(&[], script).ok();
        assert_eq!(world.root.join("tmp").read_dir().unwrap().count(), 0);
    }
}

#[test]
fn metadata_changes_only_inside_writable_grants() {
    for world in worlds() {
        let (outside, inside) = (world.file("../../outside/file", ""), world.file("file", ""));
        symlink(&outside, world.project.join("link")).unwrap();
        let has_xattrs =
            rustix::fs::setxattr(&inside, "user.test", b"", rustix::fs::XattrFlags::empty())
                .is_ok();
        // Before Linux 6.6 a tmpfs has none, and the kernel matrix runs on one.
        let is_tmpfs = rustix::fs::statfs(&inside).unwrap().f_type == libc::TMPFS_MAGIC;
        let tries_xattrs = has_xattrs || !is_tmpfs && common::available(false, "user xattrs");
        for change in ["chmod", "chown", "touch", "setxattr"]
            .into_iter()
            .filter(|it| tries_xattrs || *it != "setxattr")
        {
            for path in [text(&outside), "link"] {
                world.denies(
                    &["--read", text(&world.outside)],
                    &[change, path],
                    world.by_tier("EROFS", "EPERM"),
                );
            }
            assert_eq!(world.probe(&[], &[change, "file"]), "ok", "{change} on {:?}", world.host);
        }
    }
}

#[test]
fn a_file_given_as_input_cannot_be_changed_through_its_descriptor() {
    let is_handed_over = landlock_abi(&World::new()) >= 3;
    for world in common::TIERS.map(World::on) {
        let file = world.file("../../outside/input", "kept");
        // Where Landlock would not hold the file, the command has a pipe of its own in its place.
        let errors = if is_handed_over { ["EPERM", "EACCES", "ok"] } else { ["ok"; 3] };
        for (change, error) in ["chmod", "write", "read"].into_iter().zip(errors) {
            let stamp = || file.metadata().map(|it| (it.ctime(), it.ctime_nsec())).unwrap();
            let before = stamp();
            let words = [STOCKADE, "probe", change, "/proc/self/fd/0"];
            let (mut confined, mut control) =
                (world.command(&["--read", STOCKADE], &words).0, world.bare(STOCKADE));
            assert_eq!(
                Ran::of(confined.stdin(std::fs::File::open(&file).unwrap())).answer(),
                error,
                "{change}"
            );
            assert_eq!(stamp(), before);
            assert_eq!(
                Ran::of(control.args(&words[1..]).stdin(std::fs::File::open(&file).unwrap()))
                    .answer(),
                "ok"
            );
        }
        let mut command = world.command(&[], &["true"]).0;
        Ran::of(command.stdin(std::fs::File::open(&world.home).unwrap()))
            .refused(125, "is a directory");
    }
}

fn landlock_abi(world: &World) -> u8 {
    let said = Ran::of(&mut world.stockade(&["doctor"])).stdout;
    said.split("ABI ").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse().ok()).unwrap()
}

#[test]
fn input_that_landlock_would_not_hold_comes_through_a_pipe() {
    for world in worlds() {
        for name in [".git/config", "../../outside/input"] {
            let file = world.file(name, "kept");
            let script = "cat; (echo more >> /dev/stdin; : > /dev/stdin) 2>/dev/null; true";
            let ran = Ran::of(
                world
                    .command(&[], &["sh", "-c", script])
                    .0
                    .stdin(std::fs::File::open(&file).unwrap()),
            );
            assert_eq!(
                (ran.ok(), &*world.read(name)),
                ("kept", "kept"),
                "{name} on {:?}",
                world.host
            );
            Ran::of(
                world.bare("sh").args(["-c", script]).stdin(std::fs::File::open(&file).unwrap()),
            )
            .ok();
            assert_eq!(world.read(name), "");
        }
    }
}

#[test]
fn the_directory_that_stands_in_for_scratch_cannot_be_swapped() {
    let world = World::on(Host::Docker);
    world.file(".git/config", "");
    for swap in ["rmdir /dev/shm", r#"mv "$TMPDIR" moved"#] {
        world.sh(&[], swap).failed_with("Permission denied");
    }
    assert_eq!(
        world.sh(&[], r#"mkdir "$TMPDIR/d" && mv "$TMPDIR/d" d2 && echo moved"#).ok(),
        "moved"
    );
    assert_eq!(world.root.join("tmp").read_dir().unwrap().count(), 0);
}

#[test]
fn the_hosts_system_v_objects_are_out_of_reach() {
    needs!("ipcmk", "ipcrm");
    for world in worlds() {
        let made = world.set_up("ipcmk --shmem 4096 --mode 600");
        let remove = format!("ipcrm --shmem-id {}", made.rsplit(' ').next().unwrap());
        let inside = world.sh(&[], &remove);
        // This fails if the run has removed it.
        world.set_up(&remove);
        inside.failed_with(world.by_tier("invalid id", "permission denied"));
    }
}

#[test]
fn stopping_init_does_not_hold_the_supervisor() {
    for world in worlds() {
        assert_eq!(world.sh(&[], "kill -STOP $PPID; echo done").ok(), "done");
    }
}

#[test]
fn forged_git_pointers_do_not_show_the_directory_above() {
    let mut world = World::new();
    world.file(".env", SECRET);
    let forge = r#"mkdir -p sub worktrees/x objects; echo "gitdir: $PWD/worktrees/x" > sub/.git; echo "$PWD/sub/.git" > worktrees/x/gitdir"#;
    world.sh(&[], forge).ok();
    world.project.push("sub");
    world.denies(&[], &["read", "../.env"], "EACCES");
}

#[test]
fn closing_a_directory_does_not_free_the_hooks_in_it() {
    let world = World::new();
    world.file(".git/config", "[core]\nhooksPath = .husky/_\n");
    world.file(".husky/_/pre-commit", "kept");
    let script = "chmod 755 .husky && echo changed > .husky/_/pre-commit";
    world.set_up("chmod 0 .husky");
    // Root can see past the directory, and so protects what is in it. Anyone else is refused.
    match world.sh(&[], script) {
        ran if common::is_root() => assert!(is_write_denial(&ran.stderr), "{ran:#?}"),
        ran => ran.refused(125, "Permission denied"),
    }
    assert_eq!(
        world.set_up(&format!("chmod 755 .husky; cat .husky/_/pre-commit; {script}")),
        "kept"
    );
}

#[test]
fn a_protected_path_cannot_be_altered_nor_moved_away() {
    for world in worlds() {
        let flags = ["--protect", "a/b/kept"];
        let moved = world.by_tier("EBUSY", "EACCES");
        for (words, error) in [
            (&["write", "a/b/kept/file"][..], read_only(&world)),
            (&["write", "a/b/kept/new"], read_only(&world)),
            (&["remove", "a/b/kept/file"], read_only(&world)),
            (&["link", "a/b/kept/file", "a/alias"], world.by_tier("EXDEV", "EACCES")),
            (&["rename", "a/b/kept", "a/b/other"], moved),
            (&["rename", "a/b", "a/other"], moved),
            (&["rename", "a", "other"], moved),
        ] {
            world.set_up("rm -rf a other; mkdir -p a/b/kept; echo x > a/b/kept/file");
            world.denies(&flags, words, error);
        }
        // All around it is as writable as ever.
        world.set_up("mkdir -p a/b/kept");
        world
            .sh(
                &flags,
                "echo x > top && mkdir a/new && mv top a/b/ && ln a/b/top a/new/y && rm -r a/new",
            )
            .ok();
    }
}

#[test]
fn a_denied_path_fails_to_open_and_never_reads_as_empty() {
    for world in worlds() {
        for name in [
            "data/secrets/key",
            "data/one.pem",
            "data/deep/two.pem",
            "data/secrets/public",
            "data/open",
        ] {
            world.file(format!("../../outside/{name}"), SECRET);
        }
        let path = |name: &str| format!("{}/data/{name}", world.outside.display());
        let (all, secrets, glob, public) =
            (path(""), path("secrets"), path("**/*.pem"), path("secrets/public"));
        let flags = ["--read", &all, "--deny", &secrets, "--deny", &glob, "--read", &public];
        for name in ["one.pem", "deep/two.pem"] {
            world.denies(&flags, &["read", &path(name)], "EACCES");
        }
        world.denies(&flags, &["read", &path("secrets/key")], hidden(&world));
        world.denies(&flags, &["list", &secrets], "EACCES");
        assert_eq!(
            [&public, &path("open")].map(|it| world.probe(&flags, &["read", it])),
            ["ok", "ok"]
        );
    }
}

#[test]
fn dot_env_is_hidden_or_nothing_runs() {
    for world in worlds() {
        world.file(".env", SECRET);
        if world.has_namespaces() {
            world.denies(&[], &["read", ".env"], "EACCES");
        } else {
            world.run(&[], &["cat", ".env"]).refused(125, "--without protect");
        }
        assert_eq!(world.run(&["--read", ".env"], &["cat", ".env"]).ok(), SECRET);
        let waived = world.run(&["--without", "protect"], &["cat", ".env"]);
        assert_eq!(
            (waived.ok(), &waived.report["waived"]),
            (SECRET, &serde_json::json!(["protect"]))
        );
    }
}

#[test]
fn a_dot_env_directory_is_denied_unless_it_is_a_python_environment() {
    let world = World::new();
    world.file(".env/file", SECRET);
    world.denies(&[], &["read", ".env/file"], "EACCES");
    world.file(".env/pyvenv.cfg", "");
    assert_eq!(world.probe(&[], &["read", ".env/file"]), "ok");
}

#[test]
fn a_run_is_ended_if_the_host_uncovers_a_denied_file() {
    let world = World::new();
    world.file(".env", "old");
    let (mut command, report) = world.command(&[], &["sh", "-c", "touch started; sleep 100"]);
    let child = command.stderr(Stdio::piped()).spawn().unwrap();
    common::eventually("the command to start", || world.project.join("started").exists());
    world.set_up("echo new > saved && mv saved .env");
    let ran = Ran::from(child.wait_with_output().unwrap()).with_report(&report);
    assert!(ran.code == Some(137) && ran.stderr.contains("the host replaced"), "{ran:?}");
    assert!(!ran.report["enforced"].to_string().contains("protect"));
}

#[test]
fn a_denied_link_cannot_be_removed_to_free_its_target() {
    let world = World::new();
    world.file("config/dev", SECRET);
    symlink("config/dev", world.project.join(".env")).unwrap();
    world.denies(&[], &["read", "config/dev"], "EACCES");
    assert_eq!(world.probe(&[], &["rename", "config", "moved"]), "EBUSY");
    world.denies(&[], &["remove", ".env"], "EBUSY");
}

#[test]
fn closing_a_directory_does_not_hide_a_denied_file_from_the_next_launch() {
    let world = World::new();
    world.file("dir/secret", SECRET);
    for rule in ["dir/secret", "**/secret"] {
        world.set_up("chmod 0 dir");
        let ran = world.sh(&["--deny", rule], "chmod 755 dir && cat dir/secret");
        // Root can see past the directory, and so hides what is in it. Anyone else is refused.
        assert_eq!(ran.code, Some(if common::is_root() { 1 } else { 125 }), "{ran:#?}");
        assert!(ran.stderr.contains("Permission denied") && ran.stdout.is_empty(), "{ran:#?}");
    }
    assert_eq!(world.set_up("chmod 755 dir && cat dir/secret"), SECRET);
}

#[test]
fn a_run_cannot_change_what_governs_the_next() {
    for world in worlds() {
        world.file("conf/policy.toml", "");
        let (flags, error) = (["-p", "conf/policy.toml", "--audit", "log"], read_only(&world));
        for own in ["conf/policy.toml", "log"] {
            world.denies(&flags, &["write", own], error);
        }
        world.denies(&flags, &["rename", "conf", "moved"], world.by_tier("EBUSY", "EACCES"));
        let binary = world.project.join("stockade");
        std::fs::copy(STOCKADE, &binary).unwrap();
        let mut command = world.bare(&binary);
        common::locks::pretend(world.host, &mut command);
        command.args([
            "run",
            "--report",
            "report",
            "--",
            "sh",
            "-c",
            "./stockade probe write report; ./stockade probe remove stockade",
        ]);
        // Another test's child may still hold the copy open for writing.
        let mut ran = None;
        common::eventually("the copy to be runnable", || {
            command.output().map(|it| ran = Some(Ran::from(it))).is_ok()
        });
        assert_eq!(
            ran.unwrap().stdout,
            format!(
                "stockade-probe: {error}\nstockade-probe: {}\n",
                world.by_tier("EBUSY", "EACCES")
            )
        );
    }
    let world = World::new();
    world.denies(&["--write", "~"], &["write", "../.config/stockade/next.toml"], "EROFS");
}

#[test]
fn a_link_left_by_one_run_does_not_widen_the_next() {
    for world in worlds() {
        world.file("../../outside/file", SECRET);
        world.file(".git/hooks/keep", "");
        world
            .sh(
                &[],
                &format!(
                    "ln -s {} data && ln -s .git/hooks hooks && ln -s {0}/file report",
                    world.outside.display()
                ),
            )
            .ok();
        for flag in ["--read", "--write", "--cwd"] {
            let ran = world.run(&[flag, "data"], &["true"]);
            ran.refused(125, "a link that a run could have made");
        }
        let ran = world.sh(&["--write", "hooks/keep"], "echo x > hooks/keep");
        assert!(ran.code == Some(2) && is_write_denial(&ran.stderr), "{ran:#?}");
        Ran::of(&mut world.stockade(&["run", "--report", "report", "true"]))
            .refused(125, "a link that a run could have made");
        assert_eq!(
            world.run(&["--read", text(&world.outside)], &["cat", "data/file"]).ok(),
            SECRET
        );
    }
}

#[test]
fn the_hosts_loopback_is_out_of_reach() {
    let (tcp, udp) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let [tcp, udp] = [tcp.local_addr(), udp.local_addr()].map(|it| it.unwrap().to_string());
    for world in worlds() {
        world.denies(&[], &["connect", &tcp], "ECONNREFUSED");
        world.denies(&[], &["udp", &udp], world.by_tier("ECONNREFUSED", "EACCES"));
        assert_eq!(world.probe(&["--net", "host"], &["connect", &tcp]), "ok");
        assert_eq!(
            world.probe(&["--host-port", tcp.split(':').nth(1).unwrap()], &["connect", &tcp]),
            "ok"
        );
    }
}

#[test]
fn the_hosts_unix_sockets_are_unreachable_and_the_sandboxs_own_work() {
    for world in worlds() {
        let name = format!("@{}", world.root.file_name().unwrap().display());
        let paths = [world.project.join("host.sock"), world.outside.join("host.sock")];
        let _listeners = paths.each_ref().map(|path| UnixListener::bind(path).unwrap());
        let _abstract =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name[1..]).unwrap()).unwrap();
        for flags in [&[][..], &["--net", "host"]] {
            world.denies(flags, &["connect", "./host.sock"], "EACCES");
            world.denies(flags, &["connect", text(&paths[1])], hidden(&world));
            let has_own_network = flags.is_empty() && world.has_namespaces();
            world.denies(
                flags,
                &["connect", &name],
                if has_own_network { "ECONNREFUSED" } else { "EPERM" },
            );
            for own in [format!("./own{}.sock", flags.len()), format!("{name}-own")] {
                assert_eq!(
                    world.probe(flags, &["serve", &own]),
                    "ok",
                    "{own} with {flags:?} on {:?}",
                    world.host
                );
            }
        }
        for path in paths.each_ref().map(|path| text(path)) {
            assert_eq!(world.probe(&["--socket-path", path], &["connect", path]), "ok");
        }
        assert_eq!(
            world.probe(&["--socket-path", text(&paths[1])], &["connect", "./host.sock"]),
            "EACCES"
        );
    }
}

#[test]
fn datagrams_do_not_reach_a_host_socket() {
    for world in worlds() {
        let _socket = UnixDatagram::bind(world.project.join("log.sock")).unwrap();
        world.denies(&[], &["datagram", "./log.sock"], "EACCES");
    }
}

#[test]
fn devices_are_there_only_when_granted() {
    for world in worlds() {
        world.file(
            "bare.toml",
            "extends = []\n[filesystem.optional]\nread = ['/usr', '/lib', '/lib64']\ndevices = ['/dev/null']\n",
        );
        world.denies(&["-p", "bare.toml"], &["write", "/dev/zero"], read_only(&world));
        assert_eq!(
            world.probe(&["-p", "bare.toml", "--device", "/dev/zero"], &["write", "/dev/zero"]),
            "ok"
        );
        // As root, the control would succeed on the host's own device.
        assert_eq!(world.probe(&[], &["touch", "/dev/zero"]), world.by_tier("EROFS", "EPERM"));
    }
}

#[test]
fn outside_processes_cannot_be_seen_or_signalled() {
    for world in worlds() {
        let mut decoy = world
            .bare(STOCKADE)
            .args(["probe", "idle"])
            .env("TOKEN", SECRET)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let pid = decoy.id().to_string();
        for action in ["signal", "renice"] {
            world.denies(&[], &[action, &pid], world.by_tier("ESRCH", "EPERM"));
        }
        for file in ["environ", "cmdline"] {
            world.denies(&[], &["read", &format!("/proc/{pid}/{file}")], hidden(&world));
        }
        drop(decoy.stdin.take());
        decoy.wait().unwrap();
        assert_eq!(world.sh(&[], "sleep 60 & kill $!; wait $!; echo $?").ok(), "143");
    }
}

#[test]
fn the_callers_secrets_and_descriptors_stay_outside() {
    for world in worlds() {
        let look = |flags: &[&str]| {
            Ran::of(
                world
                    .command(flags, &["sh", "-c", "env; cat /proc/*/environ /proc/*/cmdline; true"])
                    .0
                    .env("TOKEN", SECRET),
            )
        };
        assert!(look(&[]).ok().contains("HOME=") && !look(&[]).ok().contains(SECRET));
        assert!(look(&["--env", "TOKEN"]).ok().contains(SECRET));

        let inherited =
            rustix::io::fcntl_dupfd_cloexec(std::fs::File::open(&world.key).unwrap(), 200).unwrap();
        rustix::io::fcntl_setfd(&inherited, rustix::io::FdFlags::empty()).unwrap();
        world.denies(&[], &["descriptor", &inherited.as_raw_fd().to_string()], "EBADF");
    }
}

#[test]
fn nothing_outlives_the_run() {
    for world in worlds() {
        let lingers = |command: &mut std::process::Command| {
            let (input, mut lifeline) = std::io::pipe().unwrap();
            let mut child = command.stdin(input).stdout(Stdio::piped()).spawn().unwrap();
            command.stdin(Stdio::null());
            assert_eq!(
                BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap(),
                "stockade-probe: ok"
            );
            assert!(child.wait().unwrap().success());
            move || std::io::Write::write(&mut lifeline, b"").is_ok() && has_reader(&lifeline)
        };
        let mut confined =
            lingers(&mut world.command(&["--read", STOCKADE], &[STOCKADE, "probe", "linger"]).0);
        common::eventually("the background process to be gone", || !confined());
        assert!(lingers(world.bare(STOCKADE).args(["probe", "linger"]))());
    }
}

fn has_reader(pipe: &std::io::PipeWriter) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    poll(&mut [PollFd::new(pipe, PollFlags::empty())], Some(&Timespec::default())) == Ok(0)
}

#[test]
fn calls_off_the_list_are_refused_and_no_privilege_is_held() {
    for world in worlds() {
        for (call, error) in [
            ("ptrace", "ENOSYS"),
            ("keyctl", "ENOSYS"),
            ("clone3", "ENOSYS"),
            ("ioctl", "EPERM"),
            ("clone", "EPERM"),
        ] {
            world.denies(&[], &["syscall", call], error);
        }
        world.denies(&[], &["privilege"], "EPERM");
        assert_eq!(world.probe(&["--allow-syscall", "ptrace"], &["syscall", "ptrace"]), "ok");
        world.file("deny.toml", "[syscalls]\ndeny = ['uname', 'socket']\n");
        world.denies(&["-p", "deny.toml"], &["syscall", "uname"], "EPERM");
        world.denies(&["-p", "deny.toml"], &["serve", "./own.sock"], "EPERM");
    }
}

#[test]
fn root_is_confined_as_tightly_as_anyone() {
    let world = World::new();
    let status = world.run(&[], &["cat", "/proc/self/status"]);
    let sets: Vec<_> = status.ok().lines().filter(|line| line.starts_with("Cap")).collect();
    assert!(
        sets.len() == 5 && sets.iter().all(|line| line.ends_with("0000000000000000")),
        "{sets:?}"
    );
    // Each is only opened, so a broken wall would change nothing.
    for file in ["/proc/sys/kernel/core_pattern", "/proc/sys/kernel/pid_max"] {
        assert!(["EROFS", "EACCES"].contains(&&*world.probe(&[], &["write", file])), "{file}");
    }
    assert_eq!(world.probe(&[], &["read", "/proc/kpageflags"]), "EACCES");
    assert_eq!(world.probe(&[], &["read", "/etc/shadow"]), "ENOENT");
    if common::is_root() {
        world
            .sh(&[], "touch tool && chmod 755 tool && chmod 4755 tool")
            .failed_with("not permitted");
        world.set_up("chmod 4755 tool");
    }
    world.file("closed", SECRET);
    world.set_up("chmod 0 closed");
    assert_eq!(world.probe(&[], &["read", "closed"]), "EACCES");
}

#[test]
fn a_fork_loop_is_stopped() {
    for world in worlds() {
        let fork = |limit| {
            world.run(
                &["--read", STOCKADE, "--processes", limit],
                &[
                    "sh",
                    "-c",
                    "for i in 1 2 3 4 5 6 7 8 9; do sleep 30 & done; test $0 = 50 || wait",
                    limit,
                ],
            )
        };
        assert_eq!(fork("5").report["limit"], "processes", "{:?}", world.host);
        fork("50").ok();
    }
}

#[test]
fn a_nested_run_applies_its_policy_or_refuses() {
    for world in worlds() {
        world.file("inner/secret", SECRET);
        let ran = world.run(
            &["--read", STOCKADE],
            &[STOCKADE, "run", "-p", "strict", "--deny", "inner", "--", "cat", "inner/secret"],
        );
        assert_eq!(
            (&ran.report["status"], ran.code, &*ran.stdout),
            (&"exited".into(), Some(125), ""),
            "{ran:?}"
        );
        assert_eq!(world.run(&[], &["cat", "inner/secret"]).ok(), SECRET);
    }
}

#[test]
fn a_host_with_neither_wall_refuses_and_says_how_to_go_on() {
    let world = World::on(Host::Docker);
    let run = |flags: &[&str]| {
        let (mut command, report) = world.command(flags, &["echo", "ran"]);
        common::locks::pretend(Host::NoLandlock, &mut command);
        Ran::of(&mut command).with_report(&report)
    };
    let refused = run(&[]);
    for part in ["`files` guarantee", "no Landlock", "stockade doctor", "--without files"] {
        refused.refused(125, part);
    }
    let waived = run(&["--without", "files", "--without", "protect", "--without", "processes"]);
    assert_eq!(
        (waived.ok(), &waived.report["waived"]),
        ("ran", &serde_json::json!(["files", "protect", "processes"]))
    );
}
