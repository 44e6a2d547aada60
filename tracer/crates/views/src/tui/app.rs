//! Which page is shown, and the keys that work on all of them.

use super::{
    chrome,
    page::{Key, Page, Reaction, Scene},
    pages::{self, VIEWS},
};
use ratatui::{
    Frame,
    crossterm::event::{KeyCode, KeyEvent, KeyModifiers},
    layout::{Constraint, Layout},
};
use skillspy_analysis::Analysis;

/// Further input is ignored, as when a long text is pasted.
const MAX_FILTER_BYTES: usize = 200;
/// Past this, opening a page replaces the last.
const MAX_DEPTH: usize = 16;

/// Where the events come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Live,
    Replay,
    Recording,
}

/// What a key asks of the command that runs the UI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Stay,
    Save,
    Suspend,
    Leave,
}

/// An open page and its filter.
struct Level {
    page: Box<dyn Page>,
    filter: String,
}

/// The state of the UI. It needs no terminal, so tests can draw it.
pub struct App {
    pub source: Source,
    pub is_paused: bool,
    /// A message that is shown at the bottom until the next key.
    pub notice: Option<String>,
    view: usize,
    /// For each view, its own page and those that were opened from it.
    levels: [Vec<Level>; VIEWS.len()],
    help: Option<Level>,
    is_typing: bool,
}

fn level(page: Box<dyn Page>) -> Level {
    Level { page, filter: String::new() }
}

fn key_of(event: KeyEvent) -> Option<Key> {
    let has_control = event.modifiers.contains(KeyModifiers::CONTROL);
    Some(match event.code {
        KeyCode::Char('u' | 'b') if has_control => Key::PageUp,
        KeyCode::Char('d' | 'f') if has_control => Key::PageDown,
        KeyCode::Up | KeyCode::Char('k') => Key::Up,
        KeyCode::Down | KeyCode::Char('j') => Key::Down,
        KeyCode::Left | KeyCode::Char('h') => Key::Left,
        KeyCode::Right | KeyCode::Char('l') => Key::Right,
        KeyCode::PageUp => Key::PageUp,
        KeyCode::PageDown => Key::PageDown,
        KeyCode::Home | KeyCode::Char('g') => Key::First,
        KeyCode::End | KeyCode::Char('G') => Key::Last,
        KeyCode::Enter => Key::Open,
        KeyCode::Esc | KeyCode::Backspace => Key::Back,
        KeyCode::Char(letter) => Key::Letter(letter),
        _ => return None,
    })
}

impl App {
    pub fn new(source: Source) -> Self {
        let levels = VIEWS.map(|(_, page)| vec![level(page())]);
        Self {
            source,
            is_paused: false,
            notice: None,
            view: 0,
            levels,
            help: None,
            is_typing: false,
        }
    }

    fn shown(&mut self) -> &mut Level {
        let levels = &mut self.levels[self.view];
        let last = levels.len() - 1;
        self.help.as_mut().unwrap_or(&mut levels[last])
    }

    pub fn draw(&mut self, frame: &mut Frame, analysis: &Analysis) {
        if chrome::is_too_small(frame) {
            return;
        }
        let line = Constraint::Length(1);
        let heights = [Constraint::Length(3), line, line, Constraint::Fill(1), line];
        let [header, tabs, trail, body, footer] = Layout::vertical(heights).areas(frame.area());
        frame.render_widget(
            chrome::header(analysis, self.source, self.is_paused, header.width),
            header,
        );
        frame.render_widget(chrome::tabs(self.view, tabs.width), tabs);

        let levels = self
            .help
            .iter()
            .chain(self.levels[self.view].iter().skip(1).filter(|_| self.help.is_none()));
        let titles: Vec<String> = levels.map(|level| level.page.title()).collect();
        let (is_typing, notice) = (self.is_typing, self.notice.clone());
        let Level { page, filter } = self.shown();
        frame.render_widget(chrome::trail(&titles, filter, trail.width), trail);
        page.draw(frame, body, &Scene { analysis, filter: &filter.to_lowercase() });
        let bottom = match notice {
            _ if is_typing => chrome::prompt(filter),
            Some(notice) => chrome::notice(&notice),
            None => chrome::keys(page.hints(), !titles.is_empty(), footer.width),
        };
        frame.render_widget(bottom, footer);
    }

    pub fn on_key(&mut self, event: KeyEvent, analysis: &Analysis) -> Action {
        let has_control = event.modifiers.contains(KeyModifiers::CONTROL);
        self.notice = None;
        match event.code {
            KeyCode::Char('c') if has_control => return Action::Leave,
            KeyCode::Char('z') if has_control => return Action::Suspend,
            code if self.is_typing => self.type_filter(code, has_control),
            KeyCode::Char('q') => return Action::Leave,
            KeyCode::Char('w') => return Action::Save,
            KeyCode::Char('p' | ' ') => self.is_paused ^= self.source != Source::Recording,
            KeyCode::Char('/') => (self.is_typing, self.shown().filter) = (true, String::new()),
            KeyCode::Char('?') | KeyCode::F(1) => {
                self.help = self.help.is_none().then(|| level(pages::help()))
            }
            KeyCode::Char(digit @ '1'..='9') => self.show(digit as usize - '1' as usize),
            KeyCode::Tab => self.show(self.view + 1),
            KeyCode::BackTab => self.show(self.view + VIEWS.len() - 1),
            _ => key_of(event).into_iter().for_each(|key| self.pass_on(key, analysis)),
        }
        Action::Stay
    }

    pub fn show_memory(&mut self) {
        self.show(pages::MEMORY);
    }

    fn show(&mut self, view: usize) {
        (self.view, self.help) = (view % VIEWS.len(), None);
    }

    fn type_filter(&mut self, code: KeyCode, has_control: bool) {
        self.is_typing = !matches!(
            code,
            KeyCode::Enter | KeyCode::Esc | KeyCode::Up | KeyCode::Down | KeyCode::Tab
        );
        let filter = &mut self.shown().filter;
        match code {
            KeyCode::Esc => filter.clear(),
            KeyCode::Char('u') if has_control => filter.clear(),
            KeyCode::Backspace => _ = filter.pop(),
            KeyCode::Char(letter) if !has_control && filter.len() < MAX_FILTER_BYTES => {
                filter.push(letter)
            }
            _ => {}
        }
    }

    fn pass_on(&mut self, key: Key, analysis: &Analysis) {
        let Level { page, filter } = self.shown();
        let mut reaction = page.on_key(key, &Scene { analysis, filter: &filter.to_lowercase() });
        if let Key::Letter(letter) = key
            && let Some(opened) = pages::opened_by(letter).filter(|new| new.title() != page.title())
        {
            (reaction, self.help) = (Reaction::Open(opened), None);
        }
        match (reaction, key) {
            (Reaction::Open(page), _) => {
                self.levels[self.view].truncate(MAX_DEPTH - 1);
                self.levels[self.view].push(level(page));
            }
            (Reaction::Ignored, Key::Back) => self.go_back(),
            (Reaction::Ignored, Key::Left) => self.show(self.view + VIEWS.len() - 1),
            (Reaction::Ignored, Key::Right) => self.show(self.view + 1),
            _ => {}
        }
    }

    fn go_back(&mut self) {
        let had_filter = !std::mem::take(&mut self.shown().filter).is_empty();
        let levels = &mut self.levels[self.view];
        if !had_filter && self.help.take().is_none() && levels.len() > 1 {
            levels.pop();
        }
    }
}
