//! Carrying out a plan on macOS.
