//! What a decode plans to take, and the limits on it.

use heterovdiff::host::decoder;
use heterovdiff::host::npu::Npu;
use heterovdiff::host::{self, Arena, Executor, Memfd, Weights};
use heterovdiff_layout::decoder::{DecodeError, Format, Plan};
use heterovdiff_layout::message::Decode;
use heterovdiff_layout::{BlockLayout, BlockShape};
use heterovdiff_reference::bounds::DECODER_TILED_DB;
use heterovdiff_reference::decoder::Case;
use hexagon_ops::block;

use super::{CPU, MIB, REAL, WHOLE, at_least, decode, on, video_of};
use crate::npu::on_qemu;
use crate::support::*;

#[test]
fn the_real_size_keeps_to_its_memory() {
    let program = Case::wan_program(96);
    for format in [Format::HalfTiles, Format::Quantised, Format::Float] {
        let plan = |frames| Plan::new(&program, [frames, REAL[1], REAL[2]], format).unwrap();
        let (usual, longer) = (plan(13), plan(41));
        let growth = (longer.memory() - usual.memory()) as f64 / (161.0 - 49.0) / MIB as f64;
        let extra = usual.operations() as f64 / usual.useful_operations() as f64;
        let (memory, bands) = (usual.memory() / MIB, usual.bands());
        println!(
            "{format:?}: {memory} MiB, {growth:.2} MiB a frame, {bands} bands, work x{extra:.3}"
        );
        assert!(usual.memory() <= 1280 * MIB && growth <= 5.0);
        // Fusing keeps a convolution's source alive, which spare slots must make up for.
        assert!(format != Format::HalfTiles || memory <= 1072);
        assert_eq!(usual.video_shape(), [49, 480, 832]);
        assert_eq!((usual.useful_operations() as f64 / 1e12).round(), 167.0);
    }
}

#[test]
fn the_dsp_maps_under_3000_mib_at_the_real_size() {
    let shape = BlockShape::WAN.with_detail_rank(128);
    let (tokens, context_rows, blocks) = (20_280, 512, 30);
    let program = Case::wan_program(96);
    for limit in [None, Some(u64::MAX)] {
        // The denoiser's scratch and the first bank are one region.
        let plan = decoder::plan(&program, REAL, host::Engine::Npu, limit).unwrap();
        let scratch = block::scratch_bytes(&shape, tokens, context_rows);
        assert!(scratch <= plan.banks()[0]);
        let per_block = [
            BlockLayout::new(shape).unwrap().bytes(),
            block::context_bytes(&shape, context_rows),
        ];
        // Two hidden states, the RoPE table and the context.
        let (hidden, context) = (tokens * shape.dim(), context_rows * shape.dim());
        let floats = [hidden, hidden, tokens * 128, context].map(|floats| 4 * floats);
        let decoder = [&[program.weights_len()], plan.banks()].concat();
        let regions = [per_block.repeat(blocks), floats.to_vec(), decoder].concat();
        let mapped = regions.iter().sum::<usize>() >> 20;
        // Mappings of 256 MiB are reported to reach 3,840 MiB, and longer ones less.
        let aligned = regions.iter().map(|bytes| bytes.next_power_of_two());
        let aligned = aligned.sum::<usize>() >> 20;
        println!("the DSP maps {mapped} MiB, or {aligned} in powers of two");
        assert!(mapped < 3000 && aligned < 3840);
        assert!(regions.iter().all(|&bytes| bytes <= 256 << 20));
    }
    // Short banks would be too many for this one.
    let whole = Plan::within(&program, REAL, Format::HalfTiles, u64::MAX).unwrap();
    assert!(whole.banks().len() <= Decode::MAX_BANKS);
}

#[test]
fn the_npu_decodes_in_the_denoiser_s_arena() {
    let npu = Npu::open("model".parse().unwrap()).unwrap();
    let arena = Arena::new(npu.allocator());
    let layout = BlockLayout::new(BlockShape::new(1, 64, 32)).unwrap();
    let weights = Weights::load(&Memfd, layout, 1, |_, _| Ok::<_, host::Error>(())).unwrap();
    let mut executor = npu.executor(weights, arena.clone()).unwrap();
    executor.reserve(20_280, 0).unwrap();
    let scratch = arena.region(0, 1).unwrap();
    on(executor.decoder().unwrap(), &Case::random(0), WHOLE);
    assert_eq!(arena.bytes(), scratch.bytes());
    assert!(
        scratch.read().unwrap()[..4096]
            .iter()
            .any(|&byte| byte != 0)
    );
}

#[test]
fn the_amount_that_a_refusal_names_is_enough() {
    let program = Case::wan_program(96);
    let within = |limit| Plan::within(&program, REAL, Format::HalfTiles, limit);
    let Err(DecodeError::Memory { needed, .. }) = within(100 * MIB) else {
        panic!("49 frames cannot fit 100 MiB");
    };
    println!("the least is {} MiB", needed / MIB);
    assert_eq!(within(needed).unwrap().memory(), needed);
    assert!(within(needed - 1).is_err());
    assert_eq!(within(u64::MAX).unwrap().bands(), 1);
}

#[test]
fn a_memory_limit_makes_bands() {
    let golden = Golden::small();
    let (whole, report) = video_of(decode(&golden).flags(CPU));
    let limit = report["memory_bytes"].as_u64().unwrap() * 9 / 10;
    let (banded, report) = video_of(decode(&golden).flags(CPU).arg(format!("--memory={limit}B")));
    assert!(
        report["bands"].as_u64().unwrap() > 1 && report["memory_bytes"].as_u64().unwrap() <= limit
    );
    at_least(DECODER_TILED_DB, limit, &banded, &whole);
}

#[test]
fn a_dsp_with_room_for_the_decoder_but_not_beside_the_blocks_refuses_before_the_first_step() {
    let (golden, folder) = (Golden::small(), Folder::new());
    let model = golden.model();
    let vae = model.decoder().unwrap();
    let plan = decoder::plan(vae.program(), [3, 64, 64], host::Engine::Npu, None).unwrap();
    let weights = model.blocks() * model.layout().bytes() + vae.program().weights_len();
    let room = (weights + plan.banks().iter().sum::<usize>()) / MIB as usize + 2;

    let mut command = golden.command("generate --prompt a --schedule npu --decode-on npu");
    command.flags("-o clip.y4m").current_dir(&folder);
    command.flags("--frames 9 --width 512 --height 512");
    on_qemu(command, &format!("map={room}")).refuses(&["MiB do not fit", "lower memory limit"]);
    assert_eq!(names(&folder), [""; 0]);
}

#[test]
fn decode_moves_to_the_gpu_or_the_cpu_if_the_dsp_has_no_room() {
    let on_small_dsp = |flags: [&str; 2]| {
        let mut command = on_qemu(decode(&Golden::small()), "map=2");
        command.args(flags);
        command
    };
    let (_, report) = video_of(&mut on_small_dsp(["--gpu", ""]));
    assert_eq!(report["decode_on"], "gpu");
    let (folder, words) = (Folder::new(), ["MiB do not fit", "address space"]);
    let mut named = on_small_dsp(["--decode-on", "npu"]);
    named.flag("-o", folder.join("v.y4m")).refuses(&words);
    let mut without_gpu = on_small_dsp(["--gpu", "none"]);
    let report = without_gpu.flags("--json -o").arg(folder.join("v.y4m"));
    assert_mentions(&report.warns(&words), &[r#""decode_on": "cpu""#]);
}
