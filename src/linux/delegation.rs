//! Making a delegated cgroup fit to hold sandboxes. systemd hands one over with no controller turned
//! on for its children, and none can be while it has processes of its own.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::Once;
use stockade_policy::plan::linux::cgroup;

/// Where the service's own processes go.
const LEAF: &str = "main";

/// Failing leaves the limits to sampling, which the report says.
pub fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let Some(own) = cgroup::own() else { return };
        if cgroup::awaits_controllers(&own) {
            let _ = move_to_leaf(&own).and_then(|()| enable_controllers(&own));
        } else if let Some(parent) = own.parent().filter(|it| cgroup::awaits_controllers(it)) {
            let _ = enable_controllers(parent);
        }
    });
}

fn move_to_leaf(dir: &Path) -> io::Result<()> {
    let leaf = dir.join(LEAF);
    fs::create_dir_all(&leaf)?;
    for pid in fs::read_to_string(dir.join("cgroup.procs"))?.lines() {
        // It may have ended.
        let _ = fs::write(leaf.join("cgroup.procs"), pid);
    }
    Ok(())
}

fn enable_controllers(dir: &Path) -> io::Result<()> {
    fs::write(dir.join("cgroup.subtree_control"), "+memory +pids")
}
