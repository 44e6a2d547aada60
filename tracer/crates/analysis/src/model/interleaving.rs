//! Which requests took turns on the main thread.

use super::RequestRow;
use skillspy_event::Seq;

/// Each request lists at most this many others.
const MAX_LISTED: usize = 256;

/// For each row, the requests that overlapped it. A request lasts from its first slice to its reply.
pub fn interleavings<'a>(rows: impl ExactSizeIterator<Item = &'a RequestRow>) -> Vec<Vec<Seq>> {
    let mut lists = vec![Vec::new(); rows.len()];
    let spans = rows.enumerate().filter_map(|(index, row)| {
        let ran = row.ran()?;
        Some((
            (row.process, ran.start),
            row.reply.map_or(ran.end, |reply| reply.at_ns),
            index,
            row.request.seq,
        ))
    });
    let mut spans: Vec<_> = spans.collect();
    spans.sort_unstable();
    for (position, &((process, _), end, index, seq)) in spans.iter().enumerate() {
        let later = spans[position + 1..]
            .iter()
            .take(MAX_LISTED)
            .take_while(|later| later.0 < (process, end));
        for &(_, _, other_index, other_seq) in later {
            for (list, seq) in [(index, other_seq), (other_index, seq)] {
                if lists[list].len() < MAX_LISTED {
                    lists[list].push(seq);
                }
            }
        }
    }
    for list in &mut lists {
        list.sort_unstable();
    }
    lists
}
