//! Ways into each parser of stockade's own. `scripts/fuzz` drives them with libFuzzer, and the test
//! here with seeded mutations. An input that was ever found to fail is kept among the seeds.

use std::sync::{Arc, LazyLock};
use stockade_gateway::{Gateway, proxy, tls};
use stockade_policy::profile::{Host, HostRule, Profile, RequestRule, parse_toml};

#[derive(Debug)]
pub struct Target {
    pub name: &'static str,
    /// Parses the input, and panics if what comes of it is inconsistent.
    pub accepts: fn(&[u8]) -> bool,
    pub seeds: &'static [&'static [u8]],
}

pub const TARGETS: &[Target] = &[
    Target {
        name: "profile",
        accepts: profile,
        seeds: &[
            include_bytes!("../crates/policy/profiles/strict.toml"),
            b"without=['files']\n[network]\nallow=['*.example.com:1-9']\nprivate=['::1']\n[limits]\ncpu='1h2m'\nmemory='1.5G'\noutput='5%'",
        ],
    },
    Target {
        name: "suite",
        accepts: |input| str::from_utf8(input).is_ok_and(|text| crate::suite::cases::parse("suite".as_ref(), text).is_ok()),
        seeds: &[b"files.a=''\n[[case]]\nname='a'\nprobe=['read','a']\npolicy.extends=['p.toml']\nexpect.denied='EPERM'"],
    },
    Target { name: "host", accepts: host, seeds: &[b"*.Example.com.:80-90", b"[::ffff:10.0.0.0/104]:*", b"192.0.2.1:443"] },
    Target {
        name: "request",
        accepts: |input| crate::serve::messages::parse(input).is_ok(),
        seeds: &[br#"{"jsonrpc":"2.0","id":1,"method":"run","params":{"argv":["a"],"stdin":{"base64":""},"policy":{"limits":{"timeout":1}}}}"#],
    },
    Target {
        name: "proxy",
        accepts: from_the_network,
        seeds: &[
            b"CONNECT example.com:443 HTTP/1.1\r\n\r\n",
            b"GET http://example.com/a?b HTTP/1.1\r\nA: b\r\n\r\n",
            b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x07example\x03com\0\0\x01\0\x01",
            b"\x16\x03\x01\0\x39\x01\0\0\x35\x03\x03aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa\0\0\x02\x13\x01\x01\0\0\x0a\0\0\0\x06\0\x04\0\0\x01a",
        ],
    },
    Target { name: "reftable", accepts: |input| stockade_policy::git::reftable::parse(input).is_some(), seeds: &[include_bytes!("fuzz/table.ref")] },
    Target { name: "settings", accepts: settings, seeds: &[b"_auth=S", b"u = 'https://a:b@example.com/t/123456789/c'\nr = { token = \"S\" }\n"] },
    Target { name: "git-config", accepts: git_config, seeds: &[b"[core]\n\tbare = true\n", b"[remote \"a\\\"\"]\nurl = \"a;\\\n b\" # c\n[core]pager=x"] },
    Target { name: "rule", accepts: rule, seeds: &[b"GET,put *.example.com:1-9/v1/**/a%2fb/*;c", b"* https://[::1]/@a%2Fb"] },
    #[cfg(target_os = "linux")]
    Target { name: "push", accepts: stockade_inspector::fuzz::push, seeds: &[include_bytes!("fuzz/push.request")] },
    #[cfg(target_os = "linux")]
    Target { name: "websocket", accepts: stockade_inspector::fuzz::websocket, seeds: &[b"\x01\x05decoy\x89\x00\x80\x7e\0\x05-4f9a\x82\x81abcde"] },
    #[cfg(target_os = "linux")]
    Target { name: "body", accepts: stockade_inspector::fuzz::text, seeds: &[b"\x02KEY='decoy-4f9a'\n", b"u: https://a:b@c/ ghp_0123456789abcdefghijABCDEFGHIJ012345"] },
];

fn rule(input: &[u8]) -> bool {
    let Some(rule) = str::from_utf8(input).ok().and_then(|it| it.parse::<RequestRule>().ok())
    else {
        return false;
    };
    assert_eq!(rule.to_string().parse(), Ok(rule.clone()));
    rule.is_within(&rule);
    true
}

fn settings(input: &[u8]) -> bool {
    let redacted = stockade_policy::project::redacted(input);
    redacted.inspect(|it| assert!(it.len() < input.len())).is_some()
}

fn git_config(input: &[u8]) -> bool {
    let harmless = |text: &[u8]| stockade_policy::git::harmless_config(text.into(), |_| false);
    let once = harmless(input);
    assert_eq!(harmless(&once), once);
    once == input
}

fn profile(input: &[u8]) -> bool {
    let Ok(Ok(profile)) = str::from_utf8(input).map(|text| parse_toml::<Profile>("profile", text))
    else {
        return false;
    };
    for (limit, value) in profile.limits.values(u64::MAX) {
        drop(limit.spell(value));
    }
    let written = toml::to_string(&profile).expect("a profile can be written");
    assert_eq!(parse_toml("written", &written), Ok(profile));
    true
}

fn host(input: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(input) else { return false };
    if let Ok((host, port)) = Host::with_port(text, 443) {
        // What a denial offers as its hint allows what was denied.
        assert!(
            format!("{host}:{port}").parse::<HostRule>().is_ok_and(|rule| rule.allows(&host, port))
        );
    }
    let Ok(rule) = text.parse::<HostRule>() else { return false };
    assert!(
        rule.to_string()
            .parse::<HostRule>()
            .is_ok_and(|again| again == rule && again.is_within([&rule].into_iter()))
    );
    true
}

/// All that a command can send to the supervisor.
fn from_the_network(input: &[u8]) -> bool {
    static GATEWAY: LazyLock<Arc<Gateway>> = LazyLock::new(|| {
        let mut sandbox = crate::Sandbox::new();
        sandbox.allow_host("example.com".parse().expect("a host")).rules().extends =
            Some(Vec::new());
        Gateway::new(
            sandbox.resolve().expect("an empty policy").into(),
            stockade_policy::journal::Journal::new(None).into(),
            None,
            None,
        )
    });
    let is_request = matches!(proxy::Request::parse(input), Ok(Some(_)));
    is_request
        | matches!(tls::classify(input), tls::Opening::Hello(_))
        | GATEWAY.answer(input).is_some()
}

#[test]
fn mutated_seeds_are_accepted_or_refused_without_a_panic() {
    let mut random = fastrand::Rng::with_seed(5);
    for target in TARGETS {
        assert!((target.accepts)(target.seeds[0]), "{}", target.name);
        let mut mutate = || {
            let mut input = random.choice(target.seeds).unwrap().to_vec();
            let (at, from) = (random.usize(..input.len()), random.usize(..input.len()));
            let patch = [
                vec![],
                vec![random.u8(..)],
                input[from..].iter().copied().take(random.usize(..9)).collect(),
            ];
            input.splice(at..at + random.usize(..2), random.choice(patch).unwrap());
            input
        };
        let accepted = (0..2000).filter(|_| (target.accepts)(&mutate())).count();
        assert!((1..2000).contains(&accepted), "{}: {accepted}", target.name);
    }
}
