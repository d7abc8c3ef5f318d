//! Telling a secret variable from a setting. A value counts as a secret unless it is plainly not one.

use std::path::Path;

/// A name with a word that ends in one of these is a secret's.
const SECRET_ENDINGS: [&str; 14] = [
    "KEY",
    "TOKEN",
    "SECRET",
    "PASSWORD",
    "PASSWD",
    "PASSPHRASE",
    "CREDENTIAL",
    "CRED",
    "AUTH",
    "AUTHORIZATION",
    "COOKIE",
    "WEBHOOK",
    "SIGNATURE",
    "JWT",
];
/// These are too short to be matched as endings.
const SECRET_WORDS: [&str; 11] =
    ["PASS", "PW", "PWD", "PIN", "PAT", "OTP", "DSN", "SALT", "SEED", "PRIVATE", "MNEMONIC"];
/// A name that ends in one of these, and is not a secret's, says what its value is.
const HARMLESS_LAST_WORDS: [&str; 14] = [
    "ID", "SHA", "COMMIT", "REV", "REVISION", "VERSION", "NAME", "BRANCH", "REF", "TAG", "REGION",
    "HOST", "HOSTNAME", "USER",
];

fn words_of(name: &str) -> Vec<String> {
    let words = name.split(|c: char| !c.is_ascii_alphabetic()).filter(|it| !it.is_empty());
    words.map(str::to_uppercase).collect()
}

pub fn is_secret_name(name: &str) -> bool {
    words_of(name).iter().any(|word| {
        let singular = word.strip_suffix('S').unwrap_or(word);
        SECRET_WORDS.contains(&&**word) || SECRET_ENDINGS.iter().any(|it| singular.ends_with(it))
    })
}

pub fn may_be_secret(name: &str, value: &str) -> bool {
    if is_path(value) || ["true", "false"].contains(&&*value.to_lowercase()) {
        return false;
    }
    let words = words_of(name);
    let is_named = words.last().is_some_and(|last| HARMLESS_LAST_WORDS.contains(&&**last))
        && words.iter().all(|word| word != "SESSION");
    is_secret_name(name) || !(is_words(value) || is_named)
}

/// Base64 can begin with a slash too, but does not go on with a directory that exists.
fn is_path(value: &str) -> bool {
    let top = value.strip_prefix('/').and_then(|rest| rest.split('/').next());
    top.is_some_and(|top| !top.is_empty() && Path::new("/").join(top).is_dir())
}

/// Whether `text` is made of words and short numbers, as `us-east-1` and `feature/logIn2` are.
pub fn is_words(text: &str) -> bool {
    let is_word = |piece: &str| {
        let letters = piece.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = piece.len() - letters.len();
        let capitals = letters.chars().skip(1).filter(|c| c.is_uppercase()).count();
        let is_shouted = !letters.chars().any(char::is_lowercase);
        letters.chars().all(char::is_alphabetic)
            && letters.chars().count() <= 18
            && digits <= if letters.is_empty() { 8 } else { 4 }
            && (is_shouted || capitals * 5 <= letters.len())
    };
    // These do not join the words of a setting, and passwords are full of them.
    !text.contains(['!', '#', '$', '%', '&', '*', '^', '\n'])
        && text.split(|c: char| !c.is_alphanumeric()).all(is_word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_told_from_secrets() {
        for setting in [
            "NODE_ENV=production",
            "PROJECT=my-project",
            "AWS_REGION=us-east-1",
            "BUILD_DIR=/tmp/tmp.Xy3kZ9/out",
            "SSH_KEY_FILE=/etc/decoy",
            "GIT_AUTHOR=Ada Example",
            "GITHUB_SHA=4f9a0c1d2e3b4f9a0c1d2e3b",
            "API_URL=https://api.example.com:8443/v1",
            "TOKENIZERS_PARALLELISM=false",
            "RUST_LOG=myCrate=debug,info",
        ] {
            let (name, value) = setting.split_once('=').unwrap();
            assert!(!may_be_secret(name, value), "{setting}");
        }
        for secret in [
            "PGPASSWORD=plain",
            "DB_PASS=two words",
            "apiKeys=plain",
            "AWS_ACCESS_KEY_ID=PLAIN",
            "SESSION_ID=4f9a0c1d",
            "X=decoy-4f9a",
            "X=/k3Jd9Qm/Zx",
            "X=aBcDeFgHiJ",
            "X=pa$$word",
            "HOOK=https://example.com/T0A1B2/x9Y8z7",
        ] {
            let (name, value) = secret.split_once('=').unwrap();
            assert!(may_be_secret(name, value), "{secret}");
        }
    }
}
