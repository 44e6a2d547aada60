use super::{App, Source};
use crate::testing::{DEMO, partial_model};
use proptest::{prelude::*, test_runner::TestRunner};
use ratatui::{Terminal, backend::TestBackend, crossterm::event::KeyCode};
use skillspy_analysis::{Analysis, policy::Policy};
use skillspy_testing::seeded;

const KEYS: &str = "\t\t\t\n\n\n\x1bjjkhlgGsrtc/nN+-me?p123456789";

#[test]
fn any_keys_at_any_size_leave_a_screen_that_says_how_to_quit() {
    // With few requests kept, findings point to ones that are gone.
    let models = [
        partial_model(DEMO, 0, 10),
        partial_model(DEMO, 3000, 10),
        partial_model(DEMO, 3000, 1000),
    ];
    let analyses = models.each_ref().map(|model| Analysis::of(model, &Policy::default()));
    let key = prop::sample::select(Vec::from_iter(KEYS.chars())).prop_map(|letter| match letter {
        '\t' => KeyCode::Tab,
        '\n' => KeyCode::Enter,
        '\x1b' => KeyCode::Esc,
        _ => KeyCode::Char(letter),
    });
    let steps = prop::collection::vec(
        (key, 0..130u16, 0..40u16, prop::sample::select(vec![0, 1, 2, 2, 2, 2])),
        60,
    );
    let result = TestRunner::new(ProptestConfig { cases: 100, ..seeded() }).run(&steps, |steps| {
        let mut app = App::new(Source::Live);
        let ending = [KeyCode::Esc, KeyCode::Tab].map(|key| (key, 80, 24, 2));
        let mut screen = String::new();
        for (key, width, height, model) in steps.into_iter().chain(ending) {
            let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
            app.on_key(key.into(), &analyses[model]);
            terminal.draw(|frame| app.draw(frame, &analyses[model])).unwrap();
            screen = terminal.backend().buffer().content.iter().map(|cell| cell.symbol()).collect();
        }
        prop_assert!(screen.contains("q quit"), "{screen}");
        Ok(())
    });
    result.unwrap();
}
