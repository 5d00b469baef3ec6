//! The figures, as a table or as JSON.

use serde::Serialize;

use super::listing::Kernel;
use super::loops::{Loop, loops, main_loop};
use super::subjects::{Family, Subject};

pub const CAVEAT: &str = "This is Mesa's compiler, not Qualcomm's. A share counts the issue slots of the main loop, \
                          with no stalls: it is not a time.";

/// One kernel.
#[derive(Serialize)]
pub struct Row {
    family: Family,
    program: String,
    kernel: String,
    /// Whether it does the work of the variant that is used until the tuner has timed them.
    first_choice: bool,
    registers: usize,
    /// Instructions that load or store private memory.
    spills: usize,
    private_bytes: usize,
    waves: usize,
    dot_product_share: Option<f64>,
    main_loop: Option<Loop>,
    #[serde(skip)]
    loops: Vec<Loop>,
}

impl Row {
    pub fn new(subject: &Subject, kernel: &Kernel) -> Self {
        let loops = loops(&kernel.code);
        let main_loop = main_loop(&loops).cloned();
        let names = kernel.code.iter().map(|one| one.name());
        Self {
            family: subject.family,
            program: subject.name.clone(),
            kernel: kernel.name.into(),
            first_choice: subject.is_first_choice && subject.main_kernel == Some(kernel.name),
            registers: kernel.registers,
            spills: names.filter(|name| ["ldp", "stp"].contains(name)).count(),
            private_bytes: kernel.private_bytes,
            waves: kernel.waves,
            dot_product_share: main_loop.as_ref().map(Loop::share),
            main_loop,
            loops,
        }
    }
}

/// Everything. The first choices' figures are null if they were left out.
#[derive(Serialize)]
pub struct Report {
    version: u32,
    compiler: String,
    gpu: String,
    note: &'static str,
    gemm_dot_product_share: Option<f64>,
    gemm_spills: Option<usize>,
    attention_dot_product_share: Option<f64>,
    attention_spills: Option<usize>,
    kernels: Vec<Row>,
}

impl Report {
    pub fn new(mesa: &str, gpu: u32, kernels: Vec<Row>) -> Self {
        let first = |family| {
            kernels
                .iter()
                .find(|row| row.first_choice && row.family == family)
        };
        let (gemm, attention) = (first(Family::Gemm), first(Family::Attention));
        Self {
            version: 1,
            compiler: format!("Mesa {mesa}"),
            gpu: format!("Adreno {gpu}"),
            note: CAVEAT,
            gemm_dot_product_share: gemm.and_then(|row| row.dot_product_share),
            gemm_spills: gemm.map(|row| row.spills),
            attention_dot_product_share: attention.and_then(|row| row.dot_product_share),
            attention_spills: attention.map(|row| row.spills),
            kernels,
        }
    }

    /// Prints a line for each kernel, and with `detail` one for each of its loops.
    pub fn print(&self, detail: bool) {
        println!("{} for an {}\n", self.compiler, self.gpu);
        let label = |row: &Row| format!("{} {}", row.program, row.kernel);
        let width = self
            .kernels
            .iter()
            .map(|row| label(row).len())
            .max()
            .unwrap_or(0);
        println!(
            "  {:width$}  Registers  Spills  Waves  Slots  Dot products  Share",
            "Program and kernel"
        );
        for row in &self.kernels {
            let mark = if row.first_choice { '*' } else { ' ' };
            let Row {
                registers,
                spills,
                waves,
                ..
            } = row;
            print!(
                "{mark} {:width$}  {registers:9}  {spills:6}  {waves:5}",
                label(row)
            );
            if let Some(main) = &row.main_loop {
                let doubt = if main.inner_loops_counted_once > 0 {
                    " ?"
                } else {
                    ""
                };
                let (slots, dots, percent) = (main.slots, main.dot_products, 100.0 * main.share());
                print!("  {slots:5}  {dots:12}  {percent:4.1}%{doubt}");
            }
            println!();
            if detail {
                print_loops(&row.loops, 1);
            }
        }
        println!(
            "\n* The first choice.  ? An inner loop of unknown length is counted as one trip.\n{CAVEAT}"
        );
    }
}

fn print_loops(loops: &[Loop], depth: usize) {
    for one in loops {
        let mut mix = Vec::from_iter(&one.slots_by_instruction);
        mix.sort_by_key(|&(_, slots)| std::cmp::Reverse(slots));
        let mix = Vec::from_iter(mix.iter().map(|(name, slots)| format!("{name} {slots}")));
        let trips = one.trips.map_or("?".into(), |trips| trips.to_string());
        println!(
            "{}{trips} x {} slots: {}",
            "    ".repeat(depth),
            one.slots,
            mix.join(", ")
        );
        print_loops(&one.inner, depth + 1);
    }
}
