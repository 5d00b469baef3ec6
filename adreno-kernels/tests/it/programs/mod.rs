//! Programs of operations. The device crate's tests hold them to FP64 in CI.

pub mod plans;
pub mod sparse;
mod wan;

use adreno_kernels::launcher::{Error, Launcher};
use adreno_kernels::{Kernels, Lowered, Profile};
use heterovdiff_layout::program::Element::{F16, F32};
use heterovdiff_layout::program::{
    Activate, Activation, Builder, Cause, Gemm, Matrix, Norm, Op, Program, Shape, Size, Tensor,
};
use heterovdiff_reference::Rng;
use heterovdiff_reference::program::{Case, Draft, Engine, conformance};

use crate::gemm::heavy_tailed;
use crate::support::launcher;

/// Runs on copies of `buffers`. The pool is emptied first, so that scratch has exactly the size that
/// the plan asks.
fn run(
    launcher: &mut Launcher,
    kernels: &Kernels,
    program: Program<'_>,
    buffers: &mut [&mut [u8]],
    lengths: &[usize],
) -> Result<(), Error> {
    let copies: Vec<_> = buffers
        .iter()
        .map(|bytes| launcher.upload(bytes).ok())
        .collect();
    let slots: Vec<_> = copies.iter().map(Option::as_ref).collect();
    launcher.release_scratch();
    launcher.run_program(&Lowered::new(program, kernels), &slots, lengths, &|| false)?;
    let mut used = copies
        .iter()
        .zip(buffers)
        .filter_map(|(copy, bytes)| Some((copy.as_ref()?, bytes)));
    used.try_for_each(|(copy, bytes)| launcher.read(copy, bytes))
}

/// Demands that there are cases, and that all pass.
pub fn check(launcher: &mut Launcher, kernels: &Kernels, cases: impl Iterator<Item = Case>) {
    let (mut count, mut faults) = (0, Vec::new());
    for case in cases {
        let outcome = case.check(Engine::Gpu, |program, buffers, lengths| {
            run(launcher, kernels, program, buffers, lengths)
        });
        if let Err(fault) = outcome {
            faults.push(format!("{}: {fault}", case.name()));
        }
        count += 1;
    }
    println!("{} of {count} cases pass: {kernels}", count - faults.len());
    assert!(count > 0 && faults.is_empty(), "{faults:#?}");
}

#[test]
#[ignore = "repeats the device crate's tests, for another driver"]
fn every_case_passes_in_every_profile() {
    let mut launcher = launcher();
    for &profile in Profile::ALL {
        let kernels = launcher.tune(profile).unwrap().kernels;
        check(&mut launcher, &kernels, conformance(Engine::Gpu));
    }
}

#[test]
fn what_passes_through_fp16_is_held_to_its_range() {
    let case = |name: &str, value: f32, write: fn(&mut Draft, Tensor) -> Tensor| {
        let mut draft = Draft::new(name);
        let input = draft.normal(F32, Shape::rows(20, 32), value, 0.0);
        write(&mut draft, input);
        draft.finish()
    };
    let fused_gelu = |d: &mut Draft, input| {
        let matrix = d.matrix_of(32, &[1.0; 32 * 32]);
        let product = d.builder.local_as(F32, Gemm::new(input, matrix));
        d.output(F32, Activate::new(Activation::GeluTanh, product))
    };
    let cases = [
        case("exp2", -70_000.0, |d, x| d.output(F32, Op::Exp2(x))),
        case("rounds up", 65_489.0, |d, x| d.output(F16, Op::Copy(x))),
        case("rounds down", 65_488.0, |d, x| d.output(F16, Op::Copy(x))),
        case("fused GELU, within", 2_000.0, fused_gelu),
        case("fused GELU, past", -3_000.0, fused_gelu),
    ];
    let mut launcher = launcher();
    let kernels = launcher.likely_kernels();
    check(&mut launcher, &kernels, cases.into_iter());
}

/// A gated feed-forward layer whose inner rows take 64 KiB, so that 1,024 overfill an Adreno's strip.
fn wide_layer(batches: usize, tokens: Size) -> (Builder<'static>, [Matrix; 3]) {
    let gate = Matrix::new(0, 32, 16_384);
    let up = gate.at(gate.bytes().end);
    let down = Matrix::new(0, 16_384, 32).at(up.bytes().end);
    let hidden = Tensor::new(1, F32, Shape::rows(tokens, 32).with_batches(batches));
    let mut builder = Builder::new();
    let input = builder.local(Norm::rms(hidden, 1e-6));
    let [gated, factor] = [gate, up].map(|matrix| builder.local_as(F32, Gemm::new(input, matrix)));
    let inner = builder.local(Activate::new(Activation::Relu, gated).times(factor));
    let update = builder.local_as(F32, Gemm::new(inner, down));
    builder.write(Op::Add(hidden, update), hidden);
    (builder, [gate, up, down])
}

#[test]
fn strips_change_no_bit() {
    let (mut launcher, mut rng) = (launcher(), Rng::new(1));
    // Strips of one batch's tokens, and strips of whole batches with gaps between them.
    for (batches, tokens, length) in [
        (1, Size::fixed(1_030), 1_030),
        (3, Size::variable(0, 400), 343),
    ] {
        let (builder, matrices) = wide_layer(batches, tokens);
        let program = builder.program().unwrap();
        let mut weights = vec![0_u32; program.buffer_bytes(0) / 4];
        for matrix in matrices {
            let values = rng.gaussians(32 * 16_384, 0.0, 0.05);
            matrix
                .quantise(bytemuck::cast_slice_mut(&mut weights), &values)
                .unwrap();
        }
        let start = rng.gaussians(program.buffer_bytes(1) / 4, 0.0, 1.0);
        let [(stripped, gemms), (whole, whole_gemms)] =
            [Profile::Adreno, Profile::Desktop].map(|profile| {
                let (mut kernels, mut hidden) = (launcher.likely_kernels(), start.clone());
                kernels.profile = profile;
                let buffers = &mut [
                    bytemuck::cast_slice_mut(&mut weights),
                    bytemuck::cast_slice_mut(&mut hidden),
                ];
                run(&mut launcher, &kernels, program, buffers, &[length]).unwrap();
                let plan = Lowered::new(program, &kernels).plan(&[length]).unwrap();
                let gemms = plan.dispatches().iter().filter(|one| one.kernel == "gemm");
                (hidden, gemms.count())
            });
        assert_eq!((gemms, whole_gemms), (6, 3));
        assert!(stripped == whole && whole != start);
    }
    launcher.release_scratch();
}

#[test]
fn a_rows_bits_depend_on_neither_other_rows_nor_the_gemms_kernel() {
    let (mut launcher, mut rng, matrix) = (launcher(), Rng::new(1), Matrix::new(0, 512, 64));
    let rows = |slot, width| Tensor::new(slot, F32, Shape::rows(Size::variable(0, 40), width));
    let mut builder = Builder::new();
    builder.write(Gemm::new(rows(1, 512), matrix), rows(2, 64));
    let program = builder.program().unwrap();
    let mut weights = vec![0_u32; program.buffer_bytes(0) / 4];
    let weights = bytemuck::cast_slice_mut(&mut weights);
    let values = rng.gaussians(512 * 64, 0.0, 0.05);
    matrix.quantise(weights, &values).unwrap();
    let (mut input, kernels) = (heavy_tailed(&mut rng, 40 * 512), launcher.likely_kernels());
    // Five rows take the thin GEMM.
    let [tiled, thin] = [40, 5].map(|length| {
        let mut output = vec![0.0_f32; 40 * 64];
        let [input, bytes] = [&mut input, &mut output].map(|it| bytemuck::cast_slice_mut(it));
        run(
            &mut launcher,
            &kernels,
            program,
            &mut [weights, input, bytes],
            &[length],
        )
        .unwrap();
        output[..5 * 64].to_vec()
    });
    assert!(tiled == thin && !thin.contains(&0.0));
}

#[test]
fn a_cancelled_run_names_the_operation_that_did_not_finish() {
    let (values, mut builder) = (Tensor::new(0, F32, Shape::rows(2, 8)), Builder::new());
    (0..3).for_each(|_| builder.write(Op::Add(values, values), values));
    let mut launcher = launcher();
    let lowered = Lowered::new(builder.program().unwrap(), &launcher.likely_kernels());
    let buffer = launcher.upload(&[1.0_f32; 16]).unwrap();
    let asked = std::cell::Cell::new(0);
    let third_time = || asked.replace(asked.get() + 1) == 2;
    let outcome = launcher.run_program(&lowered, &[Some(&buffer)], &[], &third_time);
    let cancelled = lowered.program().error(2, Cause::Cancelled);
    assert_eq!(outcome.unwrap_err(), cancelled.into());
    assert_eq!(launcher.download::<f32>(&buffer).unwrap(), [4.0; 16]);
}

#[test]
fn a_buffer_that_the_device_holds_only_in_part_is_too_short() {
    let values = Tensor::new(0, F32, Shape::rows(Size::variable(0, 2), 8));
    let (mut launcher, mut builder) = (launcher(), Builder::new());
    builder.write(Op::Add(values, values), values);
    let lowered = Lowered::new(builder.program().unwrap(), &launcher.likely_kernels());
    let part = launcher.upload(&[1.0_f32; 8]).unwrap();
    let mut run = |rows| launcher.run_checked_program(&lowered, &[Some(&part)], &[rows], &|| false);
    run(1).unwrap();
    let refusal = run(2).unwrap_err().to_string();
    assert!(refusal.contains("room in one GPU buffer"), "{refusal}");
}
