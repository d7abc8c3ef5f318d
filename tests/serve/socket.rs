//! Serving several clients on a Unix socket.

use crate::client::{Client, WAITS, listen, says, sh};
use crate::common::{Ran, World, is_root, text};
use crate::processes::{all_end, descendants};
use serde_json::json;
use std::fs::{self, Permissions};
use std::io::Read;
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;

#[test]
fn a_client_of_the_socket_takes_only_its_own_runs_with_it() {
    let world = World::new();
    let socket = world.root.join("socket");
    let server = listen(&world, &socket);
    let (mut leaves, mut stays) = (Client::at(&socket), Client::at(&socket));
    let session = leaves.session(json!({}));
    // It stops reading with output still to come.
    leaves.send(1, "run", sh("yes", json!({"stream": true})));
    assert_eq!(leaves.next()["method"], "output");
    let theirs = descendants(server.0.id());
    says(&stays.call("run", sh("true", session))["error"]["message"], "no such session");
    stays.start(1, WAITS, json!({}));
    drop(leaves);
    all_end(&theirs);
    assert_eq!(stays.call("cancel", json!({"id": 2}))["result"]["cancelled"], false);
    stays.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(stays.next()["result"]["exit_status"], 137);
}

#[test]
fn the_socket_is_for_its_user_alone() {
    let world = World::new();
    let socket = world.project.join("socket");
    let mut server = listen(&world, &socket);
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let result = Client::at(&socket).run("touch other && rm other socket", json!({}));
    says(&result["stderr"], "cannot remove 'socket'");
    if is_root() {
        for path in socket.ancestors().take_while(|it| it.starts_with(&world.root)) {
            fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
        }
        let as_nobody = || {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
            Client::at(&socket)
        };
        let mut stranger = std::thread::scope(|scope| scope.spawn(as_nobody).join().unwrap());
        assert_eq!(stranger.0.read(&mut [0]).unwrap(), 0);
    }
    Ran::of(&mut world.stockade(&["serve", "--socket", text(&socket)])).refused(125, "in use");
    assert_eq!(Client::at(&socket).ok("echo mine", json!({})), "mine");
    let pid = rustix::process::Pid::from_child(&server.0);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    assert_eq!((server.0.wait().unwrap().code(), socket.exists()), (Some(143), false));
}
