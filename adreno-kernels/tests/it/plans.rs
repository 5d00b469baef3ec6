//! Plans of the real size, which need no device.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use adreno_kernels::{
    Argument, Attention, Block, DotProduct, Element, Gemm, Kernels, Mixing, Plan, Profile, Tensor,
    Traffic,
};
use heterovdiff_layout::{BlockLayout, BlockShape, Expert, MatrixLayout, Projection};
use heterovdiff_reference::SyntheticPass;

use crate::programs::plans::llama;
use crate::programs::sparse::real_plan;
use crate::support::{adreno, variants};

const MIB: usize = 1 << 20;

/// Wan's detail block, with a full prompt.
pub fn real_block(tokens: usize) -> Block {
    let layout = BlockLayout::new(BlockShape::WAN.with_detail_rank(128)).unwrap();
    let pass = SyntheticPass::new(layout.shape(), 1, 1, 0);
    let mut block = Block::new(&layout, &pass.inputs(Expert::Detail));
    (block.tokens, block.context_rows) = (tokens, 512);
    block
}

fn decoded_token() -> Plan {
    llama(1).plan(&[1, 100]).unwrap()
}

fn self_attention(tokens: usize, kernels: &Kernels) -> Plan {
    let attention = Attention::new(tokens, tokens, 12, 128, Element::F16);
    attention.plan(kernels).unwrap()
}

#[test]
fn the_adreno_profile_keeps_its_limits() {
    for kernels in variants(adreno()) {
        assert!(kernels.gemm.accumulators() <= 64 && kernels.attention.accumulators() <= 32);
        for mixing in [Mixing::Int8, Mixing::Float] {
            let mut block = real_block(32_760);
            block.mixing = mixing;
            let plan = block.plan(&kernels).unwrap();
            let fits = plan.buffers().iter().all(|need| need.bytes <= 256 * MIB);
            assert!(fits, "{kernels}");
            for program in plan.programs() {
                assert!([64, 128, 256].contains(&program.lanes), "{}", program.name);
                assert!(program.local_bytes <= 32 << 10, "{}", program.name);
            }
        }
    }
}

#[test]
fn no_source_has_a_construct_that_adreno_compilers_get_wrong() {
    let banned = [
        "__constant",
        "constant ",
        "long ",
        "ulong",
        "size_t",
        "double",
        "vload4",
        "INFINITY",
        "sub_group",
        "char *",
    ];
    for &dot in DotProduct::ALL {
        for kernels in variants(Kernels::new(Profile::Adreno, dot)) {
            let block = real_block(100).plan(&kernels).unwrap();
            let plans = [block, real_plan([5, 6, 7], &kernels), decoded_token()];
            for program in plans.iter().flat_map(Plan::programs) {
                let lines = program.source.lines();
                let code: String = lines.flat_map(|line| line.split("//").next()).collect();
                let found = banned.iter().find(|construct| code.contains(**construct));
                assert_eq!(found, None, "in {}", program.name);
            }
        }
    }
}

#[test]
fn attention_scratch_is_linear_and_under_the_papers() {
    for kernels in variants(Kernels::new(Profile::Desktop, DotProduct::Khronos)) {
        let [half, whole] =
            [10_140, 20_280].map(|tokens| self_attention(tokens, &kernels).scratch_bytes());
        assert!(
            whole <= 178 * MIB && whole as f64 <= 2.01 * half as f64,
            "{kernels}: {half}, {whole}"
        );
    }
    assert!(self_attention(32_760, &adreno()).scratch_bytes() <= 178 * MIB);
}

#[test]
fn a_block_is_not_bound_by_modelled_dram_on_an_adreno() {
    for tokens in [7_800, 20_280, 32_760] {
        let block = real_block(tokens);
        let plan = block.plan(&adreno()).unwrap();
        let moving = plan.traffic().shared as f64 / Traffic::ADRENO_BYTES_PER_SECOND;
        let computing = plan.operations() as f64 / Traffic::ADRENO_OPERATIONS_PER_SECOND;
        assert!(
            moving < computing / 2.0,
            "{tokens} tokens: {moving} s against {computing} s"
        );
        let useful = block.layout.shape().operations(Expert::Detail, tokens, 512);
        assert_eq!(plan.operations(), useful);
    }
}

#[test]
fn the_evidence_page_has_the_modelled_traffic() {
    let page = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/evidence.md");
    let page = fs::read_to_string(page).unwrap();
    let mut block = real_block(20_280);
    (block.expert, block.context_rows) = (Expert::Semantic, 64);
    let gigabytes = |bytes: u64| {
        format!(
            "{:.*}",
            usize::from(bytes < 10_000_000_000),
            bytes as f64 / 1e9
        )
    };
    // Split attention makes its scores with the GEMM.
    let mut base = Kernels::new(Profile::Desktop, DotProduct::Khronos);
    let mut gemms = Profile::Adreno.gemm_variants();
    base.gemm = gemms
        .find(|gemm| gemm.to_string() == "64x64-8x4-staged")
        .unwrap();
    for kernels in variants(base) {
        let plan = block.plan(&kernels).unwrap();
        for (name, stage) in [
            (kernels.gemm.to_string(), Block::stage_of(Projection::FfnUp)),
            (kernels.attention.to_string(), Block::SELF_ATTENTION),
        ] {
            let (_, row) = page.split_once(&format!("| `{name}`")).expect(&name);
            let own = plan.dispatches().iter().filter(|one| one.stage == stage);
            let traffic: Traffic = own.map(|one| one.traffic).sum();
            let cell = [traffic.shared, traffic.unshared]
                .map(gigabytes)
                .join(" / ");
            assert_eq!(row.split('|').nth(2).unwrap().trim(), cell, "{name}");
        }
    }

    let is_meant = |kernels: &Kernels| kernels.attention.to_string().starts_with("fused-64x128");
    let mut kernels = variants(adreno()).find(is_meant).unwrap();
    kernels.gemm = base.gemm;
    let plan = block.plan(&kernels).unwrap();
    let computing = plan.operations() as f64 / Traffic::ADRENO_OPERATIONS_PER_SECOND;
    let [shared, unshared] =
        [plan.traffic().shared, plan.traffic().unshared].map(|bytes| bytes as f64);
    let seconds = |bytes| bytes / Traffic::ADRENO_BYTES_PER_SECOND;
    for words in [
        format!("a modelled {computing:.2} s at Adreno's peak"),
        format!(
            "{:.1} GB, a modelled {:.2} s",
            shared / 1e9,
            seconds(shared)
        ),
        format!(
            "{:.0} GB in a modelled {:.2} s",
            unshared / 1e9,
            seconds(unshared)
        ),
        format!("hold it to {:.0}%", 100.0 * computing / seconds(unshared)),
    ] {
        assert!(page.contains(&words), "the page lacks \"{words}\"");
    }
}

#[test]
fn narrow_rows_take_strips_when_their_outliers_would_not_fit() {
    use heterovdiff_layout::program::{self, Element::F16, Shape};
    let rows = |slot| program::Tensor::new(slot, F16, Shape::rows(1 << 20, 32).with_batches(6));
    let mut builder = program::Builder::new();
    let gemm = program::Gemm::new(rows(1), program::Matrix::new(0, 32, 32));
    builder.write(gemm, rows(2));
    let lowered = adreno_kernels::Lowered::new(builder.program().unwrap(), &adreno());
    lowered.plan(&[]).unwrap();
}

#[test]
fn every_argument_names_a_buffer_that_is_not_empty() {
    let plan = real_block(1).plan(&adreno()).unwrap();
    for argument in plan.dispatches().iter().flat_map(|one| &one.arguments) {
        if let Argument::Buffer(index) = argument {
            assert!(plan.buffers()[*index].bytes > 0);
        }
    }
}

#[test]
fn bad_attention_is_refused_with_its_cause() {
    type Change = fn(&mut Attention);
    let cases: [(Change, &str); 11] = [
        (|it| it.queries = 0, "queries"),
        (|it| it.keys = usize::MAX, "keys"),
        (|it| it.head_dim = 96, "multiple of 64"),
        (|it| it.kv_heads = 3, "key heads"),
        (|it| it.kv_heads = 0, "key heads"),
        (|it| it.scale = f32::NAN, "scale"),
        (|it| it.last_key_count = 0, "last key"),
        (|it| it.k.stride = 128, "overlap"),
        (|it| it.q.offset = 2, "multiples of 4"),
        (|it| it.output.offset = usize::MAX - 3, "2 GiB"),
        (
            |it| it.mask = Some(Tensor::dense(Element::F16, 7)),
            "`mask`",
        ),
    ];
    for (change, cause) in cases {
        let mut attention = Attention::new(8, 8, 4, 64, Element::F16);
        change(&mut attention);
        let refusal = attention.plan(&adreno()).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_bad_gemm_is_refused_with_its_cause() {
    type Change = fn(&mut Gemm);
    const fn matrix(outputs: usize) -> MatrixLayout {
        MatrixLayout {
            offset: 0,
            inputs: 64,
            outputs,
        }
    }
    let cases: [(Change, &str); 8] = [
        (|it| it.rows = 0, "row"),
        (|it| it.rows = usize::MAX, "2 GiB"),
        (|it| it.matrix.inputs = 48, "multiples of 32"),
        (|it| it.matrix.offset = 8, "16 bytes"),
        (|it| it.bias = Some(usize::MAX - 15), "bias"),
        (|it| it.columns = 32..96, "columns"),
        (|it| it.adapter = Some([matrix(32); 2]), "adapter"),
        (|it| it.epilogue = adreno_kernels::Epilogue::Sums, "4-byte"),
    ];
    for (change, cause) in cases {
        let mut gemm = Gemm::new(8, matrix(64), Element::F16);
        change(&mut gemm);
        let refusal = gemm.plan(&adreno()).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    let refusal = real_block(200_000).plan(&adreno()).unwrap_err().to_string();
    assert!(refusal.contains("allows 256"), "{refusal}");
}

#[test]
fn a_gemm_may_have_as_many_rows_as_its_panels_allow() {
    let matrix = MatrixLayout {
        offset: 0,
        inputs: 32,
        outputs: 32,
    };
    let gemm = Gemm::new(256 * MIB / 32, matrix, Element::F16);
    assert!(gemm.plan(&adreno()).is_ok());
}

/// The likeliest variants of the Adreno profile. The others differ only in their `#define` lines.
#[test]
fn the_committed_source_is_current() {
    let sparse = real_plan([13, 30, 52], &adreno());
    let plans = [
        real_block(20_280).plan(&adreno()).unwrap(),
        sparse,
        decoded_token(),
    ];
    let current: BTreeMap<String, String> = plans
        .iter()
        .flat_map(Plan::programs)
        .map(|program| (format!("{}.cl", program.name), program.source.clone()))
        .collect();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("generated");
    if env::var_os("HETEROVDIFF_REGENERATE").is_some() {
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder).unwrap();
        current
            .iter()
            .for_each(|(name, source)| fs::write(folder.join(name), source).unwrap());
    }
    let files = fs::read_dir(&folder).unwrap().map(Result::unwrap);
    let committed = files.map(|file| {
        let name = file.file_name().into_string().unwrap();
        (name, fs::read_to_string(file.path()).unwrap())
    });
    assert!(
        committed.collect::<BTreeMap<_, _>>() == current,
        "stale: run `HETEROVDIFF_REGENERATE=1 cargo test -p adreno-kernels committed_source`"
    );
}
