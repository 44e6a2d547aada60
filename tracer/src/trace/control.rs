//! Holds the probes, and takes them off when the trace ends or they have become dangerous.

use super::link::Link;
use crate::{
    event::{Event, Group},
    probe::Probes,
    target::{Blindness, presence::Presence},
};
use anyhow::Result;
use std::time::Duration;

const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// In the order in which they come on, so that each request that is seen is seen by all of them.
const ALL: [Group; 5] = [Group::Gc, Group::Owners, Group::Random, Group::Samples, Group::Wire];
/// These have probes in V8's builtins.
const ON_BUILTINS: [Group; 2] = [Group::Owners, Group::Random];

pub struct Control {
    probes: Probes,
    presence: Presence,
    link: Link,
    unsent: Vec<Event>,
}

impl Control {
    pub fn start(
        probes: Probes,
        presence: Presence,
        blindness: Option<Blindness>,
        link: Link,
    ) -> Result<Self> {
        let mut control = Self { probes, presence, link, unsent: Vec::new() };
        control.unsent.extend(blindness.map(blind_spot));
        for group in ALL {
            let can_see = match blindness {
                None => true,
                Some(Blindness::TextCopied) => group == Group::Samples,
                Some(Blindness::BuiltinsCopied | Blindness::BinaryGone) => {
                    !ON_BUILTINS.contains(&group)
                }
            };
            if can_see {
                control.turn_on(group)?;
            }
        }
        Ok(control)
    }

    pub fn run(mut self) {
        while !self.link.is_stopping() {
            self.link.offer(&mut self.unsent);
            self.presence.wait(CHECK_INTERVAL);
            let is_exposed = ON_BUILTINS.iter().any(|&group| self.probes.is_on(group));
            if is_exposed && self.presence.is_gone() && !self.link.is_stopping() {
                self.turn_off(&ON_BUILTINS);
                self.unsent.push(blind_spot(Blindness::BinaryGone));
            }
        }
        self.turn_off(&ALL);
        self.link.send(std::mem::take(&mut self.unsent));
    }

    fn turn_on(&mut self, group: Group) -> Result<()> {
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
