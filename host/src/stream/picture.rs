//! A record as an SVG picture.

use super::{Record, Span, Stage};

const LEFT: f64 = 48.0;
const PLOT: f64 = 880.0;
const TOP: f64 = 34.0;
const ROW: f64 = 44.0;
const BAR: f64 = 36.0;
const COLOURS: [&str; 4] = ["#2563a8", "#b4530f", "#2b7a4b", "#8046a3"];

impl Record {
    /// The stream as an SVG picture under `title`: a row per engine and a colour per video.
    #[must_use]
    pub fn to_svg(&self, title: &str) -> String {
        let engines = self.engines();
        let scale = PLOT / self.seconds().max(f64::MIN_POSITIVE);
        let bottom = TOP + ROW * engines.len() as f64;
        let (width, height) = (LEFT + PLOT + 32.0, bottom + 24.0);
        let title = title.replace('&', "&amp;").replace('<', "&lt;");
        let mut lines = vec![
            format!(
                r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" text-anchor="middle">"#
            ),
            format!(r#"<rect width="{width}" height="{height}" fill="white"/>"#),
            format!(r#"<text x="{LEFT}" y="20" text-anchor="start">{title}</text>"#),
        ];
        for (row, &engine) in engines.iter().enumerate() {
            let top = TOP + ROW * row as f64;
            lines.push(text(LEFT / 2.0, top + 22.0, "black", &engine.to_string()));
            let own = self.spans().filter(|(_, span)| span.engine == engine);
            lines.extend(own.map(|(video, span)| bar(video, span, scale, top)));
        }
        lines.extend(ticks(self.seconds()).map(|time| {
            let x = LEFT + time * scale;
            text(x, bottom + 12.0, "black", &format!("{} s", time as f32))
        }));
        lines.join("\n") + "\n</svg>\n"
    }
}

fn text(x: f64, y: f64, colour: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" fill="{colour}">{words}</text>"#)
}

fn bar(video: usize, span: &Span, scale: f64, top: f64) -> String {
    let (left, width) = (LEFT + span.start * scale, span.seconds() * scale);
    let (opacity, ink, label) = match &span.stage {
        Stage::Blocks(blocks) => (1.0, "white", format!("{blocks:?}")),
        Stage::Decode => (0.35, "black", "VAE".into()),
    };
    let colour = COLOURS[video % COLOURS.len()];
    let rectangle = format!(
        r#"<rect x="{left:.1}" y="{top}" width="{width:.1}" height="{BAR}" fill="{colour}" fill-opacity="{opacity}" stroke="white"/>"#
    );
    let fits = width > 7.0 * label.len() as f64;
    let label = text(left + width / 2.0, top + 22.0, ink, &label);
    rectangle + if fits { &label } else { "" }
}

/// Round times from 0 to `end`, at most eleven.
fn ticks(end: f64) -> impl Iterator<Item = f64> {
    let decade = 10_f64.powf((end / 10.0).log10().floor());
    let spacings = [1.0, 2.0, 5.0].map(|multiple| multiple * decade);
    let spacing = spacings.into_iter().find(|spacing| spacing * 10.0 >= end);
    let spacing = spacing.unwrap_or(10.0 * decade);
    (0..=10)
        .map(move |index| f64::from(index) * spacing)
        .filter(move |&time| time <= end)
}
