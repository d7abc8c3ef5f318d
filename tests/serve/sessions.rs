//! Several commands in one sandbox.

use crate::client::{says, serve, serve_as, sh};
use crate::common::{self, Host, STOCKADE, TIERS, World, eventually, locks, text};
use crate::needs;
use crate::processes::{all_end, descendants, inits};
use serde_json::{Value, json};

#[test]
fn a_session_shares_scratch_and_background_processes_until_it_is_closed() {
    for world in TIERS.map(World::on) {
        let (server, mut client) = serve(&world, &["--warm", "0"]);
        let session = client.session(json!({}));
        client.ok("sleep 600 >/dev/null 2>&1 & echo $! > ${TMPDIR:-/tmp}/pid", session.clone());
        let theirs = descendants(server.0.id());
        let hasty = json!({"session": session["session"], "timeout": "50ms"});
        assert_eq!(client.run("sleep 600", hasty)["exit_status"], 124);
        let probe = "kill -0 $(cat ${TMPDIR:-/tmp}/pid)";
        client.ok(probe, session.clone());
        let other = client.session(json!({}));
        says(&client.run(probe, other)["stderr"], "No such file");
        assert_eq!(client.call("session.close", session.clone())["result"]["closed"], true);
        all_end(&theirs);
        says(&client.call("run", sh("true", session))["error"]["message"], "no such session");
    }
}

/// `/proc/self/exe`, as the interpreter of a sandbox's first program, is stockade on the host's mount.
#[test]
fn a_script_cannot_reach_the_servers_own_program_by_naming_it_as_its_interpreter() {
    for (host, is_listed) in
        [(Host::Native, false), (Host::Native, true), (Host::NoLandlock, false)]
    {
        let world = World::on(host);
        world.set_up(&format!("cp {} decoy; chmod 755 decoy", STOCKADE));
        // A suite, so that stockade goes on to read the next one, which never ends.
        world.script("script", "#!/proc/self/exe test\n[[case]]\nname = 'a'\nprobe = ['env', 'A']\nexpect.denied = 'EPERM'");
        let mut command = world.bare(world.project.join("decoy"));
        locks::pretend(host, &mut command);
        let (_server, mut client) = serve_as(command.arg("serve"));
        let listed =
            ["./decoy", "./script", "/bin/sh", "/bin/sleep", "/bin/chmod", "/usr/bin/mkfifo"];
        let session =
            client.session(json!({"policy": {"exec": {"allow": is_listed.then_some(listed)}}}));
        client.ok(
            "mkfifo /tmp/suite; exec 3<>/tmp/suite; sleep 600 >/dev/null 2>&1 &",
            session.clone(),
        );
        let start = json!({"argv": ["./script", "/tmp/suite"], "session": session["session"]});
        if host == Host::Native && !is_listed {
            says(
                &client.call("run", start)["result"]["report"]["error"]["message"],
                "Permission denied",
            );
            continue;
        }
        client.send(1, "run", start);
        let change = "until for exe in /proc/[0-9]*/exe; do test $exe -ef decoy && break; done; \
            do sleep 0.01; done; chmod 777 $exe; chmod 777 /proc/self/fd/4 4<$exe";
        let result = client.run(change, json!({"session": session["session"], "timeout": "30s"}));
        says(&result["stderr"], "Operation not permitted");
        assert_eq!(world.set_up("stat -c %a decoy; chmod 777 decoy"), "755");
    }
}

#[test]
fn a_program_is_refused_in_a_session_as_it_is_outside_one() {
    for world in TIERS.map(World::on) {
        let hidden = world.script(world.home.join("tool"), "#!/bin/sh");
        world.file("plain", "");
        world.set_up(text(&hidden));
        let (_server, mut client) = serve(&world, &[]);
        let session = client.session(json!({}));
        for (program, status) in
            [(text(&hidden), 126), ("./plain", 126), ("/usr", 126), ("./no", 127), ("no", 127)]
        {
            let [within, alone] = [&session["session"], &Value::Null].map(|session| {
                let result =
                    &client.call("run", json!({"argv": [program], "session": session}))["result"];
                json!([
                    result["exit_status"],
                    result["report"]["error"]["kind"],
                    result["report"]["denials"]
                ])
            });
            assert!(within == alone && within[0] == status, "{program}: {within} {alone}");
        }
        client.ok("true", session);
    }
}

#[test]
fn a_session_shares_its_loopback() {
    needs!("python3", "bash");
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    let session = client.session(json!({}));
    let listens = "import socket, os, time; s = socket.create_server(('127.0.0.1', 4000))\n\
        os.write(1, b'up\\n'); time.sleep(600)";
    client.start(1, &format!("python3 -c \"{listens}\""), session.clone());
    let probe = "bash -c ': <>/dev/tcp/127.0.0.1/4000'";
    client.ok(probe, session);
    says(&client.run(probe, json!({}))["stderr"], "Connection refused");
}

#[test]
fn a_session_expires() {
    for world in TIERS.map(World::on) {
        let (server, mut client) = serve(&world, &["--warm", "0"]);
        let session = client.session(json!({"expiry": "500ms"}));
        // On a slow host it has expired already.
        assert_ne!(
            client.call("run", sh("sleep 600", session.clone()))["result"]["exit_status"],
            0
        );
        eventually("the session to go", || {
            client.call("run", sh("true", session.clone()))["error"]["code"] == -32602
        });
        eventually("its sandbox to be gone", || inits(server.0.id()).is_empty());
    }
}
