//! The programs that are compiled: those of Wan's sizes, in the Adreno profile.

use adreno_kernels::decoder::Tiling;
use adreno_kernels::{
    Attention, Block, Element, Gemm, Kernels, Lowered, Mixing, Plan, Program, Scales,
};
use anyhow::Context as _;
use heterovdiff_layout::wan::{BlockProgram, Part, Sparsity};
use heterovdiff_layout::{BlockLayout, BlockShape, Context, Expert, PassInputs, Projection};
use serde::Serialize;

const GRID: [usize; 3] = [13, 30, 52];
const TOKENS: usize = GRID[0] * GRID[1] * GRID[2];

/// What a program is for.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Gemm,
    Attention,
    /// The attention of FastWan's block.
    Sparse,
    Decoder,
    /// The rest of a block, with the first choices.
    Block,
    File,
}

/// A program to compile.
pub struct Subject {
    pub family: Family,
    pub name: String,
    pub source: String,
    /// The kernel that does the work of a variant.
    pub main_kernel: Option<&'static str>,
    /// Whether it is the variant that is used until the tuner has timed them.
    pub is_first_choice: bool,
}

impl Subject {
    fn new(family: Family, program: &Program) -> Self {
        Self {
            family,
            name: program.name.clone(),
            source: program.source.clone(),
            main_kernel: None,
            is_first_choice: false,
        }
    }

    /// The program of `plan`'s busiest dispatch, among those that are named after the `variant`.
    fn variant(
        family: Family,
        plan: &Plan,
        variant: &str,
        is_first_choice: bool,
    ) -> anyhow::Result<Self> {
        let dispatches = plan.dispatches().iter().rev();
        let own = dispatches.filter(|one| plan.programs()[one.program].name.contains(variant));
        let busiest = own.max_by_key(|one| one.operations);
        let busiest = busiest.with_context(|| format!("no program is named after {variant}"))?;
        Ok(Self {
            main_kernel: Some(busiest.kernel),
            is_first_choice,
            ..Self::new(family, &plan.programs()[busiest.program])
        })
    }
}

/// Every variant in the profile of `first`, which holds the first choices, then a block's other programs.
pub fn all(first: Kernels) -> anyhow::Result<Vec<Subject>> {
    let layout = BlockLayout::with_gate(BlockShape::WAN.with_detail_rank(128), true)?;
    let shape = layout.shape();
    let gemm = Gemm::new(TOKENS, layout.matrix(Projection::SelfQ), Element::F16);
    let (heads, head_dim) = (shape.heads as usize, shape.head_dim as usize);
    let attention = Attention::new(TOKENS, TOKENS, heads, head_dim, Element::F16);
    let pass = PassInputs {
        tokens: TOKENS,
        expert: Expert::Detail,
        modulation: &[],
        rope: &[],
        context: Context {
            rows: &vec![0.0; Context::MAX_ROWS * shape.dim()],
            last_row_count: 1,
        },
    };
    let sparsity = Some(Sparsity::new(GRID, Sparsity::FASTWAN));
    let fastwan = BlockProgram::new(&layout, &pass).with_sparsity(sparsity);
    let sparse = |kernels: &Kernels| {
        Lowered::block(
            &fastwan,
            Part::Whole,
            Scales::PerToken,
            Mixing::Int8,
            kernels,
        )
        .plan(&[])
    };

    let mut subjects = Vec::new();
    for variant in first.profile.gemm_variants() {
        let mut kernels = first;
        kernels.gemm = variant;
        let (plan, name) = (gemm.plan(&kernels)?, variant.to_string());
        subjects.push(Subject::variant(
            Family::Gemm,
            &plan,
            &name,
            kernels == first,
        )?);
    }
    for variant in first.profile.attention_variants() {
        let mut kernels = first;
        kernels.attention = variant;
        let (plan, name) = (attention.plan(&kernels)?, variant.to_string());
        subjects.push(Subject::variant(
            Family::Attention,
            &plan,
            &name,
            kernels == first,
        )?);
    }
    for variant in first.profile.attention_variants() {
        let (mut kernels, name) = (first, format!("{variant}-sparse"));
        kernels.attention = variant;
        // The split variant has no sparse form of its own.
        if !name.starts_with("split") {
            subjects.push(Subject::variant(
                Family::Sparse,
                &sparse(&kernels)?,
                &name,
                kernels == first,
            )?);
        }
    }
    for &tiling in Tiling::ALL
        .iter()
        .filter(|tiling| tiling.fits(first.profile))
    {
        subjects.push(Subject {
            main_kernel: Some("convolve"),
            is_first_choice: tiling == Tiling::of(&first),
            ..Subject::new(Family::Decoder, &tiling.program(&first))
        });
    }

    let blocks = [Block::new(&layout, &pass).plan(&first)?, sparse(&first)?];
    for program in blocks.iter().flat_map(Plan::programs) {
        if subjects.iter().all(|known| known.name != program.name) {
            subjects.push(Subject::new(Family::Block, program));
        }
    }
    Ok(subjects)
}
