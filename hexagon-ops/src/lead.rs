//! The HMX and DMA work of a phase, which the lead thread issues.
//!
//! Both units go on working after the call that started them has returned. Copies finish in any
//! order, so each borrows its two ends for `'p`, which outlasts the phase. HMX sees its own stores
//! in order, so its methods borrow only for the call; what the lead's closure has captured is
//! still out of the jobs' reach. Dropping the [`Lead`] waits for both, so no wait can be forgotten.

#![allow(unsafe_code)]

use core::marker::PhantomData;

use bytemuck::Pod;
use hvx_hmx_sys::{Bias, Convert, Dma, Hmx, Tile, Transfer, Weights};

use crate::area::{Area, Pattern};
use crate::{Grid, GridMut};

/// Copies in flight at once. A phase with more waits for these first.
pub(crate) const DESCRIPTORS: usize = 32;
/// HMX steps between two polls of DMA: about two microseconds, for which a TLB miss may halt it.
const STEPS_PER_POLL: usize = 512;
/// A store takes HMX as long as so many steps.
const STORE_STEPS: usize = 3;

/// Issues work that is finished when the phase ends. What DMA touches is borrowed until then.
pub(crate) struct Lead<'d, 'p> {
    /// Made at first use, so that kernels without HMX need no lock.
    hmx: Option<Hmx>,
    dma: Dma<'d>,
    /// HMX steps since DMA was last polled.
    unpolled: usize,
    /// Invariant, so that no caller can shorten the borrows.
    phase: PhantomData<fn(&'p ()) -> &'p ()>,
}

impl<'p> Lead<'_, 'p> {
    /// Runs `issue`, and waits for all that it started. `'p` outlives this call.
    pub(crate) fn run(dma: Dma<'_>, issue: &mut dyn FnMut(&mut Lead<'_, 'p>)) {
        issue(&mut Lead {
            hmx: None,
            dma,
            unpolled: 0,
            phase: PhantomData,
        });
    }

    /// Starts to copy `from` to `to`, which has as many rows, each of as many bytes.
    #[inline]
    pub(crate) fn copy<T: Pod, U: Pod>(&mut self, from: Grid<'p, T>, to: GridMut<'p, U>) {
        self.copy_bytes(from.cast(), to.cast());
    }

    fn copy_bytes(&mut self, from: Grid<'p, u8>, mut to: GridMut<'p, u8>) {
        if from.rows() * from.columns() == 0 && to.rows() * to.columns() == 0 {
            return;
        }
        assert!(from.rows() == to.rows() && from.columns() == to.columns());
        let transfer = Transfer {
            from: from.as_ptr(),
            to: to.as_mut_ptr(),
            row_bytes: from.columns(),
            rows: from.rows(),
            from_stride: from.stride(),
            to_stride: to.as_grid().stride(),
        };
        // SAFETY: both are borrowed for `'p`, and `run` drops the queue, which waits, before that ends.
        unsafe { self.dma.start(transfer) }
    }

    /// Starts to copy `pattern` from `area` into `to`.
    pub(crate) fn gather(&mut self, area: Area<'p>, pattern: &Pattern, to: &'p mut [u8]) {
        // SAFETY: every copy lies inside both, which are borrowed for `'p`, as in `copy_bytes`.
        area.gather(pattern, to, |transfer| unsafe { self.dma.start(transfer) });
    }

    /// Starts to copy `pattern` from `from` into `area`.
    pub(crate) fn scatter(&mut self, from: &'p [u8], pattern: &Pattern, area: Area<'p>) {
        // SAFETY: as in `gather`, and only DMA touches an area.
        area.scatter(pattern, from, |transfer| unsafe {
            self.dma.start(transfer)
        });
    }

    /// Chooses the scales and biases of the stores that follow in this phase.
    #[inline(always)]
    pub(crate) fn bias(&mut self, bias: &Bias) {
        self.hmx().bias(bias);
    }

    /// Adds `activations[i] x weights[i]`, for every `i`, to the accumulator.
    #[inline(always)]
    pub(crate) fn accumulate(&mut self, activations: &[Tile], weights: &[Tile]) {
        self.hmx().accumulate(activations, weights);
        // A store may follow.
        self.pace(weights.len() + STORE_STEPS);
    }

    /// Converts the accumulator into `tile` and clears it. Only HMX may read `tile` in this phase.
    #[inline(always)]
    pub(crate) fn store(&mut self, tile: &mut Tile) {
        self.hmx().store(tile);
    }

    /// Stores each run of `weights.len()` activations times `weights` in its own tile of `to`.
    #[inline(always)]
    pub(crate) fn products(&mut self, activations: &[Tile], weights: &[Tile], to: &mut [Tile]) {
        let steps = activations.len() + to.len() * STORE_STEPS;
        if steps > STEPS_PER_POLL {
            return self.long_products(activations, weights, to);
        }
        self.hmx().products(activations, weights, to);
        self.pace(steps);
    }

    /// Cuts a run that would leave DMA unpolled for too long.
    #[inline(never)]
    fn long_products(&mut self, activations: &[Tile], weights: &[Tile], to: &mut [Tile]) {
        assert!(activations.len() == to.len() * weights.len());
        let run = (STEPS_PER_POLL / (weights.len() + STORE_STEPS)).max(1);
        for (activations, to) in activations
            .chunks(run * weights.len())
            .zip(to.chunks_mut(run))
        {
            self.poll();
            self.hmx().products(activations, weights, to);
        }
        self.poll();
    }

    /// [`Hmx::chosen_products`], which must not be long enough to need a poll of DMA inside.
    #[inline(always)]
    pub(crate) fn chosen_products(
        &mut self,
        activations: &[Tile],
        chosen: u64,
        weights: &[Tile],
        to: &mut [Tile],
    ) {
        self.hmx().chosen_products(activations, chosen, weights, to);
        self.pace(to.len() * (weights.len() + STORE_STEPS));
    }

    /// [`Hmx::accumulate_chosen`].
    #[inline(always)]
    pub(crate) fn accumulate_chosen(
        &mut self,
        activations: &[Tile],
        chosen: u64,
        weights: &[Tile],
    ) {
        self.hmx().accumulate_chosen(activations, chosen, weights);
        self.pace(weights.len() + STORE_STEPS);
    }

    /// Notes that HMX was given `steps` more, and polls DMA when that is due.
    #[inline(always)]
    fn pace(&mut self, steps: usize) {
        self.unpolled += steps;
        if self.unpolled >= STEPS_PER_POLL {
            self.poll();
        }
    }

    #[cold]
    #[inline(never)]
    fn poll(&mut self) {
        self.unpolled = 0;
        self.dma.poll();
    }

    #[inline(always)]
    fn hmx(&mut self) -> &mut Hmx {
        self.hmx.get_or_insert_with(Hmx::new)
    }
}

/// Integer work. Each method is that of [`Hmx`], and polls DMA as the FP16 ones do.
impl Lead<'_, '_> {
    #[inline(always)]
    pub(crate) fn integer_bias(&mut self, set: u32, bias: &Bias) {
        self.hmx().integer_bias(set, bias);
    }

    #[inline(always)]
    pub(crate) fn accumulate_integers<W: Weights>(&mut self, activations: &[Tile], weights: &[W]) {
        self.hmx().accumulate_integers(activations, weights);
        // Two stores of each accumulator may follow.
        self.pace(weights.len() + 2 * W::ACCUMULATORS * STORE_STEPS);
    }

    /// Only HMX may read `tile` in this phase.
    #[inline(always)]
    pub(crate) fn store_integers(&mut self, convert: Convert, tile: &mut Tile) {
        self.hmx().store_integers(convert, tile);
    }

    #[inline(always)]
    pub(crate) fn integer_products<W: Weights, const N: usize, const A: usize>(
        &mut self,
        mut activations: &[Tile],
        weights: &[W],
        converts: [[Convert; N]; A],
        mut to: [&mut [Tile]; A],
    ) {
        let steps = weights.len() + A * N * STORE_STEPS;
        loop {
            let mut run = to[0].len() / N;
            // Most runs are short, and need no division.
            if run * steps > STEPS_PER_POLL {
                run = (STEPS_PER_POLL / steps).max(1);
                self.poll();
            }
            let (now, later) = activations.split_at(run * weights.len());
            let results = to.each_mut().map(|tiles| {
                let (results, rest) = core::mem::take(tiles).split_at_mut(run * N);
                *tiles = rest;
                results
            });
            self.hmx().integer_products(now, weights, converts, results);
            self.pace(run * steps);
            if to[0].len() < N {
                return assert!(later.is_empty() && to.iter().all(|rest| rest.is_empty()));
            }
            activations = later;
        }
    }

    /// Comes before FP16 products that follow integer ones in a phase.
    #[inline(always)]
    pub(crate) fn clear(&mut self) {
        self.hmx().clear();
    }
}

#[cfg(test)]
mod tests {
    use hvx_hmx_sys::count::{self, Mode, Queued};
    use hvx_hmx_sys::model::Vtcm;
    use hvx_hmx_sys::{Descriptor, Vector};

    use super::*;

    const RESULTS: usize = 250;
    const DEPTH: usize = 5;

    /// Multiplies tiles of `n % 7` by tiles of ones, beside a copy of `bytes`, and counts the polls.
    fn polls(bytes: usize, is_one_run: bool) -> u64 {
        let mut vtcm = Vtcm::new(4 << 20);
        let mut vtcm = vtcm.lock();
        let [slot, copied, tiles @ ..] = bytemuck::cast_slice_mut::<u8, Tile>(&mut vtcm) else {
            unreachable!()
        };
        let bias = &mut bytemuck::cast_mut::<Tile, [Bias; 8]>(slot)[0];
        *bias = Bias::IDENTITY;
        let (weights, tiles) = tiles.split_at_mut(DEPTH);
        let (activations, tiles) = tiles.split_at_mut(RESULTS * DEPTH);
        let (results, all) = (&mut tiles[..RESULTS], |n| {
            Tile([Vector::splat_hf(n as f32); 16])
        });
        weights.fill(all(1));
        for (n, run) in activations.chunks_mut(DEPTH).enumerate() {
            run.fill(all(n % 7));
        }
        let mut copy = Some(&mut bytemuck::bytes_of_mut(copied)[..bytes]);
        let mut descriptors = [Descriptor::EMPTY];
        count::record(Mode::Real, || {
            Lead::run(Dma::new(&mut descriptors, 0..0), &mut |lead| {
                lead.copy(Grid::from(&[0_u8][..bytes]), copy.take().unwrap().into());
                lead.bias(bias);
                if is_one_run {
                    return lead.products(activations, weights, results);
                }
                for (run, result) in activations.chunks(DEPTH).zip(&mut *results) {
                    lead.accumulate(run, weights);
                    lead.store(result);
                }
            });
        });
        assert!((0..RESULTS).all(|n| results[n] == all(n % 7 * DEPTH * 32)));
        counted_polls()
    }

    fn counted_polls() -> u64 {
        let polls = count::take().queued.into_iter().map(|one| match one {
            Queued::Hmx(run) => run.polls,
            _ => 0,
        });
        polls.sum()
    }

    #[test]
    fn dma_is_polled_beside_hmx_while_a_copy_is_in_flight() {
        // HMX's work is 2,000 steps' worth. A long run is also polled at both its ends.
        assert_eq!([polls(1, false), polls(1, true)], [3, 5]);
        assert_eq!([polls(0, false), polls(0, true)], [0, 0]);
    }

    #[test]
    fn a_long_run_of_integer_products_is_cut_for_polls() {
        let mut vtcm = Vtcm::new(4 << 20);
        let mut vtcm = vtcm.lock();
        let [slot, copied, tiles @ ..] = bytemuck::cast_slice_mut::<u8, Tile>(&mut vtcm) else {
            unreachable!()
        };
        let bias = &mut bytemuck::cast_mut::<Tile, [Bias; 8]>(slot)[0];
        *bias = Bias::integer(24 - 5);
        let all = |n| Tile([Vector::from_lanes([n as u8; 128]); 16]);
        let (weights, tiles) = tiles.split_at_mut(1);
        let (activations, tiles) = tiles.split_at_mut(RESULTS);
        weights[0] = all(1);
        activations
            .iter_mut()
            .zip(0..)
            .for_each(|(tile, n)| *tile = all(n));
        let weights: &[hvx_hmx_sys::WideTile] = bytemuck::cast_slice(weights);
        let (results, mut copy) = (&mut tiles[..2 * RESULTS], Some(&mut copied.0[..1]));
        let (from, mut descriptors) = ([Vector::zero()], [Descriptor::EMPTY]);
        count::record(Mode::Real, || {
            Lead::run(Dma::new(&mut descriptors, 0..0), &mut |lead| {
                lead.copy::<Vector, Vector>(from[..].into(), copy.take().unwrap().into());
                lead.integer_bias(0, bias);
                let converts = [[Convert::Plane {
                    set: 0,
                    keep: false,
                }]; 2];
                let halves = results.split_at_mut(RESULTS).into();
                lead.integer_products(activations, weights, converts, halves);
            });
        });
        assert!((0..2 * RESULTS).all(|n| results[n] == all(n % RESULTS)));
        // HMX's work is 1,750 steps' worth.
        assert_eq!(counted_polls(), 4);
    }
}
