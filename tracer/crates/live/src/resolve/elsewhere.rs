//! Turns the records of threads other than the traced one into observations.

use super::{Resolver, sample, stacks::Detail};
use crate::probe::{Verdicts, records::Elsewhere};
use skillspy_abi::owner;
use skillspy_event::{Event, Moment, Nanos};
use skillspy_heap::v8::random::next_number;
use skillspy_observation::Observed;

impl Resolver {
    pub(super) fn resolve_elsewhere<'a>(
        &mut self,
        record: Elsewhere<'a>,
        verdicts: &mut Verdicts,
        at_ns: Nanos,
    ) -> Option<Observed<'a>> {
        match record {
            Elsewhere::Sample(seen, frames) => {
                let stack = self.stacks.number_in_worker(&seen, frames, &mut self.definitions)?;
                return Some(sample(&seen, stack));
            }
            Elsewhere::Draw(seen, frames) => {
                let stack =
                    self.stacks.number(&seen, frames, Detail::DrawerScripts, &mut self.definitions);
                let moment = Moment {
                    at_ns,
                    request: None,
                    unsure: false,
                    unwatched: true,
                    skipped: 0,
                    stack,
                };
                self.definitions.extend(self.is_main.then_some(Event::Random(moment)));
                let number = next_number(&seen.generator, self.heap.layout.doubles);
                return Some(Observed::Draw { token: owner::UNWATCHED, stack, number });
            }
            Elsewhere::Write(file, bytes) => {
                let log = self.files.log_at(file.fd, at_ns);
                verdicts.judge_file(file.fd, log.is_some(), file.detail, file.header.at_ns);
                return log.map(|log| Observed::LogWrite { log, bytes });
            }
            Elsewhere::Open(file, path) => self.files.on_open(path, file.detail, at_ns),
            Elsewhere::Close(file) => self.files.on_close(file.fd),
            Elsewhere::FullGc => self.stacks.on_full_gc(),
        }
        None
    }
}
