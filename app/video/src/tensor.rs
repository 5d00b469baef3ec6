//! A safetensors file. Its crate wants the whole tensor in memory, so frames are placed by hand.

use std::io::{self, Seek, SeekFrom, Write};

use crate::{Sink, Spec, StagedFile};

pub(crate) struct Tensor {
    file: StagedFile,
    spec: Spec,
    data_start: u64,
}

fn plane_bytes(spec: Spec) -> u64 {
    (spec.pixels() * size_of::<f32>()) as u64
}

impl Tensor {
    pub(crate) fn new(mut file: StagedFile, spec: Spec) -> io::Result<Self> {
        let shape = vec![1, 3, spec.frames, spec.height, spec.width];
        file.write_all(&heterovdiff_files::tensor_header(&[(
            "video".into(),
            shape,
        )]))?;
        let data_start = file.stream_position()?;
        Ok(Self {
            file,
            spec,
            data_start,
        })
    }
}

impl Sink for Tensor {
    fn push(&mut self, index: usize, frame: &[f32]) -> io::Result<()> {
        for (channel, plane) in frame.chunks(self.spec.pixels()).enumerate() {
            let planes_before = (channel * self.spec.frames + index) as u64;
            let start = self.data_start + planes_before * plane_bytes(self.spec);
            let bytes: Vec<_> = plane
                .iter()
                .map(|value| value.clamp(-1.0, 1.0).to_le_bytes())
                .collect();
            self.file.seek(SeekFrom::Start(start))?;
            self.file.write_all(bytes.as_flattened())?;
        }
        Ok(())
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        self.file.commit()
    }
}
