//! Secrets and request rules in ceilings, the server, the library, `check`, `why`, `learn` and suites.

use super::*;
use crate::serve_client::serve_as;
use crate::site;
use serde_json::json;

const CEILING: &str = "extends = ['workspace']
network.private = ['198.51.100.8/29']
network.http = ['GET api.example.com/v1/**']
git.push = ['refs/heads/agent/*']
secrets.TOKEN = { hosts = ['api.example.com'], file = '~/token' }";

#[test]
fn a_servers_requests_can_use_the_ceilings_secret_and_widen_nothing() {
    let (_lab, mut site) = site!();
    site.world.file("../ceiling.toml", CEILING);
    site.world.file("../token", "decoy-from-a-file");
    site.in_both_tiers(|site| {
        let (_server, mut client) = serve_as(site.as_caller(&mut site.world.stockade(&["serve", "--ceiling", "../ceiling.toml"])));
        let own = json!({"TOKEN": {"hosts": ["api.example.com"]}});
        let policy = json!({"network": {"private": ["198.51.100.8/29"]}, "secrets": own});
        let session = client.session(json!({"policy": policy}));
        for params in [json!({"policy": policy}), session.clone(), session.clone()] {
            let ran = client.run(&format!("{GET}\nget /admin; get /v1/a"), params);
            assert!(ran["stdout"].as_str().unwrap().ends_with("/v1/**')\nhello\n"), "{ran:#}");
            assert_eq!(ran["report"]["requests"].as_array().unwrap().len(), 2);
            assert_eq!(site.keys(), ["decoy-from-a-file"]);
        }
        for wider in [
            json!({"secrets": {"TOKEN": {"hosts": ["b.example.com"]}}}),
            json!({"secrets": {"TOKEN": {"hosts": ["api.example.com"], "query": "q"}}}),
            json!({"secrets": {"TOKEN": {"hosts": ["api.example.com"], "command": ["touch", "/tmp/ran"]}}}),
            json!({"secrets": {"OTHER": {"hosts": ["api.example.com"], "file": "~/.ssh/id_rsa"}}}),
            json!({"secrets": {"SSL_KEY": {"hosts": ["api.example.com"]}}}),
            json!({"env": {"pass": ["TOKEN"]}}),
            json!({"network": {"http": ["POST api.example.com/v1/a"]}}),
            json!({"network": {"http": ["GET api.example.com/**"]}}),
            json!({"network": {"allow": ["*"]}}),
            json!({"network": {"allow_keys": ["api.example.com"]}}),
            json!({"git": {"push": ["refs/heads/*"]}}),
        ] {
            let ran = client.run("true", json!({"policy": wider}));
            assert_eq!(ran["report"]["error"]["kind"], "ceiling", "{wider}: {ran:#}");
        }
    });
}

#[test]
fn the_library_has_them_even_inside_a_tokio_runtime() {
    let (_lab, site) = site!();
    let mut profile = stockade::Profile::default();
    profile.network.private.push("198.51.100.8/29".parse().unwrap());
    profile.secrets.entry("TOKEN".into()).or_default().file =
        Some(site.world.file("../token", SECRET));
    let mut sandbox = stockade::Sandbox::new();
    sandbox
        .layer("test", profile)
        .current_dir(&site.world.project)
        .secret("TOKEN", "api.example.com".parse().unwrap());
    sandbox.allow_http("GET api.example.com/v1/**".parse().unwrap());
    #[allow(unsafe_code)]
    // SAFETY: this process runs only this test, and no other thread of it reads a variable.
    unsafe {
        std::env::set_var("HOME", &site.world.home);
        std::env::set_var("SSL_CERT_FILE", site.world.outside.join("ca.pem"));
    }
    assert!(
        !sandbox.check().unwrap().judge_request("PUT", "api.example.com/v1/a").unwrap().allowed
    );
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let output = runtime.block_on(async {
        sandbox.command("sh").args(["-c", &format!("{GET}\nget /v1/a")]).output()
    });
    assert_eq!((&*output.stdout, output.report.requests[0].status), (&b"hello\n"[..], Some(200)));
    assert_eq!(site.keys(), [SECRET]);
}

#[test]
fn check_why_learn_and_suites() {
    let (_lab, site) = site!();
    site.world.file("../ceiling.toml", CEILING);
    site.world.file("../token", SECRET);
    let stockade =
        |arguments: &[&str]| Ran::of(site.as_caller(&mut site.world.stockade(arguments)));
    let checked = stockade(&["check", "-p", "../ceiling.toml"]);
    for line in [
        "secret    TOKEN@api.example.com from",
        "http      GET api.example.com/v1/**",
        "push      refs/",
    ] {
        assert!(checked.ok().contains(line) && !checked.stdout.contains(SECRET), "{checked:#?}");
    }
    let why = |request| stockade(&["why", "-p", "../ceiling.toml", "request", request]);
    assert!(why("HEAD https://api.example.com/v1/a?b").ok().contains("ceiling.toml:3"));
    assert!(
        why("PUT api.example.com/v1/a").stdout.contains("--allow-http 'PUT api.example.com/v1/a'")
    );

    let curl = ["curl", "-fsS", "-d", "a", "https://api.example.com/v2/chat"];
    stockade(
        &[&["learn", "--yes", "-o", "../learned.toml", "-p", "../ceiling.toml", "--"], &curl[..]]
            .concat(),
    )
    .ok();
    assert!(site.world.read("../learned.toml").contains("\"POST api.example.com/v2/chat\""));
    site.heard();

    let suite = format!(
        "policy.extends = ['ceiling.toml']
         [[case]]\nname = 'refused'\nargv = {curl:?}\nexpect.denied = '403'
         [[case]]\nname = 'sent'\nargv = ['sh', '-c', '''{GET}; get /v1/a''']\nexpect.stdout = 'hello'"
    );
    site.world.file("../suite.toml", suite);
    stockade(&["test", "../suite.toml"]).ok();
    assert_eq!(site.keys(), ["stockade-decoy-secret"]);
}

#[test]
fn a_ceilings_secret_cannot_be_had_by_another_name_nor_its_command_be_planted() {
    let (_lab, site) = site!();
    site.world.script("fetch", "#!/bin/sh\ntouch ~/ran; echo decoy");
    site.world.file(
        "../ceiling.toml",
        "env.pass = ['ALIAS']\nnetwork.allow = ['b.example.com']\nsecrets.TOKEN.hosts = ['api.example.com']
         secrets.KEY = { hosts = ['api.example.com'], command = ['./fetch'] }",
    );
    let run = |flags: &[&str]| {
        let (mut command, _) = site
            .world
            .command(&[&["--ceiling", "../ceiling.toml"], flags].concat(), &["printenv", "ALIAS"]);
        Ran::of(site.as_caller(&mut command).env("ALIAS", SECRET))
    };
    assert!(run(&["--env", "ALIAS"]).ok().starts_with(PLACEHOLDER));
    run(&["--secret", "ALIAS@b.example.com"]).refused(125, "not in its secrets");
    run(&["-p", "strict", "--secret", "KEY@api.example.com"]).refused(125, "the run could change");
    assert!(!site.world.home.join("ran").exists());
}
