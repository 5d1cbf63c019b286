//! The `tidepool` command for a wheel, where the name `tidepool` belongs to a launcher that finds torch.

fn main() -> std::process::ExitCode {
    tidepool::main(&tidepool::Library::default())
}
