//! What only an Adreno's driver offers, against `fake_adreno.c`.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{Arc, OnceLock};
use std::{env, fs, thread};

use adreno_kernels::DotProduct::{Khronos, KhronosUnsaturated, Qualcomm};
use adreno_kernels::launcher::{Device, Launcher};
use adreno_kernels::{Attention, DotProduct, Element, Kernels, Profile};
use heterovdiff_host::decoder::{Backend, GpuDecoder};
use heterovdiff_host::gpu::{Gpu, GpuExecutor, Options};
use heterovdiff_host::memory::Kind;
use heterovdiff_host::{Engine, Error, Executor, Memfd, Monitor, Region, Unwatched, Weights};
use heterovdiff_layout::Expert;
use heterovdiff_layout::decoder::Format;
use heterovdiff_reference::attention::{Problem, Shape};
use heterovdiff_reference::bounds;
use heterovdiff_reference::decoder::Case;

use crate::support::{Stack, assert_has, region_of, twin};

const DOTS: &str = "cl_khr_integer_dot_product cl_qcom_dot_product8";

fn library() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libfake_adreno.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/gpu/fake_adreno.c");
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-Wall", "-Werror", source, "-o"]);
        compiler.arg(&library);
        compiler.args(["-Wl,--no-as-needed", "-l:libOpenCL.so.1"]);
        assert!(compiler.status().unwrap().success());
        library
    })
}

fn append(path: &Path, text: &str) {
    let file = fs::File::options().append(true).create(true).open(path);
    file.unwrap().write_all(text.as_bytes()).unwrap();
}

/// The fake, seen from the process that has loaded it.
struct Fake {
    folder: PathBuf,
}

impl Fake {
    /// A process can load one OpenCL library. So the calling test runs again in a child, and only there
    /// is this `Some`.
    fn start(extensions: &str, faults: &str) -> Option<Self> {
        if let Some(folder) = env::var_os("FAKE_FOLDER").map(PathBuf::from) {
            return Some(Self { folder });
        }
        let folder = tempfile::tempdir().unwrap();
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", thread::current().name().unwrap()]);
        child.env("OPENCL_DYLIB_PATH", library());
        child.env("FAKE_FOLDER", folder.path());
        child.envs([("FAKE_EXTENSIONS", extensions), ("FAKE_FAULTS", faults)]);
        let Output { status, stdout, .. } = child.output().unwrap();
        assert_has(&String::from_utf8_lossy(&stdout), &["1 passed"]);
        assert!(status.success(), "{status}");
        None
    }

    /// Notices join the driver's log, so that their order shows.
    fn options(&self) -> Options {
        let (mut options, log) = (Options::default(), self.folder.join("log"));
        (options.device, options.cache) = (None, Some(self.folder.join("cache")));
        options.notify = Arc::new(move |notice| append(&log, &format!("notice {notice}\n")));
        options
    }

    fn open(&self) -> Gpu {
        Gpu::open(&self.options()).unwrap()
    }

    /// The log since the last call.
    fn log(&self) -> String {
        let log = fs::read_to_string(self.folder.join("log")).unwrap();
        fs::write(self.folder.join("log"), "").unwrap();
        log
    }
}

/// The same pages, as if they were a DMA-BUF.
fn as_dma_buf(region: &Region) -> Region {
    twin(region, Kind::DmaBuf)
}

/// Runs a block whose weights are `wrap`ped, and checks the result. Returns the weights' region.
fn run_block(
    gpu: &Gpu,
    wrap: fn(&Region) -> Region,
    hidden: fn(&Region) -> Region,
) -> Result<Region, Error> {
    let stack = Stack::small(1);
    let (plain, inputs) = (stack.weights(), stack.pass.inputs(Expert::Detail));
    let weights = Weights::from_regions(*plain.layout(), vec![wrap(&plain.blocks()[0])])?;
    let hidden = hidden(&region_of(&stack.pass.hidden));
    GpuExecutor::new(gpu, weights.clone()).run_blocks(0..1, &inputs, &hidden, &Unwatched)?;
    assert!(stack.error(hidden.read()?.floats(), Expert::Detail) <= bounds::BLOCK_UPDATE_GPU);
    Ok(weights.blocks()[0].clone())
}

fn import_line(region: &Region, kind_and_policy: &str) -> String {
    // CL_MEM_EXT_HOST_PTR_QCOM | CL_MEM_USE_HOST_PTR | CL_MEM_READ_ONLY
    let fd = region.fd().unwrap().as_raw_fd();
    let (address, bytes) = (region.as_ptr(), region.bytes());
    format!("import flags=2000000C {kind_and_policy} fd={fd} address={address:p} bytes={bytes}\n")
}

/// Demands that `region` was copied, after a notice with `reason`.
fn assert_copied(gpu: &Gpu, log: &str, region: &Region, reason: &str) {
    let notice = log.find(reason);
    let copy = log.find(&format!("buffer bytes={}\n", region.bytes()));
    assert!(notice.is_some() && notice < copy, "{log}");
    assert_eq!(gpu.copied_bytes(), region.bytes());
}

#[test]
fn dma_bufs_are_imported_and_any_copy_is_announced_first() {
    let extensions =
        "cl_qcom_dmabuf_host_ptr cl_qcom_ext_host_ptr_iocoherent cl_qcom_priority_hint";
    let Some(fake) = Fake::start(extensions, "only-direct") else {
        return;
    };
    let gpu = fake.open();
    assert!(fake.log().contains("context 40C9=40CC\n"));

    let region = run_block(&gpu, as_dma_buf, as_dma_buf).unwrap();
    let log = fake.log();
    assert_has(&log, &[&import_line(&region, "type=411D policy=40A9")]);
    // The hidden state is writable in place.
    assert_has(&log, &["import flags=20000009 "]);
    assert!(!log.contains("notice") && gpu.copied_bytes() == 0, "{log}");

    let region = run_block(&gpu, Region::clone, Region::clone).unwrap();
    assert_copied(&gpu, &fake.log(), &region, "shares only DMA-BUFs");

    fs::write(fake.folder.join("lost"), "").unwrap();
    let error = run_block(&gpu, as_dma_buf, as_dma_buf).unwrap_err();
    assert!(
        matches!(&error, Error::Engine { engine: Engine::Gpu, message } if message.contains("lost")),
        "{error}"
    );
}

#[test]
fn an_import_that_shows_other_bytes_is_replaced_by_a_copy() {
    let Some(fake) = Fake::start("cl_qcom_ion_host_ptr", "only-direct blind-import") else {
        return;
    };
    let gpu = fake.open();
    let region = run_block(&gpu, as_dma_buf, Region::clone).unwrap();
    let log = fake.log();
    assert_has(&log, &[&import_line(&region, "type=40A8 policy=40A5")]);
    assert_copied(&gpu, &log, &region, "sees other bytes");
    run_block(&fake.open(), Region::clone, as_dma_buf).unwrap();
    assert!(fake.log().contains("sees other bytes"), "the hidden state");
}

#[test]
fn a_hidden_state_that_a_stalled_kernel_may_still_write_is_lost() {
    struct Impatient(PathBuf);
    impl Monitor for Impatient {
        fn block_done(&self, _: usize) {
            fs::write(self.0.join("frozen"), "").unwrap();
        }
        fn is_cancelled(&self) -> bool {
            let log = fs::read_to_string(self.0.join("log")).unwrap();
            log.contains("frozen")
        }
    }
    let Some(fake) = Fake::start("cl_qcom_dmabuf_host_ptr", "only-direct") else {
        return;
    };
    let (gpu, stack) = (fake.open(), Stack::small(2));
    let hidden = as_dma_buf(&region_of(&stack.pass.hidden));
    let inputs = stack.pass.inputs(Expert::Detail);
    let mut executor = GpuExecutor::new(&gpu, stack.weights());
    let outcome = executor.run_blocks(0..2, &inputs, &hidden, &Impatient(fake.folder.clone()));
    assert!(matches!(outcome, Err(Error::Cancelled)), "{outcome:?}");
    assert_has(&hidden.read().err().unwrap().to_string(), &["is lost"]);

    fs::remove_file(fake.folder.join("frozen")).unwrap();
    run_block(&gpu, as_dma_buf, as_dma_buf).unwrap();
}

#[test]
fn a_driver_with_no_name_and_no_extensions_is_still_used() {
    let Some(fake) = Fake::start("", "only-direct nameless") else {
        return;
    };
    let gpu = fake.open();
    assert!(gpu.describe().contains("adreno profile, plain dot product"));
    let region = run_block(&gpu, as_dma_buf, as_dma_buf).unwrap();
    assert_copied(&gpu, &fake.log(), &region, "cannot import a DMA-BUF");
}

#[test]
fn a_build_that_fails_with_an_empty_log_names_kernel_and_driver() {
    let Some(fake) = Fake::start(DOTS, "silent-compiler") else {
        return;
    };
    let message = Gpu::open(&fake.options()).err().unwrap().to_string();
    assert_has(&message, &["gemm-", "does not build", "gives no reason"]);
    assert_has(&message, &["Adreno", "driver"]);
}

#[test]
fn failing_variants_are_dropped_and_the_choice_is_cached() {
    let Some(fake) = Fake::start("cl_khr_integer_dot_product", "only-direct unsigned-khronos")
    else {
        return;
    };
    let chosen = fake.open().describe();
    assert_has(&chosen, &["adreno profile, plain dot product"]);
    assert!(!chosen.contains("staged"), "{chosen}");
    let log = fake.log();
    assert_has(&log, &["dot product khronos is dropped: wrong answer"]);
    assert_has(&log, &["does not build: ", "the fake refuses"]);
    assert_has(&log, &["-cl-std=CL3.0"]);

    let restart = || {
        let gpu = fake.open();
        assert_eq!(gpu.describe(), chosen);
        let mut session = gpu.session();
        let kernels = session.kernels;
        session.launcher.check_block(&kernels).unwrap();
        fake.log()
    };
    let log = restart();
    assert_has(&log, &["load\n"]);
    assert!(!log.contains("compile") && !log.contains("notice"), "{log}");

    for entry in fs::read_dir(fake.folder.join("cache")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|kind| kind == "binary") {
            append(&path, "damage");
        }
    }
    let log = restart();
    assert!(log.contains("compile") && !log.contains("load\n"), "{log}");
}

#[test]
fn the_khronos_and_qualcomm_forms_give_the_bits_of_the_plain_form() {
    let Some(_fake) = Fake::start(DOTS, "") else {
        return;
    };
    let mut launcher = Launcher::new(Device::find("").unwrap()).unwrap();
    let problem = Problem::gaussian(Shape::new(9, 70, 1, 128), 1);
    let mut attend = |kernels: &Kernels| {
        // This demands exact sums.
        launcher.check_gemm(kernels).unwrap();
        let attention = Attention::new(9, 70, 1, 128, Element::F32);
        let inputs = [&*problem.q, &problem.k, &problem.v, &[]];
        launcher.attend(kernels, &attention, inputs).unwrap()
    };
    let mut direct = Kernels::for_cpu();
    let expected = attend(&direct);
    for dot in [Khronos, KhronosUnsaturated, Qualcomm] {
        direct.dot = dot;
        assert!(attend(&direct) == expected, "{dot}");
    }
    // Only Qualcomm's form changes what is staged.
    assert!(attend(&Kernels::new(Profile::Adreno, Qualcomm)) == expected);
}

fn assert_likely_dot(extensions: &str, faults: &str, expected: DotProduct) {
    if Fake::start(extensions, faults).is_some() {
        let launcher = Launcher::new(Device::find("").unwrap()).unwrap();
        assert_eq!(launcher.likely_kernels().dot, expected);
    }
}

#[test]
fn an_adreno_740_prefers_the_signed_by_unsigned_product() {
    assert_likely_dot(DOTS, "740", Qualcomm);
}

#[test]
fn so_does_a_driver_that_accelerates_no_signed_product() {
    assert_likely_dot(DOTS, "mixed-is-fast", Qualcomm);
}

#[test]
fn the_drivers_word_on_dot_products_outweighs_its_name() {
    assert_likely_dot(DOTS, "740 all-are-fast", Khronos);
}

#[test]
fn other_adrenos_prefer_the_khronos_product() {
    assert_likely_dot(DOTS, "", Khronos);
}

#[test]
fn the_decoder_uses_the_tiling_that_won_and_the_choice_is_cached() {
    let Some(fake) = Fake::start("", "only-direct") else {
        return;
    };
    // In a near tie the likeliest and fastest spills, and the next beats a slightly faster one.
    let clock = "convolve-32x32-4x4-direct 20200 0\nconvolve-64x32 20400 0\nconvolve-32x 20000 48";
    fs::write(fake.folder.join("clock"), clock).unwrap();
    let case = Case::chain(&[([1, 3], 3)], [1, 2, 3]);
    let plan = case.plan(Format::Quantised, usize::MAX);
    let weights = Region::new(&Memfd, "weights", case.program.weights_len()).unwrap();
    case.store(&mut weights.write().unwrap()).unwrap();

    let decode = || {
        let gpu = fake.open();
        let mut decoder = GpuDecoder::new(&gpu);
        let mut engine = decoder.open(&weights, &plan).unwrap();
        fake.log();
        case.decode(&plan, &mut *engine).unwrap();
        drop(engine);
        let log = fake.log();
        assert!(
            log.contains("run convolve-64x32") && !log.contains("run convolve-32x"),
            "{log}"
        );
        let mut trials = gpu.session().trials.clone();
        trials.retain(|trial| trial.candidate.contains("decoder"));
        assert!(
            trials.iter().all(|trial| trial.outcome.is_ok()),
            "{trials:?}"
        );
        Vec::from_iter(trials.iter().map(|trial| trial.spilled_bytes))
    };
    assert_eq!(decode(), [48, 0, 0]);
    assert!(decode().is_empty(), "the choice is cached");
}
