//! Writing and parsing requests.

use core::fmt;

use bytemuck::{Pod, bytes_of, cast_slice};

use super::{
    BlockBuffers, Blocks, Decode, KernelCall, Mailbox, Map, Measure, PROTOCOL, Probe, Run, Span,
    Start,
};
use crate::program::{Precision, limits};
use crate::{BlockLayout, LayoutError, PassInputs, REGION_ALIGN};

const HEADER_BYTES: usize = 12;
/// The word for each of [`Precision::ALL`], where a request can borrow it.
static PRECISIONS: [u32; Precision::ALL.len()] = [0, 1, 2];

/// One thing for the DSP to do.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Request<'a> {
    /// The first request of a session.
    Start(Start),
    /// Adds a region.
    Map(Map),
    /// Forgets the region with this descriptor.
    Unmap(i32),
    /// A range of blocks.
    Blocks(Blocks, &'a [BlockBuffers]),
    /// Decoder steps, which the decoder checks itself.
    Decode(Decode, &'a [u8]),
    /// One kernel.
    Kernel(KernelCall),
    /// One instruction.
    Probe(Probe),
    /// A program, which the DSP checks again, and its lengths.
    #[doc(hidden)]
    Run(Run, &'a [u32]),
    /// Unmaps what runs have mapped of the region with this descriptor, or if negative of all.
    #[doc(hidden)]
    Evict(i32),
    /// Gives up VTCM, HMX and the power votes, until a request needs them again.
    #[doc(hidden)]
    Release,
    /// A probe of a rate.
    #[doc(hidden)]
    Measure(Measure),
    /// Sets the precision of the requests that follow. A session starts with FP16.
    #[doc(hidden)]
    Precision(Precision),
}

/// Why bytes are not a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MessageError {
    /// They belong to this other protocol.
    Protocol(u32),
    /// The text says what is wrong with them.
    Malformed(&'static str),
    /// The block shape is one that the kernels cannot run.
    Layout(LayoutError),
}

impl<'a> Request<'a> {
    /// The longest request.
    pub const MAX_BYTES: usize = 4608;

    /// Reads a request, and checks all that can be checked without the mapped regions.
    ///
    /// # Errors
    /// For any bytes that are not exactly one valid request, or that are not aligned to 4.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, MessageError> {
        let ([protocol, kind, len], rest) = split::<[u32; 3]>(bytes)?;
        if protocol != PROTOCOL {
            return Err(MessageError::Protocol(protocol));
        }
        require(len as usize == bytes.len(), "its length is misstated")?;
        require(bytes.len() <= Self::MAX_BYTES, "it is too long")?;
        let request = match kind {
            1 => Self::Start(whole(rest)?),
            2 => Self::Map(whole(rest)?),
            3 => Self::Unmap(whole(rest)?),
            4 => {
                let (blocks, tail) = split(rest)?;
                let buffers = bytemuck::try_cast_slice(tail)
                    .map_err(|_| MessageError::Malformed("its blocks are cut or misaligned"))?;
                Self::Blocks(blocks, buffers)
            }
            5 => split(rest).map(|(decode, steps)| Self::Decode(decode, steps))?,
            6 => Self::Kernel(whole(rest)?),
            7 => Self::Probe(whole(rest)?),
            8 => {
                let (run, tail) = split(rest)?;
                let lengths = bytemuck::try_cast_slice(tail)
                    .map_err(|_| MessageError::Malformed("its lengths are cut or misaligned"))?;
                Self::Run(run, lengths)
            }
            9 => Self::Evict(whole(rest)?),
            10 => whole(rest).map(|()| Self::Release)?,
            11 => Self::Measure(whole(rest)?),
            12 => {
                let known = Precision::ALL.get(whole::<u32>(rest)? as usize);
                Self::Precision(*known.ok_or(MessageError::Malformed("its precision is unknown"))?)
            }
            _ => return Err(MessageError::Malformed("its kind is unknown")),
        };
        request.validate()?;
        Ok(request)
    }

    /// What the request does, for reports.
    #[must_use]
    pub const fn name(&self) -> &'static str {
        match self {
            Self::Start(_) => "start-up",
            Self::Map(_) => "mapping a region",
            Self::Unmap(_) | Self::Evict(_) => "unmapping a region",
            Self::Blocks(..) => "running blocks",
            Self::Decode(..) => "decoding",
            Self::Kernel(_) => "running a kernel",
            Self::Probe(_) => "probing an instruction",
            Self::Run(..) => "running a program",
            Self::Release => "releasing the hardware",
            Self::Measure(_) => "measuring a rate",
            Self::Precision(_) => "setting the precision",
        }
    }

    fn parts(&self) -> (u32, &[u8], &[u8]) {
        match self {
            Self::Start(body) => (1, bytes_of(body), &[]),
            Self::Map(body) => (2, bytes_of(body), &[]),
            Self::Unmap(body) => (3, bytes_of(body), &[]),
            Self::Blocks(body, buffers) => (4, bytes_of(body), cast_slice(buffers)),
            Self::Decode(body, steps) => (5, bytes_of(body), steps),
            Self::Kernel(body) => (6, bytes_of(body), &[]),
            Self::Probe(body) => (7, bytes_of(body), &[]),
            Self::Run(body, lengths) => (8, bytes_of(body), cast_slice(lengths)),
            Self::Evict(body) => (9, bytes_of(body), &[]),
            Self::Release => (10, &[], &[]),
            Self::Measure(body) => (11, bytes_of(body), &[]),
            Self::Precision(which) => (12, bytes_of(&PRECISIONS[*which as usize]), &[]),
        }
    }

    fn validate(&self) -> Result<(), MessageError> {
        match self {
            Self::Map(map) => require(map.region >= 0 && map.bytes > 0, "it maps nothing"),
            Self::Blocks(blocks, buffers) => validate_blocks(blocks, buffers),
            Self::Kernel(call) => {
                require(call.kernel().is_some(), "its kernel is unknown")?;
                let fits = call.sizes.iter().all(|&size| size <= KernelCall::MAX_SIZE);
                require(fits, "a size is too large")
            }
            Self::Probe(probe) => {
                require(probe.rounds <= Probe::MAX_ROUNDS, "it has too many rounds")
            }
            Self::Run(run, lengths) => validate_run(run, lengths),
            Self::Measure(measure) => validate_measure(measure),
            Self::Start(_) | Self::Unmap(_) | Self::Evict(_) | Self::Decode(..) => Ok(()),
            Self::Release | Self::Precision(_) => Ok(()),
        }
    }
}

fn validate_blocks(blocks: &Blocks, buffers: &[BlockBuffers]) -> Result<(), MessageError> {
    BlockLayout::new(blocks.shape).map_err(MessageError::Layout)?;
    require(blocks.expert().is_some(), "its expert is unknown")?;
    require(
        (1..=PassInputs::MAX_TOKENS).contains(&(blocks.tokens as usize)),
        "its token count is out of range",
    )?;
    require(
        (1..=Blocks::MAX_COUNT).contains(&buffers.len())
            && blocks.first.checked_add(buffers.len() as u32).is_some(),
        "its range of blocks is empty or too long",
    )?;
    require(
        buffers.iter().all(|block| block.reuse_keys_values <= 1),
        "a flag is neither 0 nor 1",
    )
}

fn validate_run(run: &Run, lengths: &[u32]) -> Result<(), MessageError> {
    let is_sound = |span: Span| {
        span.is_mappable() && span.bytes > 0 && (span.offset as usize).is_multiple_of(REGION_ALIGN)
    };
    require(
        is_sound(run.work) && is_sound(run.mailbox) && run.work.region != run.mailbox.region,
        "its work and its mailbox must each start on a page, in regions of their own",
    )?;
    require(
        run.mailbox.bytes as usize == size_of::<Mailbox>(),
        "its mailbox has the wrong length",
    )?;
    require(
        run.slots as usize <= limits::SLOTS && lengths.len() <= limits::LENGTHS,
        "it has too many slots or lengths",
    )?;
    let piece = run.piece_bytes as usize;
    require(
        piece.is_multiple_of(Run::GRAIN) && (1..=Run::MAX_END + 1).contains(&piece),
        "its pieces have a length that cannot be mapped",
    )
}

fn validate_measure(measure: &Measure) -> Result<(), MessageError> {
    require(measure.probe().is_some(), "its probe is unknown")?;
    require(
        (1..=Measure::MAX_THREADS).contains(&measure.threads),
        "its thread count is out of range",
    )?;
    require(
        measure.rounds.max(measure.size) <= Measure::MAX_COUNT
            && measure.rounds * measure.size <= Measure::MAX_UNITS,
        "it would take too long",
    )
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), MessageError> {
    holds
        .then_some(())
        .ok_or(MessageError::Malformed(otherwise))
}

fn split<T: Pod>(bytes: &[u8]) -> Result<(T, &[u8]), MessageError> {
    let (head, rest) = bytes
        .split_at_checked(size_of::<T>())
        .ok_or(MessageError::Malformed("it is cut short"))?;
    Ok((bytemuck::pod_read_unaligned(head), rest))
}

fn whole<T: Pod>(bytes: &[u8]) -> Result<T, MessageError> {
    let (body, rest) = split(bytes)?;
    require(rest.is_empty(), "it has trailing bytes")?;
    Ok(body)
}

/// Aligned room for the longest request.
pub struct RequestBuffer([u64; Request::MAX_BYTES / 8]);

impl Default for RequestBuffer {
    fn default() -> Self {
        Self::new()
    }
}

impl RequestBuffer {
    /// An empty buffer.
    #[must_use]
    pub const fn new() -> Self {
        Self([0; _])
    }

    /// Writes `request` and returns its bytes.
    ///
    /// # Errors
    /// If its tail is too long.
    pub fn write(&mut self, request: &Request<'_>) -> Result<&[u8], MessageError> {
        let (kind, body, tail) = request.parts();
        let len = HEADER_BYTES + body.len() + tail.len();
        self.join(&[bytes_of(&[PROTOCOL, kind, len as u32]), body, tail])
    }

    /// An aligned copy of `bytes`, which their sender can no longer change.
    ///
    /// # Errors
    /// If they are too long.
    pub fn copy(&mut self, bytes: &[u8]) -> Result<&[u8], MessageError> {
        self.join(&[bytes])
    }

    fn join(&mut self, parts: &[&[u8]]) -> Result<&[u8], MessageError> {
        let room: &mut [u8] = bytemuck::cast_slice_mut(&mut self.0);
        let mut end = 0;
        for part in parts {
            room[end..]
                .get_mut(..part.len())
                .ok_or(MessageError::Malformed("it is too long"))?
                .copy_from_slice(part);
            end += part.len();
        }
        Ok(&room[..end])
    }
}

impl fmt::Display for MessageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Protocol(found) => write!(f, "protocol {found:#x} is not {PROTOCOL:#x}"),
            Self::Malformed(why) => write!(f, "malformed message: {why}"),
            Self::Layout(error) => error.fmt(f),
        }
    }
}

impl core::error::Error for MessageError {}
