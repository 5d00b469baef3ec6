//! What the host sees of a DSP that waits for another client's VTCM and HMX.

use std::borrow::{Borrow, BorrowMut};

use heterovdiff_layout::message::{Counters, Map};
use heterovdiff_skel::{Crash, Platform, Resources, Task};

use super::*;

thread_local! {
    /// The waits that are still to come before a request, and between its kernels.
    static WAITS: [Cell<usize>; 2] = const { [Cell::new(0), Cell::new(0)] };
    /// The heartbeats that the host has seen.
    static BEATS: Cell<usize> = const { Cell::new(0) };
}

fn wait(place: usize) -> Result<(), Failure> {
    let left = WAITS.with(|waits| waits[place].replace(waits[place].get().saturating_sub(1)));
    (left == 0).then_some(()).ok_or(Failure::Busy)
}

struct Contested(Machine);

impl Borrow<Machine> for Contested {
    fn borrow(&self) -> &Machine {
        &self.0
    }
}

impl BorrowMut<Machine> for Contested {
    fn borrow_mut(&mut self) -> &mut Machine {
        &mut self.0
    }
}

// SAFETY: the machine does the mapping.
unsafe impl Platform for Contested {
    fn start(&mut self, most_threads: u32) -> Result<Resources, Failure> {
        self.0.start(most_threads)
    }

    fn map(&mut self, map: Map) -> Result<NonNull<u8>, Failure> {
        self.0.map(map)
    }

    fn unmap(&mut self, region: i32) {
        self.0.unmap(region);
    }

    fn clean_caches(&mut self) -> Result<(), Failure> {
        self.0.clean_caches()
    }

    fn lead(&mut self, task: &mut Task<'_>) -> Result<(), Failure> {
        wait(0).and_then(|()| self.0.lead(task))
    }

    fn give_way() -> Result<(), Failure> {
        wait(1)
    }

    fn crashed(&self) -> Option<Crash> {
        self.0.crashed()
    }

    fn counters() -> Counters {
        Machine::counters()
    }
}

struct Watched(Model<Contested>);

impl Transport for Watched {
    fn invoke(
        &mut self,
        request: &[u8],
        reply: &mut Reply,
        watch: Watch<'_>,
    ) -> Result<(), String> {
        self.0.invoke(request, reply, &mut || {
            BEATS.set(BEATS.get() + usize::from(watch()));
            true
        })
    }

    fn share(&mut self, region: &Region, sharing: Sharing) -> Result<i32, String> {
        self.0.share(region, sharing)
    }

    fn unshare(&mut self, id: i32) {
        self.0.unshare(id);
    }
}

#[test]
fn each_wait_is_a_heartbeat_and_a_chance_to_cancel_and_the_tenth_is_the_last() {
    let machine = Machine::new(1, MODEL_VTCM_BYTES);
    let (_, device) = start(Watched(Model::new(Contested(machine))));
    let buffers = [(); 2].map(|()| device.allocate(4096).unwrap());
    let mut prepared = device.prepare(adding(1).program().unwrap()).unwrap();
    for place in 0..2 {
        let mut run = |waits, most_beats| {
            WAITS.with(|all| all[place].set(waits));
            BEATS.set(0);
            let is_cancelled = || BEATS.get() >= most_beats;
            let outcome = prepared.run_until(&buffers.each_ref(), &[1], &is_cancelled);
            outcome.map(|()| BEATS.get())
        };
        let usual = run(0, 99).unwrap();
        assert_eq!(run(9, 99).unwrap(), usual + 9);
        let message = run(10, 99).unwrap_err().to_string();
        assert!(message.contains("withheld VTCM and HMX"), "{message}");
        let stopped = run(99, 3).unwrap_err();
        assert!(matches!(stopped, Error::Program(error) if error.cause == Cause::Cancelled));
        assert_eq!(run(0, 99).unwrap(), usual);
    }
}

#[test]
fn the_waits_of_a_request_without_a_heartbeat_share_one_limit() {
    let machine = Machine::new(1, MODEL_VTCM_BYTES);
    let (npu, _) = start(Watched(Model::new(Contested(machine))));
    // The DSP waits before each step, and only then finds that this is none.
    let step = [0; size_of::<heterovdiff_layout::decoder::Record>()];
    for (waits, is_busy) in [([5, 4], false), ([5, 5], true), ([0, 9], false)] {
        WAITS.with(|all| all.iter().zip(waits).for_each(|(one, left)| one.set(left)));
        let error = npu.run_decoder(&region(4096), &[], &step).unwrap_err();
        assert_eq!(matches!(error, Error::Busy { .. }), is_busy, "{error}");
    }
}
