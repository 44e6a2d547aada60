/// Reading messages makes many small allocations, and with glibc's they are a tenth of the tracer's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    skillspy::cli::main()
}
