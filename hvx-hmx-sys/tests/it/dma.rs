#![allow(unsafe_code)]

use hvx_hmx_sys::count::{self, Mode, Queued};
use hvx_hmx_sys::model::Settings;
use hvx_hmx_sys::{Descriptor, Dma, Transfer, Vector, hvx};

use crate::{assert_refused, property};

/// Copies each row by itself and all rows at once, and compares both with a loop.
fn copies(row_bytes: usize, rows: usize, [from_gap, to_gap]: [usize; 2]) -> bool {
    let (from_stride, to_stride) = (row_bytes + from_gap, row_bytes + to_gap);
    let from: Vec<u8> = (0..rows * from_stride).map(|i| (i % 251) as u8).collect();
    let mut expected = vec![7; rows * to_stride];
    for row in 0..rows {
        expected[row * to_stride..][..row_bytes]
            .copy_from_slice(&from[row * from_stride..][..row_bytes]);
    }
    [1, rows.max(1)].into_iter().all(|step| {
        let mut to = vec![7; rows * to_stride];
        let mut descriptors = [Descriptor::EMPTY; 3];
        let mut dma = Dma::new(&mut descriptors, 0..0);
        for row in (0..rows).step_by(step) {
            let from = from.as_ptr().wrapping_add(row * from_stride);
            let to = to.as_mut_ptr().wrapping_add(row * to_stride);
            let transfer = Transfer {
                from,
                to,
                row_bytes,
                rows: step,
                from_stride,
                to_stride,
            };
            // SAFETY: the rows are in the vectors, which outlive `dma`.
            unsafe { dma.start(transfer) };
        }
        drop(dma);
        to == expected
    })
}

#[test]
fn any_rectangle_is_copied_in_any_order() {
    fn holds(bytes: u8, rows: u8, from_gap: u8, to_gap: u8) -> bool {
        let gaps = [from_gap % 3, to_gap % 3].map(usize::from);
        let copies = || copies(bytes.into(), usize::from(rows % 9), gaps);
        Settings::completions().map(|settings| settings.apply(copies)) == [true; 3]
    }
    property(holds as fn(_, _, _, _) -> _);
}

#[test]
fn what_one_descriptor_cannot_hold_is_split() {
    assert!(copies(1, 70_000, [1, 0]));
    assert!(copies(9, 2, [0, 1 << 24]));
    assert!(copies((1 << 24) + 5, 1, [0, 0]));
}

fn start(dma: &mut Dma<'_>, from: &Vector, to: *mut Vector) {
    let transfer = Transfer::contiguous((&raw const *from).cast(), to.cast(), 128);
    // SAFETY: every caller's vectors outlive its `dma`.
    unsafe { dma.start(transfer) };
}

#[test]
fn reordering_shows_when_two_copies_overlap() {
    let last_writer = |settings: Settings| {
        let (from, mut to) = ([1, 2].map(Vector::splat_w), Vector::zero());
        settings.apply(|| {
            let mut descriptors = [Descriptor::EMPTY; 2];
            let mut dma = Dma::new(&mut descriptors, 0..0);
            from.iter()
                .for_each(|from| start(&mut dma, from, &raw mut to));
        });
        to.lanes::<u32>()[0]
    };
    assert_eq!(Settings::completions().map(last_writer), [2, 2, 1]);
}

#[test]
fn an_early_read_is_refused() {
    let (from, mut to) = (Vector::zero(), Vector::zero());
    let mut descriptors = [Descriptor::EMPTY];
    let mut dma = Dma::new(&mut descriptors, 0..0);
    start(&mut dma, &from, &raw mut to);
    assert_refused("before it was waited for", || hvx::v_vnot_v(to));
}

#[test]
fn a_poll_is_issued_only_while_a_copy_may_be_in_flight() {
    let polls = |settings: Settings| {
        let (from, mut to) = (Vector::zero(), Vector::zero());
        let mut descriptors = [Descriptor::EMPTY];
        let mut dma = Dma::new(&mut descriptors, 0..0);
        let work = || {
            dma.poll();
            start(&mut dma, &from, &raw mut to);
            (0..3).for_each(|_| dma.poll());
            dma.wait();
            dma.poll();
        };
        settings.apply(|| count::record(Mode::Real, work));
        let polls = count::take().queued.into_iter().map(|one| match one {
            Queued::Hmx(run) => run.polls,
            _ => 0,
        });
        polls.sum::<u64>()
    };
    // A poll that finds the engine idle is the last.
    assert_eq!(Settings::completions().map(polls), [1, 3, 3]);
}
