//! A program with its inputs, which an engine runs and the reference judges.

use alloc::string::{String, ToString};
use alloc::vec;
use alloc::vec::Vec;
use core::fmt::Display;

use heterovdiff_layout::program::{Error, Program, Tensor};

use super::interpreter::results;
use super::judge::{Fault, Judge, Measured};
use super::{Engine, Measure};

/// One or more runs of programs on the same buffers.
///
/// Each run has fresh inputs, and only caches last from one to the next. Every byte that is not an
/// input's value starts as part of a NaN: outputs, caches, gaps, and tokens past the run's lengths.
#[derive(Clone, Debug)]
pub struct Case {
    pub(super) name: String,
    pub(super) runs: Vec<Run>,
    /// In place of what the last operation implies.
    pub(super) measure: Option<Measure>,
    /// Whether attention has scores up to about 130, for which the GPU has a bound of its own.
    pub(super) has_large_scores: bool,
    /// Whether an error may name any operation, as it may where several are fused.
    pub(super) blames_any: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Run {
    pub records: Vec<u8>,
    pub lengths: Vec<usize>,
    /// What each slot holds before the run, apart from caches.
    pub buffers: Vec<Vec<u8>>,
}

impl Run {
    pub fn program(&self) -> Program<'_> {
        Program::parse(&self.records).expect("a draft has checked it")
    }
}

impl Case {
    /// Starts with the operation that it is about, or with "chain".
    #[must_use]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The program and the lengths of each run.
    pub fn runs(&self) -> impl Iterator<Item = (Program<'_>, &[usize])> {
        self.runs.iter().map(|run| (run.program(), &*run.lengths))
    }

    /// Calls `run` for each run, with the program, a buffer for each slot, and the lengths. Buffers
    /// are aligned for caches. Gives the error that came closest to its bound, which it may pass.
    ///
    /// Where the reference fails, as on a NaN, `run` must give an error that has the same words.
    ///
    /// # Errors
    /// If `run` fails where it should not or the reverse, changes a byte that is not a result, or
    /// gives one value that is far out.
    pub fn measure<E: Display>(
        &self,
        engine: Engine,
        mut run: impl FnMut(Program<'_>, &mut [&mut [u8]], &[usize]) -> Result<(), E>,
    ) -> Result<Measured, Fault> {
        let caches = self.caches();
        let sizes = self.runs.last().map_or(&[][..], |last| &last.buffers);
        let (mut theirs, mut ours) = (Memory::new(sizes), Memory::new(sizes));
        let (mut found, mut expected) = (theirs.buffers(), ours.buffers());
        let mut worst = Measured::NONE;
        for (number, one) in self.runs.iter().enumerate() {
            let (program, lengths) = (one.program(), &*one.lengths);
            let kept = if number == 0 { &[][..] } else { &caches };
            reset(&mut found, &one.buffers, kept);
            reset(&mut expected, &one.buffers, kept);
            let outcome = run(program, &mut found, lengths).map_err(|error| error.to_string());
            let judged = match (outcome, results(engine, program, &mut expected, lengths)) {
                (Ok(()), Ok(results)) => {
                    Judge::new(self, engine, one, &found, &caches).judge(&results)
                }
                (Err(words), Err(due)) if self.agrees(&words, program, due) => Ok(Measured::NONE),
                (Err(words), Err(due)) => Err(alloc::format!("`{words}` in place of `{due}`")),
                (Ok(()), Err(due)) => Err(alloc::format!("no error in place of `{due}`")),
                (Err(words), Ok(_)) => Err(words),
            };
            worst = worst.or_worse(judged.map_err(|what| Fault::in_run(number, lengths, &what))?);
        }
        Ok(worst)
    }

    /// As [`Case::measure`].
    ///
    /// # Errors
    /// Also if an error passes its bound.
    pub fn check<E: Display>(
        &self,
        engine: Engine,
        run: impl FnMut(Program<'_>, &mut [&mut [u8]], &[usize]) -> Result<(), E>,
    ) -> Result<Measured, Fault> {
        self.measure(engine, run)?.within_bound()
    }

    fn agrees(&self, words: &str, program: Program<'_>, due: Error) -> bool {
        let mut blamed = (0..program.len()).filter(|&at| self.blames_any || at == due.operation);
        blamed.any(|number| words.contains(&program.error(number, due.cause).to_string()))
    }

    fn caches(&self) -> Vec<Tensor> {
        let operations = self.runs.iter().flat_map(|run| run.program().operations());
        let outputs = operations.map(|operation| operation.output);
        outputs.filter(|tensor| tensor.place.is_cache()).collect()
    }
}

/// Restores `images`, around the bytes of `caches`.
fn reset(buffers: &mut [&mut [u8]], images: &[Vec<u8>], caches: &[Tensor]) {
    for (slot, (buffer, image)) in buffers.iter_mut().zip(images).enumerate() {
        let mut image = image.clone();
        for cache in caches.iter().filter(|one| one.place.slot() == Some(slot)) {
            image[cache.bytes(&[])].copy_from_slice(&buffer[cache.bytes(&[])]);
        }
        buffer.copy_from_slice(&image);
    }
}

/// Allocations with room to align each buffer.
struct Memory(Vec<Vec<u8>>);

impl Memory {
    fn new(images: &[Vec<u8>]) -> Self {
        let room = |image: &Vec<u8>| vec![0; image.len() + Tensor::CACHE_ALIGN];
        Self(images.iter().map(room).collect())
    }

    fn buffers(&mut self) -> Vec<&mut [u8]> {
        let all = self.0.iter_mut().map(|room| {
            let skip = room.as_ptr().addr().wrapping_neg() % Tensor::CACHE_ALIGN;
            let len = room.len() - Tensor::CACHE_ALIGN;
            &mut room[skip..][..len]
        });
        all.collect()
    }
}
