//! Holds the probes: turns them on and off, aims them, and drops those that have become dangerous.

use super::{link::Link, windows::Windows};
use crate::{
    event::{Event, Group},
    probe::Probes,
    target::{Blindness, presence::Presence},
};
use anyhow::Result;
use std::time::Duration;

const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// In the order in which they come on, so that each request that is seen is seen by all of them.
const ALL: [Group; 7] = [
    Group::Gc,
    Group::Owners,
    Group::Maps,
    Group::Watchpoints,
    Group::Random,
    Group::Samples,
    Group::Wire,
];
/// These have probes in V8's builtins, or are of no use without owners.
const ON_BUILTINS: [Group; 4] = [Group::Owners, Group::Maps, Group::Watchpoints, Group::Random];
const IN_WINDOWS: [Group; 3] = [Group::Owners, Group::Maps, Group::Watchpoints];

pub struct Control {
    probes: Probes,
    presence: Presence,
    windows: Option<Windows>,
    /// Groups that cannot or must not be on.
    barred: Vec<Group>,
    link: Link,
    unsent: Vec<Event>,
}

impl Control {
    pub fn start(
        probes: Probes,
        presence: Presence,
        blindness: Option<Blindness>,
        windows: Option<Windows>,
        link: Link,
    ) -> Result<Self> {
        let barred = match blindness {
            None => Vec::new(),
            Some(Blindness::TextCopied) => {
                ALL.into_iter().filter(|&group| group != Group::Samples).collect()
            }
            Some(Blindness::BuiltinsCopied | Blindness::BinaryGone) => ON_BUILTINS.into(),
        };
        let unsent = Vec::from_iter(blindness.map(blind_spot));
        let mut control = Self { probes, presence, windows, barred, link, unsent };
        // The Map probes wait until there is a Map to watch.
        ALL.into_iter()
            .filter(|&group| group != Group::Maps)
            .try_for_each(|group| control.turn_on(group))?;
        Ok(control)
    }

    pub fn run(mut self) {
        while !self.link.is_stopping() {
            self.link.offer(&mut self.unsent);
            self.presence.wait(CHECK_INTERVAL);
            if !self.barred.contains(&Group::Random)
                && self.presence.is_gone()
                && !self.link.is_stopping()
            {
                self.bar(&ON_BUILTINS, blind_spot(Blindness::BinaryGone));
            }
            self.steer();
        }
        self.turn_off(&ALL);
        self.link.send(std::mem::take(&mut self.unsent));
    }

    fn steer(&mut self) {
        let (now_ns, replied_ns) = (self.link.now(), self.link.notices.last_owned_reply_ns.read());
        if self.windows.as_mut().is_some_and(|windows| !windows.is_open(now_ns, replied_ns)) {
            return self.turn_off(&IN_WINDOWS);
        }
        let mut aims = self.link.notices.aims.read();
        for group in IN_WINDOWS {
            let is_needed = group != Group::Maps || aims.iter().any(|aim| aim.word == 0);
            if let Some(Err(error)) =
                is_needed.then(|| self.turn_on(group)).filter(|_| !self.link.is_stopping())
            {
                self.bar(&[group], Event::BlindSpot { text: format!("{error:#}") });
            }
        }
        aims.retain(|aim| aim.word == 0 || self.probes.is_on(Group::Watchpoints));
        if let Some(error) = self.probes.aims.set(&aims).err().filter(|_| !self.link.is_stopping())
        {
            let text = format!(
                "hardware watchpoints are not available ({error}): variables and arrays are only polled"
            );
            self.bar(&[Group::Watchpoints], Event::BlindSpot { text });
        }
    }

    fn bar(&mut self, groups: &[Group], reason: Event) {
        self.turn_off(groups);
        self.barred.extend(groups);
        self.unsent.push(reason);
    }

    fn turn_on(&mut self, group: Group) -> Result<()> {
        if self.barred.contains(&group) || self.probes.is_on(group) {
            return Ok(());
        }
        self.probes.turn_on(group)?;
        self.unsent.push(Event::Probes { at_ns: self.link.now(), group, on: true });
        Ok(())
    }

    fn turn_off(&mut self, groups: &[Group]) {
        let at_ns = self.link.now();
        let on = groups.iter().filter(|&&group| self.probes.is_on(group));
        self.unsent.extend(on.map(|&group| Event::Probes { at_ns, group, on: false }));
        self.probes.turn_off(groups);
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.probes.turn_off(&ALL);
        self.link.report_probes_off();
    }
}

fn blind_spot(blindness: Blindness) -> Event {
    Event::BlindSpot { text: blindness.explanation().into() }
}
