//! Compiles the GPU's kernels for an Adreno with Mesa, which needs no GPU, and counts what comes out.

mod compile;
mod listing;
mod loops;
mod mesa;
mod report;
mod subjects;
#[cfg(test)]
mod tests;
mod trips;

use std::path::PathBuf;
use std::sync::Mutex;
use std::{fs, thread};

use adreno_kernels::{DotProduct, Kernels, Profile};
use anyhow::{Context, ensure};

use self::compile::Compiler;
use self::report::{Report, Row};
use self::subjects::{Family, Subject};

/// The dot products that an Adreno may have.
const DOTS: [DotProduct; 3] = [
    DotProduct::Khronos,
    DotProduct::KhronosUnsaturated,
    DotProduct::Qualcomm,
];

#[derive(clap::Args)]
pub struct Args {
    /// Only the programs whose names contain one of these, such as `gemm` or `64x64`
    names: Vec<String>,
    /// Only the first choices
    #[arg(long)]
    first: bool,
    /// The Adreno to compile for, such as 740, 750 or 830
    #[arg(long, default_value_t = 830)]
    gpu: u32,
    /// The dot product: khronos, khronos-unsaturated or qualcomm
    #[arg(long, default_value = "khronos", value_parser = dot_named)]
    dot: DotProduct,
    /// Compile this OpenCL program instead
    #[arg(long, conflicts_with_all = ["names", "first", "dot"])]
    file: Option<PathBuf>,
    /// Show every loop's instructions
    #[arg(long, conflicts_with = "json")]
    loops: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The Debian mirror to fetch Mesa from, if not apt's own
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,
    /// Be the child process that builds this SPIR-V
    #[arg(long, hide = true)]
    build: Option<PathBuf>,
}

fn dot_named(name: &str) -> Result<DotProduct, &'static str> {
    let found = DOTS.into_iter().find(|dot| dot.to_string() == name);
    found.ok_or("it must be khronos, khronos-unsaturated or qualcomm")
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if let Some(module) = &args.build {
        return compile::build(module);
    }
    let subjects = chosen(&args)?;
    let compiler = Compiler {
        mesa: mesa::Mesa::open(args.mirror.as_deref())?,
        gpu: args.gpu,
        folder: crate::dsp::target_folder().join(format!("adreno/{}", args.gpu)),
    };
    let report = Report::new(
        &compiler.mesa.version,
        args.gpu,
        measure_all(&compiler, &subjects)?,
    );
    if args.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        report.print(args.loops);
        println!("The listings are in {}", compiler.folder.display());
    }
    Ok(())
}

fn chosen(args: &Args) -> anyhow::Result<Vec<Subject>> {
    if let Some(path) = &args.file {
        let unread = || format!("cannot read {}", path.display());
        return Ok(vec![Subject {
            family: Family::File,
            name: path.file_name().unwrap_or_default().display().to_string(),
            source: fs::read_to_string(path).with_context(unread)?,
            main_kernel: None,
            is_first_choice: false,
        }]);
    }
    let mut subjects = subjects::all(Kernels::new(Profile::Adreno, args.dot))?;
    subjects.retain(|subject| {
        let is_named = args.names.iter().any(|name| subject.name.contains(name));
        (is_named || args.names.is_empty()) && (subject.is_first_choice || !args.first)
    });
    let kind = if args.first {
        "first choice"
    } else {
        "program"
    };
    ensure!(!subjects.is_empty(), "no {kind} has such a name");
    Ok(subjects)
}

/// The rows of all `subjects` in order, compiled on every core.
fn measure_all(compiler: &Compiler, subjects: &[Subject]) -> anyhow::Result<Vec<Row>> {
    let mut results = Vec::from_iter(subjects.iter().map(|_| Ok(Vec::new())));
    let queue = Mutex::new(subjects.iter().zip(&mut results));
    let next = || queue.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((subject, result)) = next() {
                    *result = measure(compiler, subject).with_context(|| subject.name.clone());
                }
            });
        }
    });
    let rows: anyhow::Result<Vec<_>> = results.into_iter().collect();
    Ok(rows?.into_iter().flatten().collect())
}

fn measure(compiler: &Compiler, subject: &Subject) -> anyhow::Result<Vec<Row>> {
    let listing = compiler.listing(&subject.name, &subject.source)?;
    let mut kernels = listing::kernels(&listing)?;
    kernels.sort_by_key(|kernel| (subject.main_kernel != Some(kernel.name), kernel.name));
    Ok(kernels
        .iter()
        .map(|kernel| Row::new(subject, kernel))
        .collect())
}
