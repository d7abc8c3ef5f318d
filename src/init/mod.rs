//! Proposing a profile from what a project uses.

mod urls;

use crate::Sandbox;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::io::Read;
use std::net::{IpAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;
use stockade_policy::installed::settings;
use stockade_policy::profile::Host;
use stockade_policy::text::printable;
use stockade_policy::{Caller, Flag, Network};

/// How far below the root a monorepo's projects are looked for.
const MAX_DEPTH: usize = 3;
const MAX_DIRECTORIES: usize = 2000;
const MAX_FILE_BYTES: u64 = 64 << 20;
const SKIPPED: [&str; 5] = ["node_modules", "target", "vendor", "venv", "site-packages"];
const TO_ANSWER: Duration = Duration::from_secs(20);

/// `kinds.toml` says what these are.
#[derive(Deserialize)]
struct Kinds {
    keys: Vec<String>,
    elements: Vec<String>,
    kind: Vec<Kind>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Kind {
    profile: String,
    signs: Vec<String>,
    files: Vec<String>,
    settings: Vec<PathBuf>,
    variables: Vec<String>,
    ask: Vec<Vec<String>>,
    indexes: Vec<PathBuf>,
}

/// A destination, and where it was found.
struct Source {
    host: Host,
    port: u16,
    origin: String,
    /// It comes from the user's own settings, and not from the project's files.
    is_users: bool,
}

struct Survey<'a> {
    caller: &'a Caller,
    root: &'a Path,
    kinds: &'a Kinds,
    dirs: Vec<PathBuf>,
    sources: Vec<Source>,
}

/// The text of a profile for the project at `root`.
pub fn propose(caller: &Caller, root: &Path) -> String {
    let kinds: Kinds =
        toml::from_str(include_str!("kinds.toml")).expect("the built-in kinds are valid");
    let mut survey =
        Survey { caller, root, kinds: &kinds, dirs: directories(root), sources: Vec::new() };
    let mut extends = vec!["workspace"];
    if root.join(".git").exists() && cfg!(target_os = "linux") {
        extends.push("git");
    }
    let mut hostless = Vec::new();
    for kind in &kinds.kind {
        if !survey.matching(&kind.signs).is_empty() {
            extends.push(&kind.profile);
            if !survey.add_hosts(kind) && !kind.settings.is_empty() {
                hostless.push(&*kind.profile);
            }
        }
    }
    let mut text = format!(
        "# Loaded by `stockade run` in this project, once `stockade trust` has approved it.\n\
         extends = {extends:?}\n\n[filesystem]\n\
         write = [\".\"]  # the whole project, from any directory in it\n\
         home = \"project\"  # installs and caches last, apart from your own\n"
    );
    text += &network_table(&survey.sources);
    for profile in hostless {
        let _ = writeln!(
            text,
            "\n# No package host was found for {profile}. A run names each host that it is refused."
        );
    }
    text
}

fn directories(root: &Path) -> Vec<PathBuf> {
    let mut dirs = vec![(root.to_owned(), 0)];
    let mut next = 0;
    while let Some((dir, depth)) = dirs.get(next).cloned().filter(|_| dirs.len() < MAX_DIRECTORIES)
    {
        next += 1;
        for entry in dir.read_dir().into_iter().flatten().flatten().filter(|_| depth < MAX_DEPTH) {
            let name = entry.file_name().to_string_lossy().into_owned();
            if entry.file_type().is_ok_and(|it| it.is_dir())
                && !name.starts_with('.')
                && !SKIPPED.contains(&&*name)
            {
                dirs.push((entry.path(), depth + 1));
            }
        }
    }
    dirs.into_iter().map(|(dir, _)| dir).collect()
}

fn glob_in(dir: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&dir.to_string_lossy()));
    glob::glob(&pattern).into_iter().flatten().flatten().collect()
}

fn read(file: &Path) -> String {
    let mut bytes = Vec::new();
    if file.is_file() {
        let _ = std::fs::File::open(file)
            .and_then(|it| it.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Survey<'_> {
    /// The project's regular files that have one of these names.
    fn matching(&self, patterns: &[String]) -> Vec<PathBuf> {
        let mut found = Vec::new();
        for pattern in patterns {
            // A stray script further down does not make a project.
            let is_loose = pattern.starts_with("*.");
            for dir in self.dirs.iter().take(if is_loose { 1 } else { usize::MAX }) {
                found.extend(glob_in(dir, pattern).into_iter().filter(|it| !it.is_symlink()));
            }
        }
        found
    }

    /// Returns whether it has found any.
    fn add_hosts(&mut self, kind: &Kind) -> bool {
        let mut has_own = false;
        for file in self.settings_of(kind) {
            has_own |= self.add_file(&file, true);
        }
        for (name, value) in self.caller.env.iter() {
            let name = name.to_string_lossy();
            if kind
                .variables
                .iter()
                .flat_map(|it| glob::Pattern::new(it))
                .any(|it| it.matches(&name))
            {
                let urls = value.to_string_lossy().replace(['=', ',', '|'], " ");
                has_own |= self.add(
                    urls.split_whitespace().map(|it| it.trim_start_matches("sparse+")),
                    &format!("${name}"),
                    true,
                );
            }
        }
        let mut is_in_project = false;
        for file in self.matching(&kind.files) {
            is_in_project |= self.add_file(&file, false);
        }
        // A default is the public index, which must not be offered beside a private one.
        let needs_default = !has_own && !is_in_project;
        let has_indexes = self.add_indexes(kind, needs_default);
        !needs_default || has_indexes || kind.ask.iter().any(|command| self.ask(command))
    }

    fn settings_of(&self, kind: &Kind) -> Vec<PathBuf> {
        let mut files = Vec::from_iter(
            kind.settings.iter().filter_map(|it| settings::on_host(self.caller, it)),
        );
        for (entry, path) in settings::files_of(self.caller) {
            let is_its = |name: &PathBuf| entry.ends_with(name) || path.ends_with(name);
            let variable = entry.to_string_lossy().to_lowercase();
            let is_named = kind
                .variables
                .iter()
                .any(|it| variable.starts_with(&format!("${}", it[..3].to_lowercase())));
            files.extend((is_named || kind.settings.iter().any(is_its)).then_some(path.clone()));
        }
        files
    }

    fn add_file(&mut self, file: &Path, is_users: bool) -> bool {
        let mut text = read(file);
        let urls = if file.extension().is_some_and(|it| it == "xml") {
            urls::in_elements(&text, &self.kinds.elements)
        } else {
            // Here `url` is the address of whoever asks for funding.
            if file.extension().is_some_and(|it| it == "json") {
                text = text.replace("\"url\"", "\"funding\"");
            }
            urls::after_keys(&text, &self.kinds.keys)
        };
        let in_home = file.strip_prefix(&self.caller.home).map(|rest| Path::new("~").join(rest));
        let name =
            file.strip_prefix(self.root).map(Path::to_owned).or(in_home).unwrap_or(file.into());
        self.add(urls.iter().map(String::as_str), &name.to_string_lossy(), is_users)
    }

    /// Adds where the indexes that have been found keep their files. If `any`, it adds every index.
    fn add_indexes(&mut self, kind: &Kind, any: bool) -> bool {
        let mut has_added = false;
        for pattern in kind.indexes.iter().filter_map(|it| settings::on_host(self.caller, it)) {
            for dir in glob_in(pattern.parent().unwrap_or(&pattern), "*") {
                let name = dir.file_name().unwrap_or_default().to_string_lossy();
                let index = name.rsplit_once('-').map_or("", |(host, _)| host);
                let is_found = self.sources.iter().any(|it| it.host.to_string() == index);
                let mut urls = urls::after_keys(&read(&dir.join("config.json")), &["dl".into()]);
                urls.extend((!is_found).then(|| format!("https://{index}")));
                if (any || is_found) && !dir.join(".git").exists() {
                    has_added |=
                        self.add(urls.iter().map(String::as_str), "cargo's own record", true);
                }
            }
        }
        has_added
    }

    /// Asks a tool for its default. The project's files can make it run anything, so it is confined.
    fn ask(&mut self, command: &[String]) -> bool {
        let mut sandbox = Sandbox::new();
        sandbox.profile("strict").current_dir(self.root).timeout(TO_ANSWER);
        let output = sandbox.command(&command[0]).args(&command[1..]).output();
        let answer = String::from_utf8_lossy(&output.stdout)
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        let urls = urls::after_keys(&format!("default {answer}"), &["default".into()]);
        self.add(
            urls.iter().map(String::as_str),
            &format!("the default of `{}`", command.join(" ")),
            false,
        )
    }

    fn add<'a>(
        &mut self,
        urls: impl Iterator<Item = &'a str>,
        origin: &str,
        is_users: bool,
    ) -> bool {
        let mut has_any = false;
        for (host, port) in urls.filter_map(Host::of_url) {
            has_any = true;
            if !self.sources.iter().any(|it| it.host == host && it.port == port) {
                self.sources.push(Source { host, port, origin: origin.into(), is_users });
            }
        }
        has_any
    }
}

/// The addresses that a company's own index has. Only names from the user's settings are looked up.
fn addresses(source: &Source) -> Vec<IpAddr> {
    match &source.host {
        Host::Name(name) if source.is_users && !source.host.is_loopback() => (&**name, source.port)
            .to_socket_addrs()
            .into_iter()
            .flatten()
            .map(|it| it.ip())
            .collect(),
        _ => Vec::new(),
    }
}

fn network_table(sources: &[Source]) -> String {
    let none = Network::default();
    let mut lists = BTreeMap::<&str, BTreeMap<String, &str>>::new();
    for source in sources {
        let mut verdicts = vec![none.judge(&source.host, source.port)];
        verdicts.extend(addresses(source).into_iter().map(|it| none.judge_address("", it, false)));
        // A cloud's metadata service has such an address, and no index does.
        if matches!(source.host, Host::Address(IpAddr::V4(it)) if it.is_link_local()) {
            continue;
        }
        for suggestion in verdicts.into_iter().flat_map(|verdict| verdict.suggestions) {
            let text = suggestion.value.to_string_lossy();
            let value =
                if suggestion.flag == Flag::HostPort { text.into() } else { format!("{text:?}") };
            let key = suggestion.flag.name_and_key().1.trim_start_matches("network.");
            lists.entry(key).or_default().entry(value).or_insert(&source.origin);
        }
    }
    let mut text = String::from(if lists.is_empty() { "" } else { "\n[network]\n" });
    for (key, entries) in lists {
        let _ = writeln!(
            text,
            "{key} = [{}",
            if key == "host_ports" { "  # on this machine" } else { "" }
        );
        for (value, origin) in entries {
            let _ = writeln!(text, "  {value},  # from {}", printable(origin).replace('\n', " "));
        }
        text += "]\n";
    }
    text
}
