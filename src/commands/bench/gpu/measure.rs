//! Times the kernels where they work: each row is a stage of a whole block, which runs as a program.

use std::time::{Duration, Instant};

use adreno_kernels::launcher::{Launcher, Timing};
use adreno_kernels::{
    Attention, Block, Dispatch, Element, Kernels, Lowered, Mixing, Plan, Scales, Traffic,
};
use anyhow::Result;
use half::{f16, slice::HalfFloatSliceExt};
use heterovdiff::host::gpu::{Gpu, GpuExecutor};
use heterovdiff::host::{Executor, Memfd, Region, Unwatched, Weights};
use heterovdiff_layout::wan::{BlockProgram, Part, Sparsity};
use heterovdiff_layout::{Expert, Projection};
use heterovdiff_reference::{Rng, SyntheticPass};

use super::clblast::Clblast;
use super::fastwan;
use super::report::{FastWan, Row, Size, Trajectory};
use super::workload::{self, Resident};

/// The three shapes of GEMM, each with its costliest epilogue.
const GEMMS: [(Projection, &str); 3] = [
    (Projection::SelfOut, "gate and residual"),
    (Projection::FfnUp, "GELU"),
    (Projection::FfnDown, "gate and residual"),
];

const FASTWAN_STEPS: usize = 3;

pub struct Bench<'a> {
    gpu: &'a Gpu,
    weights: Weights,
    /// A block that makes every remedy active.
    hardest: Weights,
    repeats: usize,
    /// FastWan's, if it is measured.
    sparsity: Option<f64>,
    /// Operations a second.
    pub ceiling: f64,
}

pub fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// The runs of one plan.
struct Runs {
    plan: Plan,
    dispatches: Vec<Vec<Duration>>,
    spans: Vec<Duration>,
    /// Of each dispatch.
    spilled_bytes: Vec<usize>,
    ceiling: f64,
}

impl Runs {
    fn part(&self, name: String, chosen: impl Fn(&Dispatch) -> bool) -> Row {
        let own = || {
            self.plan
                .dispatches()
                .iter()
                .enumerate()
                .filter(|(_, dispatch)| chosen(dispatch))
        };
        let times = self
            .dispatches
            .iter()
            .map(|times| own().map(|(index, _)| times[index]).sum());
        let traffic: Traffic = own().map(|(_, dispatch)| dispatch.traffic).sum();
        let busiest = own().rev().max_by_key(|(_, dispatch)| dispatch.operations);
        Row::new(
            name,
            own().map(|(_, dispatch)| dispatch.operations).sum(),
            median(times.collect()),
            self.ceiling,
            Some(traffic),
        )
        .spilling(busiest.map(|(index, _)| self.spilled_bytes[index]))
    }

    fn stage(&self, name: impl Into<String>, stage: &str) -> Row {
        self.part(name.into(), |dispatch| dispatch.stage == stage)
    }

    /// All of it, with the gaps between dispatches.
    fn whole(&self, name: &str) -> Row {
        Row::new(
            name.into(),
            self.plan.operations(),
            median(self.spans.clone()),
            self.ceiling,
            Some(self.plan.traffic()),
        )
    }
}

impl<'a> Bench<'a> {
    pub fn new(
        gpu: &'a Gpu,
        [weights, hardest]: [Weights; 2],
        repeats: usize,
        sparsity: Option<f64>,
    ) -> Result<Self> {
        // The choice may have come from the cache, and a wrong kernel's time means nothing.
        let mut session = gpu.session();
        let kernels = session.kernels;
        session.launcher.check_block(&kernels)?;
        if sparsity.is_some() {
            session.check_sparse_kernels()?;
        }
        drop(session);
        Ok(Self {
            gpu,
            weights,
            hardest,
            repeats,
            sparsity,
            ceiling: ceiling(gpu, repeats)?,
        })
    }

    /// Everything at one token count.
    pub fn size(&self, tokens: usize, steps: usize, variants: bool) -> Result<Size> {
        let pass = workload::pass(&self.weights, tokens);
        let (kernels, layout) = (self.gpu.session().kernels, self.weights.layout());
        let resident = Resident::new(&mut self.gpu.session(), &self.weights, &pass)?;
        let [plain, adapted] =
            Expert::ALL.map(|expert| BlockProgram::new(layout, &pass.inputs(expert)));

        let semantic = self.runs(&plain, Mixing::Int8, &kernels, &resident)?;
        let detail = self.runs(&adapted, Mixing::Int8, &kernels, &resident)?;
        let mut rows = self.gemm_rows(&semantic, "GEMM");
        rows.extend([
            detail.stage(
                format!("{}, adapter", rows[0].name),
                Block::stage_of(Projection::SelfOut),
            ),
            semantic.stage("self-attention", Block::SELF_ATTENTION),
            self.runs(&plain, Mixing::Float, &kernels, &resident)?
                .stage("self-attention, float route", Block::SELF_ATTENTION),
            self.causal_row(&pass, &kernels)?,
            semantic.stage("cross-attention", Block::CROSS_ATTENTION),
            semantic.stage("norms and quantisation", Block::ROWS),
            semantic.whole("block"),
            detail.whole("block with adapters"),
        ]);
        rows.extend(self.remedy_rows(&plain, &kernels, pass.clone())?);
        rows.extend(self.peer_rows(tokens)?);
        let variant_rows = if variants {
            self.variant_rows(&plain, kernels, &resident)
        } else {
            Vec::new()
        };
        let later = |step| {
            if 2 * step < steps {
                (Expert::Semantic, &semantic)
            } else {
                (Expert::Detail, &detail)
            }
        };
        let trajectory = (steps > 0)
            .then(|| self.trajectory(&pass, None, (0..steps).map(later)))
            .transpose()?;
        drop(resident);
        let dense = semantic.stage("", Block::SELF_ATTENTION);
        let fastwan = |share| self.fastwan(pass, share, &dense, steps > 0, variants);
        let fastwan = self.sparsity.map(fastwan).transpose()?;
        let longest = self.gpu.session().launcher.usage().longest_slice;
        Ok(Size {
            tokens,
            rows,
            variants: variant_rows,
            trajectory,
            fastwan,
            attention_scratch_bytes: self.attention(tokens).plan(&kernels)?.scratch_bytes(),
            block_scratch_bytes: detail.plan.scratch_bytes(),
            longest_dispatch_seconds: longest.as_secs_f64(),
        })
    }

    /// `dense` is the self-attention that it is compared with.
    fn fastwan(
        &self,
        pass: SyntheticPass,
        share: f64,
        dense: &Row,
        has_trajectory: bool,
        variants: bool,
    ) -> Result<FastWan> {
        let (kernels, sparsity) = (
            self.gpu.session().kernels,
            fastwan::sparsity(pass.tokens, share),
        );
        let pass = fastwan::in_cubes(pass, &sparsity.groups);
        let block = BlockProgram::new(self.weights.layout(), &pass.inputs(Expert::Semantic))
            .with_sparsity(Some(sparsity));
        let resident = Resident::new(&mut self.gpu.session(), &self.weights, &pass)?;
        let lists = fastwan::lists(
            &mut self.gpu.session().launcher,
            &kernels,
            &block,
            &sparsity.groups,
            &resident,
        )?;
        let attention = |runs: &Runs, name: &str| {
            runs.part(name.into(), |one| {
                [Block::SELECTION, Block::SELF_ATTENTION].contains(&one.stage)
            })
        };

        let runs = self.runs(&block, Mixing::Int8, &kernels, &resident)?;
        let coarse = |name: &str, is_gate| {
            runs.part(name.into(), |one| {
                one.stage == Block::COARSE && (one.kernel == "gemm") == is_gate
            })
        };
        let mut rows = vec![
            attention(&runs, "sparse self-attention with its selection"),
            runs.stage("selection", Block::SELECTION),
            runs.stage("fine attention", Block::SELF_ATTENTION),
            coarse("coarse attention and gated sum", false),
            coarse("gate GEMM", true),
            runs.whole("block"),
            attention(
                &self.runs(&block, Mixing::Float, &kernels, &resident)?,
                "sparse self-attention, float route",
            ),
        ];
        for variant in kernels.profile.attention_variants().filter(|_| variants) {
            let mut kernels = kernels;
            kernels.attention = variant;
            let runs = self.checked_runs(&block, &kernels, &resident);
            rows.extend(
                runs.map(|runs| attention(&runs, &format!("{variant}: sparse self-attention"))),
            );
        }
        drop(resident);
        let steps = [(Expert::Semantic, &runs); FASTWAN_STEPS].into_iter();
        let trajectory = has_trajectory
            .then(|| self.trajectory(&pass, Some(sparsity), steps))
            .transpose()?;

        let pass = workload::hardest_pass(&self.hardest, pass);
        let resident = Resident::new(&mut self.gpu.session(), &self.hardest, &pass)?;
        let hardest = self.runs(&block, Mixing::Int8, &kernels, &resident)?;
        rows.push(attention(&hardest, "every remedy: sparse self-attention"));
        Ok(FastWan {
            sparsity: share,
            lists,
            speed_up: dense.seconds / rows[0].seconds,
            rows,
            trajectory,
            block_scratch_bytes: runs.plan.scratch_bytes(),
        })
    }

    /// A variant that fails here is reported and left out, as at start-up.
    fn checked_runs(
        &self,
        block: &BlockProgram<'_>,
        kernels: &Kernels,
        resident: &Resident,
    ) -> Option<Runs> {
        let checked = match block.sparsity {
            Some(_) => self.gpu.session().launcher.check_sparse_block(kernels),
            None => self.gpu.session().launcher.check_block(kernels),
        };
        let runs = checked
            .map_err(Into::into)
            .and_then(|_| self.runs(block, Mixing::Int8, kernels, resident));
        runs.map_err(|error| eprintln!("note: {kernels} is left out: {error}"))
            .ok()
    }

    fn runs(
        &self,
        block: &BlockProgram<'_>,
        mixing: Mixing,
        kernels: &Kernels,
        resident: &Resident,
    ) -> Result<Runs> {
        let launcher = &mut self.gpu.session().launcher;
        let lowered = Lowered::block(block, Part::Whole, Scales::PerToken, mixing, kernels);
        self.repeat(launcher, lowered.plan(&[])?, |launcher, _| {
            let buffers = resident.reset(launcher)?;
            Ok(launcher.run_program(&lowered, &buffers, &[], &|| false)?)
        })
    }

    fn repeat(
        &self,
        launcher: &mut Launcher,
        plan: Plan,
        mut run: impl FnMut(&mut Launcher, &Plan) -> Result<Timing>,
    ) -> Result<Runs> {
        // The first run builds the programs and finds the dispatches' pace.
        run(launcher, &plan)?;
        let timings =
            (0..self.repeats).map(|_| run(launcher, &plan).map(|it| (it.dispatches, it.span)));
        let (dispatches, spans) = timings.collect::<Result<_>>()?;
        Ok(Runs {
            spilled_bytes: launcher.spilled_bytes(&plan),
            plan,
            dispatches,
            spans,
            ceiling: self.ceiling,
        })
    }

    fn attention(&self, tokens: usize) -> Attention {
        let shape = self.weights.layout().shape();
        let [heads, head_dim] = [shape.heads, shape.head_dim].map(|n| n as usize);
        Attention::new(tokens, tokens, heads, head_dim, Element::F16)
    }

    /// Wan has none, so this is the kernel alone. Only the keys that a query sees count as work.
    fn causal_row(&self, pass: &SyntheticPass, kernels: &Kernels) -> Result<Row> {
        let launcher = &mut self.gpu.session().launcher;
        let mut attention = self.attention(pass.tokens);
        attention.causal = true;
        // The same Gaussian values serve for all three, a few channels apart.
        (attention.k.offset, attention.v.offset) = (64, 128);
        let mut halves = vec![f16::ZERO; pass.hidden.len() + attention.v.offset];
        halves[..pass.hidden.len()].convert_from_f32_slice(&pass.hidden);
        let plan = attention.plan(kernels)?;
        let inputs = launcher.upload(&halves)?;
        let output = launcher.buffer(plan.buffer_bytes("output"))?;
        let buffers = [
            ("q", &inputs),
            ("k", &inputs),
            ("v", &inputs),
            ("output", &output),
        ];
        let runs = self.repeat(launcher, plan, |launcher, plan| {
            Ok(launcher.run(plan, &buffers)?)
        })?;
        Ok(runs.part("causal attention".into(), |_| true))
    }

    /// The cost of the worst data, at the same count of operations.
    fn remedy_rows(
        &self,
        block: &BlockProgram<'_>,
        kernels: &Kernels,
        pass: SyntheticPass,
    ) -> Result<Vec<Row>> {
        let pass = workload::hardest_pass(&self.hardest, pass);
        let resident = Resident::new(&mut self.gpu.session(), &self.hardest, &pass)?;
        let runs = self.runs(block, Mixing::Int8, kernels, &resident)?;
        let mut rows = self.gemm_rows(&runs, "every remedy: GEMM");
        rows.extend([
            runs.stage("every remedy: self-attention", Block::SELF_ATTENTION),
            runs.stage("every remedy: norms and quantisation", Block::ROWS),
            runs.whole("every remedy: block"),
        ]);
        Ok(rows)
    }

    fn gemm_rows(&self, runs: &Runs, label: &str) -> Vec<Row> {
        let row = |(projection, epilogue)| {
            let (inputs, outputs) = self.weights.layout().shape().extent(projection);
            runs.stage(
                format!("{label} {inputs} to {outputs}, {epilogue}"),
                Block::stage_of(projection),
            )
        };
        GEMMS.map(row).into()
    }

    fn peer_rows(&self, tokens: usize) -> Result<Vec<Row>> {
        let Some(clblast) = Clblast::load() else {
            return Ok(Vec::new());
        };
        let row = |(projection, _)| {
            let (inputs, outputs) = self.weights.layout().shape().extent(projection);
            let time = clblast.time(
                &self.gpu.session().launcher,
                [tokens, inputs, outputs],
                self.repeats,
            )?;
            let operations = 2 * tokens as u64 * (inputs * outputs) as u64;
            Ok(Row::new(
                format!("CLBlast SGEMM {inputs} to {outputs}"),
                operations,
                time,
                self.ceiling,
                None,
            ))
        };
        // A phone may have no room for the FP32 tensors, which is no reason to lose our own figures.
        let noted = |row: Result<Row>| {
            row.map_err(|error| eprintln!("note: CLBlast is left out: {error}"))
                .ok()
        };
        Ok(GEMMS.into_iter().map(row).map_while(noted).collect())
    }

    fn variant_rows(
        &self,
        block: &BlockProgram<'_>,
        chosen: Kernels,
        resident: &Resident,
    ) -> Vec<Row> {
        let runs = |kernels: Kernels| self.checked_runs(block, &kernels, resident);
        let (mut kernels, mut rows) = (chosen, Vec::new());
        for gemm in chosen.profile.gemm_variants() {
            kernels.gemm = gemm;
            rows.extend(
                runs(kernels)
                    .iter()
                    .flat_map(|runs| self.gemm_rows(runs, &format!("{gemm}:"))),
            );
        }
        kernels = chosen;
        for attention in chosen.profile.attention_variants() {
            kernels.attention = attention;
            rows.extend(runs(kernels).map(|runs| {
                runs.stage(
                    format!("{attention}: self-attention"),
                    Block::SELF_ATTENTION,
                )
            }));
        }
        rows
    }

    /// Every block of every sampling step, through the executor that `generate` uses.
    /// Each of the `steps` is its expert, and the runs of one of its blocks.
    fn trajectory<'r>(
        &self,
        pass: &SyntheticPass,
        sparsity: Option<Sparsity>,
        steps: impl ExactSizeIterator<Item = (Expert, &'r Runs)>,
    ) -> Result<Trajectory> {
        let weights = &self.weights;
        for region in weights.blocks() {
            self.gpu.session().share(region)?;
        }
        let (mut executor, blocks) = (
            GpuExecutor::new(self.gpu, weights.clone()),
            weights.blocks().len(),
        );
        let hidden = Region::new(&Memfd, "hidden", size_of_val(&*pass.hidden))?;
        let busy = || self.gpu.session().launcher.usage().busy;
        let (before, mut wall, mut total) = (busy(), Duration::ZERO, 0);
        let all_blocks = steps.len() * blocks;
        for (expert, runs) in steps {
            hidden.write()?.floats_mut().copy_from_slice(&pass.hidden);
            let started = Instant::now();
            executor.run_sparse_blocks(
                0..blocks,
                &pass.inputs(expert),
                sparsity,
                &hidden,
                &Unwatched,
            )?;
            wall += started.elapsed();
            total += blocks as u64 * runs.plan.operations();
        }
        let row = Row::new(
            format!("trajectory of {all_blocks} blocks"),
            total,
            busy() - before,
            self.ceiling,
            None,
        );
        Ok(Trajectory {
            blocks: all_blocks,
            row,
            wall_seconds: wall.as_secs_f64(),
            copied_weight_bytes: self.gpu.copied_bytes(),
        })
    }
}

/// The best rate of any dot product that the device has, with nothing else to do.
pub fn ceiling(gpu: &Gpu, repeats: usize) -> Result<f64> {
    const LONG_ENOUGH: Duration = Duration::from_millis(8);
    let mut session = gpu.session();
    let (chosen, launcher) = (session.kernels.dot, &mut session.launcher);
    let mut rng = Rng::new(3);
    let seeds = launcher.upload(&[(); 256].map(|()| rng.bits()))?;
    let groups = launcher.device().compute_units * if gpu.is_hardware() { 256 } else { 8 };
    let mut best = 0.0_f64;
    for dot in launcher.device().dot_products() {
        let mut rate = || -> Result<f64> {
            let mut rounds = 1;
            loop {
                let plan = dot.ceiling(groups, rounds)?;
                let sink = launcher.buffer(plan.buffer_bytes("sink"))?;
                let mut run = || {
                    Ok(launcher
                        .run(&plan, &[("seeds", &seeds), ("sink", &sink)])?
                        .dispatches[0])
                };
                let times: Vec<Duration> =
                    (0..repeats + 2).map(|_| run()).collect::<Result<_>>()?;
                let fastest = times.into_iter().min().unwrap_or_default();
                if fastest >= LONG_ENOUGH {
                    return Ok(plan.operations() as f64 / fastest.as_secs_f64());
                }
                rounds *= 2;
            }
        };
        match rate() {
            Ok(rate) => best = best.max(rate),
            Err(error) if dot == chosen => return Err(error),
            // The tuner has already reported it.
            Err(_) => {}
        }
    }
    Ok(best)
}
