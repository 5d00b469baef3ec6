//! Every registered variant, against its known answer and against the others.

use std::io::Write;
use std::process::{Command, Stdio};

use adreno_kernels::{DotProduct, Kernels, Lowered, Mixing, Profile};
use heterovdiff_reference::Rng;
use heterovdiff_reference::attention::{Problem, Shape};

use crate::attention::{describe, random_problem, tensors};
use crate::gemm::{Region, heavy_tailed};
use crate::guard::share_redone;
use crate::plans::real_block;
use crate::programs::plans::llama;
use crate::support::{launcher, variants};

#[test]
fn every_gemm_variant_is_right_and_gives_the_same_bits() {
    let (mut rng, mut region) = (Rng::new(1), Region::default());
    // Several bands of work-groups, the last of them partial on both axes.
    let (rows, inputs, outputs) = (901, 96, 160);
    let gemm = region.adapted(&mut rng, [rows, inputs, outputs]);
    let input = heavy_tailed(&mut rng, rows * inputs);

    let mut launcher = launcher();
    let mut kernels = launcher.likely_kernels();
    let expected = launcher.multiply(&kernels, &gemm, &input, region.bytes());
    for variant in kernels.profile.gemm_variants() {
        kernels.gemm = variant;
        launcher.check_gemm(&kernels).unwrap();
        let found = launcher.multiply(&kernels, &gemm, &input, region.bytes());
        assert!(found.is_ok() && found == expected, "{variant}");
    }
}

fn all_variants_agree(problem: &Problem) {
    let attention = describe(problem);
    let mut launcher = launcher();
    let mut kernels = launcher.likely_kernels();
    let expected = launcher.attend(&kernels, &attention, tensors(problem));
    for variant in kernels.profile.attention_variants() {
        kernels.attention = variant;
        launcher.check_attention(&kernels, Mixing::Int8).unwrap();
        let found = launcher.attend(&kernels, &attention, tensors(problem));
        assert!(
            found.is_ok() && found == expected,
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
    let mut problem = Problem::gaussian(shape, 2);
    problem.last_key_count = 3;
    // Scores that grow from query to query cross the guard's limit, which all must draw alike.
    for (row, query) in problem.q.chunks_mut(256).enumerate() {
        query
            .iter_mut()
            .for_each(|q| *q *= 1.0 + row as f32 / 100.0);
    }
    assert!((0.2..0.8).contains(&share_redone(&problem)));
    all_variants_agree(&problem);
}

#[test]
#[ignore = "compiles every variant six more times"]
fn every_attention_variant_gives_the_same_bits_in_every_form() {
    let mut rng = Rng::new(3);
    for head_dim in [64, 128, 256] {
        for masked in [false, true] {
            for _ in 0..5 {
                let problem = random_problem((head_dim, masked, masked), &mut rng);
                all_variants_agree(&problem);
            }
        }
    }
}

/// Returns clang's errors.
fn compile(source: &str, target: &str) -> String {
    let mut clang = Command::new("clang-22")
        .args(["-x", "cl", "-O0", "-S", "-emit-llvm"])
        .args(["-Wall", "-Werror", "-Wno-unused-function"])
        .args(["-o", "/dev/null", "-", "-target"])
        .args(target.split(' '))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("clang-22 is needed");
    let input = clang.stdin.as_mut().unwrap();
    input.write_all(source.as_bytes()).unwrap();
    let output = clang.wait_with_output().unwrap();
    assert_eq!(output.status.success(), output.stderr.is_empty());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn the_hardware_dot_products_compile_with_clang() {
    // clang declares the Khronos functions itself, and knows nothing of Qualcomm's.
    let declaration = "int qcom_dot8_acc(uint, uint, int);\n";
    let khronos = "spir64 -cl-std=CL3.0 -cl-no-stdinc -include opencl-c.h -Wno-ignored-pragmas";
    let qualcomm = "spir64 -cl-std=CL1.2 -Wno-ignored-pragmas";
    let nvidia = "nvptx64--nvidiacl -cl-std=CL1.2 -D__NV_CL_C_VERSION";
    for (dot, prelude, target) in [
        (DotProduct::Khronos, "", khronos),
        (DotProduct::KhronosUnsaturated, "", khronos),
        (DotProduct::Qualcomm, declaration, qualcomm),
        (DotProduct::NvidiaPtx, "", nvidia),
    ] {
        let usual = Kernels::new(Profile::Adreno, dot);
        let is_split = |one: &Kernels| one.attention.to_string().starts_with("split");
        let split = variants(usual).find(is_split).unwrap();
        let [block, split_block] = [usual, split].map(|one| real_block(100).plan(&one).unwrap());
        let decoded = Lowered::new(llama(1).program(), &split)
            .plan(&[1, 1])
            .unwrap();
        let splits = split_block.programs().iter();
        let splits = splits.filter(|program| program.name.contains("split"));
        let programs = splits.chain(block.programs()).chain(decoded.programs());
        for program in programs.filter(|program| program.dot.is_some()) {
            let errors = compile(&format!("{prelude}{}", program.source), target);
            assert_eq!(errors, "", "{}", program.name);
        }
    }
    let undeclared = DotProduct::Qualcomm.ceiling(1, 1).unwrap();
    assert!(compile(&undeclared.programs()[0].source, qualcomm).contains("qcom_dot8_acc"));
}
