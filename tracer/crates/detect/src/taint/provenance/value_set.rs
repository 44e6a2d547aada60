//! A subset of one crossing's values.

use crate::taint::crossings::MAX_VALUES;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub, SubAssign};

/// Bit `n` stands for the crossing's `n`th value. `&`, `|` and `-` work as on other sets.
#[derive(Clone, Copy, Default)]
pub struct ValueSet(u8);

const _: () = assert!(MAX_VALUES <= u8::BITS as usize);

impl ValueSet {
    pub const EMPTY: Self = Self(0);

    /// Takes, for each value in order, whether it is a member.
    pub fn of(members: impl Iterator<Item = bool>) -> Self {
        Self(members.enumerate().fold(0, |bits, (index, is_in)| bits | u8::from(is_in) << index))
    }

    pub fn contains(self, index: usize) -> bool {
        self.0 >> index & 1 != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn len(self) -> u32 {
        self.0.count_ones()
    }
}

impl BitAnd for ValueSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for ValueSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for ValueSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl BitOrAssign for ValueSet {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

impl SubAssign for ValueSet {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}
