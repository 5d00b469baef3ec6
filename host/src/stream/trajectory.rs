//! What a model tells the host, and how a range of its block executions is run.

use std::ops::Range;

use heterovdiff_layout::{PassInputs, wan::Sparsity};

use crate::{Allocator, Error, Executor, Monitor, Region, Result};

/// The size of one video's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Passes over the block stack: the sampling steps, or twice as many with guidance.
    pub passes: usize,
    /// The first pass of the detail expert; `passes` if there is none.
    pub detail_from: usize,
    /// Blocks in the stack.
    pub stack: usize,
    /// FP32 values in the hidden state.
    pub hidden: usize,
    /// FP32 values carried from pass to pass: the latent, and whatever else the sampler keeps.
    pub state: usize,
}

impl Extent {
    /// Block executions in a video.
    #[must_use]
    pub fn blocks(&self) -> usize {
        self.passes * self.stack
    }
}

/// The CPU's part of denoising. Each engine's thread calls it, for different videos at once.
pub trait Trajectory: Sync {
    /// Whatever [`inputs`](Self::inputs) wants to keep between the passes of one video.
    type Cache: Default;

    /// The size of every video.
    fn extent(&self) -> Extent;

    /// Writes the state from which `video` starts, such as noise.
    ///
    /// # Errors
    /// Any error stops the stream, here and in the other methods.
    fn start(&self, video: usize, state: &mut [f32]) -> Result<()>;

    /// Makes the hidden state that enters the first block of `pass`.
    ///
    /// # Errors
    /// See [`start`](Self::start).
    fn embed(&self, pass: usize, state: &[f32], hidden: &mut [f32]) -> Result<()>;

    /// What the blocks of `pass` read. Both engines ask when the cut falls inside the pass.
    ///
    /// # Errors
    /// See [`start`](Self::start).
    fn inputs<'a>(
        &'a self,
        video: usize,
        pass: usize,
        cache: &'a mut Self::Cache,
    ) -> Result<PassInputs<'a>>;

    /// Advances the state from the hidden state that left the last block of `pass`.
    ///
    /// # Errors
    /// See [`start`](Self::start).
    fn update(&self, pass: usize, hidden: &[f32], state: &mut [f32]) -> Result<()>;

    /// What self-attention skips in every pass.
    #[doc(hidden)]
    fn sparsity(&self) -> Option<Sparsity> {
        None
    }

    /// Its work that no engine need wait for. A stream gives that a thread.
    #[doc(hidden)]
    fn background(&self) -> Option<&dyn Background> {
        None
    }
}

/// The CPU's work before and after a video, done while the engines run other videos.
#[doc(hidden)]
pub trait Background: Sync {
    /// Gets the inputs of `video` ready. The stream does not wait for this, and may leave it out.
    fn prepare(&self, video: usize);

    /// Ends what a successful [`Worker::decode`] of `video` began, such as writing its file. Only
    /// then is it finished. This is called even if the stream has stopped, and an error stops it.
    fn complete(&self, video: usize) -> Result<()>;
}

/// One engine's side of a stream.
pub trait Worker: Send {
    /// Runs the engine's blocks.
    fn executor(&mut self) -> &mut dyn Executor;

    /// Turns the final state of `video` into its result.
    ///
    /// # Errors
    /// After [`Error::Engine`] another engine is asked, and after [`Error::Busy`] first this one
    /// again; any other error stops the stream.
    fn decode(&mut self, video: usize, state: &[f32], monitor: &dyn Monitor) -> Result<()>;

    /// What a stream calls: [`decode`](Self::decode), with the block executions that the GPU ran.
    #[doc(hidden)]
    fn decode_of_cut(
        &mut self,
        video: usize,
        _cut: usize,
        state: &[f32],
        monitor: &dyn Monitor,
    ) -> Result<()> {
        self.decode(video, state, monitor)
    }

    /// Whether it may take over a decode from another engine.
    fn can_decode(&self) -> bool {
        true
    }

    /// Estimates the seconds of [`decode`](Self::decode), for [`measure_rates`](super::measure_rates).
    /// `None` keeps the planner from putting the decoder on this engine.
    ///
    /// # Errors
    /// If the engine fails.
    fn time_decode(&mut self, _monitor: &dyn Monitor) -> Result<Option<f64>> {
        Ok(None)
    }

    /// Called first on each thread that will use this worker, for instance to pin it to a core.
    fn enter_thread(&mut self) {}
}

/// A hand-off buffer: all that crosses between the engines, in memory that both map.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Carrier {
    /// The hidden state.
    pub hidden: Region,
    /// The latent and the rest of the sampler's state.
    pub state: Region,
}

impl Carrier {
    /// Allocates one for videos of `extent`.
    ///
    /// # Errors
    /// If the allocator refuses.
    pub fn new(allocator: &dyn Allocator, extent: Extent) -> Result<Self> {
        let floats = |name, count: usize| {
            Region::new(allocator, name, count.saturating_mul(size_of::<f32>()))
        };
        Ok(Self {
            hidden: floats("hidden", extent.hidden)?,
            state: floats("latent", extent.state)?,
        })
    }

    /// In ordinary shared memory if `allocator` refuses: the GPU needs none of the NPU's heap.
    pub(super) fn anywhere(allocator: &dyn Allocator, extent: Extent) -> Result<Self> {
        Self::new(allocator, extent).or_else(|_| Self::new(&crate::Memfd, extent))
    }

    /// Runs block executions `blocks` of `video`, which may begin and end inside a pass. They must
    /// start at 0 or where the last call ended, on either engine. `monitor` hears of each.
    ///
    /// # Errors
    /// The first of `trajectory` or `executor`.
    pub fn advance<T: Trajectory>(
        &self,
        trajectory: &T,
        executor: &mut dyn Executor,
        video: usize,
        blocks: Range<usize>,
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let extent = trajectory.extent();
        let rule = format_args!("a video has only {} blocks", extent.blocks());
        Error::unless(blocks.end <= extent.blocks(), rule)?;
        let (mut cache, sparsity) = (T::Cache::default(), trajectory.sparsity());
        let mut next = blocks.start;
        while next < blocks.end {
            monitor.check()?;
            let (pass, first) = (next / extent.stack, next % extent.stack);
            let end = extent.stack.min(first + blocks.end - next);
            if next == 0 {
                trajectory.start(video, self.state.write()?.floats_mut())?;
            }
            if first == 0 {
                let (state, mut hidden) = (self.state.read()?, self.hidden.write()?);
                trajectory.embed(pass, state.floats(), hidden.floats_mut())?;
            }
            let inputs = trajectory.inputs(video, pass, &mut cache)?;
            executor.run_sparse_blocks(first..end, &inputs, sparsity, &self.hidden, monitor)?;
            if end == extent.stack {
                let (mut state, hidden) = (self.state.write()?, self.hidden.read()?);
                trajectory.update(pass, hidden.floats(), state.floats_mut())?;
            }
            next += end - first;
        }
        Ok(())
    }
}
