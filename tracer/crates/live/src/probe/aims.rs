//! Points the watchpoints and the Map probes at state, and takes them off state that is too busy.

use super::perf;
use aya::maps::{Array, MapData};
use skillspy_abi::{Aim, MAX_HITS_PER_AIM, WATCHED_MAPS, WATCHPOINTS};
use std::{
    io,
    num::NonZeroU32,
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

const REFILL_INTERVAL: Duration = Duration::from_secs(1);
/// An aim that has used up its hits stays dark this long.
const REST: Duration = Duration::from_secs(2);

type Words = [u64; size_of::<Aim>() / 8];

struct Seat {
    aim: Aim,
    /// When it was last given its hits.
    since: Instant,
    is_spent: bool,
    watchpoint: Option<OwnedFd>,
}

pub struct Aims {
    thread: NonZeroU32,
    program: OwnedFd,
    /// Of the first watchpoint.
    cookie: u64,
    /// How many debug registers it may use.
    pub(super) registers: usize,
    table: Array<MapData, Words>,
    seats: [Option<Seat>; (WATCHPOINTS + WATCHED_MAPS) as usize],
}

impl Aims {
    pub(super) fn new(
        thread: NonZeroU32,
        program: OwnedFd,
        cookie: u64,
        table: Array<MapData, Words>,
    ) -> Self {
        Self {
            thread,
            program,
            cookie,
            registers: WATCHPOINTS as usize,
            table,
            seats: Default::default(),
        }
    }

    pub fn clear(&mut self) {
        (0..self.seats.len()).for_each(|index| self.vacate(index));
    }

    /// Call it often: an aim that has used up its hits costs the target a trap each time until then.
    pub fn set(&mut self, wanted: &[Aim]) -> io::Result<()> {
        for index in 0..self.seats.len() {
            let Some(seat) = &mut self.seats[index] else { continue };
            let hits = self
                .table
                .get(&(index as u32), 0)
                .map_or(0, |words| bytemuck::cast::<Words, Aim>(words).hits);
            seat.is_spent |= hits > MAX_HITS_PER_AIM;
            if seat.is_spent {
                seat.watchpoint = None;
            }
            let has_not_moved = |aim: &Aim| {
                (aim.word, aim.holder, aim.holder_map)
                    == (seat.aim.word, seat.aim.holder, seat.aim.holder_map)
            };
            let is_wanted = wanted
                .iter()
                .any(|aim| aim.spot == seat.aim.spot && (seat.is_spent || has_not_moved(aim)));
            if !is_wanted || (seat.is_spent && seat.since.elapsed() >= REST) {
                self.vacate(index);
            } else if !seat.is_spent && seat.since.elapsed() >= REFILL_INTERVAL {
                seat.since = Instant::now();
                let aim = seat.aim;
                self.write(index, aim);
            }
        }
        for aim in wanted {
            let mut seats = if aim.word == 0 {
                WATCHPOINTS as usize..self.seats.len()
            } else {
                0..self.registers
            };
            let is_seated = self.seats.iter().flatten().any(|seat| seat.aim.spot == aim.spot);
            if let Some(index) =
                seats.find(|&index| self.seats[index].is_none()).filter(|_| !is_seated)
            {
                self.write(index, *aim);
                let watch = || {
                    perf::watchpoint(
                        self.thread,
                        aim.word,
                        self.program.as_fd(),
                        self.cookie + index as u64,
                    )
                };
                let watchpoint = (aim.word != 0).then(watch).transpose()?;
                self.seats[index] =
                    Some(Seat { aim: *aim, since: Instant::now(), is_spent: false, watchpoint });
            }
        }
        Ok(())
    }

    fn vacate(&mut self, index: usize) {
        if self.seats[index].take().is_some() {
            self.write(index, bytemuck::Zeroable::zeroed());
        }
    }

    fn write(&mut self, index: usize, aim: Aim) {
        // An index that is in range cannot fail.
        let _ = self.table.set(index as u32, bytemuck::cast::<Aim, Words>(aim), 0);
    }
}
