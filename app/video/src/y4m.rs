//! YUV4MPEG2.

use std::io::{self, Write};

use crate::{Sink, Spec, StagedFile, colour::Matrix};

pub(crate) struct Y4m {
    file: StagedFile,
    spec: Spec,
}

impl Y4m {
    pub(crate) fn new(mut file: StagedFile, spec: Spec) -> io::Result<Self> {
        let (width, height, fps) = (spec.width, spec.height, spec.fps);
        writeln!(
            file,
            "YUV4MPEG2 W{width} H{height} F{fps}:1 Ip A1:1 C420jpeg XCOLORRANGE=LIMITED"
        )?;
        Ok(Self { file, spec })
    }
}

impl Sink for Y4m {
    fn push(&mut self, _index: usize, frame: &[f32]) -> io::Result<()> {
        self.file.write_all(b"FRAME\n")?;
        // The header cannot name a matrix, and readers assume this one.
        let planes = Matrix::BT601.yuv420(frame, self.spec);
        self.file.write_all(&planes.concat())
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        self.file.commit()
    }
}
