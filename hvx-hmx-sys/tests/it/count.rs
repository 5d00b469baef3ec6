use hvx_hmx_sys::count::{self, Mode};
use hvx_hmx_sys::{Vector, hot, hvx, prefetch};

fn increment(vectors: &mut [Vector]) {
    let one = Vector::splat_h(1);
    for vector in hot!(64, vectors) {
        *vector = hvx::vh_vadd_vhvh(*vector, one);
    }
}

#[test]
fn a_dry_run_counts_trips_without_making_them() {
    for (mode, value) in [(Mode::Real, 2), (Mode::Dry, 0)] {
        let mut vectors = [Vector::zero(); 5];
        count::record(mode, || (0..2).for_each(|_| increment(&mut vectors)));
        let counts = count::take();
        let [found] = counts.loops[..] else {
            panic!("{counts:?}")
        };
        assert_eq!(
            (found.function, found.entries, found.trips),
            ("it::count::increment", 2, 10)
        );
        assert_eq!(counts.loose_instructions, 2);
        assert_eq!(vectors[4], Vector::splat_h(value));
    }
}

#[test]
fn a_prefetch_counts_all_its_bytes_as_read_without_dma() {
    for words in [0, 33, 3 << 20] {
        count::record(Mode::Real, || prefetch(&vec![0u32; words]));
        assert_eq!(count::take().plain_bytes, 4 * words as u64);
    }
}
