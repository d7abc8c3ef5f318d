//! A tool broker: each line of input is a shell command, and `--sandbox` confines them.
//!
//!     echo 'ls ~' | cargo run --example broker -- --sandbox

use std::io::{self, Write};
use std::time::Duration;

fn main() -> io::Result<()> {
    let mut sandbox = stockade::Sandbox::new();
    sandbox.timeout(Duration::from_secs(30)).pool(&stockade::Pool::new(2)?);
    let is_sandboxed = std::env::args().any(|it| it == "--sandbox");
    for line in io::stdin().lines() {
        let arguments = ["-c", &line?];
        let (status, stdout, stderr) = if is_sandboxed {
            let output = sandbox.command("sh").args(arguments).output();
            (output.report.exit_status().into(), output.stdout, output.stderr)
        } else {
            let output = std::process::Command::new("sh").args(arguments).output()?;
            (output.status.code().unwrap_or(-1), output.stdout, output.stderr)
        };
        io::stdout().write_all(&[stdout, stderr].concat())?;
        println!("[status {status}]");
    }
    Ok(())
}
