//! The requests that run on the lead thread: their spans become slices, and a kernel gets those.

use heterovdiff_layout::message::{
    BlockBuffers, Blocks, Decode, Kernel, KernelCall, Probe, Request, Text,
};
use heterovdiff_layout::program::Precision;
use heterovdiff_layout::{BlockLayout, BlockWeights, Context, PassInputs, QuantMatrix, tile};
use hexagon_ops::attention::{self, Heads, Inputs};
use hexagon_ops::gemm::{self, Linear};
use hexagon_ops::half::f16;
use hexagon_ops::{Grid, GridMut, Npu, block, cast, decoder, dequant, exp2};
use hvx_hmx_sys::{check, model};

use crate::progress::Timed;
use crate::regions::{RegionLoans, Regions};
use crate::sharing::Patience;
use crate::{Failure, measure};

/// The cache must be clean.
pub(crate) fn run(
    request: Request<'_>,
    precision: Precision,
    regions: &mut Regions,
    vtcm: &mut [u8],
    workers: &Timed<'_, '_>,
    patience: &Patience,
) -> Result<(), Failure> {
    if let Request::Probe(probe) = request {
        return run_probe(probe, vtcm, workers);
    }
    regions.declare_clean();
    if let Request::Measure(call) = request {
        return measure::run(&call, regions.loans(), vtcm, workers);
    }
    let npu = Npu::new(vtcm, workers).bypassing_cache();
    let npu = &mut npu.with_precision(precision);
    match request {
        Request::Blocks(blocks, buffers) => {
            run_blocks(npu, regions, &blocks, buffers, workers, patience)
        }
        Request::Decode(decode, records) => {
            run_decoder(npu, regions.loans(), &decode, records, workers, patience)
        }
        Request::Kernel(call) => run_kernel(npu, regions.loans(), &call),
        _ => Err(Failure::Refused("this library lacks the request")),
    }
}

/// All that one block uses.
struct BlockCall<'a> {
    weights: BlockWeights<'a>,
    pass: PassInputs<'a>,
    keys_values: &'a mut [u8],
    hidden: &'a mut [f32],
    scratch: &'a mut [u8],
}

impl<'a> BlockCall<'a> {
    fn new(
        mut loans: RegionLoans<'a>,
        layout: &'a BlockLayout,
        blocks: &Blocks,
        buffers: &BlockBuffers,
    ) -> Result<Self, Failure> {
        Ok(Self {
            weights: BlockWeights::new(layout, loans.read("weight", buffers.weights)?)?,
            pass: PassInputs {
                tokens: blocks.tokens as usize,
                expert: blocks
                    .expert()
                    .ok_or(Failure::Refused("the expert is unknown"))?,
                modulation: loans.read("modulation", blocks.modulation)?,
                rope: loans.read("rotary", blocks.rope)?,
                context: Context {
                    rows: loans.read("context", blocks.context)?,
                    last_row_count: blocks.last_row_count,
                },
            },
            keys_values: loans.write("key and value", buffers.keys_values)?,
            hidden: loans.write("hidden state", blocks.hidden)?,
            scratch: loans.write("scratch", blocks.scratch)?,
        })
    }
}

fn run_blocks(
    npu: &mut Npu<'_>,
    regions: &mut Regions,
    blocks: &Blocks,
    buffers: &[BlockBuffers],
    workers: &Timed<'_, '_>,
    patience: &Patience,
) -> Result<(), Failure> {
    let layout = BlockLayout::new(blocks.shape)?;
    // A bad span of a late block must not leave the early ones applied.
    for buffers in buffers {
        BlockCall::new(regions.loans(), &layout, blocks, buffers)?;
    }
    for (buffers, index) in buffers.iter().zip(blocks.first..) {
        workers.report(|reply| reply.block = index);
        patience.repeat(|_| (workers.give_way)())?;
        let BlockCall {
            weights,
            pass,
            keys_values,
            hidden,
            scratch,
        } = BlockCall::new(regions.loans(), &layout, blocks, buffers)?;
        if buffers.reuse_keys_values == 0 {
            block::project_context(npu, &weights, &pass, keys_values, scratch)?;
        }
        block::forward(npu, &weights, &pass, keys_values, hidden, scratch)?;
    }
    Ok(())
}

fn run_decoder(
    npu: &mut Npu<'_>,
    mut loans: RegionLoans<'_>,
    decode: &Decode,
    records: &[u8],
    workers: &Timed<'_, '_>,
    patience: &Patience,
) -> Result<(), Failure> {
    let weights = loans.read("weight", decode.weights)?;
    let mut banks: [&mut [u8]; Decode::MAX_BANKS] = Default::default();
    for (bank, span) in banks.iter_mut().zip(decode.banks) {
        *bank = loans.write("bank", span)?;
    }
    for piece in decoder::pieces(records) {
        patience.repeat(|_| (workers.give_way)())?;
        decoder::run(npu, piece, weights, &mut banks)?;
    }
    Ok(())
}

fn run_kernel(
    npu: &mut Npu<'_>,
    mut loans: RegionLoans<'_>,
    call: &KernelCall,
) -> Result<(), Failure> {
    let [first, second, third] = call.inputs;
    let sizes = call.sizes.map(|size| size as usize);
    let scratch = loans.write("scratch", call.scratch)?;
    match call.kernel() {
        Some(Kernel::Exp2) => exp2::exp2(
            npu,
            loans.read("input", first)?.into(),
            loans.write("output", call.output)?.into(),
        ),
        Some(Kernel::Cast) => cast::to_half(
            npu,
            loans.read("input", first)?.into(),
            loans.write("output", call.output)?.into(),
        ),
        Some(Kernel::Dequant) => {
            let weights = matrix(&mut loans, call)?;
            let output = GridMut::dense(
                loans.write("output", call.output)?,
                weights.inputs / tile::SIDE,
            );
            dequant::to_tiles(npu, weights, output)
        }
        Some(Kernel::Gemm) => {
            let [inputs, outputs, rows, _] = sizes;
            let linear = Linear::new(matrix(&mut loans, call)?)?;
            let input = Grid::<f16>::new(loans.read("input", third)?, rows, inputs, inputs)?;
            let output =
                GridMut::<f16>::new(loans.write("output", call.output)?, rows, outputs, outputs)?;
            gemm::row_major(npu, input, &linear, output, scratch)
        }
        Some(Kernel::Attention) => {
            let [queries, keys, heads, head_dim] = sizes;
            let width = heads.saturating_mul(head_dim);
            let mut grid = |name, span| loans.read(name, span).map(|all| Grid::dense(all, width));
            let inputs = Inputs::new(
                grid("query", first)?,
                grid("key", second)?,
                grid("value", third)?,
            );
            let output = GridMut::dense(loans.write("output", call.output)?, width);
            attention::forward(
                npu,
                &Heads::new(heads, head_dim, queries, keys),
                inputs,
                output,
                scratch,
            )
        }
        _ => return Err(Failure::Refused("this library lacks the kernel")),
    }
    .map_err(Failure::Kernel)
}

fn matrix<'a>(loans: &mut RegionLoans<'a>, call: &KernelCall) -> Result<QuantMatrix<'a>, Failure> {
    Ok(QuantMatrix {
        inputs: call.sizes[0] as usize,
        outputs: call.sizes[1] as usize,
        tiles: loans.read("weight", call.inputs[0])?,
        scales: loans.read("scale", call.inputs[1])?,
    })
}

/// The indices count the HVX instructions, then the behaviours of HMX and DMA.
fn run_probe(probe: Probe, vtcm: &mut [u8], workers: &Timed<'_, '_>) -> Result<(), Failure> {
    #[allow(unused_mut, reason = "only a DSP changes them")]
    let mut settings = model::settings();
    // Older chips round qfloats another way, whichever build they run.
    #[cfg(target_arch = "hexagon")]
    if crate::qurt::chip_version() < 79 {
        settings.qfloat = model::Qfloat::Odd;
    }
    let (index, rounds) = (probe.index as usize, probe.rounds);
    let (name, is_real, mismatches) = match check::instructions().nth(index) {
        Some(one) => (
            one.name(),
            one.is_real(),
            settings.apply(|| one.mismatches(rounds)),
        ),
        None => {
            let one = check::BEHAVIOURS.get(index - check::instructions().count());
            let one = one.filter(|_| vtcm.len() >= check::Behaviour::VTCM_BYTES);
            let one = one.ok_or(Failure::Refused("the instruction is unknown"))?;
            (one.name(), one.is_real(), one.mismatches(vtcm, rounds))
        }
    };
    workers.report(|reply| {
        reply.text = Text::new(name);
        reply.is_real = is_real.into();
        reply.mismatches = mismatches;
    });
    Ok(())
}
