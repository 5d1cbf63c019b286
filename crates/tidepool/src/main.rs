//! The `tidepool` command.

fn main() -> std::process::ExitCode {
    tidepool::main(&tidepool::Library::default())
}
