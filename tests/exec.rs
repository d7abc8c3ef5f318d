//! `[exec].allow`, pins, and the digests that are remembered.
#![cfg(target_os = "linux")]

mod common;

use common::{Host, Ran, TIERS, World, text};
use std::path::{Path, PathBuf};

const DENIED: &str = "Permission denied";

fn allowing<'a>(programs: &[&'a str]) -> Vec<&'a str> {
    programs.iter().flat_map(|program| ["--allow-exec", program]).collect()
}

fn digest_of(world: &World, path: &str) -> String {
    world.set_up(&format!("sha256sum {path}"))[..64].to_owned()
}

fn loader(world: &World) -> String {
    world.set_up("ldd /bin/echo | grep -o '/[^ ]*/ld-[^ ]*' | head -n 1")
}

#[test]
fn only_listed_programs_start() {
    for world in TIERS.map(World::on) {
        let shell = allowing(&["/bin/sh"]);
        world.run(&shell, &["/bin/echo", "ran"]).refused(126, "--allow-exec");
        world.sh(&shell, "/bin/echo ran").failed_with(DENIED);
        assert_eq!(world.sh(&allowing(&["/bin/sh", "/bin/echo"]), "/bin/echo ran").ok(), "ran");
    }
}

#[test]
fn an_empty_list_allows_nothing() {
    let world = World::new();
    world.file("none.toml", "[exec]\nallow = []");
    world.run(&["-p", "./none.toml"], &["true"]).refused(126, "exec.allow");
    world.run(&allowing(&["true"]), &["true"]).refused(125, "not by bare names");
}

#[test]
fn a_copy_link_or_rename_does_not_start() {
    let tools = allowing(&["/bin/sh", "/bin/cp", "/bin/ln", "/bin/mv", "/bin/mkdir"]);
    for script in [
        "cp /bin/echo copy && ./copy ran",
        "cp /bin/echo ${TMPDIR:-/tmp}/echo && ${TMPDIR:-/tmp}/echo ran",
        "mkdir bin && cp /bin/echo bin/sh && bin/sh ran",
        "ln -s /bin/echo sh && ./sh ran",
        "ln echo hard && ./hard ran",
        "mv echo sh && ./sh ran",
    ] {
        for host in TIERS {
            let [listed, unlisted] = [World::on(host), World::on(host)];
            [&listed, &unlisted].iter().for_each(|world| _ = world.set_up("cp /bin/echo ."));
            listed.sh(&tools, script).failed_with(DENIED);
            assert_eq!(unlisted.sh(&[], script).ok(), "ran");
        }
    }
}

#[test]
fn a_listed_program_cannot_be_replaced() {
    let tools = allowing(&["/bin/sh", "/bin/cp", "/bin/mv", "/bin/ln", "bin/tool"]);
    for script in [
        "cp /bin/echo bin/tool",
        "cp /bin/echo new && mv -f new bin/tool",
        "mv bin old && cp -r old bin && cp /bin/echo bin/tool",
        "ln bin/tool alias && cp /bin/echo alias",
    ] {
        for world in TIERS.map(World::on) {
            world.set_up("mkdir bin; cp /bin/true bin/tool");
            world.sh(&tools, script).failed_with("bin");
            assert_eq!(world.run(&tools, &["bin/tool", "ran"]).ok(), "");
            assert_eq!(world.sh(&[], &format!("{script} && bin/tool ran")).ok(), "ran");
        }
    }
}

#[test]
fn the_loader_does_not_start_a_program() {
    for world in TIERS.map(World::on) {
        let (loader, shell) = (loader(&world), allowing(&["/bin/sh", "/bin/cp"]));
        let direct = format!("{loader} /bin/echo ran");
        world.sh(&shell, &direct).failed_with("failed to map segment");
        world.run(&shell, &[&loader, "/bin/echo"]).refused(126, "exec.allow");
        let copied = format!("cp {loader} loader && ./loader /bin/echo ran");
        world.sh(&shell, &copied).failed_with(DENIED);
        assert_eq!(world.sh(&[], &format!("{direct} && {copied}")).ok(), "ran\nran");
    }
}

#[test]
fn a_program_in_memory_does_not_start() {
    needs!("python3");
    let program = r#"
import os, sys
fd = os.memfd_create("echo", int(sys.argv[1]))
os.write(fd, open("/bin/echo", "rb").read())
os.execve(fd, ["echo", "ran"], {})
"#;
    for world in TIERS.map(World::on) {
        let python = world.set_up("command -v python3");
        let run = |flags: &[&str], kind| world.run(flags, &["python3", "-c", program, kind]);
        run(&allowing(&[&python]), "0").failed_with("Function not implemented");
        // MFD_NOEXEC_SEAL, which kernels before 6.3 do not know.
        let sealed = run(&allowing(&[&python]), "8");
        sealed.failed_with(if sealed.stderr.contains("Errno 22") { "Invalid" } else { DENIED });
        assert_eq!(run(&[], "0").ok(), "ran");
    }
}

#[test]
fn interpreter_lines_are_followed() {
    for world in TIERS.map(World::on) {
        for line in ["/bin/sh", "/bin/sh -e", "/usr/bin/env sh", "/usr/bin/env -S A=b sh -e"] {
            world.script("script", format!("#!{line}\necho ran; /bin/true"));
            let ran = world.run(&allowing(&["./script"]), &["./script"]);
            ran.failed_with(DENIED);
            assert_eq!(ran.stdout, "ran\n");
            world.run(&allowing(&["./script", "/bin/true"]), &["./script"]).ok();
        }
    }
}

#[test]
fn check_points_out_an_interpreter() {
    let world = World::new();
    world.script("script", "#!/bin/sh\n");
    let warns = |program| {
        let ran = Ran::of(&mut world.stockade(&["check", "--allow-exec", program]));
        format!("{}{}", ran.ok(), ran.stderr).contains("allows any code, within the other walls")
    };
    assert_eq!(["/bin/sh", "./script", "/bin/echo"].map(warns), [true, true, false]);
}

#[test]
fn a_program_runs_only_with_its_digest() {
    for world in TIERS.map(World::on) {
        world.script("script", "#!/bin/sh\necho \"$1\"");
        for program in ["/bin/echo", "./script"] {
            let digest = digest_of(&world, program);
            let ran = world.run(&["--sha256", &digest], &[program, "ran"]);
            assert_eq!(
                (ran.ok(), &ran.report["program"]["sha256"]),
                ("ran", &digest.clone().into())
            );
            let ran = world.run(&["--sha256", &"0".repeat(64)], &[program, "ran"]);
            ran.refused(126, &digest);
            assert_eq!(ran.report["error"]["kind"], "digest_mismatch");
        }
    }
}

#[test]
fn a_pinned_script_keeps_its_name_and_cannot_change_itself() {
    let world = World::new();
    world.script("tool", "#!/bin/sh\nbasename $0; echo >> ./tool; echo >> $0");
    let digest = digest_of(&world, "tool");
    let ran = world.run(&["--sha256", &digest], &["./tool"]);
    ran.failed_with("Read-only file system");
    assert_eq!((&*ran.stdout, digest_of(&world, "tool")), ("tool\n", digest.clone()));
    world.run(&[], &["./tool"]).ok();
    assert_ne!(digest_of(&world, "tool"), digest);
}

#[test]
fn pin_prints_a_profile_that_holds_for_programs_started_later() {
    for world in TIERS.map(World::on) {
        world.script("a tool", "#!/bin/sh\necho ran");
        let fragment = Ran::of(&mut world.stockade(&["pin", "sh", "./a tool"])).ok().to_owned();
        assert!(fragment.contains(&format!("sha256:{}", digest_of(&world, "/bin/sh"))));
        world.file("pins.toml", fragment);
        assert_eq!(world.sh(&["-p", "./pins.toml"], "'./a tool'").ok(), "ran");
        world.set_up("echo >> 'a tool'");
        world.sh(&["-p", "./pins.toml"], "'./a tool'").refused(126, "pins.toml");
        Ran::of(&mut world.stockade(&["pin", "no-such-program"])).refused(127, "not found");
    }
}

/// A program large enough for its digest to be remembered, which it has been.
struct Remembered {
    world: World,
    dir: tempfile::TempDir,
    program: PathBuf,
    digest: String,
    entry: PathBuf,
}

impl Remembered {
    fn on(host: Host) -> Self {
        // Nothing on a tmpfs is remembered, and /tmp is often one.
        let (world, dir) = (World::with_no_cache(host), tempfile::tempdir_in("/var/tmp").unwrap());
        let program = dir.path().canonicalize().unwrap().join("large");
        world.set_up(&format!(
            "(echo '#!/bin/sh\necho first; exit'; head -c 1M /dev/zero) > {program:?}; chmod +x {program:?}"
        ));
        let first_entry =
            || Some(world.home.join(".cache/stockade").read_dir().ok()?.next()?.ok()?.path());
        // Nor is a file that was written a moment ago.
        common::eventually("the digest to be remembered", || {
            Ran::of(&mut world.stockade(&["pin", text(&program)])).ok();
            first_entry().is_some()
        });
        let (digest, entry) = (digest_of(&world, text(&program)), first_entry().unwrap());
        Self { world, dir, program, digest, entry }
    }

    fn run(&self, digest: &str) -> Ran {
        let flags = ["--read", text(self.dir.path()), "--sha256", digest];
        self.world.run(&flags, &[text(&self.program)])
    }
}

#[test]
fn an_unchanged_program_is_not_hashed_again() {
    let it = Remembered::on(Host::Native);
    assert_eq!(it.run(&it.digest).ok(), "first");
    // Only a launch that did not read the program could believe this.
    let other = "1".repeat(64);
    common::write(&it.entry, it.world.read(&it.entry).replace(&it.digest, &other));
    assert_eq!(it.run(&other).ok(), "first");
}

#[test]
fn a_change_in_place_with_the_same_size_and_time_is_seen() {
    let it = Remembered::on(Host::Native);
    let stamp = |path: &Path| path.metadata().map(|it| (it.len(), it.modified().unwrap())).unwrap();
    let before = stamp(&it.program);
    let file = std::fs::File::options().write(true).open(&it.program).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, b"other", 15).unwrap();
    file.set_modified(before.1).unwrap();
    assert_eq!(stamp(&it.program), before);
    it.run(&it.digest).refused(126, "but --sha256 pins");
}

#[test]
fn a_run_cannot_write_what_is_remembered() {
    for it in TIERS.map(Remembered::on) {
        let (world, before) = (&it.world, it.world.read(&it.entry));
        for grant in ["~/.cache", "~/.cache/stockade", text(&it.entry)] {
            let error = if world.host == Host::Native { "Read-only file system" } else { DENIED };
            world.sh(&["--write", grant], &format!("echo > {:?}", it.entry)).failed_with(error);
        }
        let cache = ["--write", "~/.cache"];
        world.sh(&cache, "mv ~/.cache/stockade ~/.cache/old").failed_with("cannot move");
        world.sh(&cache, "echo > ~/.cache/other").ok();
        assert_eq!(world.read(&it.entry), before);
    }
}
