//! A throw-away home, with a workspace in it.

use crate::Caller;
use std::sync::Arc;

pub struct Host {
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    pub root: tempfile::TempDir,
    pub caller: Arc<Caller>,
}

impl Host {
    /// `script` is run in the workspace, to fill it.
    pub fn with(script: &str) -> Self {
        let tmp = std::fs::canonicalize("/tmp").unwrap();
        let root = tempfile::Builder::new().prefix("policy").tempdir_in(tmp).unwrap();
        let workspace = root.path().join("home/work");
        std::fs::create_dir_all(&workspace).unwrap();
        let env = [("GIT_CONFIG_SYSTEM".into(), "/nonexistent".into())];
        let caller = Caller::current(Some(Arc::new(env.into_iter().collect()))).unwrap();
        let caller = caller.moved_to(&root.path().join("home"), &workspace).into();
        let host = Self { root, caller };
        host.run(script);
        host
    }

    pub fn run(&self, script: &str) {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-ec", script]).current_dir(&self.caller.cwd).env("HOME", &self.caller.home);
        assert!(shell.status().unwrap().success(), "{script}");
    }
}
