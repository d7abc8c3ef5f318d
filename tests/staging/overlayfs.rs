//! What overlayfs cannot do is explained.

use crate::common::{self, Ran, STOCKADE, available, is_root};
use crate::needs;
use crate::staged::{FILES, Staged, tree};
use std::path::Path;

#[test]
fn a_directory_can_be_renamed() {
    needs!("perl");
    let it = Staged::new(FILES);
    let rename = r#"perl -e 'rename "d", "e" or die $!'"#;
    it.stage(rename);
    it.apply(&[]);
    assert_eq!(tree(&it.project), tree(&Staged::new(&format!("{FILES}; {rename}")).project));
}

#[test]
fn a_file_of_another_group_is_explained() {
    let it = Staged::new(FILES);
    let own = rustix::process::getegid();
    let second = rustix::process::getgroups().unwrap().into_iter().find(|&it| it != own);
    // Only root, or a member of a second group, can make one. For anyone else /var/tmp is one.
    let (grants, script, named) = match second.map(|it| it.as_raw()).or(is_root().then_some(12345))
    {
        Some(group) => {
            it.set_up(&format!("chgrp {group} d/x"));
            (&[][..], "echo new >> d/x", "d/x")
        }
        None if available(Path::new("/var/tmp").is_dir(), "a second group, or /var/tmp") => (
            &["--write", "/var", "--write", "/var/tmp"][..],
            "made=$(mktemp -p /var/tmp) && rm $made",
            "",
        ),
        None => return,
    };
    let ran = it.stage_with(grants, script);
    ran.failed_with("Value too large");
    assert!(ran.stderr.contains(&format!("{named}, which has another owner or group")), "{ran:#?}");
    it.sh(grants, script).ok();
}

#[test]
fn a_mount_in_the_workspace_is_explained() {
    needs!("unshare", "mount");
    let it = Staged::new(FILES);
    let script = r#"mount -t tmpfs none d; "$0" run -- touch d/plain; "$0" run --stage ../review -- touch c"#;
    let ran = Ran::of(it.bare("unshare").args(["-rm", "sh", "-ec", script, STOCKADE]));
    ran.refused(125, "no tree with a mount in it");
    assert!(!it.project.join("c").exists());
}
