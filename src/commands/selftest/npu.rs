//! The NPU's work that is not a program, against FP64: kernels that an embedder calls directly, with
//! inputs that a program would refuse or never show, a block, and the decoder.

use anyhow::Result;
use half::f16;
use heterovdiff::Precision;
use heterovdiff::host::decoder::{Backend, NpuDecoder};
use heterovdiff::host::npu::Npu;
use heterovdiff::host::{Arena, Executor, Region, Unwatched, Weights};
use heterovdiff_layout::decoder::Format;
use heterovdiff_layout::{BlockLayout, BlockShape, Expert, QuantMatrix, tile};
use heterovdiff_reference::block::FloatBlock;
use heterovdiff_reference::metrics::{psnr, update_error};
use heterovdiff_reference::{SyntheticPass, bounds, decoder, ops};

use super::report::{Checklist, Outcome};

/// What no precision changes.
pub fn check_elementwise(npu: &Npu, report: &mut Checklist) {
    report.run("exp2", || exp2(npu));
    report.run("cast", || cast(npu));
    report.run("dequantisation", || dequantisation(npu));
}

pub fn check_products(npu: &Npu, report: &mut Checklist) {
    report.run("block", || block(npu));
    report.run("decoder", || decode(npu));
}

fn halves(values: &[f32]) -> Vec<f16> {
    values.iter().copied().map(f16::from_f32).collect()
}

/// The largest relative error. A NaN outranks every number.
fn worst(pairs: impl Iterator<Item = (f16, f64)>) -> f64 {
    let errors = pairs
        .map(|(found, expected)| ((found.to_f64() - expected) / expected.abs().max(1e-30)).abs());
    errors.max_by(f64::total_cmp).unwrap_or(f64::NAN)
}

/// Every FP16 input from -14 to 15.
fn exp2(npu: &Npu) -> Result<Outcome> {
    let all = (0..=u16::MAX).map(f16::from_bits);
    let input: Vec<_> = all
        .filter(|x| (-14.0..=15.0).contains(&x.to_f32()))
        .collect();
    let expected = input.iter().map(|x| ops::exp2(x.to_f64()));
    Ok(Outcome::within(
        "worst error",
        worst(npu.exp2(&input)?.into_iter().zip(expected)),
        bounds::EXP2,
    ))
}

/// Every rounding boundary, and the FP32 values on each side of it.
fn cast(npu: &Npu) -> Result<Outcome> {
    let values = |bits: u16| {
        let middle = f16::from_bits(bits)
            .to_f32()
            .midpoint(f16::from_bits(bits + 1).to_f32().min(65_536.0));
        let sign = if bits % 4 < 2 { 1.0 } else { -1.0 };
        [middle.next_down(), middle, middle.next_up()].map(|value| sign * value)
    };
    let input: Vec<_> = (0..=f16::MAX.to_bits()).flat_map(values).collect();
    let pairs = npu.cast(&input)?.into_iter().zip(halves(&input));
    let wrong = pairs
        .filter(|(found, expected)| found.to_bits() != expected.to_bits())
        .count();
    Ok(Outcome::measured(
        wrong == 0,
        wrong as f64,
        format!("{wrong} of {} values differ", input.len()),
    ))
}

/// Every INT8 value, at scales from 2^-13 to 2^8.
fn dequantisation(npu: &Npu) -> Result<Outcome> {
    let (inputs, outputs) = (8 * tile::SIDE, tile::SIDE);
    let mut tiles = vec![0; inputs * outputs];
    let places = || (0..inputs).flat_map(|input| (0..outputs).map(move |output| (input, output)));
    for (input, output) in places() {
        tiles[tile::weight_offset(input, output, inputs)] =
            (((input + output) % 255) as i32 - 127) as i8;
    }
    let scales: Vec<_> = (0..outputs)
        .map(|output| (output as f32 * 0.677 - 13.0).exp2())
        .collect();
    let weights = QuantMatrix {
        inputs,
        outputs,
        tiles: &tiles,
        scales: &scales,
    };
    let found = npu.dequantise(weights)?;
    // Tiles interleave each pair of rows.
    let pairs = places().map(|(input, output)| {
        let expected = f64::from(weights.level(input, output)) * f64::from(scales[output]);
        (
            found[input / 2 * 2 * outputs + 2 * output + input % 2],
            expected,
        )
    });
    Ok(Outcome::within(
        "worst error",
        worst(pairs),
        bounds::DEQUANT,
    ))
}

/// A block with adapters, through the executor that `generate` uses.
fn block(npu: &Npu) -> Result<Outcome> {
    let layout = BlockLayout::new(BlockShape::new(2, 64, 160).with_detail_rank(32))?;
    let floats = FloatBlock::synthetic(&layout, 1);
    let pass = SyntheticPass::new(layout.shape(), 70, 5, 2);
    let (allocator, inputs) = (npu.allocator(), pass.inputs(Expert::Detail));
    let weights = Weights::load(&*allocator, layout, 1, |_, region| {
        anyhow::Ok(floats.write(region)?)
    })?;
    let hidden = Region::new(&*allocator, "hidden", size_of_val(&pass.hidden[..]))?;
    hidden.write()?.floats_mut().copy_from_slice(&pass.hidden);
    npu.executor(weights, Arena::new(allocator))?
        .run_blocks(0..1, &inputs, &hidden, &Unwatched)?;
    let error = update_error(
        &pass.hidden,
        hidden.read()?.floats(),
        &floats.forward(&inputs, &pass.hidden),
    );
    let bound = match npu.precision() {
        Precision::Int8 => bounds::BLOCK_UPDATE_GPU,
        _ => bounds::BLOCK_UPDATE_NPU,
    };
    Ok(Outcome::within("update's relative L2", error, bound))
}

/// A narrow VAE on a tiny latent, and a few layers that are wide enough for integer HMX.
fn decode(npu: &Npu) -> Result<Outcome> {
    let vae = decoder::Case::new(decoder::Case::wan_program(4), [1, 1, 2]);
    let (mut found, least) = (f64::INFINITY, bounds::DECODER_NPU_DB);
    for case in [vae, decoder::Case::fused([2, 2, 17]).rounded()] {
        let (allocator, plan) = (npu.allocator(), case.plan(Format::HalfTiles, usize::MAX));
        let weights = Region::new(&*allocator, "decoder", case.program.weights_len())?;
        case.store(&mut weights.write()?)?;
        let video = case.decode(
            &plan,
            &mut *NpuDecoder::new(npu, Arena::new(allocator)).open(&weights, &plan)?,
        )?;
        found = found.min(psnr(&video, &case.expected()));
    }
    Ok(Outcome::measured(
        found >= least,
        found,
        format!("PSNR {found:.1} dB, at least {least}"),
    ))
}
