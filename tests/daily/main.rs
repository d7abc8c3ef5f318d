//! What makes stockade fit for daily work: a home, leftovers, a project's profile, installed tools.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;

mod add_ons;
mod descriptors;
mod hints;
mod home;
mod installed;
mod leftovers;
mod project_profile;
