//! The caller's certificates, and the files and variables by which a run trusts its CA as well.

use super::sources::open_file;
use base64::prelude::{BASE64_STANDARD, Engine};
use memchr::memmem;
use rustix::fs::OFlags;
use sha1::{Digest, Sha1};
use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};
use stockade_policy::installed::settings::{certificate_variables, certificates_in};
use stockade_policy::plan::{BUNDLE, Setup};
use stockade_policy::{Inspection, Policy};

/// Debian's, Red Hat's, SUSE's and Alpine's.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";
const MAX_FILE_BYTES: u64 = 4 << 20;

/// Node adds this to its own, and a whole bundle would slow each start by tens of milliseconds.
const EXTRA: &str = "extra.pem";
const KEY_STORE: &str = "cacerts";
const FOR_NODE: &str = "NODE_EXTRA_CA_CERTS";

/// Certificates in PEM.
#[derive(Default, Clone)]
struct Certificates {
    pem: Vec<u8>,
    /// The real paths of the files that they came from.
    files: HashSet<PathBuf>,
}

/// The base64 of each certificate in `text`, with its line ends.
fn blocks_in(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    memmem::find_iter(text, BEGIN).filter_map(|start| {
        let rest = &text[start + BEGIN.len()..];
        let (block, after) = rest.split_at(memchr::memchr(b'-', rest)?);
        after.starts_with(END.as_bytes()).then_some(block)
    })
}

impl Certificates {
    /// Nothing else of a file is taken, so a private key in it stays out.
    fn add_text(&mut self, text: &[u8]) {
        // With room for the run's own, since moving all this takes a tenth of a launch.
        self.pem.reserve(text.len() + 4096);
        for block in blocks_in(text) {
            for part in [BEGIN.as_bytes(), block, END.as_bytes(), b"\n"] {
                self.pem.extend_from_slice(part);
            }
        }
    }

    fn in_der(&self) -> impl Iterator<Item = Vec<u8>> {
        blocks_in(&self.pem).filter_map(|block| {
            let lines = block.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
            BASE64_STANDARD.decode(Vec::from_iter(lines).concat()).ok()
        })
    }

    fn add_file(&mut self, path: &Path) {
        let Ok(real) = path.canonicalize() else { return };
        if self.files.insert(real.clone())
            && let Ok(file) = open_file(&real, OFlags::empty())
        {
            let mut text = Vec::with_capacity(256 << 10);
            let _ = file.take(MAX_FILE_BYTES).read_to_end(&mut text);
            self.add_text(&text);
        }
    }

    /// Of a directory, the files that OpenSSL would look in, such as `9d66eef0.0`.
    fn add(&mut self, path: &Path) {
        if let Some(bundle) =
            SYSTEM_BUNDLES.iter().map(Path::new).find(|it| it.parent() == Some(path) && it.exists())
        {
            return self.add_file(bundle);
        }
        let Ok(entries) = path.read_dir() else { return self.add_file(path) };
        for file in entries.flatten().map(|entry| entry.path()) {
            if file.extension().is_some_and(|it| it.len() == 1) {
                self.add_file(&file);
            }
        }
    }
}

/// What the caller trusts.
pub struct Roots {
    certificates: Certificates,
    /// The real path of the system's bundle.
    system: Option<PathBuf>,
}

fn in_pem(der: &[u8]) -> String {
    let lines = Vec::from_iter(der.chunks(48).map(|line| BASE64_STANDARD.encode(line)));
    format!("{BEGIN}\n{}\n{END}\n", lines.join("\n"))
}

impl Roots {
    pub fn of(policy: &Policy) -> Self {
        let system = SYSTEM_BUNDLES.iter().find_map(|path| Path::new(path).canonicalize().ok());
        let mut certificates = Certificates::default();
        let is_replaced = |name| policy.caller.env.contains_key(OsStr::new(name));
        // As in OpenSSL, either variable leaves the default of the other.
        if let Some(system) = system
            .as_ref()
            .filter(|_| !(is_replaced("SSL_CERT_FILE") && is_replaced("SSL_CERT_DIR")))
        {
            certificates.add_file(system);
        }
        for path in certificates_in(&policy.caller.env).chain(policy.files_named_in_settings()) {
            certificates.add(&policy.caller.cwd.join(path));
        }
        Self { certificates, system }
    }

    pub fn in_der(&self) -> Vec<Vec<u8>> {
        self.certificates.in_der().collect()
    }

    /// Puts in `setup` the files by which the run trusts these and `authority`.
    pub fn furnish(&self, authority: &[u8], policy: &Policy, setup: &mut Setup) {
        let (mut certificates, system) = (self.certificates.clone(), self.system.clone());
        // The run's own settings say whom its clients trust, and never who is sent a secret.
        let of_run = |name: &str| {
            let path = policy.cwd.join(policy.env.get(name)?).canonicalize().ok()?;
            policy.files.is_readable(&path).then_some(path)
        };
        for path in
            certificate_variables().iter().filter_map(|name| of_run(name)).filter(|it| it.is_file())
        {
            certificates.add_file(&path);
        }
        let authority = in_pem(authority);
        certificates.add_text(authority.as_bytes());
        let mut extra = Certificates::default();
        match of_run(FOR_NODE) {
            Some(path) if Some(&path) == system.as_ref() => extra.pem = certificates.pem.clone(),
            path => {
                extra.add_file(&path.unwrap_or_default());
                extra.add_text(authority.as_bytes());
            }
        }
        // For programs that read no variable, or are started with none.
        setup.system_bundle = system.filter(|it| policy.files.is_readable(it));
        let store = key_store(&certificates);
        setup.trust_files =
            vec![(BUNDLE, certificates.pem), (EXTRA, extra.pem), (KEY_STORE, store)];
    }
}

/// A Java key store (JKS) that has only these trusted certificates, and the usual password.
fn key_store(certificates: &Certificates) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = Vec::with_capacity(certificates.pem.len());
    store.extend(MAGIC_AND_VERSION);
    store.extend([0; 4]);
    for (count, der) in (1u32..).zip(certificates.in_der()) {
        store[MAGIC_AND_VERSION.len()..][..4].copy_from_slice(&count.to_be_bytes());
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&count.to_string()));
        // When it was added.
        store.extend(0u64.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((der.len() as u32).to_be_bytes());
        store.extend(der);
    }
    let password = Vec::from_iter("changeit".bytes().flat_map(|byte| [0, byte]));
    let digest = Sha1::new()
        .chain_update(password)
        .chain_update("Mighty Aphrodite")
        .chain_update(&store)
        .finalize();
    store.extend(digest);
    store
}

/// Points clients at the trust files in `dir`, and sets up git.
pub fn variables(env: &mut BTreeMap<OsString, OsString>, dir: &Path, inspection: &Inspection) {
    for name in certificate_variables() {
        let file = match &**name {
            "SSL_CERT_DIR" | "GIT_SSL_CAPATH" => continue,
            FOR_NODE => EXTRA,
            _ => BUNDLE,
        };
        env.insert(name.into(), dir.join(file).into());
    }
    // Java reads no variable for certificates, but takes options from this one.
    let options = env.entry("JAVA_TOOL_OPTIONS".into()).or_default();
    let own = format!("\"-Djavax.net.ssl.trustStore={}\" ", dir.join(KEY_STORE).display());
    *options = OsString::from_iter([own.as_ref(), &**options]);

    // With curl 7.88, git can hang at the end of a push if HTTP/2's window is full just then.
    set_for_git(env, "http.version", "HTTP/1.1");
    for remote in &inspection.remotes {
        if let Some(secret) = inspection.secrets.iter().find(|it| remote.is_within(it.hosts.iter()))
        {
            let login =
                format!("echo username=x-access-token; echo password={}", secret.placeholder());
            let key = format!("credential.https://{remote}.helper");
            set_for_git(env, &key, &format!("!f() {{ {login}; }}; f"));
        }
    }
}

fn set_for_git(env: &mut BTreeMap<OsString, OsString>, key: &str, value: &str) {
    let count = env.entry("GIT_CONFIG_COUNT".into()).or_default();
    let index: usize = count.to_string_lossy().parse().unwrap_or(0);
    *count = index.saturating_add(1).to_string().into();
    env.insert(format!("GIT_CONFIG_KEY_{index}").into(), key.into());
    env.insert(format!("GIT_CONFIG_VALUE_{index}").into(), value.into());
}
