//! What every view has in common.

use ratatui::{Frame, layout::Rect};
use skillspy_analysis::Analysis;

/// Arrows and vi keys are the same to a page.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Key {
    Up,
    Down,
    Left,
    Right,
    PageUp,
    PageDown,
    First,
    Last,
    Open,
    Back,
    Letter(char),
}

/// What a page did with a key.
pub enum Reaction {
    Ignored,
    Done,
    Open(Box<dyn Page>),
}

/// What a page draws from.
pub struct Scene<'a> {
    pub analysis: &'a Analysis<'a>,
    /// The filter that the user typed, in lower case.
    pub filter: &'a str,
}

/// The part of the screen between the tabs and the keys.
pub trait Page {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene);
    fn on_key(&mut self, key: Key, scene: &Scene) -> Reaction;
    /// Its own keys, each with what it does.
    fn hints(&self) -> &'static [(&'static str, &'static str)];

    /// What it is about, if it was opened from another page.
    fn title(&self) -> String {
        String::new()
    }
}

impl Scene<'_> {
    /// Whether each word of the filter is in one of the texts.
    pub fn admits<T: AsRef<str>>(&self, texts: impl IntoIterator<Item = T> + Clone) -> bool {
        let is_found = |word: &str| {
            texts.clone().into_iter().any(|text| text.as_ref().to_lowercase().contains(word))
        };
        self.filter.split_whitespace().all(is_found)
    }
}

pub fn open(page: Option<impl Page + 'static>) -> Reaction {
    page.map_or(Reaction::Done, |page| Reaction::Open(Box::new(page)))
}

/// Where a key takes a cursor or a scroll bar. `None` for a key that does not move one.
pub fn moved(at: usize, key: Key, page_rows: usize) -> Option<usize> {
    match key {
        Key::Up => Some(at.saturating_sub(1)),
        Key::Down => Some(at.saturating_add(1)),
        Key::PageUp => Some(at.saturating_sub(page_rows)),
        Key::PageDown => Some(at.saturating_add(page_rows)),
        Key::First => Some(0),
        Key::Last => Some(usize::MAX),
        _ => None,
    }
}
