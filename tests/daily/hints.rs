//! What a run says when it fails leads to the fix.

use crate::common::{self, Ran, STOCKADE, TIERS, World, text};
use crate::needs;

#[test]
fn a_failure_tells_of_explain() {
    let world = World::new();
    assert!(world.sh(&[], "exit 3").stderr.contains("--explain"));
    assert_eq!(world.sh(&["--explain"], "exit 3").stderr + &world.sh(&[], "true").stderr, "");
}

#[test]
fn a_lock_that_git_needs_is_a_cause_and_one_that_it_does_without_is_not() {
    needs!("git");
    for world in TIERS.map(World::on) {
        world.set_up("git init -q; echo 1 > file; git add file; touch -d 2001-01-01 file");
        let ran = world.sh(&["--explain"], "git add file");
        assert!(ran.stderr.contains("-p git") && !ran.stderr.contains("harmless"), "{ran:#?}");
        assert_eq!(world.sh(&["--explain"], "git status -s").stderr, "");
    }
}

#[test]
fn one_flag_takes_one_line_and_caches_take_none() {
    for world in TIERS.map(World::on) {
        world.set_up("mkdir -p ~/out ~/.cache/tool; cd ~/.cache/tool; touch $(seq 20)");
        let script =
            "for i in $(seq 20); do cat ~/.cache/tool/$i; echo > ~/out/$i; done 2>/dev/null";
        let ran = world.sh(&["--explain"], script);
        assert_eq!(ran.stderr.lines().count(), 1, "{ran:#?}");
        assert!(
            ran.stderr.contains(&format!("--write {}/out (and 19 more", text(&world.home))),
            "{ran:#?}"
        );
    }
}

#[test]
fn a_virtual_environment_is_suggested_whole() {
    needs!("python3");
    for world in TIERS.map(World::on) {
        world.set_up("python3 -m venv --without-pip ~/envs/a");
        let (venv, python) = (world.home.join("envs/a"), world.home.join("envs/a/bin/python"));
        let argv = [text(&python), "-c", "import sys; print(sys.prefix)"];
        world.run(&[], &argv).refused(126, &format!("allow it with --read {}\n", text(&venv)));
        assert_eq!(world.run(&["--read", text(&venv)], &argv).ok(), text(&venv));
    }
}

#[test]
fn the_hosts_store_is_never_suggested_for_writing() {
    let world = World::new();
    world.file("../.cargo/registry/entry", "");
    let ran = world.sh(&["--explain"], "echo > ~/.cargo/registry/new");
    assert!(ran.stderr.contains("allow it with --home project"), "{ran:#?}");
}

#[test]
fn a_public_index_is_not_suggested_in_place_of_a_private_one() {
    let world = World::new();
    world.file("../.config/pip/pip.conf", "index-url = https://private.example.com/simple");
    let why = |flags: &[&str], host| {
        Ran::of(world.stockade(&["why"]).args(flags).args(["connect", host])).stdout
    };
    let hidden = ["--deny", "~/.config"];
    let answer = why(&hidden, "public.example.com");
    assert!(answer.contains("pip.conf is hidden") && !answer.contains("--allow-host"), "{answer}");
    assert!(why(&hidden, "private.example.com").contains("--allow-host"));
    assert!(why(&[], "public.example.com").contains("--allow-host"));
}

#[test]
fn stockade_inside_stockade_says_why_it_cannot_start() {
    for world in TIERS.map(World::on) {
        let ran = world.run(&["--read", STOCKADE], &[STOCKADE, "run", "--", "echo", "ran"]);
        ran.failed_with("cannot start inside another run");
        assert!(ran.code == Some(125) && !ran.stderr.contains("--without"), "{ran:#?}");
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_32_bit_program_is_named_as_the_cause() {
    needs!("gcc");
    // The filter that stands in for a container's would kill it first.
    let world = World::new();
    world.file("exit.s", ".globl _start\n_start: mov $1, %eax; xor %ebx, %ebx; int $0x80; hlt\n");
    world.set_up("gcc -m32 -nostdlib -static exit.s");
    // A kernel can be built without them, and then there is nothing to explain.
    if Ran::of(world.bare("sh").args(["-c", "./a.out"])).code == Some(0) {
        world.sh(&[], "./a.out; exit").failed_with("a 32-bit program was started");
    }
}

#[test]
fn a_server_on_the_hosts_loopback_is_named() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let (argv, port) =
        ([STOCKADE, "probe", "connect", &address.to_string()], address.port().to_string());
    for world in TIERS.map(World::on) {
        let ran = world.run(&["--explain", "--read", STOCKADE], &argv);
        assert!(ran.stderr.contains(&format!("--host-port {port}")), "{ran:#?}");
        world.run(&["--host-port", &port, "--read", STOCKADE], &argv).ok();
    }
}
