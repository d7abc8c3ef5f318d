//! The process that holds the secrets, and those that must not.
#![allow(unsafe_code)]

use super::*;
use crate::common::eventually;
use crate::site;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

/// A run that has printed a line after `script`, and waits for its input to end.
fn paused(site: &Site, policy: &[&str], script: &str) -> Child {
    let (mut command, _) = site.command(policy, &format!("{script}\necho; cat; get / -f"));
    let mut run = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut line = String::new();
    BufReader::new(run.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "\n");
    run
}

fn status(pid: i32, key: &str) -> String {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    status.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default().trim().into()
}

fn expect_to_end(inspector: i32) {
    eventually("the inspector to end", || !status(inspector, "State:").starts_with(['R', 'S']));
}

fn descendants(pid: i32) -> Vec<i32> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let lists =
        threads.map(|it| std::fs::read_to_string(it.path().join("children")).unwrap_or_default());
    let children =
        Vec::from_iter(String::from_iter(lists).split_whitespace().map(|it| it.parse().unwrap()));
    children.iter().flat_map(|&child| descendants(child)).chain(children.clone()).collect()
}

fn named(run: &Child, name: &str) -> i32 {
    descendants(run.id() as i32)
        .into_iter()
        .find(|&pid| status(pid, "Name:").starts_with(name))
        .unwrap()
}

fn has_in_memory(pid: i32, text: &str) -> bool {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    maps.lines().filter(|line| line.contains(" rw")).any(|line| {
        let bounds = Vec::from_iter(
            line.split([' ', '-']).take(2).map(|it| usize::from_str_radix(it, 16).unwrap()),
        );
        let mut bytes = vec![0u8; bounds[1] - bounds[0]];
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let remote = libc::iovec { iov_base: bounds[0] as *mut _, iov_len: bytes.len() };
        // SAFETY: only `bytes` is written.
        assert!(unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) } > 0);
        // Freeing overwrites the start of a block.
        memchr::memmem::find(&bytes, &text.as_bytes()[text.len() - 10..]).is_some()
    })
}

#[test]
fn a_secret_is_in_the_confined_inspector_and_not_in_init() {
    let (_lab, mut site) = site!();
    site.world.file("../token", "decoy-from-a-file-71c3");
    site.world
        .file("../p.toml", "secrets.FILED = { hosts = ['api.example.com'], file = '~/token' }");
    site.in_both_tiers(|site| {
        let run = paused(site, &[WITH_SECRET, &["-p", "../p.toml", "--env", "TOKEN"]].concat(), "");
        let (inspector, init) = (named(&run, "stockade-insp"), named(&run, "stockade-init"));
        assert!(has_in_memory(inspector, SECRET) && !has_in_memory(init, SECRET));
        assert!(
            has_in_memory(inspector, "a-file-71c3")
                && !has_in_memory(run.id() as i32, "a-file-71c3")
        );
        assert_eq!([status(inspector, "Seccomp:"), status(inspector, "NoNewPrivs:")], ["2", "1"]);
        assert_eq!(status(inspector, "CapPrm:"), "0".repeat(16));
        assert!(run.wait_with_output().unwrap().status.success());
        expect_to_end(inspector);

        let mut control = paused(site, &["--allow-http", "GET api.example.com"], "");
        let inspector = named(&control, "stockade-insp");
        // Init is a copy of this process.
        assert!(has_in_memory(control.id() as i32, SECRET));
        control.kill().and_then(|()| control.wait()).unwrap();
        expect_to_end(inspector);
    });
}

#[test]
fn the_ca_is_new_in_each_run_is_limited_to_its_hosts_and_has_no_key_on_disk() {
    let (_lab, mut site) = site!();
    site.in_both_tiers(|site| {
        let script = "openssl x509 -text -in $NODE_EXTRA_CA_CERTS; grep -rl PRIVATE ${SSL_CERT_FILE%/*}; true";
        let [first, second] = [(); 2].map(|()| site.sh(WITH_SECRET, script).ok().to_owned());
        let text = Vec::from_iter(first.split_whitespace()).join(" ");
        assert!(text.contains("critical Permitted: DNS:api.example.com Excluded: IP:0.0.0.0/0.0.0.0"), "{first}");
        assert!(first != second && first.ends_with("-----END CERTIFICATE-----"));
    });
}

#[test]
fn without_its_inspector_a_run_reaches_nothing_and_fails() {
    let (_lab, site) = site!();
    let run = paused(&site, WITH_SECRET, "");
    stockade_jail::sys::kill(named(&run, "stockade-insp"), libc::SIGKILL).unwrap();
    let ran = Ran::from(run.wait_with_output().unwrap());
    assert!(ran.code != Some(0) && ran.stderr.contains("the inspector ended"), "{ran:#?}");
    assert_eq!(site.keys(), [""; 0]);
}

#[test]
fn malformed_slow_and_huge_traffic_costs_bounded_memory() {
    let (_lab, site) = site!();
    site.world.file(
        "abuse.py",
        "import os, random, socket
random.seed(19)
held = []
for start in [b'GET / HTTP/1.1\\r\\nA: ', b'\\x16\\x03\\x01', b'', b'POST / HTTP/1.1\\r\\nTransfer-Encoding: chunked\\r\\n\\r\\n'] * 15:
    held.append(socket.create_connection(('api.example.com', 80)))
    try:
        held[-1].sendall(start + random.choice([b'a' * 2000000, b'a' * 60000, random.randbytes(9000)]))
    except OSError:
        pass
os.system('''curl -sS https://api.example.com/bomb | wc -c > inflated
    head -c 64M /dev/zero | curl -sS -T - https://api.example.com/ > /dev/null''')",
    );
    let run = paused(&site, WITH_SECRET, "python3 abuse.py");
    let peak: u64 =
        status(named(&run, "stockade-insp"), "VmHWM:").trim_end_matches(" kB").parse().unwrap();
    assert!(peak < 40 << 10, "{peak} kB");
    assert_eq!(site.world.read("inflated").trim(), (64 << 20).to_string());
    assert!(run.wait_with_output().unwrap().status.success());
}
