//! Shapes and text, on a page that grows to hold them.

use allhands_topo::escape_xml;

pub(super) const MARGIN: f64 = 24.0;
pub(super) const INK: &str = "#1f2933";
pub(super) const GREY: &str = "#5b6673";

pub(super) type Point = (f64, f64);

#[derive(Clone, Copy)]
pub(super) struct Rectangle {
    pub(super) x: f64,
    pub(super) y: f64,
    pub(super) width: f64,
    pub(super) height: f64,
}

impl Rectangle {
    pub(super) fn centre(self) -> Point {
        (self.x + self.width / 2.0, self.y + self.height / 2.0)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Font {
    size: f64,
    colour: &'static str,
    is_bold: bool,
    is_centred: bool,
}

impl Font {
    pub(super) const fn new(size: f64, colour: &'static str) -> Self {
        Self { size, colour, is_bold: false, is_centred: false }
    }

    pub(super) const fn bold(self) -> Self {
        Self { is_bold: true, ..self }
    }

    pub(super) const fn centred(self) -> Self {
        Self { is_centred: true, ..self }
    }

    /// Enough for DejaVu Sans, the widest font that viewers commonly fall back on.
    pub(super) fn width(self, text: &str) -> f64 {
        let ems = text.chars().map(|c| match c {
            'A'..='Z' => 0.72,
            ' ' | ',' | '.' | ':' | '-' | 'i' | 'l' | 't' | 'f' | 'r' => 0.38,
            _ => 0.66,
        });
        ems.sum::<f64>() * self.size * if self.is_bold { 1.12 } else { 1.0 }
    }
}

#[derive(Default)]
pub(super) struct Canvas {
    shapes: String,
    corner: Point,
}

impl Canvas {
    pub(super) fn right(&self) -> f64 {
        self.corner.0
    }

    pub(super) fn bottom(&self) -> f64 {
        self.corner.1
    }

    fn add(&mut self, shape: String, (x, y): Point) {
        self.shapes += &(shape + "\n");
        self.corner = (self.corner.0.max(x), self.corner.1.max(y));
    }

    pub(super) fn rectangle(&mut self, place: Rectangle, fill: &str, stroke: &str) {
        let Rectangle { x, y, width, height } = place;
        let shape = format!(
            r#"<rect x="{x:.0}" y="{y:.0}" width="{width:.0}" height="{height:.0}" rx="4" fill="{fill}" stroke="{stroke}"/>"#
        );
        self.add(shape, (x + width, y + height));
    }

    /// Straight lines from each point to the next.
    pub(super) fn line(&mut self, points: &[Point], colour: &str, width: f64) {
        let list: Vec<_> = points.iter().map(|(x, y)| format!("{x:.0},{y:.0}")).collect();
        let shape = format!(
            r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"/>"#,
            list.join(" ")
        );
        self.add(
            shape,
            points.iter().fold((0.0, 0.0), |far, &(x, y)| (x.max(far.0), y.max(far.1))),
        );
    }

    /// One line of text, whose middle is at the point's height.
    pub(super) fn text(&mut self, (x, y): Point, font: Font, text: &str) {
        let Font { size, colour, is_bold, is_centred } = font;
        let weight = if is_bold { r#" font-weight="bold""# } else { "" };
        let (anchor, share) =
            if is_centred { (r#" text-anchor="middle""#, 0.5) } else { ("", 1.0) };
        let (baseline, content) = (y + size * 0.35, escape_xml(text));
        let shape = format!(
            r#"<text x="{x:.0}" y="{baseline:.0}" font-size="{size}" fill="{colour}"{weight}{anchor}>{content}</text>"#
        );
        self.add(shape, (x + font.width(text) * share, y + size / 2.0));
    }

    pub(super) fn finish(self, title: &str) -> String {
        let (width, height) = (self.right() + MARGIN, self.bottom() + MARGIN);
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{height:.0}" viewBox="0 0 {width:.0} {height:.0}" font-family="Helvetica, Arial, sans-serif">
<title>{}</title>
<rect width="100%" height="100%" fill="white"/>
{}</svg>
"#,
            escape_xml(title),
            self.shapes
        )
    }
}
