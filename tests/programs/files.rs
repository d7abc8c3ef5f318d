//! Everyday work on files.

use crate::common::{self, World};
use crate::needs;
use crate::output::prints;

const FILE_WORK: &str = r#"
temporary=$(mktemp) && echo moved > "$temporary"
mkdir -p a/deep b && mv "$temporary" a/deep/file && mv a/deep b/ && mv b/deep/file top
ln top b/hard && ln -s top soft && mkfifo pipe
chmod 751 top && touch -d @1000 top && cp -p top b/copy && tar cf b.tar b && rm -r a b
tar xf b.tar --no-same-owner && sed -i s/moved/edited/ b/hard
cat soft b/hard && stat -c '%a %Y' b/copy
"#;

#[test]
fn files_are_made_moved_and_changed() {
    prints(&[], &["sh", "-ec", FILE_WORK], &[], "moved\nedited\n751 1000");
}

#[test]
fn files_are_made_moved_and_changed_beside_a_protected_path() {
    prints(&[], &["sh", "-ec", FILE_WORK], &[(".git/HEAD", "")], "moved\nedited\n751 1000");
}

#[test]
fn a_rename_across_directories_is_not_a_copy() {
    needs!("python3");
    let program = "import os; os.mkdir('new'); os.rename('old/a', 'new/a'); os.rename('new', 'old/b')\n\
                   print(os.listdir('old/b'))";
    for beside in ["README", ".git/HEAD"] {
        prints(&[], &["python3", "-c", program], &[("old/a", ""), (beside, "")], "['a']");
    }
}

#[test]
fn a_deny_glob_that_matches_20000_files_is_refused_clearly() {
    let world = World::new();
    world.set_up("mkdir keys; cd keys; seq -f %g.pem 20000 | xargs touch");
    world.sh(&["--deny", "**/*.pem"], "true").refused(125, "matches more than");
    world.sh(&["--deny", "keys"], "cat keys/1.pem").failed_with("Permission denied");
}
