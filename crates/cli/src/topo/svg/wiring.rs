//! The tree from left to right, a device to a row, with the NVLinks beyond it.

use std::collections::BTreeMap;

use allhands_topo::{Device, NvPeer, PathClass, Snapshot};

use super::canvas::{Canvas, Font, GREY, INK, MARGIN, Rectangle};
use crate::topo::branch::{self, Branch, Fabric, Part};

const ROW: f64 = 44.0;
const BOX: f64 = 36.0;
const PADDING: f64 = 10.0;
/// How far right of a box its children's links part.
const FORK: f64 = 16.0;
const BETWEEN_NODES: f64 = 28.0;

const GREEN: &str = "#3d7a1f";
const RED: &str = "#c62828";
const WIRE: &str = "#8a94a0";
const NAME: Font = Font::new(12.0, INK).bold();
const DETAIL: Font = Font::new(10.0, GREY);

/// Where the boxes of one depth stand. All devices share the last.
#[derive(Clone, Copy, Default)]
struct Column {
    x: f64,
    width: f64,
    /// The room before it, for the links' labels.
    gap: f64,
}

struct Layout {
    columns: Vec<Column>,
    /// The height of each device's middle, once it is drawn.
    heights: BTreeMap<Device, f64>,
}

pub(super) fn draw(canvas: &mut Canvas, snapshot: &Snapshot, mut top: f64) {
    let roots = branch::roots(snapshot);
    let depth = roots.iter().map(levels).max().unwrap_or(1);
    let mut layout = Layout { columns: vec![Column::default(); depth], heights: BTreeMap::new() };
    roots.iter().for_each(|root| layout.measure(root, 0));
    let mut right = MARGIN - layout.columns[0].gap;
    for column in &mut layout.columns {
        column.x = right + column.gap;
        right = column.x + column.width;
    }
    for (index, root) in roots.iter().enumerate() {
        if (1..snapshot.numa_nodes.len()).contains(&index) {
            let x = MARGIN + layout.columns[0].width / 2.0;
            canvas.line(&[(x, top - BETWEEN_NODES - (ROW - BOX)), (x, top)], "#d9903a", 4.0);
            canvas.text((x + PADDING, top - (BETWEEN_NODES + ROW - BOX) / 2.0), DETAIL, "SYS");
        }
        layout.draw(canvas, root, 0, top);
        top += rows(root) * ROW + BETWEEN_NODES;
    }
    match Fabric::of(snapshot) {
        Fabric::Uniform(class) => layout.draw_uniform(canvas, snapshot, class, right),
        Fabric::Pairs(pairs) => layout.draw_pairs(canvas, pairs, right),
    }
}

fn levels(branch: &Branch) -> usize {
    1 + branch.children.iter().map(levels).max().unwrap_or(0)
}

fn rows(branch: &Branch) -> f64 {
    branch.children.iter().map(rows).sum::<f64>().max(1.0)
}

/// A branch's details on one line. A list of every other CPU would be wider than the page.
fn subtitle(branch: &Branch) -> String {
    let most = if branch.part == Part::Numa { 28 } else { 60 };
    let text = branch.details.join(" · ");
    text.char_indices().nth(most).map(|(end, _)| format!("{}…", &text[..end])).unwrap_or(text)
}

impl Layout {
    fn column_of(&self, branch: &Branch, depth: usize) -> usize {
        if depth > 0 && branch.children.is_empty() { self.columns.len() - 1 } else { depth }
    }

    fn measure(&mut self, branch: &Branch, depth: usize) {
        let index = self.column_of(branch, depth);
        let column = &mut self.columns[index];
        let text = NAME.width(&branch.title).max(DETAIL.width(&subtitle(branch)));
        column.width = column.width.max(text.max(100.0).ceil() + 2.0 * PADDING);
        let link = DETAIL.width(branch.link.as_deref().unwrap_or_default());
        let label = link.max(DETAIL.width(&branch.warnings.join(", ")));
        column.gap = column.gap.max(label.max(FORK).ceil() + FORK + 2.0 * PADDING);
        branch.children.iter().for_each(|child| self.measure(child, depth + 1));
    }

    /// Draws a branch whose rows start at `top`, and returns its box.
    fn draw(&mut self, canvas: &mut Canvas, branch: &Branch, depth: usize, top: f64) -> Rectangle {
        let Column { x, width, .. } = self.columns[self.column_of(branch, depth)];
        let span = rows(branch) * ROW - (ROW - BOX);
        let height = if branch.part == Part::Numa { span } else { BOX };
        let place = Rectangle { x, y: top + (span - height) / 2.0, width, height };
        let middle = place.centre().1;
        let mut child_top = top;
        for child in &branch.children {
            let end = self.draw(canvas, child, depth + 1, child_top);
            let (y, fork) = (end.centre().1, x + width + FORK);
            let start = if branch.part == Part::Numa { y } else { middle };
            canvas.line(&[(x + width, start), (fork, start), (fork, y), (end.x, y)], WIRE, 1.5);
            let label = end.x - self.columns[self.column_of(child, depth + 1)].gap + FORK + PADDING;
            if let Some(link) = &child.link {
                canvas.text((label, y - 9.0), DETAIL, link);
            }
            if !child.warnings.is_empty() {
                canvas.line(&[(fork, y), (end.x, y)], RED, 2.0);
                canvas.text((label, y + 10.0), Font::new(10.0, RED), &child.warnings.join(", "));
            }
            child_top += rows(child) * ROW;
        }
        let (fill, stroke) = match branch.part {
            Part::Numa => ("#fdf3e5", "#d9903a"),
            Part::Device(Device::Gpu(_)) => ("#e8f3df", GREEN),
            Part::Device(Device::Nic(_)) => ("#e4eefa", "#1f5fa8"),
            Part::Bridge | Part::Other => ("#f3f4f6", WIRE),
        };
        canvas.rectangle(place, fill, stroke);
        if branch.details.is_empty() {
            canvas.text((x + PADDING, middle), NAME, &branch.title);
        } else {
            canvas.text((x + PADDING, middle - 7.0), NAME, &branch.title);
            canvas.text((x + PADDING, middle + 8.0), DETAIL, &subtitle(branch));
        }
        if let Part::Device(device) = branch.part {
            self.heights.insert(device, middle);
        }
        place
    }

    /// One bar that all GPUs reach.
    fn draw_uniform(&self, canvas: &mut Canvas, snapshot: &Snapshot, class: PathClass, left: f64) {
        let gpus = || self.heights.range(..Device::Nic(0)).map(|(_, &y)| y);
        let (Some(first), Some(last)) = (gpus().reduce(f64::min), gpus().reduce(f64::max)) else {
            return;
        };
        let (x, caption) = (left + 48.0, Fabric::caption(snapshot, class));
        gpus().for_each(|y| canvas.line(&[(left, y), (x, y)], GREEN, 3.0));
        let width = DETAIL.width(&caption) + 2.0 * PADDING;
        let bar = Rectangle { x, y: first - BOX / 2.0, width, height: last - first + BOX };
        canvas.rectangle(bar, "#f1f8ec", GREEN);
        let is_switched = snapshot.gpus.iter().all(|gpu| gpu.nvlinks_of(NvPeer::Switch) > 0);
        let (x, y) = bar.centre();
        canvas.text((x, y - 7.0), NAME.centred(), if is_switched { "NVSwitch" } else { "NVLink" });
        canvas.text((x, y + 8.0), DETAIL.centred(), &caption);
    }

    /// A bracket for each pair, in the first lane where it overlaps no other.
    fn draw_pairs(&self, canvas: &mut Canvas, pairs: Vec<(Device, Device, PathClass)>, left: f64) {
        let ends = pairs.into_iter().filter_map(|(a, b, class)| {
            let (a, b) = (*self.heights.get(&a)?, *self.heights.get(&b)?);
            Some((a.min(b), a.max(b), class))
        });
        let mut ends: Vec<_> = ends.collect();
        ends.sort_by(|a, b| (a.1 - a.0).total_cmp(&(b.1 - b.0)));
        let mut taken: Vec<(usize, f64, f64)> = Vec::new();
        let mut labels = Vec::new();
        for (top, bottom, class) in ends {
            let is_free = |lane: &usize| {
                taken.iter().all(|old| old.0 != *lane || old.2 < top || old.1 > bottom)
            };
            let lane = (1..=taken.len()).find(is_free).unwrap_or(taken.len() + 1);
            taken.push((lane, top, bottom));
            let x = left + lane as f64 * 42.0;
            canvas.line(&[(left, top), (x, top), (x, bottom), (left, bottom)], GREEN, 2.0);
            for y in [top, bottom] {
                canvas.rectangle(
                    Rectangle { x: x - 4.0, y: y - 4.0, width: 8.0, height: 8.0 },
                    GREEN,
                    "none",
                );
            }
            labels.push((
                Rectangle { x: x - 18.0, y: top + ROW / 2.0 - 8.0, width: 36.0, height: 16.0 },
                class,
            ));
        }
        for (place, class) in labels {
            canvas.rectangle(place, "white", GREEN);
            canvas.text(place.centre(), Font::new(10.0, GREEN).centred(), &class.to_string());
        }
    }
}
