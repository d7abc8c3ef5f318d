//! git and pip in a staged run.

use crate::common::{self, available};
use crate::needs;
use crate::staged::{Staged, tree};
use serde_json::json;

const REPOSITORY: &str = "git init -q -b main; git config user.name Test; \
    git config user.email test@example.com; echo old > a; git add a; git commit -qm first";

#[test]
fn commits_are_staged_and_nothing_else_of_git_is_applied() {
    needs!("git");
    let it = Staged::new(REPOSITORY);
    let (before, commit) = (tree(&it.project), "echo new > a; git commit -qam second");
    it.stage_with(&[], commit).failed_with("Read-only file system");
    it.stage_with(&["-p", "git"], &format!("{commit} && echo /tmp > .git/config.worktree")).ok();
    it.stage_with(&["-p", "git"], ": > .git/hooks/pre-commit").failed_with("Read-only file system");
    assert_eq!(it.stage_with(&["-p", "git"], "git log --format=%s").ok(), "second\nfirst");
    assert_eq!(tree(&it.project), before);
    assert_eq!(it.apply(&[])["skipped"], json!([".git/config.worktree"]));
    assert_eq!(it.set_up("git fsck; git status -s; git log --format=%s"), "second\nfirst");
}

#[test]
fn pip_installs_into_a_venv() {
    let it = Staged::new("true");
    let mut probe = it.bare("python3");
    let has_venv =
        probe.args(["-c", "import ensurepip"]).output().is_ok_and(|it| it.status.success());
    if !available(has_venv, "python3-venv") {
        return;
    }
    let wheel = |version| {
        format!(
            "rm -rf /tmp/w; mkdir -p /tmp/w/demo /tmp/w/demo-{version}.dist-info; (cd /tmp/w; \
             echo 'print({version})' > demo/__init__.py; cd *-info; : > RECORD; \
             printf 'Metadata-Version: 2.1\\nName: demo\\nVersion: {version}\\n' > METADATA; \
             printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n' > WHEEL; cd ..; \
             python3 -m zipfile -c ../demo-{version}-py3-none-any.whl *); \
             export PYTHONPATH=$(python3 -c \"{PIP}\"); \
             venv/bin/python -m pip install -q --no-index /tmp/demo-*.whl"
        )
    };
    // The wheel that ensurepip would unpack can be run as it is, in a tenth of the time.
    const PIP: &str = "import ensurepip, glob; print((glob.glob(ensurepip.__path__[0] + \
        '/_bundled/pip-*') + glob.glob('/usr/share/python-wheels/pip-*'))[0])";
    it.stage(&format!("python3 -m venv --without-pip venv; {}", wheel(1)));
    it.apply(&[]);
    // An upgrade renames directories of the real tree.
    it.stage(&wheel(2));
    assert_eq!(it.set_up("venv/bin/python -Bc 'import demo'"), "1");
    it.apply(&[]);
    assert_eq!(it.set_up("venv/bin/python -Bc 'import demo'"), "2");
}
