//! Rules for HTTP requests and for pushes.
//!
//! Servers read one path in several ways. A request is allowed only if a rule allows it in each.

use super::hosts::{Host, HostRule};
use super::values::spelled;
use glob::{MatchOptions, Pattern};
use percent_encoding::percent_decode_str;
use std::fmt::{self, Display};
use std::str::FromStr;

const COMMON_METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
const ENCODED_SLASH: &str = "%2F";

/// Requests that may be made: `GET api.example.com/v1/**` or `POST,PUT *.example.com:8443/a/*/b`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestRule {
    /// Empty means any.
    methods: Vec<String>,
    hosts: HostRule,
    path: String,
    /// For a server that keeps an encoded slash in its segment, and for one that splits there.
    patterns: [Pattern; 2],
}
spelled!(RequestRule, "a request such as \"GET api.example.com/v1/**\"", "string");

/// `text` decoded, with `slash` for each encoded slash.
fn decoded(text: &str, slash: &str) -> String {
    let segment = |it| percent_decode_str(it).decode_utf8_lossy().replace('/', slash);
    Vec::from_iter(text.split('/').map(segment)).join("/")
}

fn without_parameters(segment: &str) -> &str {
    segment.split(';').next().unwrap_or(segment)
}

/// Why some server would take `path` for another, if one would.
pub fn ambiguity_of(path: &str) -> Option<&'static str> {
    let mut text = path.to_owned();
    // Some decode twice.
    for _ in 0..2 {
        text = decoded(&text, "/");
    }
    let is_dots = |segment| matches!(without_parameters(segment).trim_end(), "." | "..");
    if !path.starts_with('/') {
        Some("the path does not start with a slash")
    } else if text.split('/').any(is_dots) {
        Some("the path has a . or .. segment")
    } else if path.contains("//") || path.contains("/;") {
        Some("the path has an empty segment")
    } else if text.contains('\\') || text.contains(char::is_control) {
        Some("the path has a backslash or a control character")
    } else {
        None
    }
}

/// Whether the one encoded slash of `path` is that of an npm package, `@scope%2fname`.
fn is_scoped_name(path: &str) -> bool {
    let path = decoded(path, ENCODED_SLASH);
    path.matches(ENCODED_SLASH).count() == 1
        && path.split('/').any(|it| it.starts_with('@') && it.contains(ENCODED_SLASH))
}

fn matches(pattern: &Pattern, path: &str) -> bool {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    pattern.matches_with(path, options)
        || pattern.as_str().ends_with("/**") && pattern.matches_with(&format!("{path}/"), options)
}

impl RequestRule {
    /// The hosts that it is about.
    pub fn hosts(&self) -> &HostRule {
        &self.hosts
    }

    /// Whether this port takes only what some rule allows. Ports 80 and 443 tend to serve the same site.
    #[doc(hidden)]
    pub fn governs(&self, host: &Host, port: u16) -> bool {
        let is_web = [80, 443].contains(&port) && !host.is_loopback();
        self.hosts.covers(host, port)
            || is_web && [80, 443].iter().any(|&it| self.hosts.covers(host, it))
    }

    fn has_method(&self, method: &str) -> bool {
        let has = |method| self.methods.iter().any(|it| it == method);
        self.methods.is_empty() || has(method) || method == "HEAD" && has("GET")
    }

    fn has_path(&self, path: &str) -> bool {
        let in_each_reading = |path: &str| {
            let kept = matches(&self.patterns[0], &decoded(path, ENCODED_SLASH));
            if !path.contains('%') && !self.path.contains('%') {
                return kept;
            }
            let split = matches(&self.patterns[1], &decoded(path, "/"));
            if is_scoped_name(path) { kept || split } else { kept && split }
        };
        let bare = || Vec::from_iter(path.split('/').map(without_parameters)).join("/");
        path == self.path
            || in_each_reading(path) && (!path.contains(';') || in_each_reading(&bare()))
    }

    /// Whether it allows this request. `path` is as it was sent, without its query.
    pub fn allows(&self, method: &str, host: &Host, port: u16, path: &str) -> bool {
        self.hosts.covers(host, port) && self.has_method(method) && self.has_path(path)
    }

    /// Whether `other` allows all that this one does, as far as one sample of its paths shows.
    #[doc(hidden)]
    pub fn is_within(&self, other: &Self) -> bool {
        let sample = self.path.replace("**", "\u{1}/\u{1}/\u{1}").replace('*', "\u{1}");
        let has_methods = other.methods.is_empty()
            || !self.methods.is_empty() && self.methods.iter().all(|it| other.has_method(it));
        has_methods && self.hosts.is_within([&other.hosts].into_iter()) && other.has_path(&sample)
    }
}

impl FromStr for RequestRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = |cause: &str| format!("{text:?} {cause}; write it like GET example.com/v1/**");
        let [methods, url] = Vec::from_iter(text.split_whitespace())[..] else {
            return Err(bad("is not a method and a URL"));
        };
        let listed = methods.split(',').filter(|_| methods != "*");
        let methods = Vec::from_iter(listed.map(str::to_ascii_uppercase));
        let is_method =
            |it: &String| !it.is_empty() && it.chars().all(|c| c.is_ascii_alphabetic() || c == '-');
        if !methods.iter().all(is_method) {
            return Err(bad("does not start with a method"));
        }
        let misspelt = |method: &String| {
            COMMON_METHODS.iter().find(|it| strsim::damerau_levenshtein(it, method) == 1)
        };
        if let Some(meant) =
            methods.iter().filter(|it| !COMMON_METHODS.contains(&it.as_str())).find_map(misspelt)
        {
            return Err(format!("{text:?} has an unknown method; did you mean `{meant}`?"));
        }
        if url.contains(['{', '}']) {
            return Err(bad("has braces, where * stands for any segment"));
        }
        let (port, url) = match url.split_once("://") {
            Some(("https", rest)) => (Some(443), rest),
            Some(("http", rest)) => (Some(80), rest),
            _ => (None, url),
        };
        let (hosts, path) = url.find('/').map_or((url, "/**"), |slash| url.split_at(slash));
        let hosts = hosts.parse::<HostRule>()?.or_port(port);
        if hosts.is_any() {
            return Err(bad("must name its host"));
        }
        if path.contains(['?', '#']) {
            return Err(bad("has a query, which rules do not look at"));
        }
        if let Some(cause) = ambiguity_of(path) {
            return Err(format!("{text:?} could match no request: {cause}"));
        }
        let pattern = |slash| {
            let pieces = path.split('*').map(|piece| Pattern::escape(&decoded(piece, slash)));
            Pattern::new(&Vec::from_iter(pieces).join("*"))
                .map_err(|_| bad("has a ** that is not a whole segment"))
        };
        let patterns = [pattern(ENCODED_SLASH)?, pattern("/")?];
        Ok(Self { methods, hosts, path: path.into(), patterns })
    }
}

impl Display for RequestRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let methods = if self.methods.is_empty() { "*".into() } else { self.methods.join(",") };
        write!(f, "{methods} {}{}", self.hosts, self.path)
    }
}

/// Refs that may be pushed to, such as `refs/heads/agent/*`. As in a refspec, `*` matches slashes too.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RefPattern(Pattern);
spelled!(RefPattern, "a ref such as \"refs/heads/agent/*\"", "string");

/// Whether git would take `name` for a ref, and for no other than it says.
fn is_ref(name: &str) -> bool {
    let is_part = |it: &str| !it.is_empty() && !it.starts_with('.') && !it.ends_with(".lock");
    name.starts_with("refs/")
        && name.split('/').all(is_part)
        && !name.contains("..")
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
}

impl RefPattern {
    /// Whether `name` is one of its refs.
    pub fn matches(&self, name: &str) -> bool {
        is_ref(name) && self.0.matches(name)
    }

    #[doc(hidden)]
    pub fn is_within(&self, other: &Self) -> bool {
        other.0.matches(self.0.as_str())
    }
}

impl FromStr for RefPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pattern = Pattern::new(text).ok().filter(|_| is_ref(&text.replace('*', "x")));
        pattern.map(Self).ok_or(format!("{text:?} is not a full ref, such as refs/heads/agent/*"))
    }
}

impl Display for RefPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(rule: &str, request: &str) -> bool {
        let rule: RequestRule = rule.replace(" /", " example.com/").parse().unwrap();
        assert_eq!(rule.to_string().parse(), Ok(rule.clone()));
        let (method, path) = request.split_once(' ').unwrap();
        ambiguity_of(path).is_none()
            && rule.allows(method, &"example.com".parse().unwrap(), 443, path)
    }

    #[test]
    fn methods_and_wildcards() {
        assert!(allows("get /v1/**", "HEAD /v1") && allows("GET /v1/**", "GET /v1/a/b/"));
        assert!(!allows("GET /v1/**", "GET /v11") && !allows("GET /v1/**", "get /v1/a"));
        assert!(allows("POST,PUT /a/*/b", "PUT /a/x/b") && !allows("* /a/*/b", "PUT /a/x/y/b"));
        assert!(!allows("HEAD /a", "GET /a") && !allows("GET /a", "GET /a/"));
        assert!(allows("* /[a]", "PATCH /%5Ba%5D") && !allows("* /%2A", "GET /a"));
        assert!(allows("GET example.com", "GET /") && !allows("GET http://example.com", "GET /"));
    }

    #[test]
    fn a_path_must_be_allowed_however_it_is_read() {
        for path in [
            "/v1/../admin",
            "/v1/%2e%2E/admin",
            "/v1/%252e%252e/admin",
            "/v1/..;/admin",
            "/v1/..%2fadmin",
            "/v1/a\\..\\..\\admin",
            "/v1/a%5cb",
            "/v1//a",
            "/v1/a%00",
            "/v1%2fa",
        ] {
            assert!(!allows("GET /v1/**", &format!("GET {path}")), "{path}");
        }
        assert!(!allows("GET /a/*", "GET /a/b%2Fdelete") && allows("GET /a/**", "GET /a/b%2Fc"));
        assert!(!allows("GET /*.txt", "GET /key;.txt") && allows("GET /a;b", "GET /a;b"));
        assert!(allows("GET /a/b%2Fc/*", "GET /a/b%2fc/d"));
        for rule in ["GET /*", "GET /@scope/*", "GET /@scope%2fname"] {
            assert!(allows(rule, "GET /@scope%2fname"), "{rule}");
        }
    }

    #[test]
    fn bad_rules_are_refused() {
        for text in [
            "",
            "example.com/a",
            "GET */a",
            "GET a/b?c",
            "GET a/b**",
            "GET a/../b",
            "G/ a",
            "GTE a",
            "GET a/{id}",
        ] {
            assert!(text.parse::<RequestRule>().is_err(), "{text:?}");
        }
        for text in ["main", "refs/heads/../a", "refs//a", "refs/[a]"] {
            assert!(text.parse::<RefPattern>().is_err(), "{text:?}");
        }
        let agent: RefPattern = "refs/heads/agent/*".parse().unwrap();
        assert!(agent.matches("refs/heads/agent/a/b") && !agent.matches("refs/heads/agent/../b"));
    }

    #[test]
    fn a_narrower_rule_is_within_a_wider_one() {
        let is_within = |a: &str, b: &str| {
            a.parse::<RequestRule>().unwrap().is_within(&b.parse::<RequestRule>().unwrap())
        };
        assert!(is_within("HEAD a.b:443/v1/*/c", "GET *.b/v1/**") && is_within("* a/**", "* a"));
        assert!(!is_within("GET a/v1/**", "GET a/v1/*") && !is_within("* a/b", "GET a/b"));
    }
}
