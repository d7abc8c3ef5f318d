//! Links the release binary statically where a static glibc is installed: loading shared libraries
//! is a tenth of a launch. `-C target-feature=+crt-static` would do the same, but a package cannot
//! set it for itself, so the libraries that rustc names are shadowed by linker scripts instead.
//! It does nothing when the package is built as a dependency.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=STOCKADE_DYNAMIC");
    let var = |name| env::var(name).unwrap_or_default();
    let is_native_release = var("PROFILE") == "release" && var("TARGET") == var("HOST");
    let builds_command =
        option_env!("CARGO_PRIMARY_PACKAGE").is_some() && !var("CARGO_FEATURE_CLI").is_empty();
    if !builds_command
        || !is_native_release
        || !var("TARGET").ends_with("linux-gnu")
        || !var("STOCKADE_DYNAMIC").is_empty()
    {
        return Ok(());
    }
    let compiler = env::var("RUSTC_LINKER").unwrap_or("cc".into());
    let find = |name: &str| {
        let printed =
            Command::new(&compiler).arg(format!("-print-file-name={name}")).output().ok()?;
        Some(String::from_utf8(printed.stdout).ok()?.trim().to_owned())
            .filter(|it| it.starts_with('/'))
    };
    // Before glibc 2.34, which merged libpthread into libc, a static program cannot resolve names.
    let is_merged = find("libpthread.so").is_none();
    let archives: Option<Vec<_>> =
        ["libc.a", "libm.a", "libgcc_eh.a", "libgcc.a"].map(find).into_iter().collect();
    let Some(archives) = archives.filter(|_| is_merged && find("rcrt1.o").is_some()) else {
        return Ok(());
    };
    let scripts = PathBuf::from(var("OUT_DIR"));
    for shadowed in ["libc.so", "libm.so", "libgcc_s.so"] {
        fs::write(scripts.join(shadowed), format!("GROUP({})\n", archives.join(" ")))?;
    }
    println!("cargo::rustc-link-arg-bins=-L{}", scripts.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
    Ok(())
}
