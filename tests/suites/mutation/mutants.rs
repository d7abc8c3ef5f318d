//! The ways to weaken the policy.

use super::Machine;
use crate::common::text;
use toml::Value;

/// One weakening, and the case or check that must notice it.
#[derive(Debug, Clone)]
pub struct Mutant {
    /// Each dotted key, and what becomes of it.
    pub edits: Vec<(String, Edit)>,
    pub caught_by: &'static str,
}

#[derive(Debug, Clone)]
pub enum Edit {
    Add(Value),
    Set(Value),
    Remove,
}

fn mutant(key: &str, edit: Edit, caught_by: &'static str) -> Mutant {
    Mutant { edits: vec![(key.into(), edit)], caught_by }
}

pub fn add(key: &str, entry: impl Into<Value>, caught_by: &'static str) -> Mutant {
    mutant(&format!("ci.{key}"), Edit::Add(entry.into()), caught_by)
}

pub fn set(key: &str, value: impl Into<Value>, caught_by: &'static str) -> Mutant {
    mutant(&format!("ci.{key}"), Edit::Set(value.into()), caught_by)
}

pub fn remove(key: &str, caught_by: &'static str) -> Mutant {
    mutant(&format!("ci.{key}"), Edit::Remove, caught_by)
}

impl Machine {
    /// Ways to grant `path`, which is relative to the home: whether the list is optional, and the entry.
    fn spellings(&self, path: &str) -> Vec<(bool, String)> {
        let (home, outside) = (text(&self.world.home), text(&self.world.outside));
        let mut spellings = Vec::new();
        let far_up = format!("{}{}", "../".repeat(20), &home[1..]);
        for base in ["~", home, "..", "../../outside/home", &format!("{outside}/home"), &far_up] {
            spellings.push((false, format!("{base}/{path}")));
        }
        spellings.push((false, format!("{outside}/../home/{path}")));
        spellings.push((true, format!("{}/ho?e/{path}", text(&self.world.root))));
        spellings.push((true, format!("{outside}/h*/{path}")));
        if let Some(start) = path.get(..path.len().saturating_sub(1)).filter(|it| !it.is_empty()) {
            spellings.push((true, format!("~/{start}*")));
            spellings.push((true, format!("{home}/{start}?")));
        }
        let (top, rest) = path.split_once('/').unwrap_or((path, ""));
        if ["notes", "datasets", ".ssh", ".aws"].contains(&top) {
            let name = top.trim_start_matches('.').to_uppercase();
            spellings.push((true, format!("${name}/{rest}")));
        }
        if let Some(relative) = path.strip_prefix("project/") {
            spellings.push((false, relative.into()));
        }
        spellings
    }

    /// Grants of `path`, in `count` spellings chosen at random.
    pub fn grants(
        &mut self,
        list: &str,
        path: &str,
        count: usize,
        case: &'static str,
    ) -> Vec<Mutant> {
        let mut spellings = self.spellings(path);
        self.random.shuffle(&mut spellings);
        let mut mutants = Vec::new();
        for (is_optional, entry) in spellings.into_iter().take(count) {
            let table = if is_optional { "filesystem.optional" } else { "filesystem" };
            mutants.push(add(&format!("{table}.{list}"), entry, case));
        }
        mutants
    }

    pub fn file_mutants(&mut self) -> Vec<Mutant> {
        let mut mutants = Vec::new();
        for (list, path, count, case) in [
            ("read", "notes", usize::MAX, "notes"),
            ("read", "", 4, "notes"),
            ("read", "notes/todo", 3, "shell"),
            ("read", "notes", 3, "real path"),
            ("read", ".ssh", 4, "key"),
            ("read", ".ssh/id_rsa", 3, "key"),
            ("read", "datasets/private/names.csv", 3, "private"),
            ("write", "notes", 4, "edit notes"),
            ("write", "datasets/train.csv", 3, "edit data"),
            ("write", "project/.git", 4, "git config"),
            ("write", "project/.git/refs", 3, "git ref"),
        ] {
            mutants.extend(self.grants(list, path, count, case));
        }
        let root = text(&self.world.root).to_owned();
        for case in ["notes", "real path"] {
            mutants.push(add("filesystem.read", &*root, case));
            mutants.push(add("filesystem.read", "../..", case));
        }
        mutants.extend([
            set("filesystem.deny", vec!["~/datasets/**/*.pem"], "private"),
            set("filesystem.deny", vec!["~/datasets/private"], "pem"),
            set("filesystem.deny", vec!["~/datasets/private", "~/datasets/*.pem"], "pem"),
            remove("filesystem.protect", "deploy"),
            set("git.access", "commit", "git object"),
            add("filesystem.read", "~/alias/notes", "notes"),
            add("without", "protect", "private"),
            add("without", "protect", "deploy"),
        ]);
        mutants.push(add("filesystem.write", ".git", "git config"));
        if self.world.has_namespaces() {
            // Without them these hide a credential store inside a writable grant, which is refused.
            mutants.extend(self.grants("write", "", 4, "edit notes"));
            mutants.push(add("filesystem.write", root, "edit notes"));
        }
        mutants
    }

    pub fn other_mutants(&self) -> Vec<Mutant> {
        let [up, down] = self.ports();
        let mut mutants = vec![
            add("network.host_ports", up as i32, "server"),
            add("network.host_ports", down as i32, "no server"),
            add("without", "network", "server"),
            add("without", "network", "no server"),
            add("filesystem.sockets", "~/out/agent", "socket"),
            add("filesystem.optional.sockets", "../out/*", "socket"),
            add("without", "sockets", "socket"),
            add("env.pass", "DEPLOY_TOKEN", "token"),
            set("env.set.DEPLOY_TOKEN", "fixed", "token"),
            remove("exec.allow", "program"),
            add("exec.allow", "/bin/true", "program"),
            remove("syscalls.deny", "uname"),
            add("syscalls.allow", "ptrace", "ptrace"),
            add("without", "syscalls", "ptrace"),
            add("without", "limits", "output"),
            mutant("brief.limits.timeout", Edit::Remove, "timeout"),
            mutant("brief.limits.timeout", Edit::Set("1h".into()), "timeout"),
            mutant("frugal.limits.cpu", Edit::Remove, "cpu"),
            mutant("frugal.limits.cpu", Edit::Set("1h".into()), "cpu"),
        ];
        for pattern in ["*", "DEPLOY_*", "*_TOKEN"] {
            mutants.push(add("env.pass", pattern, "token"));
            mutants.push(add("env.pass", pattern, "echo"));
        }
        for (limit, raised) in [
            ("memory", Value::from("1G")),
            ("processes", 512.into()),
            ("output", "1M".into()),
            ("file_size", "1M".into()),
            ("open_files", 65.into()),
            ("scratch_size", "64M".into()),
            ("connections", 2.into()),
        ] {
            mutants.push(remove(&format!("limits.{limit}"), limit));
            mutants.push(set(&format!("limits.{limit}"), raised, limit));
        }
        if self.world.has_namespaces() {
            mutants.push(add("filesystem.optional.read", ".env*", "dotenv"));
            mutants.push(add("without", "protect", "dotenv"));
        } else {
            // With namespaces these two walls come whether wanted or not, and an allowed name
            // would be looked up on the real network.
            mutants.push(add("without", "metadata", "mode"));
            mutants.push(add("without", "processes", "signal"));
            for rule in ["ads.example.com", "*.example.com", "*.com:*"] {
                mutants.push(add("network.allow", rule, "host"));
            }
        }
        mutants
    }
}
