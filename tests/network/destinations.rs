//! Which names, addresses and ports a rule opens, and what is said of the rest.

use crate::common::{Host, TIERS};
use crate::lab;
use crate::lab::*;
use serde_json::json;
use std::net::UdpSocket;
use std::sync::atomic::Ordering::SeqCst;

#[test]
fn names_and_wildcards_open_what_they_say_and_no_other_query_leaves() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    let allowed = "example.com:80 EXAMPLE.com.:80 a.example.org:80 a.b.example.org:80";
    let others = "a.example.com:80 example.org:80 bad-example.org:80";
    assert_eq!(unconfined(&greetings(others)), [SERVER; 3].join(" "));
    assert!(lab.take_queries().contains(&"example.org".into()));
    for way in WAYS {
        let policy = "--allow-host example.com --allow-host *.example.org";
        let ran = reach(way, policy, others);
        assert_eq!(ran.ok(), [either(way, "EAI_NONAME", "403"); 3].join(" "));
        assert_eq!(lab.take_queries(), [""; 0]);
        assert_eq!(reach(way, policy, allowed).ok(), [SERVER; 4].join(" "));
        assert!(!lab.take_queries().is_empty());
    }
}

#[test]
fn ports_are_80_and_443_unless_named() {
    let lab = lab!();
    [80, 443, 7000, 7001].into_iter().for_each(|port| _ = serve(lab.listen(port), greet));
    let targets = "example.com:80 example.com:443 example.com:7000 example.com:7001";
    for way in WAYS {
        let (yes, no) = (SERVER, refusal(way));
        for (ports, expected) in [
            ("", [yes, yes, no, no]),
            (":7000", [no, no, yes, no]),
            (":443-7000", [no, yes, yes, no]),
            (":*", [yes; 4]),
        ] {
            let ran = reach(way, &format!("--allow-host example.com{ports}"), targets);
            assert_eq!(ran.ok(), expected.join(" "), "{way:?} {ports}");
        }
    }
}

#[test]
fn addresses_and_ranges_open_what_they_say() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    let targets = "198.51.100.10:80 [::ffff:198.51.100.10]:80 198.51.100.11:80 [2001:db8::10]:80";
    for way in HOSTS.map(|host| (host, "direct")).into_iter().chain([(Host::Docker, "proxied")]) {
        let no = refusal(way);
        for (rule, expected) in [
            (SERVER, [SERVER, SERVER, no, no]),
            ("198.51.100.8/29:80", [SERVER, SERVER, "198.51.100.11", no]),
            ("[2001:db8::/64]:80", [no, no, no, "2001:db8::10"]),
            // A name does not open the address that it has.
            ("example.com", [no; 4]),
        ] {
            let ran = reach(way, &format!("--allow-host {rule}"), targets);
            assert_eq!(ran.ok(), expected.join(" "), "{way:?} {rule}");
        }
    }
}

#[test]
fn a_name_is_reached_at_whichever_of_its_addresses_answers() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    serve(lab.far(|| std::net::TcpListener::bind((SERVER, 443)).unwrap()), greet);
    lab.name("six.example.com", &["2001:db8::10"]);
    lab.name("both.example.com", &["2001:db8::10 198.51.100.11 198.51.100.10"]);
    for way in WAYS {
        let ran =
            reach(way, "--allow-host *.example.com", "six.example.com:80 both.example.com:443");
        assert_eq!(ran.ok(), format!("2001:db8::10 {SERVER}"));
    }
}

#[test]
fn with_no_rule_nothing_is_reached() {
    let lab = lab!();
    let accepted = serve(lab.listen(80), greet);
    let targets = "198.51.100.10:80 [2001:db8::10]:80 example.com:80";
    for (host, no_name) in HOSTS.into_iter().zip(["EAI_NONAME", "EAI_OTHER", "EAI_OTHER"]) {
        let ran = reach((host, "direct"), "", targets);
        assert_eq!(ran.ok(), format!("ENETUNREACH ENETUNREACH {no_name}"));
    }
    assert_eq!((accepted.load(SeqCst), lab.take_queries().len()), (0, 0));
    assert_eq!(unconfined(&greetings(targets)), format!("{SERVER} 2001:db8::10 {SERVER}"));
}

#[test]
fn datagrams_and_fast_open_do_not_leave_even_for_an_allowed_address() {
    let lab = lab!();
    let accepted = serve(lab.listen(80), greet);
    let server = lab.far(|| UdpSocket::bind((SERVER, 80)).unwrap());
    let send = |text| {
        format!(
            "to, udp = ('{SERVER}', 80), lambda: socket.socket(type=socket.SOCK_DGRAM)
print(outcome(lambda: udp().sendto(b'{text}', to)), outcome(lambda: udp().connect(to)),
      outcome(lambda: socket.socket().sendto(b'{text}', socket.MSG_FASTOPEN, to)))"
        )
    };
    let errors = ["ENETUNREACH ENETUNREACH ENETUNREACH", "ENETUNREACH ENETUNREACH ENOTSUP"];
    for (host, errors) in TIERS.into_iter().zip(errors) {
        let ran = python((host, "direct"), &format!("--allow-host {SERVER}"), &send("inside"));
        assert_eq!(ran.ok(), errors);
    }
    assert_eq!(accepted.load(SeqCst), 0);
    assert_eq!(unconfined(&send("control")), "7 None 7");
    assert_eq!(server.recv(&mut [0; 16]).unwrap(), "control".len());
}

#[test]
fn a_denial_is_told_once_and_its_hint_works() {
    let lab = lab!();
    [80, 7000].into_iter().for_each(|port| _ = serve(lab.listen(port), greet));
    let policy = "--allow-host example.com";
    for way in [DIRECT, (Host::Docker, "proxied")] {
        for target in ["example.org:80", "example.com:7000", "10.9.0.10:80", "[2001:db8::10]:7000"]
        {
            let ran = reach(way, policy, &[target; 3].join(" "));
            let [denied] = &ran.report["denials"].as_array().unwrap()[..] else {
                panic!("{ran:#?}")
            };
            assert_eq!(denied["operation"], "connect");
            let hint = denied["hint"].as_str().unwrap();
            assert!(ran.stderr.lines().count() == 1 && ran.stderr.contains(hint), "{ran:#?}");
            let hint = shlex::split(hint).unwrap().join(" ");
            let ran = reach(way, &format!("{policy} {hint}"), target);
            assert!(
                ran.ok().parse::<std::net::IpAddr>().is_ok() && ran.stderr.is_empty(),
                "{ran:#?}"
            );
        }
    }
}

#[test]
fn connections_are_listed_with_their_bytes() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    let code = "
for target, size in ('a.example.com:80', 10), ('a.example.com:80', 70000), ('b.example.com:80', 0):
    stream = connect(target)
    stream.sendall(b'x' * size)
    stream.shutdown(socket.SHUT_WR)
    rest(stream)";
    let greeting = SERVER.len() + 1;
    let expected = json!([
        {"target": "a.example.com:80", "count": 2, "bytes_sent": 70_010, "bytes_received": 70_010 + 2 * greeting},
        {"target": "b.example.com:80", "count": 1, "bytes_sent": 0, "bytes_received": greeting},
    ]);
    for way in WAYS {
        let ran = python(way, "--allow-host *.example.com", code);
        assert_eq!((ran.ok(), &ran.report["connections"]), ("", &expected));
    }
}

#[test]
fn the_limit_caps_the_connections_that_are_made() {
    let lab = lab!();
    let accepted = serve(lab.listen(80), greet);
    for way in WAYS {
        let world = world(way.0);
        world.file("cap.toml", "[limits]\nconnections = 2");
        let targets = "example.com:443 example.com:80 example.com:80 example.com:80";
        let code = program(way.1, &format!("{}; exit(1)", greetings(targets)));
        let ran =
            world.run(&flags("--allow-host example.com -p ./cap.toml"), &["python3", "-c", &code]);
        // The first finds nobody listening, and does not count.
        let (closed, capped) = (either(way, "ECONNREFUSED", "502"), refusal(way));
        assert_eq!(ran.stdout, format!("{closed} {SERVER} {SERVER} {capped}\n"));
        assert_eq!((&ran.report["limit"], accepted.swap(0, SeqCst)), (&json!("connections"), 2));
        assert!(denial(&ran, "example.com:80", "rule").contains("cap.toml"));
    }
}

#[test]
fn the_gateway_starts_no_thread_until_it_is_used() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    let threads = |policy, code: &str| {
        let world = world(Host::Native);
        let paused = Paused::start(&world, policy, &program("direct", &format!("{code}\npause()")));
        let threads = paused.supervisor("Threads:");
        paused.finish().ok();
        threads
    };
    let plain = threads("", "");
    assert_eq!(threads("--allow-host example.com --publish 7000", ""), plain);
    assert!(threads("--allow-host example.com", "stream = connect('example.com:80')") > plain);
}
