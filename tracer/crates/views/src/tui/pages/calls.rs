//! The server's own calls to databases and other servers, by their shape.

use super::{draw_empty, trace::Trace};
use crate::{
    report::tables,
    tui::{
        list::List,
        page::{Key, Page, Reaction, Scene, open},
    },
};
use ratatui::{Frame, layout::Rect};
use skillspy_analysis::model::{Model, RequestRow, calls::Shape};

pub struct Calls(List<Option<Shape>>);

impl Default for Calls {
    fn default() -> Self {
        Self(List::new(&["TOTAL", "FAILED", "TO"]))
    }
}

/// The request that waited the longest for one call of this shape.
fn slowest_with<'a>(model: &'a Model, shape: &Shape) -> Option<&'a RequestRow> {
    let calls = model.requests.rows().flat_map(|row| model.calls.listed(row.request.seq));
    let alike = calls.filter(|call| call.protocol == shape.protocol && call.shape == shape.text);
    model.requests.get(alike.max_by_key(|call| call.wall_ns)?.request?)
}

impl Page for Calls {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let model = scene.analysis.model;
        if model.calls.total == 0 {
            return draw_empty(
                frame,
                area,
                "No call to a database or another server has been seen",
            );
        }
        let shapes = model.calls.shapes().into_iter().map(|row| row.shape.cloned());
        self.0.draw(frame, area, scene, tables::calls(model), shapes);
    }

    fn on_key(&mut self, key: Key, scene: &Scene) -> Reaction {
        match key {
            Key::Open => {
                let shape = self.0.selected().and_then(Option::as_ref);
                open(
                    shape
                        .and_then(|shape| slowest_with(scene.analysis.model, shape))
                        .map(Trace::of),
                )
            }
            _ => self.0.on_key(key),
        }
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("Enter", "slowest"), ("s", "sort")]
    }

    fn title(&self) -> String {
        "calls".into()
    }
}
