//! Real clients trust the run's CA unasked.

use super::*;
use crate::common;
use crate::site;

impl Site {
    /// Requires that `script` succeeds, and that each of its requests had the secret.
    #[track_caller]
    fn sends_the_secret(&mut self, script: &str) {
        self.in_both_tiers(|site| {
            let ran = site.sh(WITH_SECRET, script);
            ran.ok();
            let basic =
                format!("Basic {}", site.world.set_up(&format!("printf me:{SECRET} | base64")));
            let keys = site.keys();
            assert!(
                keys.iter().any(|key| key.ends_with(SECRET) || *key == basic),
                "{keys:?} {ran:#?}"
            );
        });
    }
}

#[test]
fn python_with_strict_checks_and_a_program_with_no_variables() {
    let (_lab, mut site) = site!();
    site.sends_the_secret(
        "python3 -c 'import os, ssl, urllib.request as r
context = ssl.create_default_context(); context.verify_flags |= ssl.VERIFY_X509_STRICT
r.urlopen(r.Request(\"https://api.example.com\", headers={\"Authorization\": os.environ[\"TOKEN\"]}), context=context)'",
    );
    site.sends_the_secret("env -i curl -fsS -u me:$TOKEN https://api.example.com");
}

#[test]
fn node_and_npm() {
    let (_lab, mut site) = site!("npm");
    site.sends_the_secret("node -e 'fetch(\"https://api.example.com\", {headers: {authorization: process.env.TOKEN}})'");
    let listing = r#"{"name":"@a/b","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":{"version":"1.0.0"}}}"#;
    common::write(&site.world.outside.join("files/@a/b"), listing);
    site.sends_the_secret(
        "npm view @a/b version --no-update-notifier --registry https://api.example.com/files/ \
         --//api.example.com/files/:_authToken=$TOKEN",
    );
}

#[test]
fn pip() {
    let (_lab, mut site) = site!("pip3");
    common::write(
        &site.world.outside.join("files/a/index.html"),
        "<a href='a-1.0.tar.gz'>a-1.0.tar.gz</a>",
    );
    site.sends_the_secret("pip3 index versions a --disable-pip-version-check -i https://me:$TOKEN@api.example.com/files");
}

#[test]
fn java() {
    let (_lab, mut site) = site!("java", "javac");
    site.world.file(
        "Get.java",
        "class Get { public static void main(String[] none) throws Exception {
            var connection = java.net.URI.create(\"https://api.example.com\").toURL().openConnection();
            connection.setRequestProperty(\"Authorization\", System.getenv(\"TOKEN\"));
            connection.getInputStream().read(); } }",
    );
    site.world.set_up("javac Get.java");
    site.sends_the_secret("java Get");
}

#[test]
fn a_go_program() {
    let (_lab, mut site) = site!("git-lfs");
    site.world.set_up("git init -q");
    // It fails on the reply, which is not what it expects.
    site.sends_the_secret(
        "env -u GIT_SSL_CAINFO git -c lfs.storage=$HOME -c lfs.url=https://me:$TOKEN@api.example.com -c lfs.access=basic lfs locks; true",
    );
}

#[test]
fn cargo() {
    let (_lab, mut site) = site!();
    let files = site.world.outside.join("files");
    common::write(&files.join("config.json"), r#"{"dl":"https://api.example.com/"}"#);
    let listing = r#"{"name":"b","vers":"1.0.0","deps":[],"features":{},"cksum":"00"}"#;
    common::write(&files.join("1/b"), listing);
    site.world.file("src/lib.rs", "");
    site.world.file(
        "Cargo.toml",
        "package.name = 'a'\ndependencies.b = { version = '1', registry = 'own' }",
    );
    site.world.file(
        ".cargo/config.toml",
        "registries.own.index = 'sparse+https://api.example.com/files/'",
    );
    let toolchain = std::path::Path::new(env!("CARGO")).ancestors().nth(2).unwrap();
    let policy =
        ["--allow-http", "GET api.example.com/files/**", "--read", common::text(toolchain)];
    site.in_both_tiers(|site| {
        let ran =
            site.sh(&policy, &format!("PATH={}/bin cargo generate-lockfile", toolchain.display()));
        assert_eq!(
            ran.report["requests"][0]["url"], "https://api.example.com/files/1/b",
            "{ran:#?}"
        );
        ran.ok();
    });
}
