//! Init, the reaper and the zygote are forked from a caller that may have threads, so they must
//! never allocate. This program's allocator counts each call that is made in another process.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use stockade::{Command, Pool, Sandbox, Status, Stdio};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
/// The test's own process, and a counter in memory that its children share.
static WATCH: OnceLock<(u32, &AtomicU64)> = OnceLock::new();

fn count() {
    if let Some((own, calls)) = WATCH.get()
        && std::process::id() != *own
    {
        calls.fetch_add(1, SeqCst);
    }
}

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count();
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count();
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn watch() -> &'static AtomicU64 {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping is zeroed and aligned, and this one is never unmapped.
    let calls = unsafe {
        let page = libc::mmap(std::ptr::null_mut(), 8, access, flags, -1, 0);
        assert_ne!(page, libc::MAP_FAILED);
        AtomicU64::from_ptr(page.cast())
    };
    WATCH.set((std::process::id(), calls)).unwrap();
    calls
}

fn allocate_in_a_child() {
    // SAFETY: glibc's fork leaves its allocator usable, and the child does nothing else.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop(std::hint::black_box(Box::new(1)));
            libc::_exit(0);
        }
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
}

fn succeeds(command: &mut Command) {
    let output = command.output();
    assert!(output.report.success(), "{output:#?}");
}

/// Takes init, the reaper and the zygote down each of their paths.
fn use_every_feature(has_namespaces: bool) {
    let mut sandbox = Sandbox::new();
    sandbox.memory(1 << 30).protect("link").allow_host("example.com".parse().unwrap());
    sandbox.rules().syscalls.deny.push("getpgid".into());
    let script = r#"mkdir -p "${TMPDIR:-/tmp}/a/b/c/d"; sleep 0.1 & exit"#;
    succeeds(sandbox.command("sh").args(["-c", script]));
    succeeds(sandbox.clone().explain(true).command("true").stdin(Stdio::bytes("input")));

    let (_, digest) = sandbox.check().unwrap().pin("./script".as_ref()).unwrap();
    succeeds(sandbox.command("./script").sha256(digest));
    assert_eq!(sandbox.command("./link").output().report.status, Status::Refused);

    let flags = rustix::pty::OpenptFlags::RDWR | rustix::pty::OpenptFlags::NOCTTY;
    let master = rustix::pty::openpt(flags).unwrap();
    rustix::pty::unlockpt(&master).unwrap();
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags).unwrap();
    succeeds(sandbox.command("test").args(["-t", "1"]).stdout(terminal));

    let mut brief = Sandbox::new();
    brief.timeout(Duration::from_millis(100));
    assert_eq!(brief.command("sh").args(["-c", "sleep 9 & wait"]).status().exit_status(), 124);

    let pool = Pool::new(2).unwrap();
    sandbox.pool(&pool).warm_up(2).unwrap();
    for _ in 0..4 {
        succeeds(&mut sandbox.command("true"));
    }
    let session = sandbox.session(Duration::MAX).unwrap();
    let child = session.command("sleep").arg("9").spawn().unwrap();
    succeeds(&mut session.command("true"));
    child.kill();
    assert_eq!(child.wait().signal, Some(libc::SIGKILL));

    let staged = Sandbox::new().stage("../stage").command("touch").arg("new").status();
    assert_eq!(staged.success(), has_namespaces, "{staged:#?}");
}

#[test]
fn no_process_that_stockade_forks_allocates() {
    let tree = "echo '#!/bin/sh' > script; chmod +x script; touch file; ln -s file link";
    common::in_own_process("no_process_that", tree, |has_namespaces| {
        let calls = watch();
        use_every_feature(has_namespaces);
        assert_eq!(calls.load(SeqCst), 0);
        allocate_in_a_child();
        assert_eq!(calls.load(SeqCst), 2);
    });
}
