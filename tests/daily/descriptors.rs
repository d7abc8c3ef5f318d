//! Descriptors beyond the standard three.

use crate::common::{self, Ran, SECRET, STOCKADE, TIERS, World};
use crate::needs;

fn in_bash(world: &World, script: &str) -> Ran {
    let mut command = world.bare("bash");
    common::locks::pretend(world.host, &mut command);
    Ran::of(command.args(["-c", &format!("S() {{ {STOCKADE} run \"$@\"; }}; {script}")]))
}

#[test]
fn those_that_the_arguments_name_are_passed() {
    for world in TIERS.map(World::on) {
        assert_eq!(in_bash(&world, "S -- paste <(seq 2) <(echo a)").ok(), "1\ta\n2\t");
        assert_eq!(
            in_bash(&world, "S -- wc -l --files0-from=<(printf /dev/null)").ok(),
            "0 /dev/null"
        );
        assert_eq!(
            in_bash(&world, "seq 50000 | S -- tee >(wc -l >&2) 2>&1 >/dev/null | cat").code,
            Some(0)
        );
        assert_eq!(
            in_bash(&world, "{ seq 50000 | S -- tee >(wc -l >&3) >/dev/null; } 3>&1 | cat").ok(),
            "50000"
        );
    }
}

#[test]
fn others_need_keep_fd() {
    for world in TIERS.map(World::on) {
        let ran = in_bash(&world, "S -- sh -c 'cat <&5' 5< ~/.ssh/id_rsa");
        assert!(ran.stderr.contains("Bad file descriptor"), "{ran:#?}");
        assert_eq!(in_bash(&world, "S -- cat /dev/fd/5 5< ~/.ssh/id_rsa").stdout, "");
        assert_eq!(
            in_bash(&world, "S --keep-fd 5 -- sh -c 'cat <&5' 5< ~/.ssh/id_rsa").ok(),
            SECRET
        );
        let script = "S --keep-fd 3 --keep-fd 4 --keep-fd 9 -- sh -c 'cat <&9 >&3; cat <&4 >&3' 3>> ~/log 4<<< b 9<<< a; cat ~/log";
        assert_eq!(in_bash(&world, script).ok(), "a\nb");
    }
}

#[test]
fn one_that_is_kept_gives_no_more_than_its_bytes() {
    for world in TIERS.map(World::on) {
        in_bash(&world, "S --keep-fd 5 -- true 5< ~")
            .refused(125, "descriptor 5: a directory would");
        in_bash(&world, "S --keep-fd 5 -- true").refused(125, "--keep-fd 5");
        let script = "chmod 644 ~/.ssh/id_rsa; S --keep-fd 5 -- sh -c 'chmod 0 /dev/fd/5; echo > /dev/fd/5' 5< ~/.ssh/id_rsa";
        let ran = in_bash(&world, script);
        assert!(
            ran.stderr.contains("not permitted") && ran.stderr.contains("Permission denied"),
            "{ran:#?}"
        );
        assert_eq!(
            world.set_up("stat -c %a ~/.ssh/id_rsa; cat ~/.ssh/id_rsa"),
            format!("644\n{SECRET}")
        );
    }
}

#[test]
fn make_shares_its_jobserver() {
    needs!("make");
    for world in TIERS.map(World::on) {
        world.file("Makefile", format!("all:\n\t+@{STOCKADE} run -- make -s -f inner\n"));
        // Each job waits for the other, so both must run at once.
        let job = "\ttouch $@; timeout 20 sh -c 'until test -e a -a -e b; do sleep 0.01; done'; echo $(KEY)\n";
        world.file("inner", format!("all: a b\na b:\n{job}"));
        let ran = in_bash(&world, &format!("make -s -j3 KEY={SECRET}"));
        assert_eq!((ran.ok(), &*ran.stderr), ("", ""));
    }
}
