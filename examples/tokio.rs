//! Waits for several sandboxed commands at once, on one thread of a tokio runtime.

use std::error::Error;
use std::os::fd::{AsFd, OwnedFd};
use stockade::{Report, Sandbox, Stdio};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

async fn run(sandbox: &Sandbox, script: &str) -> Result<(String, Report), Box<dyn Error>> {
    // This blocks for the few milliseconds that it takes to build a sandbox.
    let mut child = sandbox.command("sh").args(["-c", script]).stdout(Stdio::piped()).spawn()?;
    let stdout = OwnedFd::from(child.stdout.take().expect("it is piped"));
    let mut output = String::new();
    pipe::Receiver::from_owned_fd(stdout)?.read_to_string(&mut output).await?;

    // A child's descriptor is a pipe that is closed when the run has ended.
    let ended = pipe::Receiver::from_owned_fd(child.as_fd().try_clone_to_owned()?)?;
    ended.readable().await?;
    Ok((output, child.wait()))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut sandbox = Sandbox::new();
    sandbox.profile("strict");
    let (slow, quick) =
        tokio::try_join!(run(&sandbox, "sleep 1; echo slow"), run(&sandbox, "echo quick; exit 3"))?;
    for (output, report) in [slow, quick] {
        println!("{} exited with {}", output.trim(), report.exit_status());
    }
    Ok(())
}
