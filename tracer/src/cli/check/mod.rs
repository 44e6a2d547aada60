//! `skillspy check`

pub(crate) mod observer;
mod reproductions;

use super::{diff, output, progress::Progress, report::verdict, say, signals::Signals, units};
use crate::{
    config::{Config, users::UsersFile},
    live, runtime,
};
use anyhow::{Result, anyhow, bail, ensure};
use observer::{Observer, Seen};
use reproductions::Reproductions;
use skillspy_analysis::{
    Analysis,
    rules::Severity,
    words::{self, count},
};
use skillspy_check::{Driver, Endpoint, GivenCall, Limits, Permission};
use skillspy_event::{
    Event,
    check::{Check, Results, TENANT_HEADER, USER_HEADER},
    gaps::GapCode,
    recording::Writer,
};
use skillspy_views::report::{self, Format, Options};
use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

/// Detection waits about this long for what may still come, before it reports a crossing.
const SETTLING: Duration = Duration::from_millis(2500);
/// Growth takes 20 s to show.
const GROWTH_DURATION: Duration = Duration::from_secs(24);
const MAX_DURATION: Duration = Duration::from_secs(3600);
/// A traced process must have been seen to read the handshakes within this time.
const SIGHTING_TIMEOUT: Duration = Duration::from_secs(3);
const NOTHING_TESTED: &str = "no tool succeeded for two users";
const CUT_SHORT: &str = "the check was ended before all of its calls were made";

#[derive(clap::Args)]
pub struct Arguments {
    /// The server's MCP endpoint, over Streamable HTTP or the older SSE. Nothing else is talked to
    #[arg(long)]
    url: String,
    /// At least two users with their headers, and any [[call]], in TOML
    #[arg(long, value_name = "FILE")]
    users: PathBuf,
    /// Also trace the server, so that findings have their variable and line. It needs root
    #[arg(short, long)]
    pid: Option<u32>,
    /// Also call this tool, though it is not marked read-only. Repeat it for several
    #[arg(long, value_name = "TOOL")]
    allow: Vec<String>,
    /// Call every tool. Use it only on a server whose data may be changed or lost
    #[arg(long)]
    allow_all: bool,
    #[arg(short, long, default_value = "text", ignore_case = true)]
    format: Format,
    /// Exit with 1 if a finding is at least this grave, and with 3 if too little was tested to pass [default: high]
    #[arg(long, value_name = "SEVERITY", ignore_case = true)]
    fail_on: Option<Severity>,
    /// An earlier recording. --fail-on then counts only the findings that it lacks
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Workflows, private tools, silences and more, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Make the same calls as an earlier run, which has printed this number
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// No call starts after this long
    #[arg(short, long, default_value = "90s", value_parser = units::duration)]
    duration: Duration,
    /// The most calls a second, of all users together
    #[arg(long, value_name = "N", default_value = "50", value_parser = clap::value_parser!(u32).range(1..=1000))]
    rate: u32,
    /// With --pid: the share of one core that the probes may cost the server
    #[arg(long, value_name = "PERCENT", default_value = "10", value_parser = units::percent)]
    budget: f64,
    /// For SARIF: the folder on the server that is the repository's root. Without it, its working directory
    #[arg(long, value_name = "FOLDER")]
    source_root: Option<String>,
    /// Also write a recording
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Overwrite it if it exists
    #[arg(long)]
    force: bool,
}

impl Arguments {
    /// What is wrong must show before any tool is called.
    fn check(&self) -> Result<()> {
        ensure!(
            self.duration <= MAX_DURATION,
            "--duration is at most 1h. For longer, use `skillspy record`"
        );
        let is_binary_on_screen = self.format == Format::Pprof && io::stdout().is_terminal();
        ensure!(!is_binary_on_screen, "a profile is not text. Redirect stdout to a file");
        let Some(path) = &self.output else { return Ok(()) };
        output::check_writable(path, self.force)
    }

    /// The config, with users and tenants named by the headers that the driver adds.
    fn load_config(&self) -> Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        for (sources, header) in
            [(&mut config.user_from, USER_HEADER), (&mut config.tenant_from, TENANT_HEADER)]
        {
            sources
                .insert(0, format!("header:{header}").parse().map_err(|error| anyhow!("{error}"))?);
        }
        Ok(config)
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let endpoint: Endpoint = arguments.url.parse()?;
    let UsersFile { users, calls } = UsersFile::load(&arguments.users)?;
    let config = arguments.load_config()?;
    let baseline = arguments.baseline.as_deref().map(|path| diff::load(path, false)).transpose()?;
    arguments.check()?;

    let signals = Signals::catch()?;
    let (header, source, tap) = match arguments.pid {
        Some(pid) => {
            let (header, source) =
                live::commands::check::attach(pid, arguments.budget, &config, signals.clone())?;
            (header, source, None)
        }
        None => observer::client_view(&endpoint, &config, signals.clone())
            .map(|(header, source, tap)| (header, source, Some(tap)))?,
    };
    let check = Check {
        seed: arguments.seed.unwrap_or_else(|| fastrand::u32(..).into()),
        is_client_view: tap.is_some(),
    };
    let observer = Observer::start(header, check, source, signals.clone())?;
    let limits = Limits {
        duration: arguments.duration,
        calls_per_second: arguments.rate,
        least_duration: if check.is_client_view { Duration::ZERO } else { GROWTH_DURATION },
        stop: signals.stop.clone(),
    };
    let runtime = runtime::handle()?;
    let _context = runtime.enter();
    let mut driver = Driver::new(endpoint.clone(), users, check.seed, limits, tap)?;
    let mut reproductions = Reproductions::default();
    let driven = runtime.block_on(async {
        let work = async {
            prepare(arguments, &calls, &mut driver, &observer, &endpoint).await?;
            say(&format!("The seed is {}", check.seed));
            drive(&mut driver, &observer, &config, &mut reproductions).await;
            Ok(())
        };
        let driven: Result<()> = tokio::select! { driven = work => driven, () = Driver::stopped(&signals.stop) => Ok(()) };
        driver.progress = None;
        driver.close().await;
        driven
    });
    let was_cut_short = signals.is_interrupted();
    let seen = observer.finish();
    let mut seen = driven.and(seen)?;
    conclude(&mut seen, &driver, &reproductions, &config, was_cut_short);

    let analysis = Analysis::of(&seen.model, &config.policy);
    let options = Options { source_root: arguments.source_root.as_deref(), ..Options::default() };
    output::write(None, false, |out| report::write(&analysis, arguments.format, &options, out))?;
    if let Some(path) = &arguments.output {
        output::write(Some(path), arguments.force, |out| {
            let mut writer = Writer::new(out, &seen.model.header)?;
            seen.events.iter().try_for_each(|event| writer.write(event))?;
            Ok(writer.finish().map(drop)?)
        })?;
    }
    let baseline = baseline.as_ref().map(|model| Analysis::of(model, &config.policy));
    baseline.iter().try_for_each(|baseline| diff::check_related(baseline, &analysis))?;
    Ok(verdict(
        &analysis,
        baseline.as_ref(),
        arguments.fail_on.or(config.fail_on).unwrap_or(Severity::High),
    ))
}

/// Connects, and says what will be called. It calls no tool.
async fn prepare(
    arguments: &Arguments,
    calls: &[GivenCall],
    driver: &mut Driver,
    observer: &Observer,
    endpoint: &Endpoint,
) -> Result<()> {
    let permission = if arguments.allow_all {
        Permission::All
    } else {
        Permission::Named(arguments.allow.clone())
    };
    driver.connect(&permission, calls).await?;
    let is_seen = || {
        observer.seen().model.requests.rows().any(|row| {
            row.request.request_id.as_deref().is_some_and(skillspy_check::is_own_request_id)
        })
    };
    let deadline = Instant::now() + SIGHTING_TIMEOUT;
    while let Some(pid) = arguments.pid.filter(|_| !is_seen()) {
        if Instant::now() > deadline {
            bail!(
                "process {pid} does not serve {endpoint}: it was not seen to read the requests that were sent there. Find the right PID with `skillspy ps`, or leave --pid out"
            );
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let (tools, others) = driver.plan();
    let names = if tools.is_empty() {
        String::new()
    } else {
        format!(": {}", words::list(&tools, tools.len()))
    };
    say(&format!("checking {endpoint}. It will call {}{names}", count(tools.len() as u64, "tool")));
    if others > 0 {
        say(&format!("It will also read {others} of its resources and prompts"));
    }
    Ok(())
}

async fn drive(
    driver: &mut Driver,
    observer: &Observer,
    config: &Config,
    reproductions: &mut Reproductions,
) {
    let progress = Progress::spinner("");
    driver.progress = Some(Box::new(move |schedule, calls| {
        progress.0.set_message(format!("{schedule}: {} so far", count(calls as u64, "call")))
    }));
    let workflows =
        Vec::from_iter(config.policy.workflows.iter().map(|workflow| workflow.steps.clone()));
    driver.run(&workflows).await;
    observer
        .seen()
        .model
        .apply(Event::Checked(Results { issuers: driver.issuers(), ..Results::default() }.into()));
    // A logout may end a user's access, so what has been found is replayed first.
    reproductions.replay(driver, observer, &config.policy).await;
    if driver.run_logouts().await {
        reproductions.replay(driver, observer, &config.policy).await;
    }
}

/// Adds what only the driver knows, before the `End` that must stay the last event.
fn conclude(
    seen: &mut Seen,
    driver: &Driver,
    reproductions: &Reproductions,
    config: &Config,
    was_cut_short: bool,
) {
    let (tested, untested) = driver.coverage();
    let mut events = Vec::new();
    let incomplete =
        if was_cut_short { Some(CUT_SHORT) } else { tested.is_empty().then_some(NOTHING_TESTED) };
    events.extend(incomplete.map(|text| Event::blind_spot(GapCode::IncompleteCheck, text)));
    if !untested.is_empty() {
        let (names, all) = (
            words::list(untested.iter().map(|untested| &untested.tool), 5),
            tested.len() + untested.len(),
        );
        events.push(Event::blind_spot(
            GapCode::UntestedTools,
            format!("{} of {} not tested: {names}", untested.len(), count(all as u64, "tool")),
        ));
    }
    let reproductions = reproductions.describe(driver, &Analysis::of(&seen.model, &config.policy));
    events.push(Event::Checked(
        Results { tested, untested, issuers: driver.issuers(), reproductions }.into(),
    ));
    events.iter().for_each(|event| seen.model.apply(event.clone()));
    let end = seen.events.pop_if(|event| matches!(event, Event::End { .. }));
    seen.events.extend(events.into_iter().chain(end));
}
