//! The messages of the protocol. docs/serve.md describes them.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::num::NonZeroU8;
use std::path::PathBuf;
use stockade_policy::profile::{Digest, Profile, Span, with_fix};

pub const PARSE_ERROR: i32 = -32700;
pub const INVALID_REQUEST: i32 = -32600;
pub const NO_SUCH_METHOD: i32 = -32601;
pub const INVALID_PARAMS: i32 = -32602;
/// stockade refused. The error's `data` has the `kind`.
pub const REFUSED: i32 = -32000;
pub const BUSY: i32 = -32001;

#[derive(Debug, Serialize)]
pub struct Failure {
    pub code: i32,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<crate::Error>,
}

impl Failure {
    pub fn new(code: i32, message: impl ToString) -> Self {
        Self { code, message: message.to_string().chars().take(1000).collect(), data: None }
    }
}

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        Self { data: Some(error.clone()), ..Self::new(REFUSED, error) }
    }
}

pub enum Incoming {
    /// With no id, it is not answered.
    Request { id: Option<Value>, call: Call },
    /// The client's answer to `approve`.
    Answer { id: Value, is_yes: bool },
}

pub enum Call {
    Run(Box<RunParams>),
    Cancel(Running),
    OutputTaken(Running),
    OpenSession(Box<OpenSession>),
    CloseSession(CloseSession),
    Diff(Changes),
    Apply(Changes),
    Discard(Changes),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunParams {
    pub argv: Vec<String>,
    pub cwd: Option<PathBuf>,
    pub stdin: Option<Data>,
    pub policy: Option<Profile>,
    pub session: Option<u64>,
    pub stage: Option<PathBuf>,
    pub sha256: Option<Digest>,
    pub timeout: Option<Span>,
    pub window: Option<NonZeroU8>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(default)]
    pub encoding: Encoding,
    #[serde(default)]
    pub stream: bool,
    #[serde(default)]
    pub explain: bool,
    #[serde(default)]
    pub scrub: bool,
    #[serde(default)]
    pub approve: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OpenSession {
    pub cwd: Option<PathBuf>,
    pub policy: Option<Profile>,
    pub expiry: Option<Span>,
    #[serde(default)]
    pub explain: bool,
    #[serde(default)]
    pub approve: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CloseSession {
    pub session: u64,
}

/// Names a request that is being served.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Running {
    pub id: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Changes {
    pub stage: PathBuf,
    #[serde(default)]
    pub paths: Vec<PathBuf>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text, or an object with `base64`")]
pub enum Data {
    Text(String),
    Bytes { base64: String },
}

impl Data {
    pub fn into_bytes(self) -> Result<Vec<u8>, Failure> {
        match self {
            Self::Text(text) => Ok(text.into()),
            Self::Bytes { base64 } => BASE64_STANDARD
                .decode(base64)
                .map_err(|error| Failure::new(INVALID_PARAMS, format!("stdin: {error}"))),
        }
    }
}

/// How output is sent.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    /// What is not UTF-8 becomes U+FFFD.
    #[default]
    Text,
    Base64,
}

impl Encoding {
    pub fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Text => String::from_utf8_lossy(bytes).into_owned(),
            Self::Base64 => BASE64_STANDARD.encode(bytes),
        }
    }
}

/// Reads one line. A failure comes with the id to answer it under, or none for a notification.
pub fn parse(line: &[u8]) -> Result<Incoming, (Option<Value>, Failure)> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    let message = serde_json::from_slice(line)
        .map_err(|error| (Some(Value::Null), Failure::new(PARSE_ERROR, error)))?;
    let Value::Object(mut message) = message else {
        return Err((
            Some(Value::Null),
            Failure::new(INVALID_REQUEST, "a message is one object; batches are not taken"),
        ));
    };
    let id = message.remove("id");
    let is_sound = id.as_ref().is_none_or(|id| {
        id.is_null() || id.is_number() || id.as_str().is_some_and(|it| it.len() <= 256)
    });
    let reply_to = id.clone().filter(|_| is_sound).unwrap_or_default();
    let fail = |code, text: &str| (Some(reply_to.clone()), Failure::new(code, text));
    if !is_sound || message.get("jsonrpc").is_none_or(|version| version != "2.0") {
        return Err(fail(
            INVALID_REQUEST,
            "`jsonrpc` must be \"2.0\", and `id` a number or a short string",
        ));
    }
    let Some(Value::String(method)) = message.remove("method") else {
        let is_answer = message.contains_key("result") || message.contains_key("error");
        let answer = id.filter(|_| is_answer).map(|id| Incoming::Answer {
            id,
            is_yes: message.get("result").is_some_and(|it| it == true),
        });
        return answer.ok_or_else(|| fail(INVALID_REQUEST, "there is no `method`"));
    };
    let fail = |code, text: &str| (id.clone(), Failure::new(code, text));
    let params = match message.remove("params") {
        None | Some(Value::Null) => serde_json::json!({}),
        Some(params @ Value::Object(_)) => params,
        Some(_) => return Err(fail(INVALID_PARAMS, "`params` must be an object")),
    };
    let call = match &*method {
        "run" => Deserialize::deserialize(params).map(Call::Run),
        "cancel" => Deserialize::deserialize(params).map(Call::Cancel),
        "output.taken" => Deserialize::deserialize(params).map(Call::OutputTaken),
        "session.open" => Deserialize::deserialize(params).map(Call::OpenSession),
        "session.close" => Deserialize::deserialize(params).map(Call::CloseSession),
        "changes.diff" => Deserialize::deserialize(params).map(Call::Diff),
        "changes.apply" => Deserialize::deserialize(params).map(Call::Apply),
        "changes.discard" => Deserialize::deserialize(params).map(Call::Discard),
        _ => {
            return Err(fail(
                NO_SUCH_METHOD,
                "the methods are run, cancel, output.taken, session.open, session.close, changes.diff, changes.apply and changes.discard",
            ));
        }
    };
    match call {
        Ok(call) => Ok(Incoming::Request { id, call }),
        Err(error) => Err(fail(INVALID_PARAMS, &with_fix(&error.to_string()))),
    }
}
