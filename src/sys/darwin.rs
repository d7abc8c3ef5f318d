//! What only macOS needs.
