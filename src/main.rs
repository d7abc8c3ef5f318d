fn main() -> std::process::ExitCode {
    stockade::cli::main()
}
