//! H.264 from OpenH264, in an MP4 container.

use std::io::{self, BufWriter};

use mp4::{AvcConfig, MediaConfig, Mp4Config, Mp4Sample, Mp4Writer, TrackConfig};
use openh264::{
    OpenH264API,
    encoder::{
        BitRate, EncodedBitStream, Encoder, EncoderConfig, FrameRate, FrameType, IntraFramePeriod,
        QpRange, RateControlMode, VuiConfig,
    },
    formats::YUVSlices,
};

use crate::{
    Sink, Spec, StagedFile,
    boxes::{io_error, put_index_first},
};

/// Close to what the eye cannot tell from the source: a clip is short, and took minutes to make.
const QUANTISER: u8 = 18;
/// Halves the precision.
const COARSER: u8 = 6;
const COARSEST: u8 = 51;
const TICKS_PER_FRAME: u32 = 1000;
const TRACK: u32 = 1;
const SEQUENCE_PARAMETERS: u8 = 7;
const PICTURE_PARAMETERS: u8 = 8;

pub(crate) struct Mp4 {
    encoder: Encoder,
    quantiser: u8,
    muxer: Mp4Writer<BufWriter<StagedFile>>,
    spec: Spec,
    recipe: Option<String>,
}

fn encoder(spec: Spec, quantiser: u8) -> io::Result<Encoder> {
    // The wrapper cannot set a quantiser, so rate control runs with one value to choose from,
    // in the mode that prints no warning. The nominal bit rate only picks the level.
    let settings = EncoderConfig::new()
        .rate_control_mode(RateControlMode::Bufferbased)
        .qp(QpRange::new(quantiser, quantiser))
        .bitrate(BitRate::from_bps(10_000_000))
        .skip_frames(false)
        .adaptive_quantization(false)
        .background_detection(false)
        .max_frame_rate(FrameRate::from_hz(spec.fps as f32))
        .intra_frame_period(IntraFramePeriod::from_num_frames(2 * spec.fps))
        .num_threads(1)
        .vui(VuiConfig::bt709());
    Encoder::with_api_config(OpenH264API::from_source(), settings).map_err(io::Error::other)
}

impl Mp4 {
    pub(crate) fn new(file: StagedFile, spec: Spec, recipe: Option<&str>) -> io::Result<Self> {
        let container = Mp4Config {
            major_brand: (*b"isom").into(),
            minor_version: 512,
            compatible_brands: [*b"isom", *b"iso2", *b"avc1", *b"mp41"]
                .map(Into::into)
                .into(),
            timescale: spec.fps * TICKS_PER_FRAME,
        };
        let muxer = Mp4Writer::write_start(BufWriter::new(file), &container).map_err(io_error)?;
        Ok(Self {
            encoder: encoder(spec, QUANTISER)?,
            quantiser: QUANTISER,
            muxer,
            spec,
            recipe: recipe.map(Into::into),
        })
    }

    /// The frame's NAL units, and whether it is a key frame.
    fn encode(&mut self, picture: &YUVSlices<'_>) -> io::Result<(Vec<Vec<u8>>, bool)> {
        loop {
            match self.encoder.encode(picture) {
                Ok(stream) => return Ok((units(&stream), stream.frame_type() == FrameType::IDR)),
                // OpenH264 has room for one raw frame, which coloured noise can pass. A new encoder
                // starts with a key frame, and its parameter sets do not depend on the quantiser.
                Err(_) if self.quantiser + COARSER <= COARSEST => {
                    self.quantiser += COARSER;
                    self.encoder = encoder(self.spec, self.quantiser)?;
                }
                Err(error) => return Err(io::Error::other(error)),
            }
        }
    }
}

/// The NAL units of a frame, without their start codes.
fn units(stream: &EncodedBitStream<'_>) -> Vec<Vec<u8>> {
    let mut units = Vec::new();
    for layer in (0..stream.num_layers()).filter_map(|index| stream.layer(index)) {
        for unit in (0..layer.nal_count()).filter_map(|index| layer.nal_unit(index)) {
            let start_code = unit.iter().take_while(|&&byte| byte == 0).count() + 1;
            units.push(unit[start_code..].to_vec());
        }
    }
    units
}

fn kind(unit: &[u8]) -> u8 {
    unit[0] & 0x1f
}

fn track(spec: Spec, first_frame: &[Vec<u8>]) -> io::Result<TrackConfig> {
    let parameters = |wanted| {
        let unit = first_frame.iter().find(|unit| kind(unit) == wanted);
        unit.cloned()
            .ok_or_else(|| io::Error::other("the H.264 encoder gave no parameter set"))
    };
    let mut track = TrackConfig::from(MediaConfig::AvcConfig(AvcConfig {
        width: spec.width as u16,
        height: spec.height as u16,
        seq_param_set: parameters(SEQUENCE_PARAMETERS)?,
        pic_param_set: parameters(PICTURE_PARAMETERS)?,
    }));
    track.timescale = spec.fps * TICKS_PER_FRAME;
    Ok(track)
}

impl Sink for Mp4 {
    fn push(&mut self, index: usize, frame: Vec<u8>) -> io::Result<()> {
        let (width, height) = (self.spec.width, self.spec.height);
        let (luma, chroma) = frame.split_at(width * height);
        let (blue, red) = chroma.split_at(chroma.len() / 2);
        let strides = (width, width / 2, width / 2);
        let picture = YUVSlices::new((luma, blue, red), (width, height), strides);
        let (units, is_sync) = self.encode(&picture)?;
        if index == 0 {
            let track = track(self.spec, &units)?;
            self.muxer.add_track(&track).map_err(io_error)?;
        }
        let mut bytes = Vec::new();
        for unit in units {
            if !matches!(kind(&unit), SEQUENCE_PARAMETERS | PICTURE_PARAMETERS) {
                bytes.extend((unit.len() as u32).to_be_bytes());
                bytes.extend(unit);
            }
        }
        if bytes.is_empty() {
            return Err(io::Error::other("the H.264 encoder dropped a frame"));
        }
        let sample = Mp4Sample {
            start_time: index as u64 * u64::from(TICKS_PER_FRAME),
            duration: TICKS_PER_FRAME,
            rendering_offset: 0,
            is_sync,
            bytes: bytes.into(),
        };
        self.muxer.write_sample(TRACK, &sample).map_err(io_error)
    }

    fn finish(mut self: Box<Self>) -> io::Result<()> {
        self.muxer.write_end().map_err(io_error)?;
        let staged = self.muxer.into_writer().into_inner()?;
        put_index_first(staged.as_file(), self.recipe.as_deref())?;
        staged.commit()
    }
}
