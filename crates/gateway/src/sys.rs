//! The calls that rustix does not offer safely.
#![allow(unsafe_code)]

/// A static program cannot safely load the host's name service modules, so it keeps to the two
/// sources that are built into glibc.
pub(crate) fn prepare_resolver() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                sources: *const libc::c_char,
            ) -> libc::c_int;
        }
        static PREPARED: std::sync::Once = std::sync::Once::new();
        // SAFETY: both strings end in NUL, and no lookup begins before this has returned.
        PREPARED.call_once(|| unsafe {
            if libc::getauxval(libc::AT_BASE) == 0 {
                __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
            }
        });
    }
}

/// How many bytes `socket` has been given that its peer has not yet acknowledged.
#[cfg(target_os = "linux")]
pub(crate) fn unsent(socket: &std::net::TcpStream) -> rustix::io::Result<u64> {
    use std::os::fd::AsRawFd;
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one int.
    let returned = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    stockade_jail::sys::check(returned).map(|_| bytes as u64)
}
