//! Every family of kernels on Oclgrind, which sees races and accesses out of bounds.

use std::process::Command;
use std::{env, ptr};

use adreno_kernels::launcher::Launcher;
use adreno_kernels::{
    AttentionVariant, Block, Cast, DotProduct, Element, Kernels, Mixing, Profile,
};
use heterovdiff_layout::{BlockLayout, BlockShape, Expert};
use heterovdiff_reference::attention::{Problem, Shape};
use heterovdiff_reference::metrics::relative_l1;
use heterovdiff_reference::program::{Engine, conformance};
use heterovdiff_reference::{Rng, SyntheticPass};
use opencl3::{command_queue::CommandQueue, kernel::Kernel, program::Program};

use crate::attention::{describe, tensors};
use crate::gemm::{Region, heavy_tailed};
use crate::programs;
use crate::support::{block_buffers, context, device, variants};

/// Oclgrind cannot interpret the marks that `restrict` leaves on inlined functions, and lacks Qualcomm's
/// dot product.
const BUILD_OPTIONS: &str = "-Drestrict= -Dqcom_dot8_acc(a,b,sum)=\
    ((sum)+(int)dot(convert_float4(as_char4(a)),convert_float4(as_uchar4(b))))";

/// Runs an ignored test on Oclgrind. Returns its complaints.
pub fn grind(test: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    // The wrapper preloads its library, but ours is opened by name.
    let script = r#"OPENCL_DYLIB_PATH=${LD_PRELOAD%%:*} exec "$0" --ignored --exact "$1""#;
    let output = Command::new("oclgrind")
        .args(["--build-options", BUILD_OPTIONS])
        .args(["--data-races", "--uniform-writes"])
        .args(["--max-errors", "3", "--log"])
        .arg(&log)
        .args(["sh", "-c", script])
        .arg(env::current_exe().unwrap())
        .arg(test)
        .env("HETEROVDIFF_GPU", "Oclgrind")
        .output()
        .expect("oclgrind is needed");
    let printed = String::from_utf8_lossy(&output.stdout);
    let complaints = std::fs::read_to_string(log).unwrap_or_default();
    assert!(printed.contains("1 passed"), "{printed}{complaints}");
    complaints
}

#[test]
fn no_kernel_races_or_leaves_its_buffers() {
    assert_eq!(grind("oclgrind::every_family"), "");
}

#[test]
fn no_kernel_of_programs_races_or_leaves_its_buffers() {
    assert_eq!(grind("oclgrind::some_programs"), "");
}

#[test]
#[ignore = "takes minutes"]
fn no_case_of_programs_races_or_leaves_its_buffers() {
    assert_eq!(grind("oclgrind::all_small_programs"), "");
}

#[test]
fn a_planted_race_is_seen() {
    assert!(grind("oclgrind::planted_race").contains("data race"));
}

fn run_block(launcher: &mut Launcher, kernels: &Kernels) {
    let layout = BlockLayout::new(BlockShape::new(1, 64, 32)).unwrap();
    let pass = SyntheticPass::new(layout.shape(), 3, 2, 3);
    let buffers = block_buffers(launcher, &layout, &pass);
    let block = Block::new(&layout, &pass.inputs(Expert::Semantic));
    let plan = block.plan(kernels).unwrap();
    launcher.release_scratch();
    let named = buffers.each_ref().map(|(name, buffer)| (*name, buffer));
    launcher.run(&plan, &named).unwrap();
}

/// The pool is emptied before each plan, so that every buffer has exactly the size that the plan asks.
#[test]
#[ignore = "a part of `no_kernel_races_or_leaves_its_buffers`"]
fn every_family() {
    let mut launcher = Launcher::new(device()).unwrap();
    let all: Vec<Kernels> = variants(Kernels::new(Profile::Adreno, DotProduct::Plain)).collect();
    let named = |part: &str| {
        *all.iter()
            .find(|kernels| kernels.to_string().contains(part))
            .unwrap()
    };
    let (staged, mut rng) = (named("GEMM 64x32"), Rng::new(1));

    let mut region = Region::default();
    let gemm = region.adapted(&mut rng, [5, 96, 32]);
    let (input, mut image) = (heavy_tailed(&mut rng, 5 * 96), named("GEMM 256x32-4x16"));
    image.dot = DotProduct::Qualcomm;
    let outputs = [staged, image, Kernels::for_cpu()].map(|kernels| {
        launcher.release_scratch();
        let output = launcher.multiply(&kernels, &gemm, &input, region.bytes());
        output.unwrap()
    });
    assert!(outputs.iter().all(|output| *output == outputs[0]));

    // Three blocks of keys, so that each buffer in local memory is reused.
    let mut problem = Problem::gaussian(Shape::new(17, 130, 1, 64), 2);
    (problem.causal, problem.mask) = (true, Some(rng.gaussians(17 * 130, 0.0, 1.0)));
    // One query is redone.
    problem.q[..64].iter_mut().for_each(|q| *q *= 32.0);
    let (fused, mut split) = (named("fused-32x128-4x8-staged"), named("split"));
    split.gemm = staged.gemm;
    for (kernels, mixing) in [
        (fused, Mixing::Int8),
        (fused, Mixing::Float),
        (named("broadcast-m"), Mixing::Int8),
        (Kernels::for_cpu(), Mixing::Int8),
        (split, Mixing::Int8),
    ] {
        let mut attention = describe(&problem);
        attention.mixing = mixing;
        launcher.release_scratch();
        let output = launcher.attend(&kernels, &attention, tensors(&problem));
        assert!(relative_l1(&output.unwrap(), &problem.expected()) < 0.03);
    }

    // Two groups of queries, of which the second has an empty list.
    programs::sparse::Listed::new(72, 64).attend(&mut launcher, &fused);

    let mut kernels = staged;
    kernels.attention = fused.attention;
    run_block(&mut launcher, &kernels);

    let words = [7_u8; 2048];
    let input = launcher.upload(&words).unwrap();
    let output = launcher.buffer(256).unwrap();
    assert!(launcher.sees(&input, &words).unwrap());
    let ceiling = DotProduct::Plain.ceiling(1, 1).unwrap();
    let buffers = [("seeds", &input), ("sink", &output)];
    launcher.run(&ceiling, &buffers).unwrap();
    let cast = Cast {
        len: 128,
        from: Element::F32,
        to: Element::F16,
    };
    let plan = cast.plan(&kernels).unwrap();
    let buffers = [("input", &input), ("output", &output)];
    launcher.run(&plan, &buffers).unwrap();
}

fn check_cases(chosen: impl Fn(&str) -> bool) -> usize {
    let cases: Vec<_> = conformance(Engine::Gpu)
        .filter(|case| chosen(case.name()))
        .collect();
    let (mut launcher, count) = (Launcher::new(device()).unwrap(), cases.len());
    let mut kernels = Kernels::for_cpu();
    kernels.dot = DotProduct::Qualcomm;
    programs::check(&mut launcher, &kernels, cases.into_iter());
    count
}

#[test]
#[ignore = "a part of `no_kernel_of_programs_races_or_leaves_its_buffers`"]
fn some_programs() {
    let names = [
        "attention, every option at once",
        "attention, mixed types and strides",
        "attention, a mask of one row",
        "GEMM, one input and one output",
        "GEMM, odd sizes",
        "GEMM, outliers of 1,000",
        "chain, GEMM, norm per head and RoPE",
        "attention, sparse, ragged groups whose counts vary",
        "pool, many ragged groups in batches",
        "unpool, many ragged groups in batches",
        "select, ties in batches of grouped heads",
    ];
    assert_eq!(check_cases(|name| names.contains(&name)), names.len());
}

#[test]
#[ignore = "a part of `no_case_of_programs_races_or_leaves_its_buffers`"]
fn all_small_programs() {
    check_cases(|name| !name.contains("20280 keys"));
    let (mut launcher, listed) = (
        Launcher::new(device()).unwrap(),
        programs::sparse::Listed::new(130, 128),
    );
    let mut kernels = Kernels::for_cpu();
    kernels.dot = DotProduct::Qualcomm;
    for &variant in AttentionVariant::ALL {
        kernels.attention = variant;
        listed.attend(&mut launcher, &kernels);
    }
}

#[test]
#[ignore = "a part of `a_planted_race_is_seen`"]
#[allow(unsafe_code, deprecated)]
fn planted_race() {
    let source = "__kernel void race() { __local volatile uint shared; shared = get_local_id(0); }";
    let context = context();
    let queue = CommandQueue::create_default(&context, 0).unwrap();
    let program = Program::create_and_build_from_source(&context, source, "").unwrap();
    let kernel = Kernel::create(&program, "race").unwrap();
    // SAFETY: the kernel has no arguments and touches only local memory.
    unsafe { queue.enqueue_nd_range_kernel(kernel.get(), 1, ptr::null(), &2, &2, &[]) }.unwrap();
    queue.finish().unwrap();
}
