//! The threads that serve a sandbox: its trapped calls, its name server and its published ports.
//! Each starts when it is first needed, so a run that uses none pays for none.

use super::Instance;
use crate::platform::Outlets;
use rustix::event::{PollFd, PollFlags, poll};
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;

/// Given its descriptor, and a pipe that reads as closed when it is to stop.
type Service = Box<dyn FnOnce(OwnedFd, PipeReader) + Send>;

#[derive(Default)]
pub struct Services {
    pub waiting: Vec<(OwnedFd, Service)>,
    running: Vec<(PipeWriter, JoinHandle<()>)>,
}

/// Calls `serve` each time that `fd` is readable, until `stop` is.
fn until_stopped(fd: &impl std::os::fd::AsFd, stop: &PipeReader, mut serve: impl FnMut()) {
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
fn accepting(mut accepted: impl FnMut(std::net::TcpStream) + Send + 'static) -> Service {
    Box::new(move |listener, stop| {
        let listener = std::net::TcpListener::from(listener);
        let _ = listener.set_nonblocking(true);
        until_stopped(&listener, &stop, || match listener.accept() {
            Ok((stream, _)) => stream.set_nonblocking(false).map_or((), |()| accepted(stream)),
            // Out of descriptors, most likely. The connection waits until some are closed.
            Err(_) => std::thread::sleep(std::time::Duration::from_millis(5)),
        });
    })
}

impl Services {
    #[cfg(target_os = "linux")]
    pub fn new(
        instance: &Instance,
        setup: Arc<crate::plan::Setup>,
        outlets: Outlets,
    ) -> io::Result<Self> {
        use crate::plan::traps::Traps;
        let mut services = Self::default();
        if let Some(listener) = outlets.listener {
            let Instance { policy, enclosure, journal, gateway, .. } = instance.clone();
            let mediate = move |fd, _| {
                crate::mediate::Mediator::new(policy, setup, enclosure, journal, gateway, fd)
                    .serve()
            };
            services.waiting.push((listener, Box::new(mediate)));
            // Starting the command can itself be trapped, and nobody is polling yet.
            if (Traps { connect: false, unix: false, ..instance.enclosure.plan().traps }).any() {
                services.start(0)?;
            }
        }
        if let Some(resolver) = outlets.resolver {
            let gateway = instance.gateway.clone();
            let resolve = move |socket: OwnedFd, stop| {
                let (socket, mut query) = (std::net::UdpSocket::from(socket), [0; 1232]);
                let _ = socket.set_nonblocking(true);
                until_stopped(&socket, &stop, || {
                    let Ok((length, client)) = socket.recv_from(&mut query) else { return };
                    gateway
                        .answer(&query[..length])
                        .into_iter()
                        .for_each(|reply| _ = socket.send_to(&reply, client));
                });
            };
            services.waiting.push((resolver, Box::new(resolve)));
        }
        for listener in outlets.published {
            let (port, instance) = (listener.local_addr()?.port(), instance.clone());
            let forward = move |outside| {
                if let Ok(inside) = instance.enclosure.connect_inside(port) {
                    instance
                        .gateway
                        .carry(inside, crate::net::Route::Published(port, Arc::new(outside)));
                }
            };
            // The usual queue of 128 would make a burst of clients wait a second to try again.
            rustix::net::listen(&listener, libc::SOMAXCONN)?;
            services.waiting.push((listener.into(), accepting(forward)));
        }
        Ok(services)
    }

    #[cfg(target_os = "macos")]
    pub fn new(
        instance: &Instance,
        _: Arc<crate::plan::Setup>,
        outlets: Outlets,
    ) -> io::Result<Self> {
        let gateway = instance.gateway.clone();
        let proxy = accepting(move |client| gateway.carry(client, crate::net::Route::Proxy));
        Ok(Self {
            waiting: Vec::from_iter(outlets.proxy.map(|listener| (listener.into(), proxy))),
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

    /// Only once the sandbox is empty: that is what stops the thread that answers its calls.
    pub fn stop(self) {
        for (stop, thread) in self.running {
            drop(stop);
            let _ = thread.join();
        }
    }
}
