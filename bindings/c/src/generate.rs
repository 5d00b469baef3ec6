//! A stream of videos.

use std::{
    collections::BTreeMap,
    ffi::c_void,
    io::{self, Write},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use heterovdiff_pipeline::{
    Denoised, Job, Placement, Videos, Warnings,
    decoding::{self, VideoDecoder},
    host::{
        self, Engine,
        stream::{self, Observer},
    },
    wan::{Clip, Embeddings, MAX_PROMPTS, Sampler, Sampling},
};
use hexagon_ops_c::{Buffer, Failure, Growing, HVD_INTERNAL, Matrix, Message, Status};
use static_assertions::const_assert_eq;

use crate::{
    Pipeline,
    calls::Callers,
    edge::{Call, Fault, Result, export, invalid},
    pipeline::Opened,
};

/// A schedule: the pipeline, at a cut that follows measured rates.
pub const HVD_SCHEDULE_AUTO: u32 = 0;
/// A schedule: the pipeline, at the given `cut`.
pub const HVD_SCHEDULE_CUT: u32 = 1;
/// A schedule: the NPU alone. So is any other that needs a GPU where there is none.
pub const HVD_SCHEDULE_NPU: u32 = 2;
/// A schedule: the GPU alone. So is the pipeline where the NPU fails to start.
pub const HVD_SCHEDULE_GPU: u32 = 3;
/// A schedule: FP32 on the CPU.
pub const HVD_SCHEDULE_FP32: u32 = 4;

/// A sampler: Euler's.
pub const HVD_SAMPLER_EULER: u32 = 1;
/// A sampler: UniPC, as Diffusers runs it for Wan.
pub const HVD_SAMPLER_UNIPC: u32 = 2;
/// A sampler for few-step models, which draws fresh noise for each step from the video's seed. With
/// it, `noise` replaces only the first draw, and may be given beside `seeds`.
pub const HVD_SAMPLER_RENOISE: u32 = 3;

/// Videos of one size, and the functions that take them.
///
/// The callbacks run on the library's threads, one at a time. From one of them, `hvd_generate` on the
/// same pipeline gives `HVD_INVALID`. None may use the device "fastrpc" while the pipeline does.
/// Any may be null. One that returns non-zero ends the call with `HVD_CANCELLED`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Generate {
    /// `sizeof(hvd_generate_args)`.
    pub size: usize,
    /// The embeddings of each video: `HVD_F32`, up to 512 rows of the model's `text_dim`.
    pub prompts: *const Matrix,
    /// How many videos there are.
    pub count: usize,
    /// Each video's seed, which gives the noise of `torch.randn`. Null is 0 for all.
    pub seeds: *const u64,
    /// In place of `seeds`, each video's first latent.
    pub noise: *const Buffer,
    /// The negative prompt, which guidance needs. All zero for none.
    pub negative: Matrix,
    /// 4n+1.
    pub frames: u32,
    /// A multiple of 16.
    pub width: u32,
    /// A multiple of 16.
    pub height: u32,
    /// Sampling steps. Zero means the model's own.
    pub steps: u32,
    /// Shifts the noise levels of `steps`. Zero means 3, or for UniPC the model's own.
    pub shift: f32,
    /// The weight of the prompt against the negative prompt. Zero means the model's own.
    pub guidance: f32,
    /// An `HVD_SCHEDULE_` value.
    pub schedule: u32,
    /// With `HVD_SCHEDULE_CUT`, the block executions that the GPU runs.
    pub cut: u32,
    /// Passed to the callbacks.
    pub user: *mut c_void,
    /// Takes a final latent: `count` values, as `[16][(frames + 3) / 4][height / 8][width / 8]`.
    /// Each video that was denoised gives it once, even if the call is then cancelled or fails.
    pub on_latent: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            video: usize,
            latent: *const f32,
            count: usize,
        ) -> i32,
    >,
    /// Takes a frame: RGB as `[3][height][width]`, from -1 to 1. With null, nothing is decoded.
    /// Each comes once: if an engine fails in the middle of a video, another gives the rest.
    pub on_frame: Option<
        unsafe extern "C" fn(user: *mut c_void, video: usize, frame: usize, rgb: *const f32) -> i32,
    >,
    /// Hears how many of all videos' block executions are `done`.
    pub on_progress: Option<unsafe extern "C" fn(user: *mut c_void, done: usize, total: usize)>,
    /// Asked before each block and between dispatches.
    pub should_cancel: Option<unsafe extern "C" fn(user: *mut c_void) -> i32>,
}

const_assert_eq!(size_of::<Generate>(), 16 * size_of::<usize>() + 32);

/// `hvd_generate_args` with more settings. Set `args.size` to `sizeof(hvd_extended_generate_args)`,
/// and pass `&args`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct ExtendedGenerate {
    /// What `hvd_generate` takes.
    pub args: Generate,
    /// In place of `steps`, the noise level of each step, falling from at most 1. The default of
    /// `shift` is then 1.
    pub sigmas: *const f32,
    /// How many `sigmas` there are.
    pub sigma_count: u32,
    /// An `HVD_SAMPLER_` constant, or zero for the model's own.
    pub sampler: u32,
    /// The share of self-attention to skip, at least 0 and below 1, where 0 is dense attention. Null
    /// means the model's own.
    pub sparsity: *const f64,
}

const_assert_eq!(size_of::<ExtendedGenerate>(), 18 * size_of::<usize>() + 40);

impl Growing for ExtendedGenerate {
    const FIRST_BYTES: usize = size_of::<Generate>();
}

impl ExtendedGenerate {
    fn sampling(&self, call: Call) -> Result<Sampling> {
        let (mut sampling, args) = (Sampling::default(), &self.args);
        sampling.sampler = match self.sampler {
            0 => None,
            HVD_SAMPLER_EULER => Some(Sampler::Euler),
            HVD_SAMPLER_UNIPC => Some(Sampler::UniPc),
            HVD_SAMPLER_RENOISE => Some(Sampler::Renoise),
            _ => return Err(invalid("sampler is unknown")),
        };
        sampling.steps = Some(args.steps as usize).filter(|&steps| steps != 0);
        sampling.shift = Some(args.shift).filter(|&shift| shift != 0.0);
        sampling.guidance = Some(args.guidance).filter(|&guidance| guidance != 0.0);
        if !self.sparsity.is_null() {
            sampling.sparsity = Some(call.element("sparsity", self.sparsity, 0)?);
        }
        let (count, most) = (self.sigma_count as usize, Sampling::MAX_STEPS);
        // The last may be a 0.
        if count > most + 1 {
            return Err(invalid(format!("there may be up to {most} sigmas")));
        } else if count != 0 || !self.sigmas.is_null() {
            let sigmas = (0..count).map(|step| call.element("sigmas", self.sigmas, step));
            sampling.sigmas = Some(sigmas.collect::<Result<_>>()?);
        }
        Ok(sampling)
    }
}

impl Generate {
    fn placement(&self) -> Result<(Placement, Option<usize>)> {
        Ok(match (self.schedule, self.cut) {
            (HVD_SCHEDULE_CUT, cut) => (Placement::Pipeline, Some(cut as usize)),
            (_, 1..) => return Err(invalid("cut needs HVD_SCHEDULE_CUT")),
            (HVD_SCHEDULE_AUTO, _) => (Placement::Pipeline, None),
            (HVD_SCHEDULE_NPU, _) => (Placement::Npu, None),
            (HVD_SCHEDULE_GPU, _) => (Placement::Gpu, None),
            (HVD_SCHEDULE_FP32, _) => (Placement::Fp32, None),
            _ => return Err(invalid("schedule is unknown")),
        })
    }
}

fn embeddings(
    call: Call,
    name: &'static str,
    matrix: Matrix,
    text_dim: usize,
) -> Result<Embeddings> {
    if matrix.columns != text_dim || matrix.rows == 0 {
        let rule = format!("{name} must have rows of {text_dim} values");
        return Err(invalid(rule));
    }
    let (buffer, count, stride) = matrix.span::<f32>(name)?;
    let values = call.loans().read::<f32>(name, buffer, count)?;
    let values = values.chunks(stride).flat_map(|row| &row[..text_dim]);
    Ok(Embeddings::new(text_dim, values.copied().collect())?)
}

struct CallerVideos {
    call: Call,
    args: Generate,
    clip: Clip,
    text_dim: usize,
    /// Held during a callback.
    callback_lock: Mutex<()>,
    callers: Callers,
    /// The videos whose latent the caller has, and how many frames of each.
    given: Mutex<BTreeMap<usize, usize>>,
    warnings: Warnings,
    done: AtomicUsize,
    total: usize,
}

// SAFETY: what `args` points to is only read, and the callbacks take turns.
unsafe impl Sync for CallerVideos {}

impl CallerVideos {
    fn read_prompt(&self, video: usize) -> Result<Embeddings> {
        let matrix = self.call.element("prompts", self.args.prompts, video)?;
        embeddings(self.call, "prompts", matrix, self.text_dim)
    }

    fn read_seed(&self, video: usize) -> Result<u64> {
        match self.args.seeds.is_null() {
            true => Ok(0),
            false => self.call.element("seeds", self.args.seeds, video),
        }
    }

    fn read_noise(&self, video: usize) -> Result<Vec<f32>> {
        let (call, clip, seed) = (self.call, self.clip, self.read_seed(video)?);
        if self.args.noise.is_null() {
            return Ok(clip.noise(seed));
        }
        let buffer = call.element("noise", self.args.noise, video)?;
        let noise = call.loans().read("noise", buffer, clip.latent_len())?;
        Ok(noise.to_vec())
    }

    fn given(&self) -> MutexGuard<'_, BTreeMap<usize, usize>> {
        self.given.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the latent unless the caller has it. Returns how many frames the caller has.
    fn give_latent(&self, video: usize, latent: &[f32]) -> host::Result<usize> {
        if let Some(&frames) = self.given().get(&video) {
            return Ok(frames);
        }
        self.given().insert(video, 0);
        // SAFETY: the caller's own function, with the arguments that its type describes.
        self.call_back(self.args.on_latent, |take, user| unsafe {
            take(user, video, latent.as_ptr(), latent.len())
        })?;
        Ok(0)
    }

    fn call_back<F>(
        &self,
        callback: Option<F>,
        with: impl FnOnce(F, *mut c_void) -> i32,
    ) -> host::Result<()> {
        let lock = self.callback_lock.lock();
        let _held = lock.unwrap_or_else(PoisonError::into_inner);
        let run = |callback| self.callers.call_back(|| with(callback, self.args.user));
        match callback.map_or(0, run) {
            0 => Ok(()),
            _ => Err(host::Error::Cancelled),
        }
    }
}

/// A success has no message, so this goes where the GPU's notices do.
pub(crate) fn warn(warning: String) {
    let _ = writeln!(io::stderr(), "warning: {warning}");
}

fn refused(Fault(_, text): Fault) -> host::Error {
    host::Error::Invalid(text)
}

impl Videos for CallerVideos {
    fn count(&self) -> usize {
        self.args.count
    }

    fn prompt(&self, video: usize) -> host::Result<Embeddings> {
        self.read_prompt(video).map_err(refused)
    }

    fn seed(&self, video: usize) -> u64 {
        // `noise` has read it, and would have failed.
        self.read_seed(video).unwrap_or(0)
    }

    fn noise(&self, video: usize) -> host::Result<Vec<f32>> {
        self.read_noise(video).map_err(refused)
    }

    fn finish(&self, video: usize, denoised: Denoised<'_>) -> host::Result<()> {
        let given = self.give_latent(video, denoised.latent())?;
        if self.args.on_frame.is_none() {
            return Ok(());
        }
        let mut frames = 0;
        denoised.decode(|rgb| {
            frames += 1;
            // A caller that has written them out cannot take them back.
            if frames <= given {
                return Ok(());
            }
            self.given().insert(video, frames);
            // SAFETY: the caller's own function, with the arguments that its type describes.
            self.call_back(self.args.on_frame, |take, user| unsafe {
                take(user, video, frames - 1, rgb.as_ptr())
            })
        })
    }
}

impl Observer for CallerVideos {
    fn block_done(&self, _: Engine, _: usize, _: usize) {
        let _ = self.call_back(self.args.on_progress, |tell, user| {
            // Blocks that a failed engine ran are run again.
            let done = self.total.min(self.done.fetch_add(1, Relaxed) + 1);
            // SAFETY: the caller's own function.
            unsafe { tell(user, done, self.total) };
            0
        });
    }

    fn engine_failed(&self, failure: &stream::Failure) {
        self.warnings.of_failure(failure).into_iter().for_each(warn);
    }

    fn is_cancelled(&self) -> bool {
        // SAFETY: the caller's own function.
        self.call_back(self.args.should_cancel, |ask, user| unsafe { ask(user) })
            .is_err()
    }
}

fn generate(
    call: Call,
    opened: &mut Opened,
    all: ExtendedGenerate,
    callers: Callers,
) -> Result<()> {
    let args = all.args;
    if !(1..=MAX_PROMPTS).contains(&args.count) {
        return Err(invalid(format!("count must be 1 to {MAX_PROMPTS}")));
    } else if args.on_latent.is_none() && args.on_frame.is_none() {
        return Err(Failure::Null("each of on_latent and on_frame").into());
    }
    let pipeline = &mut opened.pipeline;
    let (model, text_dim) = (pipeline.model(), pipeline.model().text_dim());
    let [frames, width, height] = [args.frames, args.width, args.height].map(|size| size as usize);
    let clip = Clip::new(frames, width, height)?;
    let mut job = Job::new(clip, model.schedule(&all.sampling(call)?)?);
    if !args.seeds.is_null() && !args.noise.is_null() && job.schedule.sampler != Sampler::Renoise {
        return Err(invalid("give seeds or noise, not both"));
    }
    (job.placement, job.cut) = args.placement()?;
    if args.negative.rows != 0 || !args.negative.data.is_null() {
        job.negative = Some(embeddings(call, "negative", args.negative, text_dim)?);
    }
    let stream = CallerVideos {
        call,
        args,
        clip,
        text_dim,
        callback_lock: Mutex::default(),
        callers,
        given: Mutex::default(),
        warnings: Warnings::default(),
        done: AtomicUsize::new(0),
        total: args.count * job.blocks(model),
    };
    stream.read_noise(0)?;
    for video in 0..args.count {
        stream.read_prompt(video)?;
        if !args.noise.is_null() {
            stream.read_noise(video)?;
        }
    }
    let decoder = args
        .on_frame
        .map(|_| VideoDecoder::new(model, clip, &decoding::Options::default()));
    let decoder = decoder.transpose()?;
    job.decoder = decoder.as_ref();
    let of_sparsity = model.sparsity_warning(job.schedule.sparsity);
    let mut setup = pipeline.prepare(&job, &stream)?;
    setup.no_gpu.take_if(|_| !opened.wants_gpu);
    let is_new = |warning: &String| opened.warned.insert(warning.clone());
    let of_decoder = decoder.iter().flat_map(|used| used.network().warnings());
    let warnings = Warnings::of_setup(&setup).chain(of_decoder.cloned());
    warnings.chain(of_sparsity).filter(is_new).for_each(warn);
    let outcome = pipeline.run_prepared(&setup, &job, &stream, &stream)?;
    for (video, latent) in &outcome.undecoded {
        let _ = stream.give_latent(*video, latent);
    }
    Ok(outcome.stop.map_or(Ok(()), Err)?)
}

/// Makes the videos, overlapping them across the engines, and returns after the last. Every input
/// is checked before the first block. A pipeline stays usable after any code but `HVD_INTERNAL`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hvd_generate(
    pipeline: *mut Pipeline,
    args: *const Generate,
    message: *mut Message,
) -> Status {
    let work = |call: Call| {
        let (handle, callers) = (call.handle("pipeline", pipeline)?, Callers::of(pipeline));
        if Callers::include(pipeline) {
            return Err(invalid("a pipeline cannot be used from its own callback"));
        }
        let Ok(mut pipeline) = handle.0.lock() else {
            let text = "an earlier call on this pipeline panicked";
            return Err(Fault(HVD_INTERNAL, text.into()));
        };
        let args = call.loans().growing("args", args.cast())?;
        generate(call, &mut pipeline, args, callers)
    };
    // SAFETY: the crate's contract.
    unsafe { export(message, work) }
}
