//! Real clients, unchanged, against real servers.

use crate::common::{Host, Ran, TIERS, World};
use crate::lab;
use crate::lab::{Lab, denial, flags};

/// A world whose workspace is also what the servers serve.
fn site(lab: &Lab) -> World {
    let world = World::new();
    world.file("page", "hello\n");
    lab.serve_web(&world, &world.project);
    world
}

/// Requires that `script` prints `hello` when its host is allowed, and says `error` when it is not.
#[track_caller]
fn works_only_if_allowed(world: &World, script: &str, error: &str) {
    let refused = world.sh(&flags("--allow-host other.example.com"), script);
    refused.failed_with(error);
    assert!(refused.stderr.contains("--allow-host www.example.com"), "{refused:#?}");
    let ran = world.sh(&flags("--allow-host www.example.com"), script);
    assert_eq!(ran.ok(), "hello");
    assert_eq!(ran.report["connections"][0]["target"], "www.example.com:443");
    assert_eq!(ran.report["denials"], serde_json::json!([]));
}

/// The same in both tiers. Without namespaces, the proxy says 403.
#[track_caller]
fn works_in_both_tiers(world: &mut World, script: &str, no_such_name: &str) {
    for (host, error) in TIERS.into_iter().zip([no_such_name, "403"]) {
        world.host = host;
        works_only_if_allowed(world, script, error);
    }
}

#[test]
fn curl() {
    let lab = lab!("curl", "openssl");
    let mut world = site(&lab);
    let script = "curl -fsS --cacert ca.pem https://www.example.com/page";
    works_in_both_tiers(&mut world, script, "Could not resolve host");
    for host in lab::HOSTS {
        world.host = host;
        let script = "curl -sS http://www.example.com/page http://other.example.com/page";
        let ran = world.sh(&flags("--allow-host www.example.com"), script);
        let second =
            if host == Host::Native { "" } else { "stockade denied other.example.com:80\n" };
        assert_eq!(ran.stdout, format!("hello\n{second}"), "{ran:#?}");
    }
}

#[test]
fn a_client_that_ignores_the_proxy() {
    let lab = lab!("curl", "openssl");
    let mut world = site(&lab);
    for host in lab::HOSTS {
        world.host = host;
        let script = "curl -fsS --noproxy '*' --cacert ca.pem https://www.example.com/page";
        works_only_if_allowed(&world, script, "Could not resolve host");
    }
}

#[test]
fn python() {
    let lab = lab!("openssl");
    let script = "SSL_CERT_FILE=ca.pem python3 -c 'from urllib.request import urlopen
print(urlopen(\"https://www.example.com/page\").read().decode())'";
    works_in_both_tiers(&mut site(&lab), script, "Name or service not known");
}

#[test]
fn node_fetch() {
    let lab = lab!("node", "openssl");
    let script = "NODE_EXTRA_CA_CERTS=ca.pem node -e '
        fetch(\"https://www.example.com/page\").then(it => it.text()).then(console.log)'";
    works_only_if_allowed(&site(&lab), script, "ENOTFOUND");
}

#[test]
fn java() {
    let lab = lab!("java", "javac", "keytool", "openssl");
    let mut world = site(&lab);
    let source = "class Get { public static void main(String[] url) throws Exception {
        java.net.URI.create(url[0]).toURL().openStream().transferTo(System.out); } }";
    world.file("Get.java", source);
    world.set_up("javac Get.java");
    world.set_up("keytool -importcert -noprompt -file ca.pem -keystore trust -storepass decoy1");
    let java = "java -Djavax.net.ssl.trustStore=trust -Djavax.net.ssl.trustStorePassword=decoy1";
    let get = "Get https://www.example.com/page";
    works_only_if_allowed(&world, &format!("{java} {get}"), "UnknownHostException");
    // Java does not read the proxy variables.
    world.host = Host::Docker;
    let proxy = "-Dhttps.proxyHost=127.77.0.1 -Dhttps.proxyPort=3128";
    works_only_if_allowed(&world, &format!("{java} {proxy} {get}"), "403");
}

#[test]
fn git() {
    let lab = lab!("git", "openssl");
    let mut world = site(&lab);
    world.set_up(
        "git init -q --bare served && export GIT_DIR=served GIT_WORK_TREE=. && git add page
         git -c user.name=test -c user.email=test@example.com commit -qm page
         git update-server-info",
    );
    let script = "export GIT_SSL_CAINFO=$PWD/ca.pem && cd $(mktemp -d) &&
        git clone -q https://www.example.com/served . && cat page";
    works_in_both_tiers(&mut world, script, "Could not resolve host");
}

#[test]
fn pip_installs_a_package() {
    let lab = lab!("pip3", "openssl");
    let mut world = site(&lab);
    world.file("wheel/demo.py", "print('hello')");
    for (name, text) in [
        ("METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1\n"),
        ("WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
        ("RECORD", ""),
    ] {
        world.file(format!("wheel/demo-1.dist-info/{name}"), text);
    }
    world.set_up(
        "mkdir -p simple/demo && cd wheel
         python3 -m zipfile -c ../simple/demo/demo-1-py3-none-any.whl *",
    );
    let script = "to=$(mktemp -d) && pip3 install -q --disable-pip-version-check --retries 1 \
        --cert ca.pem -i https://www.example.com/simple -t $to demo && python3 $to/demo.py";
    works_in_both_tiers(&mut world, script, "Name or service not known");
}

#[test]
fn npm_installs_a_package() {
    let lab = lab!("npm", "tar", "openssl");
    let mut world = site(&lab);
    let dist = serde_json::json!({"tarball": "https://www.example.com/demo.tgz"});
    let version = serde_json::json!({"name": "demo", "version": "1.0.0", "dist": dist});
    let index = serde_json::json!({"name": "demo", "versions": {"1.0.0": version}});
    world.file("demo", index.to_string());
    world.file("package/package.json", version.to_string());
    world.set_up("cp page package && tar czf demo.tgz package");
    let script = "ca=$PWD/ca.pem && cd $(mktemp -d) && npm install --prefix . --no-audit \
        --no-update-notifier --fetch-retries 0 --cafile $ca --registry https://www.example.com \
        demo >&2 && cat node_modules/demo/page";
    works_in_both_tiers(&mut world, script, "ENOTFOUND");
}

#[test]
fn a_tls_server_name_must_be_the_allowed_name() {
    let lab = lab!("curl", "openssl");
    let mut world = site(&lab);
    let fetch = |name| {
        format!("curl -fsS --cacert ca.pem --connect-to ::www.example.com: https://{name}/page")
    };
    assert_eq!(world.set_up(&fetch("other.example.com")), "hello");
    for host in TIERS {
        world.host = host;
        let run = |name| -> Ran { world.sh(&flags("--allow-host www.example.com"), &fetch(name)) };
        assert_eq!(run("WWW.example.com").ok(), "hello");
        let ran = run("other.example.com");
        ran.failed_with("reset by peer");
        let rule = denial(&ran, "www.example.com:443", "rule");
        assert_eq!(rule, "the TLS server name is \"other.example.com\"");
        assert_eq!(ran.report["connections"][0]["bytes_sent"], 0);
    }
}
