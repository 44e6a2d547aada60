//! Where the memory is, what holds it, and how long it will last.

use super::{draw_empty, sparkline};
use crate::{
    report::{
        memory::{self, Answer, tables},
        table::Table,
    },
    tui::{
        page::{Key, Page, Reaction, Scene},
        prose::{Prose, Scroll},
        theme::{ACCENT, FAINT, PLAIN, STRONG, WARNING},
    },
};
use ratatui::{Frame, layout::Rect, text::Span};
use skillspy_analysis::model::memory::Part;

const KINDS: usize = 40;
const TREND_MARGIN: usize = 14;

#[derive(Default)]
pub struct Memory(Scroll);

impl Page for Memory {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let (model, mut prose) = (scene.analysis.model, Prose::new(area));
        let Some((answer, breakdown)) =
            Answer::of_trace(model).zip(tables::breakdown(&model.memory))
        else {
            return draw_empty(frame, area, memory::NOT_MEASURED);
        };
        prose.say(
            &answer.sentences[0],
            if answer.outlook.growing.is_empty() { STRONG } else { WARNING },
        );
        prose.say(&answer.sentences[1..].join(" "), PLAIN);
        prose.gap();
        prose.table(&breakdown);
        let breakdowns = &model.memory.ledgers;
        let history: Vec<_> = breakdowns
            .iter()
            .filter_map(|breakdown| Some((breakdown.at_ns, Part::bytes(answer.part, breakdown)?)))
            .collect();
        let trend = sparkline(&history, model.now_ns, prose.width.saturating_sub(TREND_MARGIN));
        if !trend.is_empty() {
            prose.item(
                Span::styled(
                    format!("{:11}", skillspy_analysis::words::variant(answer.part)),
                    FAINT,
                ),
                &trend,
                ACCENT,
            );
        }
        memory::of_others(model).iter().for_each(|sentence| prose.say(sentence, PLAIN));
        for (title, mut table) in tables::histogram(&model.memory, KINDS) {
            table.rows.retain(|row| scene.admits(row.iter().map(|cell| &cell.text)));
            prose.heading(&title);
            prose.table(&Table::clipped(table, prose.width / 3));
        }
        self.0.draw(frame, area, prose);
    }

    fn on_key(&mut self, key: Key, _: &Scene) -> Reaction {
        self.0.on_key(key)
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("↑↓", "scroll")]
    }
}
