fn main() -> std::process::ExitCode {
    skillspy::cli::main()
}
