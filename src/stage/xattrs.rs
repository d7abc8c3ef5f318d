//! Extended attributes. A file is applied by replacing it, which would otherwise drop them.

use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fsetxattr};
use std::collections::BTreeMap;
use std::fs::File;

/// The kernel's limit on a value, and on a list of names.
const MAX_BYTES: usize = 64 << 10;

pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// The ACLs of `file`, and those of its `user.` attributes that are not overlayfs's own.
pub fn of(file: &File) -> Xattrs {
    let mut names = vec![0_u8; MAX_BYTES];
    let length = flistxattr(file, &mut names[..]).unwrap_or(0);
    let mut found = Xattrs::new();
    for name in names[..length].split(|&byte| byte == 0) {
        let is_users = name.starts_with(b"user.") && !name.starts_with(b"user.overlay.");
        if !is_users && !name.starts_with(b"system.posix_acl_") {
            continue;
        }
        let mut value = vec![0; MAX_BYTES];
        if let Ok(length) = fgetxattr(file, name, &mut value[..]) {
            found.insert(name.to_vec(), value[..length].to_vec());
        }
    }
    found
}

/// Copies those that `target`'s filesystem takes. `losses` names the files that lack any.
pub fn copy(source: &File, target: &File) {
    // ACLs last: one may take away the right to set the others.
    for (name, value) in of(source).into_iter().rev() {
        let _ = fsetxattr(target, &name[..], &value, XattrFlags::empty());
    }
}
