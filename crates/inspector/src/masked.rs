//! Finding the secret values in a masked file. A run that sends one has found a copy somewhere.

use std::fs::File;
use std::io::Read;
use stockade_policy::secret_names::{is_secret_name, is_words, may_be_secret};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_VALUES: usize = 1000;
/// Only this much of a value is looked for.
pub const LONGEST: usize = 128;
/// The least length of a password, of one that is made of words, and of a token with no telling name.
const SHORTEST: [usize; 3] = [8, 12, 20];

pub struct Value {
    pub text: Vec<u8>,
    pub file: String,
}

pub fn add_values(values: &mut Vec<Value>, name: &str, file: File, shown: &[u8]) {
    let mut text = Vec::new();
    let _ = file.take(MAX_FILE_BYTES).read_to_end(&mut text);
    for value in String::from_utf8_lossy(&text).lines().flat_map(values_in) {
        let text = &value.as_bytes()[..value.len().min(LONGEST)];
        if values.len() < MAX_VALUES && memchr::memmem::find(shown, text).is_none() {
            values.push(Value { text: text.into(), file: name.into() });
        }
    }
}

fn is_password(text: &str) -> bool {
    let least = if is_words(text) { SHORTEST[1] } else { SHORTEST[0] };
    text.len() >= least && !text.starts_with(['$', '<', '{', '/', '.', '~'])
}

fn tokens_in(text: &str) -> impl Iterator<Item = &str> {
    let runs = text.split(|c: char| !c.is_ascii_alphanumeric());
    runs.filter(|run| run.len() >= SHORTEST[2] && !is_words(run))
}

/// The secrets in one line of a dotenv, INI, YAML, JSON or PEM file. Settings are left out, since
/// ordinary requests are full of those.
pub fn values_in(line: &str) -> Vec<&str> {
    let line = line.trim();
    let (name, value) = match line.split_once(['=', ':']) {
        Some((name, value)) if !value.starts_with("//") && value.len() > 1 => (name, value.trim()),
        _ => ("", line),
    };
    let value = match value.strip_prefix(['"', '\'']) {
        Some(quoted) => quoted.split(['"', '\'']).next().unwrap_or(quoted),
        None => value.split(" #").next().unwrap_or(value).trim_end(),
    };
    if line.starts_with(['#', ';']) || name.to_uppercase().contains("PUBLI") {
        Vec::new()
    } else if let Some((_, rest)) = value.split_once("://") {
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let password = authority.rsplit_once('@').and_then(|(login, _)| login.split_once(':'));
        password
            .map(|it| it.1)
            .filter(|it| is_password(it))
            .into_iter()
            .chain(tokens_in(path))
            .collect()
    } else if is_secret_name(name) && is_password(value) {
        vec![value]
    } else if may_be_secret(name, value) {
        tokens_in(value).collect()
    } else {
        Vec::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_from_settings() {
        for (line, value) in [
            ("export API_KEY='decoy 4f9a' # note", "decoy 4f9a"),
            (r#"  "password": "correct-horse-battery","#, "correct-horse-battery"),
            ("DATABASE_URL=postgres://app:s3cr3tpw9@db.example.com/app\r", "s3cr3tpw9"),
            ("HOOK=https://example.com/T1/a1B2c3D4e5F6g7H8i9J0k1", "a1B2c3D4e5F6g7H8i9J0k1"),
            ("a1B2c3D4e5F6g7H8i9J0k1==", "a1B2c3D4e5F6g7H8i9J0k1"),
        ] {
            assert_eq!(values_in(line), [value]);
        }
        for line in [
            "NODE_ENV=production",
            "DB_PASSWORD=postgres",
            "MODEL=gpt-4o-mini-2024-07-18",
            "AUTH_URL=https://a1b2c3d4e5f6g7h8i9j0k1.example.com/login",
            "KEY_FILE=./certs/server.key",
            "TOKEN=${OTHER_TOKEN}",
            "# API_KEY=decoy-4f9a",
            "PUBLIC_KEY=a1B2c3D4e5F6g7H8i9J0k1",
            "PROJECT_ID=a1B2c3D4e5F6g7H8i9J0k1",
        ] {
            assert_eq!(values_in(line), [""; 0], "{line}");
        }
    }
}
