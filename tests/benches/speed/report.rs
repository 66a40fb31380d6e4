//! Prints measurements as Markdown tables, and draws a chart of each result relative to its target.

use std::{collections::BTreeMap, fmt::Display, path::Path, time::Duration};

use parking_lot::Mutex;

/// The x coordinate of the chart's axis, where a result equals its target.
const AXIS_X: f64 = 650.0;
const PIXELS_PER_DOUBLING: f64 = 60.0;
const BAR_SPACING: usize = 20;
const CHART_HEADER_HEIGHT: usize = 50;

/// One bar for each printed row that has a target.
static CHART_BARS: Mutex<Vec<ChartBar>> = Mutex::new(Vec::new());

struct ChartBar {
    label: String,
    /// See [`Target::score`].
    score: f64,
}

/// Receives the label and the measurement of one row.
pub type RowSink<'a> = &'a mut dyn FnMut(&str, Measurement);

pub fn format_rate(per_second: f64) -> String {
    match per_second {
        1e6.. => format!("{:.1}M/s", per_second / 1e6),
        1e4.. => format!("{:.0}k/s", per_second / 1e3),
        1e3.. => format!("{:.1}k/s", per_second / 1e3),
        _ => format!("{per_second:.0}/s"),
    }
}

pub fn format_milliseconds(duration: Duration) -> String {
    let milliseconds = duration.as_secs_f64() * 1e3;
    let precision = match milliseconds {
        100.0.. => 0,
        1.0.. => 1,
        _ => 2,
    };
    format!("{milliseconds:.precision$} ms")
}

/// A formatted result, and its target if it has one.
pub struct Measurement {
    text: String,
    target: Option<Target>,
}

struct Target {
    text: String,
    /// The factor by which the result is better than the target. The target is met if this is at least 1.
    score: f64,
}

impl<T: Display> From<T> for Measurement {
    fn from(text: T) -> Self {
        Self { text: text.to_string(), target: None }
    }
}

impl Measurement {
    /// `score` is the factor by which the result is better than the target.
    pub fn with_target(text: impl Display, target_text: impl Display, score: f64) -> Self {
        Self { text: text.to_string(), target: Some(Target { text: target_text.to_string(), score }) }
    }

    /// A rate per second that should be at least `min_rate`.
    pub fn from_rate(rate: f64, min_rate: f64) -> Self {
        Self::with_target(format_rate(rate), format_rate(min_rate), rate / min_rate)
    }

    /// A latency that should be at most `max_milliseconds`.
    pub fn from_latency(latency: Duration, max_milliseconds: u64) -> Self {
        let score = Duration::from_millis(max_milliseconds).div_duration_f64(latency);
        Self::with_target(format_milliseconds(latency), format!("{max_milliseconds} ms"), score)
    }

    /// A size in `unit` that should be at most `max_size`.
    pub fn from_size(size: u64, max_size: u64, unit: &str) -> Self {
        Self::with_target(format!("{size} {unit}"), format!("{max_size} {unit}"), max_size as f64 / size as f64)
    }

    /// A rate that should be at least `min_ratio` times `baseline_rate`, which was measured in the same run.
    pub fn from_comparison(rate: f64, baseline_label: &str, baseline_rate: f64, min_ratio: f64) -> Self {
        let ratio = rate / baseline_rate;
        let text = format!("{}: {ratio:.2}× {baseline_label} {}", format_rate(rate), format_rate(baseline_rate));
        Self::with_target(text, format!("{min_ratio}×"), ratio / min_ratio)
    }

    pub fn without_target(self) -> Self {
        self.text.into()
    }
}

/// Starts a table that has one result column.
pub fn print_table_header(title: &str) {
    print_header(title, &["Result".into()]);
}

/// Prints one row of a table that has one result column.
pub fn print_row(label: impl Display, measurement: impl Into<Measurement>) {
    let measurement = measurement.into();
    print_cells(&label.to_string(), &[Some(&measurement)]);
}

fn print_header(title: &str, columns: &[String]) {
    println!("\n## {title}\n\n| Work | {} | Target |\n|---|{}---|", columns.join(" | "), "---|".repeat(columns.len()));
}

/// Prints one row, and adds it to the chart if it has a target. The worst of the `cells` decides the verdict.
fn print_cells(label: &str, cells: &[Option<&Measurement>]) {
    let targets = cells.iter().flatten().filter_map(|measurement| measurement.target.as_ref());
    let worst_target = targets.min_by(|left, right| left.score.total_cmp(&right.score));
    let mut verdict = String::new();
    if let Some(Target { text, score }) = worst_target {
        CHART_BARS.lock().push(ChartBar { label: label.replace('`', ""), score: *score });
        verdict = format!("{text}: {}", if *score >= 1.0 { "met" } else { "**missed**" });
    }
    let texts: Vec<_> = cells.iter().map(|cell| cell.map_or("", |measurement| &measurement.text)).collect();
    println!("| {label} | {} | {verdict} |", texts.join(" | "));
}

/// A table with one column for each configuration. It takes long to fill, so each measurement is also printed to
/// standard error as it is added.
#[derive(Default)]
pub struct MultiColumnTable {
    columns: Vec<String>,
    rows: Vec<Row>,
}

struct Row {
    label: String,
    /// The measurements, by column index.
    cells: BTreeMap<usize, Measurement>,
}

impl MultiColumnTable {
    pub fn begin_column(&mut self, name: String) {
        eprintln!("{name}");
        self.columns.push(name);
    }

    /// Sets the cell of the row `label` in the newest column.
    pub fn add_measurement(&mut self, label: &str, measurement: Measurement) {
        eprintln!("  {label}: {}", measurement.text);
        let column_index = self.columns.len() - 1;
        if let Some(row) = self.rows.iter_mut().find(|row| row.label == label) {
            row.cells.insert(column_index, measurement);
        } else {
            self.rows.push(Row { label: label.into(), cells: BTreeMap::from([(column_index, measurement)]) });
        }
    }

    pub fn print(&self, title: &str) {
        print_header(title, &self.columns);
        for row in &self.rows {
            let cells: Vec<_> = (0..self.columns.len()).map(|index| row.cells.get(&index)).collect();
            print_cells(&row.label, &cells);
        }
    }
}

/// Writes an SVG chart with one bar for each target, worst first, on a logarithmic scale.
pub fn write_chart(path: &Path) {
    let mut bars = CHART_BARS.lock();
    bars.sort_by(|left, right| left.score.total_cmp(&right.score));
    let height = BAR_SPACING * bars.len() + CHART_HEADER_HEIGHT;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 940 {height}" font-family="sans-serif" font-size="12">
<rect width="940" height="{height}" fill="#fff"/><path d="M{AXIS_X} 28V{height}" stroke="#444"/>
<text x="{AXIS_X}" y="20" text-anchor="middle" font-weight="bold">Each result as a multiple of its target (log scale)</text>
"##
    );
    for (index, ChartBar { label, score }) in bars.iter().enumerate() {
        let text_y = BAR_SPACING * index + CHART_HEADER_HEIGHT;
        let bar_y = text_y - 4;
        // The limits keep a bar between the labels and the right edge.
        let length = PIXELS_PER_DOUBLING * score.log2().clamp(-2.5, 4.0);
        let color = if *score < 1.0 { "#c2410c" } else { "#1d6fa5" };
        let score_x = AXIS_X + length.max(0.0) + 5.0;
        svg += &format!(
            r#"<text x="490" y="{text_y}" text-anchor="end">{label}</text><path d="M{AXIS_X} {bar_y}h{length:.0}" stroke="{color}" stroke-width="14"/><text x="{score_x:.0}" y="{text_y}">{score:.2}</text>
"#
        );
    }
    std::fs::write(path, svg + "</svg>\n").expect("write the chart");
    eprintln!("The chart is in {}.", path.display());
}
