//! The record of a run's HTTP requests.

use serde::{Deserialize, Serialize};

/// Requests to an inspected host that were alike. It has no query, header, body or secret.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct HttpRequest {
    /// The scheme, host and path. The path is left out if the request's head carried a key.
    pub url: String,
    /// Such as `GET`, or `*` if it is not recorded.
    pub method: String,
    /// The status that the command was given, if it got a reply.
    pub status: Option<u16>,
    /// stockade sent none of it to the server.
    pub refused: bool,
    /// The names of the secrets that were put into it.
    pub secrets: Vec<String>,
    /// How many there were.
    pub count: u64,
}

impl HttpRequest {
    #[doc(hidden)]
    pub fn new(method: &str, url: &str) -> Self {
        Self { method: method.into(), url: url.into(), ..Self::default() }
    }
}
