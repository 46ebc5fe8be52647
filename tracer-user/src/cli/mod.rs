//! Commands, messages and exit status.

/// Runs the command that the process's arguments name.
pub fn run() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
