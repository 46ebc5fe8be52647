fn main() -> std::process::ExitCode {
    stalltrace::run()
}
