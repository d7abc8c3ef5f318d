//! Where a secret goes, where it does not, and where it comes from.

use super::*;
use crate::site;
use serde_json::json;

#[test]
fn the_server_gets_the_value_and_the_run_only_a_placeholder() {
    let (_lab, mut site) = site!();
    site.in_both_tiers(|site| {
        let policy =
            [WITH_SECRET, &["--env", "TOKEN", "--env", "ALIAS", "--audit", "../log"]].concat();
        let script = "env; get /v1/a?q=1 --http1.1; get /v1/a --http2 -d $TOKEN";
        let ran = site.sh_with(&policy, script, &[("ALIAS", &format!("Bearer {SECRET}"))]);
        assert!(ran.ok().contains(&format!("ALIAS=Bearer {PLACEHOLDER}")), "{ran:#?}");
        let heard = site.heard();
        assert_eq!([&heard[0]["version"], &heard[1]["version"]], ["1.1", "2.0"]);
        assert!(heard.iter().all(|it| it["headers"]["authorization"] == SECRET));
        assert!(heard[1]["body"].as_str().unwrap().starts_with(PLACEHOLDER));
        let listed = json!({"method": "GET", "url": "https://api.example.com/v1/a", "status": 200,
            "refused": false, "secrets": ["TOKEN"], "count": 1});
        assert_eq!(ran.report["requests"][0], listed);
        assert!(ran.report["connections"][0]["bytes_received"].as_u64() > Some(500));
        let log = site.world.read("../log");
        assert!(log.contains("https://api.example.com/v1/a") && !log.contains(SECRET));
    });
}

#[test]
fn it_goes_to_its_own_hosts_over_tls_and_nowhere_else() {
    let (_lab, mut site) = site!();
    let policy =
        [WITH_SECRET, &["--allow-http", "GET b.example.com", "--allow-host", "c.example.com"]]
            .concat();
    let curl = "curl -sS -H \"Authorization: $TOKEN\"";
    site.in_both_tiers(|site| {
        site.refuses(&policy, &format!("{curl} https://b.example.com/"), "is not for this host");
        site.refuses(&policy, &format!("{curl} http://api.example.com/"), "only over TLS");
        site.refuses(&policy, "get / -H 'A: stockade_placeholder_OTHER_1'", "for no secret");
        site.refuses(&policy, "get / -X TRACE", "never sent");
        for version in ["--http1.1", "--http2"] {
            site.refuses(
                &policy,
                &format!("get / {version} -H 'Host: c.example.com'"),
                "another host",
            );
        }
        for url in ["https://c.example.com/", "https://a@api.example.com/"] {
            site.refuses(
                &policy,
                &format!("get / --http1.1 --request-target {url}"),
                "another host",
            );
        }
        // Another name in the TLS hello, on a connection to the secret's host.
        let ran = site
            .sh(&policy, &format!("{curl} --connect-to ::api.example.com: https://c.example.com/"));
        ran.failed_with("the TLS server name is \"c.example.com\"");
        // That host is only relayed, with its own certificate, which the run still trusts.
        let ran = site.sh(&policy, &format!("{curl} -v https://c.example.com/"));
        assert!(ran.ok() == "hello" && ran.stderr.contains("issuer: CN=authority"), "{ran:#?}");
        assert!(matches!(&site.keys()[..], [key] if key.starts_with(PLACEHOLDER)));
    });
}

#[test]
fn a_server_that_the_caller_does_not_trust_gets_nothing() {
    let (_lab, site) = site!();
    site.world.set_up("cp ../../outside/ca.pem .");
    let policy = [WITH_SECRET, &["--env", "SSL_CERT_FILE=ca.pem"]].concat();
    let ran = site.sh_with(&policy, "get / -k", &[("SSL_CERT_FILE", "")]);
    assert!(
        ran.ok().contains("could not be verified") && ran.report["requests"][0]["status"] == 502
    );
    let ran =
        site.sh(&["--secret", "TOKEN@example.org"], "curl -s -H \"A: $TOKEN\" https://example.org");
    assert!(ran.ok().contains("not valid for name"), "{ran:#?}");
    assert_eq!(site.keys(), [""; 0]);
    assert_eq!(site.sh(&policy, "get /").ok(), "hello");
}

#[test]
fn basic_authentication_and_a_named_query_key() {
    let (_lab, site) = site!();
    let ran = site.sh(
        WITH_SECRET,
        "curl -sS https://me:$TOKEN@api.example.com/echo; printf me:$TOKEN | base64 -w0",
    );
    let (echoed, sent) = ran.ok().split_once('\n').unwrap();
    assert!(echoed.starts_with(&format!("Basic {sent} me:{PLACEHOLDER}")), "{ran:#?}");
    assert_eq!(
        site.keys(),
        [format!("Basic {}", site.world.set_up(&format!("printf me:{SECRET} | base64")))]
    );

    let script = "curl -sS \"https://api.example.com/echo?q=see+$TOKEN&key=$TOKEN\"";
    site.refuses(WITH_SECRET, script, "the query key that its `query` names");
    site.world.file("../p.toml", "[secrets.TOKEN]\nhosts = ['api.example.com']\nquery = 'key'");
    let ran = site.sh_with(&["-p", "../p.toml"], script, &[("TOKEN", "decoy/+&=4f9a")]);
    assert_eq!(
        site.heard_at("/url"),
        [format!("/echo?q=see+{}&key=decoy%2F%2B%26%3D4f9a", ran.ok())]
    );
}

#[test]
fn a_reply_that_quotes_it_has_the_placeholder() {
    let (_lab, site) = site!();
    for version in ["--http1.1", "--http2"] {
        let script = format!(
            "for path in echo echo/gzip echo/deflate slowly; do get /$path {version} --compressed; done
             get /echo {version} -I | tr -d '\\r' | sed -n 's/^x-echo: //p'; get /large {version}"
        );
        let ran = site.sh(WITH_SECRET, &script);
        let first = ran.ok().lines().next().unwrap();
        assert!(
            first.starts_with(PLACEHOLDER) && ran.stdout == format!("{first}\n").repeat(100_005)
        );
        assert_eq!(site.keys(), [SECRET; 6]);
    }
    let ran =
        site.sh(WITH_SECRET, "get /part -r 0-8; get /part -r 9-; get /part -r 99- -w %{http_code}");
    assert_eq!(ran.ok(), format!("<{}>416", &PLACEHOLDER[..SECRET.len()]));
    site.heard();
    assert!(site.sh(WITH_SECRET, "get /echo/br --compressed").ok().contains("its reply is in br"));
    assert_eq!(site.heard_at("/headers/accept-encoding"), ["gzip"]);
}

#[test]
fn a_file_is_hidden_and_is_read_again() {
    let (_lab, mut site) = site!();
    site.world.file(
        "../p.toml",
        "[secrets.TOKEN]\nhosts = ['api.example.com']\nfile = 'token'\nrefresh = '1ms'",
    );
    site.in_both_tiers(|site| {
        site.world.file("token", format!("\u{feff}{SECRET} \r\n"));
        let script =
            "get /; until [ -e renewed ]; do sleep 0.01; done; rm renewed; get /; cat token";
        let ran = std::thread::scope(|scope| {
            let run =
                scope.spawn(|| site.sh_with(&["-p", "../p.toml"], script, &[("TOKEN", "other")]));
            crate::common::eventually("a request", || {
                site.world.read("../../outside/heard").contains(SECRET)
            });
            site.world.set_up("echo second-decoy > token; touch renewed");
            run.join().unwrap()
        });
        ran.failed_with("token: Permission denied");
        assert_eq!(site.keys(), [SECRET, "second-decoy"]);
    });
    site.world.set_up("rm token");
    site.sh(&["-p", "../p.toml"], "get /").refused(125, "No such file");
    site.world.set_up("ln -s ../.ssh/id_rsa token");
    site.sh(&["-p", "../p.toml"], "get /").refused(125, "a link that a run could have made");
}

#[test]
fn a_command_is_run_again_after_a_refusal_and_never_from_where_the_run_can_write() {
    let (_lab, site) = site!();
    let profile = |command: &str| {
        site.world.file(
            "../p.toml",
            format!("[secrets.KEY]\nhosts = ['api.example.com']\ncommand = {command}"),
        );
        ["-p", "../p.toml"]
    };
    let counter = "#!/bin/sh\necho >> ~/count; echo decoy-$(wc -l < ~/count)";
    site.world.script("../fetch", counter);
    site.sh(&profile("['~/fetch']"), "TOKEN=$KEY; get /; get /expired; sleep 1.1; get /; get /")
        .ok();
    assert_eq!(site.keys(), ["decoy-1", "decoy-1", "decoy-2", "decoy-2"]);

    let own = site.world.script("fetch", counter);
    let path = format!("{}:/usr/bin:/bin", own.parent().unwrap().display());
    for (command, cause) in [
        ("['./fetch']", "the run could change"),
        ("['sh', 'fetch']", "the run could change"),
        ("['fetch']", "no directory of PATH that the run cannot write"),
        ("['false']", "exit status: 1"),
        ("['true']", "is empty"),
        ("['printf', 'decoy\\r\\nHost: other']", "a line break"),
        ("['yes']", "over 16 KiB"),
    ] {
        site.sh_with(&profile(command), "true", &[("PATH", &path)]).refused(125, cause);
    }
    assert_eq!(site.world.read("../count"), "\n\n");
}

#[test]
fn a_value_that_cannot_be_kept_from_the_run_is_a_refusal() {
    let (_lab, site) = site!();
    site.sh(&["--secret", "UNSET@api.example.com"], "true").refused(125, "$UNSET is not set");
    site.sh_with(WITH_SECRET, "true", &[("TOKEN", "decoy\nHost: a")]).refused(125, "a line break");
    site.sh(&["--secret", "TOKEN@*"], "true").refused(125, "must name its hosts");
    site.sh(&["--secret", &format!("TOKEN={SECRET}")], "true").refused(125, "NAME@HOST");
    site.sh(&[WITH_SECRET, &["--net", "host"]].concat(), "true").refused(125, "needs the gateway");
    let audited = [WITH_SECRET, &["--audit", "../log"]].concat();
    site.sh(&audited, &format!("echo {SECRET}")).refused(125, "an argument has the real value");
    assert!(!site.world.read("../log").contains(SECRET));
}

#[test]
fn an_agent_has_a_placeholder_for_its_key() {
    let (_lab, site) = site!();
    for scheme in ["https", "http"] {
        let url = format!("{scheme}://api.example.com");
        let env = [("ANTHROPIC_API_KEY", SECRET), ("ANTHROPIC_BASE_URL", &url)];
        let script = "env; curl -sS -H \"x-api-key: $ANTHROPIC_API_KEY\" $ANTHROPIC_BASE_URL";
        site.sh_with(&["-p", "claude"], script, &env).ok();
        assert_eq!(site.heard_at("/headers/x-api-key"), [SECRET]);
    }
    let env = [("ANTHROPIC_API_KEY", "passed-decoy")];
    let ran = site.sh_with(
        &["-p", "claude", "--env", "ANTHROPIC_API_KEY"],
        "echo $ANTHROPIC_API_KEY",
        &env,
    );
    assert_eq!(ran.ok(), "passed-decoy");
    assert_eq!(site.sh(&["-p", "claude"], "echo $ANTHROPIC_API_KEY $JAVA_TOOL_OPTIONS").ok(), "");
}
