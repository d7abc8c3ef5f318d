//! Random work has the same result staged as done directly.

use crate::staged::{Staged, tree};

/// Shell commands, each of which may fail, on few enough names that they often meet.
fn random_operations(random: &mut fastrand::Rng, count: usize) -> String {
    const NAMES: [&str; 8] = ["a", "b", "c", "a", "b", "'-x y%41'", "\"$odd\"", ".wh.a"];
    let mut script = String::from("odd=$(printf 'n\\n\\033\\377'); umask 022; exec 2>/dev/null\n");
    for _ in 0..count {
        let [p, q] = [(); 2].map(|()| {
            let depth = [1, 1, 2, 2, 3][random.usize(..5)];
            (0..depth).fold(".".to_owned(), |at, _| at + "/" + NAMES[random.usize(..NAMES.len())])
        });
        let word = random.u8(..4);
        let mode = ["0", "200", "300", "444", "555", "600", "755", "1777"][random.usize(..8)];
        script += &match random.u8(..16) {
            0 | 1 => format!("echo {word} > {p}"),
            2 => format!("echo {word} >> {p}"),
            3 => format!("truncate -s {word} {p}"),
            4 => format!("rm -f {p}"),
            5 | 6 => format!("mkdir -p {p}"),
            7 => format!("rm -rf {p}"),
            8 => format!("[ -d {p} ] || mv -fT {p} {q}"),
            // mv copies a real directory, which needs to read it and parts it from its hard links.
            9 => format!(
                "[ ! -h {p} ] && chmod -R u+rwX {p} && \
                 [ -z \"$(find {p} -type f -links +1)\" ] && mv -fT {p} {q}"
            ),
            10 => format!("chmod {mode} {p}"),
            11 => format!("ln -sfT {q} {p}"),
            12 => format!("[ -f {p} -a ! -h {p} ] && ln -fT {p} {q}"),
            13 => format!("rm -rf {p}; mkdir {p}; echo {word} > {p}/a"),
            14 => format!("rm -rf {p}; echo {word} > {p}"),
            _ => format!("chmod u+rwx {p}"),
        };
        script += "\n";
    }
    script + "true"
}

/// STOCKADE_TEST_SEEDS sets how many seeds are tried.
#[test]
fn random_operations_staged_and_applied_match_doing_them_directly() {
    let seeds = std::env::var("STOCKADE_TEST_SEEDS").map_or(12, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let (staged, direct) = (Staged::new("true"), Staged::new("true"));
        // A staged write to a real file does not reach its other names, so the start has none.
        let start = random_operations(&mut random, 50).replace("ln -fT", "cp -T");
        // Confined too, so that modes bind root in both. A directory that is closed on the host
        // would be protected, and one that is closed in the stage would not.
        let flags = ["--without", "protect"];
        for world in [&staged, &direct] {
            world.sh(&flags, &start).ok();
        }
        let before = tree(&staged.project);
        for _ in 0..3 {
            let script = random_operations(&mut random, 30);
            staged.stage_with(&flags, &script).ok();
            direct.sh(&flags, &script).ok();
        }
        let expected = tree(&direct.project);
        assert_ne!(expected, before, "seed {seed}");
        let changes = staged.diff();
        assert_eq!(tree(&staged.project), before, "seed {seed}");
        let mut one = changes.keys().filter(|path| path.is_ascii());
        if let Some(path) = one.nth(random.usize(..changes.len())) {
            staged.apply(&["--", path]);
        }
        staged.apply(&[]);
        assert_eq!(tree(&staged.project), expected, "seed {seed}");
        assert_eq!(staged.changed(), [""; 0], "seed {seed}");
    }
}
