//! A dry run counts what a real one does.

use std::cell::RefCell;
use std::collections::HashMap;

use heterovdiff_layout::decoder::{Format, Plan};
use heterovdiff_layout::program::{
    Attention, Builder, Element, Groups, Pool, Precision, Select, Shape, Tensor, Unpool,
};
use heterovdiff_layout::{BlockShape, Expert};
use hexagon_ops::half::f16;
use hexagon_ops::hvx_hmx_sys::count::{self, Counts, Mode};
use hexagon_ops::program::{Buffer, Prepared, plan_bytes};
use hexagon_ops::{Error, Npu, Workers};

use super::llama::{Form, Llama};
use super::{decode, workloads};

/// Keeps the counts of every lead and every job apart.
#[derive(Default)]
struct Log(RefCell<Vec<Counts>>);

impl Workers for Log {
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync), lead: &mut dyn FnMut()) {
        lead();
        self.0.borrow_mut().push(count::take());
        for index in 0..jobs {
            job(index);
            self.0.borrow_mut().push(count::take());
        }
    }
}

fn assert_dry_equals_real<E: Into<anyhow::Error>>(
    precision: Precision,
    mut kernel: impl FnMut(&mut Npu<'_>) -> Result<(), E>,
) {
    let [dry, real] = [Mode::Dry, Mode::Real].map(|mode| {
        let log = Log::default();
        workloads::counted(mode, precision, &log, &mut kernel).unwrap();
        log.0.into_inner()
    });
    assert!(real.iter().any(|counts| !counts.loops.is_empty()));
    assert!(real.iter().any(|counts| !counts.queued.is_empty()));
    assert_eq!(dry.len(), real.len());
    for (at, (dry, real)) in dry.iter().zip(&real).enumerate() {
        assert_eq!(dry, real, "piece {at}");
    }
}

#[test]
fn a_dry_block_counts_what_a_real_one_does() {
    let shape = BlockShape::new(2, 64, 288).with_detail_rank(32);
    for (precision, expert, tokens) in [
        (Precision::Int16, Expert::Semantic, 1100),
        (Precision::Int8, Expert::Semantic, 1100),
        (Precision::F16, Expert::Detail, 75),
    ] {
        assert_dry_equals_real(precision, |npu| {
            workloads::block(npu, shape, expert, tokens, 21)
        });
    }
}

#[test]
fn a_dry_program_counts_what_a_real_one_does() {
    let llama = Llama {
        layers: 2,
        heads: 4,
        kv_heads: 2,
        head_size: 64,
        ffn: 288,
        vocabulary: 100,
    };
    for (tokens, keys) in [(75, 75), (1, 76)] {
        for form in [Form::OWN, Form::GGML] {
            assert_dry_equals_real(Precision::default(), |npu| {
                llama.run(npu, form, tokens, keys)
            });
        }
    }
}

#[test]
fn dry_sparse_attention_counts_what_a_real_one_does_on_the_planted_lists() {
    let (groups, rows) = (Groups::in_runs([(33, 64), (1, 12)]), Shape::rows(2200, 32));
    let all = groups.count(2200);
    let tensor = |slot, shape| Tensor::new(slot, Element::F16, shape);
    let (x, lists) = (tensor(0, rows), tensor(1, Shape::rows(all, all)));
    let mut builder = Builder::new();
    let means = builder.local(Pool::new(x, groups));
    builder.local(Select::new(means, means, 3));
    let fine = builder.local(Attention::new(x, x, x).with_lists(groups, lists));
    builder.local(Unpool::new(fine, x, means, groups));
    let program = builder.program().unwrap();
    assert_dry_equals_real(Precision::default(), |npu| {
        let words = workloads::plant_lists(1, all, 8, all);
        let flags = words.iter().flat_map(|words| {
            (0..all).map(|group| f16::from((words[group / 32] >> (group % 32) & 1) as u8))
        });
        let (flags, zeros) = (Vec::from_iter(flags), vec![f16::ZERO; 2200 * 32]);
        let mut plan = vec![0; plan_bytes(program)];
        let prepared = Prepared::new(program, &mut plan)?;
        let mut buffers = [&zeros, &flags].map(|all| Buffer::read_only(bytemuck::cast_slice(all)));
        prepared.run(
            npu,
            &mut buffers,
            &[],
            &mut vec![0; prepared.scratch_bytes()],
        )
    });
}

#[test]
fn a_dry_decode_counts_what_a_real_one_does() {
    // The narrowest that has integer convolutions.
    let program = decode::program(9).unwrap();
    let plan = Plan::new(&program, [2, 1, 3], Format::HalfTiles).unwrap();
    let mut memory = decode::Memory::new(&program, &plan);
    assert_dry_equals_real(Precision::default(), |npu| {
        memory.run(npu, &decode::pieces(&plan).concat())
    });
}

#[test]
fn decoder_steps_of_one_kind_count_the_same() {
    let program = decode::program(9).unwrap();
    let plan = Plan::with_band_rows(&program, [4, 6, 3], Format::HalfTiles, 10).unwrap();
    let mut memory = decode::Memory::new(&program, &plan);
    let (log, mut known, pieces) = (Log::default(), HashMap::new(), decode::pieces(&plan));
    workloads::counted(Mode::Dry, Precision::default(), &log, |npu| {
        pieces.iter().try_for_each(|piece| {
            memory.run(npu, piece)?;
            let counts = log.0.take();
            let first = known.entry(decode::kind(piece)).or_insert(counts.clone());
            assert_eq!(*first, counts);
            Ok::<_, Error>(())
        })
    })
    .unwrap();
    assert!(plan.bands() > 1 && known.len() < pieces.len());
}
