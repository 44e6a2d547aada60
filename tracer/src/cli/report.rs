//! `skillspy report`

use super::{output, progress::Progress, replay, say, units::duration};
use crate::config::Config;
use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use skillspy_analysis::{
    Analysis,
    model::{Measure, Model},
    rules::Severity,
    words,
};
use skillspy_event::{Nanos, fleet::CUT_OFF};
use skillspy_views::report::{self, Format, Options, stacks::Scope};
use std::{
    collections::BTreeSet,
    io::{self, IsTerminal},
    ops::RangeInclusive,
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

/// The exit statuses of `--fail-on`.
const FOUND: u8 = 1;
const TOO_LITTLE_SEEN: u8 = 3;
const PROFILE_FLAGS: &str = "Flamegraphs and profiles";
const EXTENSIONS: [(&str, Format); 7] = [
    (".html", Format::Html),
    (".svg", Format::Flamegraph),
    (".folded", Format::Folded),
    (".sarif", Format::Sarif),
    (".pb.gz", Format::Pprof),
    (".pprof", Format::Pprof),
    (".json", Format::Json),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// A recording, from `record`, `top -o` or the agent. Several are merged
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Without it, as the name given to -o ends (.html, .svg, .folded, .sarif, .pb.gz, .json), or else text
    #[arg(short, long, ignore_case = true)]
    format: Option<Format>,
    /// Write here, and not to stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Overwrite it if it exists
    #[arg(long)]
    force: bool,
    /// Workflows, private tools, silences and more, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Exit with 1 if a finding is at least this grave, and with 3 if too little was seen to pass
    #[arg(long, value_name = "SEVERITY", ignore_case = true)]
    fail_on: Option<Severity>,
    /// Rename users, upstream hosts and folders, and show no source, so that the output can leave the team
    #[arg(long)]
    pseudonymize: bool,
    /// For SARIF: the folder on the target that is the repository's root. Without it, the target's working directory
    #[arg(long, value_name = "FOLDER")]
    source_root: Option<String>,
    /// What to count [default: cpu]
    #[arg(long, value_name = "MEASURE", ignore_case = true, help_heading = PROFILE_FLAGS)]
    of: Option<Measure>,
    /// Only this user's requests. Repeat it for several
    #[arg(long, value_name = "NAME", help_heading = PROFILE_FLAGS)]
    user: Vec<String>,
    /// Only calls of this tool or method. Repeat it for several
    #[arg(long, value_name = "NAME", help_heading = PROFILE_FLAGS)]
    tool: Vec<String>,
    /// Only from this time into the recording, such as 10s
    #[arg(long, value_name = "TIME", value_parser = duration, help_heading = PROFILE_FLAGS)]
    from: Option<Duration>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", value_parser = duration, help_heading = PROFILE_FLAGS)]
    to: Option<Duration>,
    /// An earlier recording, for a differential flamegraph against it
    #[arg(long, value_name = "FILE", help_heading = PROFILE_FLAGS)]
    base: Option<PathBuf>,
}

impl Arguments {
    fn format(&self) -> Format {
        let name = self
            .output
            .as_ref()
            .map(|path| path.to_string_lossy().to_lowercase())
            .unwrap_or_default();
        let implied = EXTENSIONS.iter().find(|(extension, _)| name.ends_with(extension));
        self.format.or(implied.map(|(_, format)| *format)).unwrap_or(Format::Text)
    }

    fn focus(&self) -> RangeInclusive<Nanos> {
        let nanos = |time: Duration| time.as_nanos().try_into().unwrap_or(Nanos::MAX);
        self.from.map_or(0, nanos)..=self.to.map_or(Nanos::MAX, nanos)
    }

    /// A flag that the format has no use for would otherwise seem to have worked.
    fn check(&self) -> Result<()> {
        use Format::{Flamegraph, Folded, Html, Perfetto, Pprof, Sarif};
        let is_narrowed =
            !self.user.is_empty() || !self.tool.is_empty() || self.from.or(self.to).is_some();
        let needs: [(bool, &str, &[Format]); 4] = [
            (
                is_narrowed,
                "--user, --tool, --from and --to need",
                &[Flamegraph, Folded, Pprof, Perfetto, Html],
            ),
            (self.of.is_some(), "--of needs", &[Flamegraph, Folded, Pprof]),
            (self.base.is_some(), "--base needs", &[Flamegraph, Folded]),
            (self.source_root.is_some(), "--source-root needs", &[Sarif]),
        ];
        for (is_given, flags, formats) in needs {
            let names = formats
                .iter()
                .filter_map(|format| Some(format.to_possible_value()?.get_name().to_owned()));
            ensure!(
                !is_given || formats.contains(&self.format()),
                "{flags} --format {}",
                names.collect::<Vec<_>>().join(" or ")
            );
        }
        ensure!(!self.focus().is_empty(), "--from is later than --to. Swap them");
        let is_binary_on_screen =
            self.format() == Pprof && self.output.is_none() && io::stdout().is_terminal();
        ensure!(!is_binary_on_screen, "a profile is not text. Write it to a file with -o");
        let Some(output) = &self.output else { return Ok(()) };
        let is_input = |input: &PathBuf| {
            output
                .canonicalize()
                .is_ok_and(|output| input.canonicalize().is_ok_and(|input| input == output))
        };
        ensure!(
            !self.files.iter().chain(&self.base).any(is_input),
            "the report would overwrite its own recording. Give -o another name"
        );
        output::check_free(output, self.force)
    }

    /// Also returns the names of `--user`, as their pseudonyms if there are any.
    fn load(&self, paths: &[PathBuf]) -> Result<(Model, Vec<String>)> {
        let (model, mut pseudonyms) = replay::load(paths, self.pseudonymize, self.focus())?;
        if model.end.is_none() {
            say(&format!("skillspy: {}: {CUT_OFF}", paths[0].display()));
        }
        let users = self.user.iter().map(|user| {
            pseudonyms.as_mut().map_or(user.clone(), |known| known.user(user).to_string())
        });
        Ok((model, users.collect()))
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let config = Config::load(arguments.config.as_deref())?;
    arguments.check()?;
    let (model, users) = arguments.load(&arguments.files)?;
    let base = arguments.base.clone().map(|path| arguments.load(&[path])).transpose()?;
    let analysis = Analysis::of(&model, &config.policy);
    let options = Options {
        scope: Scope {
            measure: arguments.of.unwrap_or_default(),
            users,
            tools: arguments.tool.clone(),
        },
        base: base.as_ref().map(|(model, users)| (model, users.as_slice())),
        source_root: arguments.source_root.as_deref(),
    };
    check_names(arguments, &analysis, &options.scope)?;
    let progress = arguments.output.is_some().then(|| Progress::spinner("writing the report"));
    output::write(arguments.output.as_deref(), arguments.force, |out| {
        report::write(&analysis, arguments.format(), &options, out)
    })?;
    drop(progress);
    Ok(arguments
        .fail_on
        .or(config.fail_on)
        .map_or(ExitCode::SUCCESS, |threshold| verdict(&analysis, threshold)))
}

/// A misspelt name would give an empty result that looks like an answer.
fn check_names(arguments: &Arguments, analysis: &Analysis, scope: &Scope) -> Result<()> {
    for (given, user) in arguments.user.iter().zip(&scope.users) {
        if !analysis.users.iter().any(|known| *known.user == **user) {
            bail!("the recording has no user `{given}`. The text report lists its users");
        }
    }
    let tools = || analysis.model.requests.rows().map(|row| &**row.operation());
    match scope.tools.iter().find(|tool| !tools().any(|known| known == *tool)) {
        Some(tool) => {
            bail!("the recording has no call of `{tool}`. `skillspy view` lists its requests")
        }
        None => Ok(()),
    }
}

fn verdict(analysis: &Analysis, threshold: Severity) -> ExitCode {
    let failing = analysis.findings.iter().filter(|finding| finding.severity >= threshold).count();
    if failing > 0 {
        say(&format!(
            "skillspy: {} at {} or above",
            words::count(failing as u64, "finding"),
            words::variant(threshold)
        ));
        return FOUND.into();
    }
    let hiding: Vec<_> = analysis.gaps.iter().filter(|gap| gap.hazard().is_some()).collect();
    let Some(reason) = skillspy_analysis::gaps::too_little_seen(&analysis.gaps) else {
        return ExitCode::SUCCESS;
    };
    say(&format!("skillspy: too little was seen to pass: {reason}"));
    for gap in &hiding {
        say(&format!("  - {}", gap.sentence()));
    }
    let codes: BTreeSet<&str> = hiding.iter().map(|gap| gap.code.name()).collect();
    say(&format!(
        "To pass all the same, put this in the config: accept_gaps = {:?}",
        Vec::from_iter(codes)
    ));
    TOO_LITTLE_SEEN.into()
}
