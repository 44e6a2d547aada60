//! The flags that `record`, `top`, `agent` and `demo` share.

use super::units;
use skillspy_detect::wire::users::Source;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct TraceFlags {
    /// The share of one core that the probes may cost the target, averaged over 10 s. The tracer may
    /// use as much again. 100 keeps every probe on, whatever it costs
    #[arg(long, value_name = "PERCENT", default_value = "5", value_parser = units::percent)]
    pub budget: f64,
    /// Only read the heap: state, the memory breakdown and heap histograms. It needs only the right to
    /// read the process, and can run for days
    #[arg(long)]
    pub no_probes: bool,
    /// What names a user: header:NAME, jwt:CLAIM, cookie:NAME, query:NAME, path:INDEX, arg:PATH or
    /// meta:KEY. Join several with +. Repeat the flag for fallbacks
    #[arg(long, value_name = "SOURCE")]
    pub user_from: Vec<Source>,
    /// What names a user's tenant, in the same form as --user-from. Users of one tenant may share data
    #[arg(long, value_name = "SOURCE")]
    pub tenant_from: Vec<Source>,
    /// Make fingerprints the same in every recording, so that `whois` can name them. A missing file is created
    #[arg(long, value_name = "FILE")]
    pub fingerprint_key: Option<PathBuf>,
    /// Also trace the Node processes below it, such as cluster workers and stdio children
    #[arg(long)]
    pub subprocesses: bool,
    /// List the state of Node's own modules too
    #[arg(long)]
    pub internals: bool,
    /// Workflows, private tools, user sources, silences and more, in TOML
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Show the values and handles that findings are about. The output then holds secrets
    #[arg(long)]
    pub keep_values: bool,
    /// Rename users, upstream hosts and folders, and keep no source, so that the output can leave the team
    #[arg(long, conflicts_with = "keep_values")]
    pub pseudonymize: bool,
    /// Send requests as spans and findings as log records, by OTLP/HTTP. With no URL, to where the
    /// OTEL_* variables say
    #[arg(long, value_name = "URL")]
    pub otlp: Option<Option<String>>,
    /// Serve /metrics for Prometheus. A port alone is on loopback
    #[arg(long, value_name = "ADDRESS")]
    pub metrics: Option<String>,
}
