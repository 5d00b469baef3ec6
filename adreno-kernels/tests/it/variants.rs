//! Every registered variant, against its known answer and against the others.

use std::io::Write;
use std::process::{Command, Stdio};

use adreno_kernels::{DotProduct, Element, Gemm, Kernels, Lowered, Mixing, Profile};
use heterovdiff_reference::Rng;
use heterovdiff_reference::attention::{Problem, Shape};

use crate::attention::{describe, random_problem, tensors};
use crate::gemm::Region;
use crate::plans::real_block;
use crate::programs::plans::llama;
use crate::support::{launcher, variants};

#[test]
fn every_gemm_variant_is_right_and_gives_the_same_bits() {
    let (mut rng, mut region) = (Rng::new(1), Region::default());
    // Several bands of work-groups, the last of them partial on both axes.
    let (rows, inputs, outputs) = (901, 96, 160);
    let mut gemm = Gemm::new(rows, region.random(&mut rng, inputs, outputs), Element::F16);
    gemm.adapter = Some([
        region.random(&mut rng, inputs, 32),
        region.random(&mut rng, 32, outputs),
    ]);
    let input = rng.gaussians(rows * inputs, 0.0, 1.0);

    let mut launcher = launcher();
    let mut kernels = launcher.likely_kernels();
    let expected = launcher
        .multiply(&kernels, &gemm, &input, region.bytes())
        .unwrap();
    for variant in kernels.profile.gemm_variants() {
        kernels.gemm = variant;
        launcher.check_gemm(&kernels).unwrap();
        assert!(
            launcher
                .multiply(&kernels, &gemm, &input, region.bytes())
                .unwrap()
                == expected,
            "{variant}"
        );
    }
}

fn all_variants_agree(problem: &Problem, mixing: Mixing) {
    let mut attention = describe(problem);
    attention.mixing = mixing;
    let mut launcher = launcher();
    let mut kernels = launcher.likely_kernels();
    let expected = launcher
        .attend(&kernels, &attention, tensors(problem))
        .unwrap();
    for variant in kernels.profile.attention_variants() {
        kernels.attention = variant;
        launcher.check_attention(&kernels, mixing).unwrap();
        assert!(
            launcher
                .attend(&kernels, &attention, tensors(problem))
                .unwrap()
                == expected,
            "{variant}, {:?}",
            problem.shape
        );
    }
}

#[test]
fn every_attention_variant_is_right_and_gives_the_same_bits() {
    // More queries than the split form takes at a time.
    let shape = Shape {
        kv_heads: 1,
        ..Shape::new(801, 131, 2, 128)
    };
    all_variants_agree(
        &Problem {
            last_key_count: 3,
            ..Problem::gaussian(shape, 2)
        },
        Mixing::Int8,
    );
}

#[test]
#[ignore = "compiles every variant nine more times"]
fn every_attention_variant_gives_the_same_bits_in_every_form() {
    let mut rng = Rng::new(3);
    for head_dim in [64, 128, 256] {
        for (masked, mixing) in [
            (false, Mixing::Int8),
            (true, Mixing::Int8),
            (true, Mixing::Float),
        ] {
            (0..5).for_each(|_| {
                all_variants_agree(
                    &random_problem((head_dim, masked, masked), &mut rng),
                    mixing,
                )
            });
        }
    }
}

/// Returns clang's errors.
fn compile(source: &str, arguments: &[&str]) -> String {
    let mut clang = Command::new("clang-22")
        .args([
            "-x",
            "cl",
            "-O0",
            "-S",
            "-emit-llvm",
            "-Wall",
            "-Werror",
            "-Wno-unused-function",
            "-o",
            "/dev/null",
            "-",
        ])
        .args(arguments)
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("clang-22 is needed");
    clang
        .stdin
        .take()
        .unwrap()
        .write_all(source.as_bytes())
        .unwrap();
    let output = clang.wait_with_output().unwrap();
    assert_eq!(output.status.success(), output.stderr.is_empty());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn the_hardware_dot_products_compile_with_clang() {
    // clang declares the Khronos functions itself, and knows nothing of Qualcomm's.
    let qualcomm = "int qcom_dot8_acc(uint, uint, int);\n";
    let khronos = [
        "-target",
        "spir64",
        "-cl-std=CL3.0",
        "-cl-no-stdinc",
        "-include",
        "opencl-c.h",
        "-Wno-ignored-pragmas",
    ];
    let targets: [(DotProduct, &str, &[&str]); 4] = [
        (DotProduct::Khronos, "", &khronos),
        (DotProduct::KhronosUnsaturated, "", &khronos),
        (
            DotProduct::Qualcomm,
            qualcomm,
            &["-target", "spir64", "-cl-std=CL1.2", "-Wno-ignored-pragmas"],
        ),
        (
            DotProduct::NvidiaPtx,
            "",
            &[
                "-target",
                "nvptx64--nvidiacl",
                "-cl-std=CL1.2",
                "-D__NV_CL_C_VERSION",
            ],
        ),
    ];
    for (dot, prelude, arguments) in targets {
        let split = variants(Kernels::new(Profile::Adreno, dot)).last().unwrap();
        let plans = [Kernels::new(Profile::Adreno, dot), split]
            .map(|kernels| real_block(100).plan(&kernels).unwrap());
        let programs = plans[0].programs().iter().chain(
            plans[1]
                .programs()
                .iter()
                .filter(|program| program.name.contains("split")),
        );
        let decoded = Lowered::new(llama(1).program(), &split)
            .plan(&[1, 1])
            .unwrap();
        let programs = programs.chain(decoded.programs());
        for program in programs.filter(|program| program.dot.is_some()) {
            assert_eq!(
                compile(&format!("{prelude}{}", program.source), arguments),
                "",
                "{}",
                program.name
            );
        }
    }
    let undeclared = DotProduct::Qualcomm.ceiling(1, 1).unwrap();
    assert!(compile(&undeclared.programs()[0].source, targets[2].2).contains("qcom_dot8_acc"));
}
