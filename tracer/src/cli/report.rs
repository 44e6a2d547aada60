//! `skillspy report`

use super::{
    diff, output,
    progress::Progress,
    replay, say,
    units::{Instant, instant},
};
use crate::config::Config;
use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use skillspy_analysis::{
    Analysis,
    diff::is_known,
    model::{Measure, Model},
    rules::Severity,
    words,
};
use skillspy_event::{Header, Nanos, fleet::CUT_OFF};
use skillspy_views::report::{self, Format, Options, exposures, stacks::Scope};
use std::{
    collections::BTreeSet,
    io::{self, IsTerminal},
    ops::RangeInclusive,
    path::PathBuf,
    process::ExitCode,
};

/// The exit statuses of `--fail-on`.
const FOUND: u8 = 1;
const TOO_LITTLE_SEEN: u8 = 3;
const PROFILE_FLAGS: &str = "Flamegraphs, profiles and CSV";
const EXTENSIONS: [(&str, Format); 8] = [
    (".csv", Format::Csv),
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
    /// Without it, as the name given to -o ends (.html, .svg, .folded, .sarif, .pb.gz, .json, .csv), or else text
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
    /// An earlier recording. --fail-on then counts only the findings that it lacks
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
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
    /// Only from this time: into the recording, such as 10s, or in UTC, such as 2026-03-01T14:03:07Z
    #[arg(long, value_name = "TIME", value_parser = instant, help_heading = PROFILE_FLAGS)]
    from: Option<Instant>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", value_parser = instant, help_heading = PROFILE_FLAGS)]
    to: Option<Instant>,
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

    fn focus(&self, header: &Header) -> Result<RangeInclusive<Nanos>> {
        let since_start = |instant: Instant| instant.since(header.started_unix_ms);
        let to_ns = self.to.map_or(Some(Nanos::MAX), since_start).with_context(|| {
            format!(
                "--to is before the recording, which starts at {}. Give a later time, in UTC",
                words::utc(header, 0)
            )
        })?;
        // A time is shown to the millisecond, and --to includes all of the one that it names.
        let rest_ns = if matches!(self.to, Some(Instant::Utc(_))) { 999_999 } else { 0 };
        let focus = self.from.and_then(since_start).unwrap_or(0)..=to_ns.saturating_add(rest_ns);
        ensure!(!focus.is_empty(), "--from is later than --to. Swap them");
        Ok(focus)
    }

    /// A flag that the format has no use for would otherwise seem to have worked.
    fn check(&self) -> Result<()> {
        use Format::{Csv, Flamegraph, Folded, Html, Perfetto, Pprof, Sarif};
        let is_narrowed =
            !self.user.is_empty() || !self.tool.is_empty() || self.from.or(self.to).is_some();
        let needs: [(bool, &str, &[Format]); 4] = [
            (
                is_narrowed,
                "--user, --tool, --from and --to need",
                &[Flamegraph, Folded, Pprof, Perfetto, Html, Csv],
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
            !self.files.iter().chain(&self.base).chain(&self.baseline).any(is_input),
            "the report would overwrite its own recording. Give -o another name"
        );
        output::check_free(output, self.force)
    }

    /// Also returns the names of `--user`, as their pseudonyms if there are any.
    fn load(&self, paths: &[PathBuf]) -> Result<(Model, Vec<String>)> {
        let (model, mut pseudonyms) =
            replay::load(paths, self.pseudonymize, |header| self.focus(header))?;
        ensure!(
            !matches!(self.from, Some(Instant::Utc(_))) || *model.focus.start() <= model.now_ns,
            "--from is after the recording, which ends at {}. Give an earlier time, in UTC",
            words::utc(&model.header, model.now_ns)
        );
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
    let baseline = arguments
        .baseline
        .as_deref()
        .map(|path| diff::load(path, arguments.pseudonymize))
        .transpose()?;
    let baseline = baseline.as_ref().map(|model| Analysis::of(model, &config.policy));
    baseline.iter().try_for_each(|baseline| diff::check_related(baseline, &analysis))?;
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
    if arguments.format() == Format::Csv {
        say(&format!("{}. {}", exposures::headline(&analysis), exposures::note(&analysis)));
    }
    if let Some(baseline) = &baseline {
        let known = analysis.findings.iter().filter(|finding| is_known(finding, baseline)).count();
        let all = words::count(analysis.findings.len() as u64, "finding");
        say(&format!(
            "skillspy: the baseline has {known} of the {all} too, and --fail-on does not count those"
        ));
    }
    Ok(arguments
        .fail_on
        .or(config.fail_on)
        .map_or(ExitCode::SUCCESS, |threshold| verdict(&analysis, baseline.as_ref(), threshold)))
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

pub(super) fn verdict(
    analysis: &Analysis,
    baseline: Option<&Analysis>,
    threshold: Severity,
) -> ExitCode {
    let grave = analysis.findings.iter().filter(|finding| finding.severity >= threshold);
    let failing =
        grave.filter(|finding| baseline.is_none_or(|old| !is_known(finding, old))).count();
    if failing > 0 {
        say(&format!(
            "skillspy: {} at {} or above",
            words::count(
                failing as u64,
                if baseline.is_some() { "new finding" } else { "finding" }
            ),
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
