//! The cost of decoding a clip.

use std::collections::HashMap;

use heterovdiff_layout::decoder::{
    Format, Input, Op, Plan, Program, Step, TaehvLayer, VaeShape, Work,
};
use hexagon_ops::hvx_hmx_sys::Tile;
use hexagon_ops::hvx_hmx_sys::count::Mode;
use hexagon_ops::{Error, Npu, decoder};

use super::meter::Meter;
use super::recording::Recording;
use super::workloads::{counted, latent_frames};

/// Zero pages for a plan's steps to run on.
pub struct Memory {
    weights: Vec<u32>,
    banks: Vec<Vec<u8>>,
}

impl Memory {
    pub fn new(program: &Program, plan: &Plan) -> Self {
        let bank = |bytes| vec![0; bytes + Tile::BYTES];
        Self {
            weights: vec![0; program.weights_len().div_ceil(4)],
            banks: plan.banks().iter().map(bank).collect(),
        }
    }

    pub fn run(&mut self, npu: &mut Npu<'_>, steps: &[Step]) -> Result<(), Error> {
        let aligned = self.banks.iter_mut().map(|bank| {
            let padding = bank.as_ptr().align_offset(Tile::BYTES);
            &mut bank[padding..]
        });
        let weights = bytemuck::cast_slice(&self.weights);
        let records = Vec::from_iter(steps.iter().map(Step::to_record));
        let banks = &mut aligned.collect::<Vec<_>>();
        decoder::run(npu, bytemuck::cast_slice(&records), weights, banks)
    }
}

pub fn program(base_dim: usize) -> anyhow::Result<Program> {
    let (program, _) = VaeShape::wan(base_dim).program(Input::SoftClamp { limit: 1.0 })?;
    Ok(program)
}

/// At the widths of the published `taew2_1`.
pub fn taehv() -> anyhow::Result<Program> {
    const CHANNELS: usize = 16;
    let layers = TaehvLayer::all(CHANNELS, |name| {
        anyhow::Ok(match name.split('.').next().unwrap_or(name).parse()? {
            ..8_u8 => 256,
            8..14 => 128,
            14..22 => 64,
            _ => 3,
        })
    })?;
    let ops = layers.iter().map(|layer| Op::Conv(layer.conv)).collect();
    let limit = TaehvLayer::INPUT_LIMIT;
    Ok(Program::new(
        CHANNELS,
        Input::SoftClamp { limit },
        ops,
        TaehvLayer::SKIPPED_FRAMES,
    )?)
}

/// The steps of `plan`, with those that run as one kernel together.
pub fn pieces(plan: &Plan) -> Vec<Vec<Step>> {
    let steps = Vec::from_iter(plan.steps().copied());
    steps.chunk_by(Step::feeds).map(Vec::from).collect()
}

/// What tells two pieces of a plan apart, other than where their buffers lie.
pub type Kind = Vec<(usize, usize, usize, String)>;

pub fn kind(steps: &[Step]) -> Kind {
    steps.iter().map(traits).collect()
}

fn traits(step: &Step) -> (usize, usize, usize, String) {
    let work = match step.work {
        Work::Prepare(work) => format!("prepare {}", work.odd_start),
        Work::Convolve(work) => {
            let operands = work.operands.map(|operand| operand.is_some());
            let present = (operands, work.residual.is_some());
            let traits = (present, work.kernel, work.operand_rows, work.row_above);
            format!("{traits:?}")
        }
        Work::Attend(_) => String::new(),
    };
    (step.op, step.rows, step.width, work)
}

/// Decodes clips of 832x480, running each kind of step once.
pub struct Decoder {
    program: Program,
    known: HashMap<Kind, Recording>,
}

impl Decoder {
    pub fn new(program: Program) -> Self {
        let known = HashMap::new();
        Self { program, known }
    }

    pub fn record(&mut self, meter: &Meter, frames: usize) -> anyhow::Result<Recording> {
        let latent = [latent_frames(frames), 60, 104];
        let plan = Plan::new(&self.program, latent, Format::HalfTiles)?;
        let mut memory = Memory::new(&self.program, &plan);
        let mut uses: HashMap<Kind, u64> = HashMap::new();
        counted(Mode::Dry, meter.precision, meter, |npu| {
            for piece in pieces(&plan) {
                let kind = kind(&piece);
                if !self.known.contains_key(&kind) {
                    memory.run(npu, &piece)?;
                    self.known.insert(kind.clone(), meter.take());
                }
                *uses.entry(kind).or_default() += 1;
            }
            Ok::<_, hexagon_ops::Error>(())
        })?;
        let mut all = Recording::default();
        for (kind, times) in uses {
            all.add(&self.known[&kind], times);
        }
        Ok(all)
    }
}
