//! A bar chart of a block, as SVG.

use super::recording::Run;

const LABELS: f64 = 230.0;
const BARS: f64 = 440.0;
const ROW: f64 = 34.0;
const BAR: f64 = 7.0;
const TOP: f64 = 56.0;
/// Colours that stay apart for colour-blind readers.
const SERIES: [(&str, &str); 4] = [
    ("time", "#333333"),
    ("HMX", "#0072b2"),
    ("HVX", "#e69f00"),
    ("memory", "#009e73"),
];

pub fn draw(title: &str, run: &Run) -> String {
    let times = run.kernels.iter().map(|one| one.cost.seconds.overlapped);
    let scale = BARS / times.fold(0.0, f64::max);
    let width = LABELS + BARS + 130.0;
    let height = TOP + ROW * run.kernels.len() as f64 + 8.0;
    let text = |x: f64, y: f64, style: &str, text: &str| {
        format!("<text x=\"{x:.1}\" y=\"{y:.1}\"{style}>{text}</text>\n")
    };
    let bar = |x: f64, y: f64, length: f64, colour: &str| {
        format!(
            "<rect x=\"{x:.1}\" y=\"{y:.1}\" width=\"{length:.1}\" height=\"{BAR}\" fill=\"{colour}\"/>\n"
        )
    };

    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n"
    );
    svg += &text(12.0, 20.0, " font-weight=\"bold\"", title);
    for (at, (name, colour)) in (0..).zip(SERIES) {
        let x = LABELS + 90.0 * f64::from(at);
        svg += &(bar(x, 34.0, 16.0, colour) + &text(x + 22.0, 42.0, "", name));
    }
    for (row, kernel) in (0..).zip(&run.kernels) {
        let (y, seconds) = (TOP + ROW * f64::from(row), kernel.cost.seconds);
        let lengths = [seconds.overlapped, seconds.hmx, seconds.hvx, seconds.memory];
        svg += &text(LABELS - 8.0, y + 18.0, " text-anchor=\"end\"", kernel.name);
        for ((at, seconds), (_, colour)) in (0..).zip(lengths).zip(SERIES) {
            svg += &bar(LABELS, y + BAR * f64::from(at), seconds * scale, colour);
        }
        let note = format!("{:.1} ms, {}", seconds.overlapped * 1e3, kernel.bound);
        let x = LABELS + seconds.overlapped * scale + 8.0;
        svg += &text(x, y + 18.0, "", &note);
    }
    svg + "</svg>\n"
}
