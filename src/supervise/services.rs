//! The threads that serve a sandbox: its seccomp notifications, its name server and its published ports.
//! Each starts when it is first needed, so a run that uses none pays for none.

use super::instance::Instance;
use crate::platform::SandboxFds;
use rustix::event::{PollFd, PollFlags, poll};
use std::io::{self, PipeReader, PipeWriter};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use stockade_gateway::Route;
use stockade_policy::plan::Setup;

/// Given its descriptor, and a pipe that reads as closed when it is to stop.
type Service = Box<dyn FnOnce(OwnedFd, PipeReader) + Send>;

#[derive(Default)]
pub struct Services {
    pub waiting: Vec<(OwnedFd, Service)>,
    running: Vec<(PipeWriter, JoinHandle<()>)>,
}

/// Calls `serve` each time that `fd` is readable, until `stop` is.
fn until_stopped(fd: &impl AsFd, stop: &PipeReader, mut serve: impl FnMut()) {
    loop {
        let mut fds = [PollFd::new(fd, PollFlags::IN), PollFd::new(stop, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| poll(&mut fds, None)).is_err()
            || !fds[1].revents().is_empty()
        {
            return;
        }
        serve();
    }
}

/// Accepts connections on `listener`.
fn accepting(mut accepted: impl FnMut(TcpStream) + Send + 'static) -> Service {
    Box::new(move |listener, stop| {
        let listener = TcpListener::from(listener);
        let _ = listener.set_nonblocking(true);
        until_stopped(&listener, &stop, || match listener.accept() {
            Ok((stream, _)) => {
                if stream.set_nonblocking(false).is_ok() {
                    accepted(stream);
                }
            }
            // Out of descriptors, most likely. The connection waits until some are closed.
            Err(_) => std::thread::sleep(Duration::from_millis(5)),
        });
    })
}

impl Services {
    #[cfg(target_os = "linux")]
    pub fn new(instance: &Instance, setup: Arc<Setup>, fds: SandboxFds) -> io::Result<Self> {
        use stockade_policy::plan::linux::Intercept;
        let mut services = Self::default();
        if let Some(listener) = fds.listener {
            let context = stockade_notify::Context {
                policy: instance.policy.clone(),
                setup,
                plan: instance.handle.plan.clone(),
                jail: instance.handle.jail.clone(),
                journal: instance.journal.clone(),
                gateway: instance.gateway.clone(),
            };
            services
                .waiting
                .push((listener, Box::new(|fd, _| stockade_notify::serve(context, fd))));
            // Starting the command can itself notify, and nobody is polling yet.
            let can_wait = Intercept::CONNECT
                | Intercept::UNIX
                | Intercept::LEAK_CHECKS
                | Intercept::GROUPS
                | Intercept::SET_GID;
            if !can_wait.contains(instance.handle.plan.intercept) {
                services.start(0)?;
            }
        }
        if let Some(resolver) = fds.resolver {
            let gateway = instance.gateway.clone();
            let resolve = move |socket: OwnedFd, stop| {
                let socket = std::net::UdpSocket::from(socket);
                let mut query = [0; 1232];
                let _ = socket.set_nonblocking(true);
                until_stopped(&socket, &stop, || {
                    let Ok((length, client)) = socket.recv_from(&mut query) else { return };
                    if let Some(reply) = gateway.answer(&query[..length]) {
                        let _ = socket.send_to(&reply, client);
                    }
                });
            };
            services.waiting.push((resolver, Box::new(resolve)));
        }
        for listener in fds.published {
            let port = listener.local_addr()?.port();
            let instance = instance.clone();
            let forward = move |outside| {
                if let Ok(inside) = instance.handle.connect_inside(port) {
                    instance.gateway.carry(inside, Route::Published(port, Arc::new(outside)));
                }
            };
            // The usual queue of 128 would make a burst of clients wait a second to try again.
            rustix::net::listen(&listener, libc::SOMAXCONN)?;
            services.waiting.push((listener.into(), accepting(forward)));
        }
        Ok(services)
    }

    #[cfg(target_os = "macos")]
    pub fn new(instance: &Instance, _: Arc<Setup>, fds: SandboxFds) -> io::Result<Self> {
        let gateway = instance.gateway.clone();
        let proxy = accepting(move |client| gateway.carry(client, Route::Proxy));
        Ok(Self {
            waiting: Vec::from_iter(fds.proxy.map(|listener| (listener.into(), proxy))),
            running: Vec::new(),
        })
    }

    /// Starts the waiting service at `index`. If that fails its descriptor is closed, so that
    /// the command gets errors rather than waiting.
    pub fn start(&mut self, index: usize) -> io::Result<()> {
        let (fd, service) = self.waiting.remove(index);
        let (stopped, stop) = io::pipe()?;
        self.running.push((stop, std::thread::Builder::new().spawn(move || service(fd, stopped))?));
        Ok(())
    }

    pub fn are_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// Ends the sandbox, and waits until nothing of it or of its services is left.
    pub fn close(self, instance: &Instance) {
        // First, because only an empty sandbox stops the seccomp notify thread.
        instance.handle.close();
        for (stop, thread) in self.running {
            drop(stop);
            let _ = thread.join();
        }
        instance.gateway.close();
    }
}
